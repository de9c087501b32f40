"""Random programs that compute with sizes, make tables of them and fill buffers agree with each row alone, or raise."""

import collections
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jagged import JaggedTensor
from jagged.testing import assert_rowwise
from tests.sizes.cases import function_of, operands

# In each form a kind stands for an earlier value of it. `x` is `[B, T, D]` throughout, a table `[T, D]`, a mask
# `[T, T]`, what is pooled `[B, D]` and a vector `[D]`. A size is at least 0.
FORMS = {
    "size": "{size} + 1 | {size} // 2 | -{size} % 3 | ({size} + T) // 2 | math.ceil({size} / 3) | abs({size} - 2)"
    " | {table}.size(0) | {x}.size(1) | z.size(1) | {x}[:, 1:].size(1)",
    "number": "{size} | 1 / ({size} + 1) | ({size} + 1) ** -0.5 | {number} * 0.5 | {number} - {size} | {table}.numel()",
    "table": "table[1 : T + 1] | table[{size} :][:T] | torch.arange(T)[:, None] * v | {table}.sin() | {table} * {table}"
    " | torch.linspace(-1, 1, T)[:, None] + v | {table}.cumsum(0) | {table}.flip(0) | {table}.softmax(0)"
    " | {table}.softmax(1) | {table} * {number} | {table} + {vector} | {mask} @ {table} | {table}.T.contiguous().T"
    " | {table}.roll(1, 0) | {table}.view(T, 2, 2).flip(1).reshape(T, D) | torch.cat([v[None], {table}])[:T]"
    " | torch.cat([{table}, v[None]])[1:] | assigned({table}, slice({size}, None), 0.5) | {table}.clone().mul_(2)"
    " | assigned({table}, (slice(None), 0), 1.0) | assigned({table}, slice(None, -1), 0.0) | {table}.sort(0).values",
    "mask": "torch.ones(T, T).tril().double() | square[:T, :T] | {mask}.T | {mask}.triu(1) | {mask}.softmax(-1)"
    " | {table} @ {table}.T | {mask}.flip(-1) | {mask} * {mask}",
    "vector": "v * {number} | {table}.sum(0) | {table}[:2].sum(0) | {table}[-1:].sum(0) | {vector}.cos()",
    "pooled": "{x}.sum(1) | {pooled} * {number} | {pooled} + {vector} | {pooled}.tanh() | {x}[:, : {size}].sum(1)"
    " | {x}[:, {size} :].sum(1) | F.pad({x}, (0, 0, {size}, 0), value=1.0).sum(1)"
    " | torch.ones(B, {size}, D).sum(1) + {pooled}",
    "x": "{x} + {table} | {x} * {number} | {x} - {vector} | {x} * {pooled}[:, None] | {pooled}[:, None] + {table}"
    " | {mask} @ {x} | {table}.expand(B, T, D) * {x} | {pooled}[:, None].expand(-1, T, -1) + y | {x}.roll({size}, 1)"
    " | torch.cat([{x}, z], 1)[:, :T] | torch.cat([z, {x}], 1)[:, z.size(1) :] | ({x} @ y.mT * {mask}) @ y"
    " | assigned({x}, (slice(None), slice({size}, None)), 0.0) | assigned(x.new_zeros(B, T, D), (..., 1), {x}[..., 0])"
    " | x.new_ones(B * T, D).mul_({x}.reshape(-1, D)).view(B, T, D) | assigned(x.new_ones(x.shape), ..., {table})"
    " | sdpa(heads({x}), heads(y), heads(x), {mask}).transpose(1, 2).reshape(B, T, D)",
}
FORMS = {kind: forms.split(" | ") for kind, forms in FORMS.items()}
FIRST = {"size": "T", "number": "T", "table": "table[:T]", "mask": "square[:T, :T]", "vector": "v", "x": "x"}


def program(seed, steps=8):
    """One expression, which names each step."""
    draw, names = random.Random(seed), collections.defaultdict(list)
    lines = [f"({kind}0 := {source})" for kind, source in (FIRST | {"pooled": "x.sum(1)"}).items()]
    for kind in FORMS:
        names[kind].append(f"{kind}0")
    for step, kind in enumerate([*draw.choices([*FORMS, "table", "x"], k=steps), "x"], 1):
        latest = {kind: own[-1] if draw.random() < 0.8 else draw.choice(own) for kind, own in names.items()}
        lines.append(f"({kind}{step} := {draw.choice(FORMS[kind]).format(**latest)})")
        names[kind].append(f"{kind}{step}")
    return "[{}, y + {x} + {table} * {vector} + {pooled}[:, None]][-1]".format(
        ", ".join(lines), **{k: v[-1] for k, v in names.items()}
    )


def check(seed, lengths, compiled=False):
    run, given = function_of(program(seed)), operands(lengths)
    batched = torch.compile(run, backend="eager") if compiled else run
    assert_rowwise(
        lambda x, *others: (batched if isinstance(x, JaggedTensor) else run)(x, *others),
        *given,
        per_row=[given[4]],
        tolerance=1e-5,
    )


@settings(max_examples=settings().max_examples * 2)
@given(st.integers(0, 10**6), st.lists(st.integers(0, 5), min_size=1, max_size=4))
def test_programs(seed, lengths):
    check(seed, lengths)


@pytest.mark.parametrize("seed", range(settings().max_examples // 5))
def test_programs_that_are_compiled(seed):
    torch.compiler.reset()
    check(seed, [3, 5, 2], compiled=True)
