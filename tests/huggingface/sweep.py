"""Give every text architecture of transformers a ragged batch, and compare it with each row alone.

    python -m tests.huggingface.sweep [--unpadded] [--verbose] [names]

A batch is what `jagged.collate(samples, ragged=True)` makes of a tokenizer's output, with its mask and with labels.
Outputs, the loss and the gradients of both are compared. The exit status is 1 if any architecture is wrong.
"""

import argparse
import collections
import inspect
import os
import sys
import traceback
import warnings

import torch
import transformers

import jagged
from tests.huggingface.sweep_configs import ARCHITECTURES, VOCABULARY, WITHOUT_LOSS, tiny
from tests.oracle import DEVICE

# The lengths of the inputs, and of an encoder-decoder's labels. The long rows have different numbers of chunks where
# a model fixes those at 64 positions. They come first, as BigBird gives up sparse attention for good after a short row.
LONG = [70, 50, 129], [8, 21, 13]
SHORT = [3, 9, 1, 6], [5, 2, 7, 1]
SQUARE = [4, 2, 1, 3], [1, 4, 3, 2]  # as many rows as positions
BATCHES = LONG, SHORT, SQUARE
TOLERANCE = 1e-3  # in float32, relative to the largest entry


class Skipped(Exception):
    """The model gives nothing to compare with, on dense rows."""


class Wrong(Exception):
    pass


def samples_for(model, lengths, label_lengths):
    generator = torch.Generator().manual_seed(sum(lengths))

    def ids(length):
        return torch.randint(4, VOCABULARY, (length,), generator=generator).tolist()

    parameters, name = inspect.signature(model.forward).parameters, type(model).__name__
    samples = [{"input_ids": ids(length), "attention_mask": [1] * length} for length in lengths]
    for sample, length, other in zip(samples, lengths, label_lengths, strict=True):
        if name.endswith("Classification"):
            sample["labels"] = length % 2
        elif "labels" in parameters and model.config.model_type not in WITHOUT_LOSS:
            sample["labels"] = ids(other if model.config.is_encoder_decoder else length)
    return samples


def run(model, samples, ragged):
    """The first output that is no loss, and the loss if there is one."""
    output = model(**{key: x.to(DEVICE) for key, x in jagged.collate(samples, ragged=ragged).items()})
    return next(x for key, x in output.items() if "loss" not in key), output.get("loss")


def mean_loss(model, losses, samples):
    """Over all labels. A model that shifts them has none left in a row of one token."""
    counts = [torch.tensor(sample["labels"]).numel() for sample in samples]
    fresh = type(model)(model.config).to(DEVICE).eval()  # as a short row changes BigBird
    is_shifted = bool(run(fresh, samples_for(model, [1], [1]), False)[1].isnan())
    terms = [(loss, count - is_shifted) for loss, count in zip(losses, counts, strict=True) if count > is_shifted]
    return sum(loss * count for loss, count in terms) / sum(count for _, count in terms)


def results(model, rows, loss):
    """All that is compared, by name."""
    generator = torch.Generator().manual_seed(0)
    total = sum((row * torch.randn(row.shape, generator=generator).to(row)).mean() for row in rows)
    found = {f"row {place}": row for place, row in enumerate(rows)} | ({} if loss is None else {"the loss": loss})
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(total if loss is None else total + loss, parameters, materialize_grads=True)
    return found | {"the gradient": torch.cat([gradient.flatten() for gradient in gradients])}


def each_row_alone(model, samples):
    outputs, losses = zip(*(run(model, [sample], False) for sample in samples), strict=True)
    return results(model, [x[0] for x in outputs], None if losses[0] is None else mean_loss(model, losses, samples))


def together(model, route, samples, ragged):
    output, loss = run(route(model), samples, ragged)
    return results(model, output.unbind(), loss)


def difference(found, expected):
    """In words; None if there is none."""
    if found.keys() != expected.keys():
        return f"it gives {list(found)}"
    for name, wanted in expected.items():
        if found[name].shape != wanted.shape:
            return f"{name} is {list(found[name].shape)}, not {list(wanted.shape)}"
        error = (found[name] - wanted).abs().max() / wanted.abs().max().clamp(min=1e-3)
        if not error <= TOLERANCE:
            return f"{name} is off by {error:.1g}"
    return None


def directly(model):
    return model


def compare(model, route, lengths, label_lengths):
    samples = samples_for(model, lengths, label_lengths)
    try:
        expected = each_row_alone(model, samples)
    except Exception as error:
        raise Skipped(f"fails on dense rows: {cause(error)}") from error
    if (how := difference(together(model, route, samples, True), expected)) is not None:
        equal = samples_for(model, [max(lengths)] * 3, [max(label_lengths)] * 3)
        if (own := difference(together(model, directly, equal, False), each_row_alone(model, equal))) is not None:
            raise Skipped(f"a dense batch of equal rows differs from each alone too: {own}")
        raise Wrong(f"with lengths {lengths}, {how}")


def check(model, route=directly, batches=BATCHES):
    """Raise `Wrong`, `Skipped`, or the error that refuses the model. An error on one batch hides no wrong one."""
    errors = []
    for batch in batches:
        try:
            compare(model, route, *batch)
        except Wrong:
            raise
        except Exception as error:
            errors.append(error)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Skipped))


def cause(error):
    """Its first sentence, and the line of transformers that it came from."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "transformers" in frame.filename]
    where = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split()).split('. ')[0][:200]}{where}"


def verdict_on(name, route, is_verbose=False):
    try:
        try:
            model = tiny(name).to(DEVICE)
        except Exception as error:
            raise Skipped(f"does not build tiny: {cause(error)}") from error
        check(model, route)
    except Exception as error:
        if is_verbose:
            traceback.print_exc(file=sys.stdout)
        if isinstance(error, (Skipped, Wrong)):
            return type(error).__name__.lower(), str(error)
        return "refused", cause(error)
    return "exact", ""


def report(names, route, is_verbose=False):
    """Print each verdict and the counts, and return the exit status."""
    counts = collections.Counter()
    for name in names:
        verdict, detail = verdict_on(name, route, is_verbose)
        counts[verdict] += 1
        print(f"{name:28} {verdict:8} {detail}".rstrip(), flush=True)
    print(
        f"transformers {transformers.__version__}: {counts['exact']} of {counts.total() - counts['skipped']} exact, "
        f"{counts['refused']} refused, {counts['wrong']} wrong; {counts['skipped']} more skipped"
    )
    return int(counts["wrong"] > 0)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types, such as llama; all by default")
    parser.add_argument("--unpadded", action="store_true", help="go through jagged.huggingface.unpadded")
    parser.add_argument("--verbose", action="store_true", help="print tracebacks")
    options = parser.parse_args(arguments)
    if unknown := sorted({*options.names} - {*ARCHITECTURES}):
        parser.error(f"transformers {transformers.__version__} has no text architecture {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    torch.backends.mkldnn.enabled = False  # whose gradient of Nystromformer's filter can be wrong on dense rows
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    route = jagged.huggingface.unpadded if options.unpadded else directly
    return report(options.names or ARCHITECTURES, route, options.verbose)


if __name__ == "__main__":
    sys.exit(main())
