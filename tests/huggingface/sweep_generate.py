"""Generate from ragged prompts with every architecture of transformers that can, and compare with each row alone.

    python -m tests.huggingface.sweep_generate [names]

The exit status is 1 if any architecture is wrong.
"""

import collections
import contextlib
import io
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import jagged
from tests.huggingface.sweep import TOLERANCE, cause
from tests.huggingface.sweep_configs import VOCABULARY, tiny
from tests.oracle import DEVICE

DECODERS = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
CLASSES = {**DECODERS, **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
WAYS = {
    "greedy": ([3, 9, 1, 6], {}),
    "long": ([70, 5, 2], {}),
    "chunks": ([3, 9, 1, 6], {"prefill_chunk_size": 4}),
    "beams": ([3, 7, 1], {"num_beams": 2}),
}
_ALWAYS = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}


def scores(model, ids, options):
    """The logits of each step. Beams that tie may swap, so of those only the final score counts."""
    output = model.generate(ids, **_ALWAYS, output_logits=True, output_scores=True, **options)
    return output.sequences_scores if "num_beams" in options else torch.stack(output.logits, 1)


def is_close(found, expected):
    return (found - expected).abs().max() <= TOLERANCE * expected.abs().max().clamp(min=1)


def verdict_on(model, lengths, options):
    """None if the model gives nothing to compare with, as where its own chunks change its answer."""
    torch.manual_seed(0)
    ids = jagged.from_lengths(torch.randint(4, VOCABULARY, (sum(lengths),), device=DEVICE), lengths)
    try:
        expected = torch.cat([scores(model, row[None], options) for row in ids.unbind()])
        if "prefill_chunk_size" in options and not is_close(expected[1:2], scores(model, ids[1][None], {})):
            return None
    except Exception:
        return None
    try:
        return "exact" if is_close(scores(model, ids, options), expected) else "wrong"
    except Exception as error:
        return f"refused: {cause(error)}"


def main(names):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.defaultdict(collections.Counter)
    for name in names or sorted(CLASSES):
        is_encoder = CLASSES[name] == DECODERS.get(name) and name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        try:
            model = tiny(name, CLASSES, **({"is_decoder": True} if is_encoder else {})).to(DEVICE)
        except Exception:
            continue
        for way, (lengths, options) in WAYS.items():
            with contextlib.redirect_stdout(io.StringIO()):  # where Reformer warns
                verdict = verdict_on(model, lengths, options)
            if verdict is not None:
                counts[way][verdict.partition(":")[0]] += 1
            if verdict not in (None, "exact"):
                print(f"{name:28} {way:7} {verdict}", flush=True)
    for way, own in counts.items():
        print(f"{way}: {own['exact']} of {own.total()} exact, {own['refused']} refused, {own['wrong']} wrong")
    return int(any(own["wrong"] for own in counts.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
