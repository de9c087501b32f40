"""Tiny random models, and the judge of `unpadded`: the model itself on each row alone."""

import contextlib
from unittest import mock

import torch
import transformers

import jagged
from jagged.huggingface import unpadded
from jagged.huggingface._packed import PackedBase
from tests.oracle import DEVICE

VOCABULARY, WIDTH, PAD, CLASSES = 40, 32, 1, 3
LENGTHS = [5, 1, 11, 2, 7]  # more tokens in all than there are positions
CACHES = ("cache", "past_key_values")
TOLERANCE = {"rtol": 2e-4, "atol": 2e-4}

_SETTINGS = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "pad_token_id": PAD,
    "bos_token_id": None,
    "eos_token_id": None,
    "num_labels": CLASSES,
    "initializer_range": 0.2,  # with the usual small weights, a wrong position or mask would hardly show
    "attn_implementation": "eager",  # the only one that has every feature in every version
}
_WHERE_KNOWN = {
    "intermediate_size": 48,
    "hidden_dim": 48,
    "embedding_size": 16,
    "head_dim": 8,
    "num_key_value_heads": 2,
    "sliding_window": 3,
    "use_sliding_window": True,
    "max_window_layers": 1,
    "attn_logit_softcapping": 1.0,
    "query_pre_attn_scalar": 5,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "cls_token_id": None,
    "sep_token_id": None,
}
_MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
_BY_TYPE = {"gemma3_text": _MIXED_LAYERS, "smollm3": {**_MIXED_LAYERS, "no_rope_layers": [1, 0]}}


def tiny(name, **settings):
    """A model of the class of this name, in eval mode."""
    cls = getattr(transformers, name)
    defaults = cls.config_class()
    known = {key: value for key, value in _WHERE_KNOWN.items() if hasattr(defaults, key)}
    config = cls.config_class(**{**_SETTINGS, **known, **_BY_TYPE.get(defaults.model_type, {}), **settings})
    return cls(config).to(DEVICE).eval()


def random_ids(lengths=LENGTHS, low=PAD + 1, high=VOCABULARY):
    """No row reaches the bound, so that any use of it as a length shows."""
    ids = torch.randint(low, high, (sum(lengths),), device=DEVICE)
    return jagged.from_lengths(ids, lengths, max_len=max(lengths, default=0) + 1)


def each_row(model, **inputs):
    """The model's output for each row that has tokens."""
    lengths = next(iter(inputs.values())).lengths().tolist()
    return [
        model(**{name: x[row][None] if torch.is_tensor(x) else x for name, x in inputs.items()})
        for row, length in enumerate(lengths)
        if length
    ]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, **TOLERANCE)


def gradients(model, loss):
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(parameters, torch.autograd.grad(loss, parameters.values(), materialize_grads=True), strict=True))


@contextlib.contextmanager
def taking(route):
    """Both routes give the same results, so a test has to say which one it is about."""
    with mock.patch.object(PackedBase, "forward", autospec=True, side_effect=PackedBase.forward) as packed:
        yield
    assert ("packed" if packed.called else "direct") == route


def assert_as_alone(model, loss_weights=None, route="packed", **inputs):
    """Compare all outputs and all gradients. The loss is the mean of the rows' own, with these weights."""
    with taking(route):
        output = unpadded(model)(**inputs)
    alone = each_row(model, **inputs)
    lengths = next(iter(inputs.values())).lengths()
    assert type(output) is type(alone[0])
    keys = [key for key in alone[0] if key not in CACHES]
    assert [key for key in output if route == "packed" or key not in CACHES] == keys

    pairs = []
    for key in keys:
        value = output[key]
        if key == "loss":
            weights = torch.ones(len(alone)) if loss_weights is None else loss_weights
            total = sum(row.loss * weight for row, weight in zip(alone, weights.tolist(), strict=True) if weight)
            pairs.append((value, total / weights.sum().item()))
        elif isinstance(value, tuple):
            pairs += [_joined(part, [row[key][at] for row in alone], lengths) for at, part in enumerate(value)]
        else:
            pairs.append(_joined(value, [row[key] for row in alone], lengths))
    for found, expected in pairs:
        assert_close(found, expected)

    directions = [torch.randn_like(found) / found.numel() ** 0.5 for found, _ in pairs]
    losses = [
        sum((x * way).sum() for x, way in zip(side, directions, strict=True)) for side in zip(*pairs, strict=True)
    ]
    assert_close(*(gradients(model, loss) for loss in losses))
    return output


def _joined(found, rows, lengths):
    if not isinstance(found, jagged.JaggedTensor):
        return found[lengths > 0], torch.cat(rows)
    assert torch.equal(found.lengths(), lengths)
    return found.values(), torch.cat(rows, 1)[0]
