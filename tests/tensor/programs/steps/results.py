"""Steps whose result has memory of its own."""

import torch

from tests.tensor.programs.model import without
from tests.tensor.programs.steps._common import can_grow, require, shifted, spelled, step
from tests.tensor.programs.steps.operands import has_rows_of, new_dense, new_rows, operand_for


@step(5)
def pointwise(p):
    x = p.pick(lambda x: True)
    calls = ["{} + 1", "{} * 2", "-{}", "{}.sin()", "{}.tanh()", "{}.clone()", "Doubled.apply({})"]
    p.let(p.random.choice([*calls, "{}.float().double()"]).format(x))


@step(1)
def save_in_a_function(p):
    x = p.pick()
    p.let(f"Squared.apply({x})")


@step(1)
def linear(p):
    x = p.pick(lambda x: x.is_jagged and x.rank - 1 in x.features)
    weight = new_dense(p, [2, x.shape[-1]])
    source = f"torch.nn.functional.linear({x}, {weight})"
    p.let(source, lambda: x.model.map(lambda row: torch.nn.functional.linear(row, weight.model)))


@step(1)
def pad(p):
    x = p.pick(lambda x: x.has_one_ragged_axis)
    batch, ragged = x.axes

    def padded(row):
        sizes = [x.shape[ragged] - size if axis == ragged else size for axis, size in enumerate(row.shape)]
        return torch.cat([row, row.new_zeros(sizes)], ragged)

    p.let(f"{x}.to_dense()", lambda: x.model.map(padded, axes=[batch]))


@step(1)
def rearrange(p):
    x = p.pick(lambda x: x.has_one_ragged_axis and can_grow(x))
    batch, ragged = x.axes
    if p.chance(0.3):
        p.let(f"{x}.flip({batch})", lambda: x.model.with_parts([*x.model.rows[::-1], x.model.parts[-1]]))
    else:
        p.let(f"{x}.{p.random.choice(['roll(1, {})', 'diff(1, {})', 'repeat_interleave(2, {})']).format(ragged)}")


@step(1)
def contiguous(p):
    x = p.pick()
    p.let(f"{x}.contiguous()")


@step(3)
def arithmetic(p):
    x = p.pick()
    operands = p.random.sample([x, operand_for(p, x.model, x.shape)], 2)
    p.let(p.random.choice(["{} + {}", "{} - {}", "{} * {}", "torch.add({}, {}, alpha=2)"]).format(*operands))


@step(1)
def outer(p):
    """Make two ragged axes."""
    x = p.pick(lambda x: x.has_one_ragged_axis and can_grow(x))
    ragged = x.axes[1]
    left, right = f"{x}.unsqueeze({ragged + 1})", f"{x}.unsqueeze({ragged})"
    if p.chance(0.5):
        lengths = [p.random.randint(0, 3) for _ in x.model.rows]
        right = f"{new_rows(p, lengths, [x.shape[axis] for axis in x.features], x.axes)}.unsqueeze({ragged})"
    p.let(f"{left} {p.random.choice('-*')} {right}", axes=(*shifted(x.axes[:1], ragged), ragged, ragged + 1))


@step(3)
def cat(p):
    x = p.pick(can_grow)
    axis = p.random.choice(range(x.rank) if x.has_one_ragged_axis else x.features or [None])
    require(axis is not None)
    kept = [other for other in x.features if other != axis]

    def fits(y):
        if not (y.is_jagged and y.axes == x.axes and y.rank == x.rank and can_grow(y)):
            return False
        rows_fit = len(y.model.rows) == len(x.model.rows) if axis in x.axes else has_rows_of(x.model, y)
        return (axis == x.axes[0] or rows_fit) and all(y.shape[other] == x.shape[other] for other in kept)

    parts = [x, *(p.pick(fits) for _ in range(p.random.randint(0, 2)))]
    if axis == x.axes[1] and p.chance(0.3):
        parts.append(new_dense(p, [2 if other == axis else size for other, size in enumerate(x.shape)]))
    p.random.shuffle(parts)
    source = f"torch.cat([{', '.join(map(str, parts))}], {spelled(p, axis, x.rank)})"
    if axis != x.axes[0]:
        p.let(source, cut=False)
    else:
        rows = [row for part in parts for row in part.model.rows]
        p.let(source, lambda: x.model.with_parts([*rows, sum(part.model.parts[-1] for part in parts)]))


@step(1)
def stack(p):
    x = p.pick(can_grow)
    y = p.pick(lambda y: y.shape == x.shape and has_rows_of(x.model, y))
    place = p.random.randint(0, x.rank)
    p.let(f"torch.stack([{x}, {y}], {place})", axes=shifted(x.axes, place))


@step(3)
def reduce(p):
    x = p.pick()
    batch, *ragged = x.axes
    name, keepdim = p.random.choice(["sum", "sum", "mean", "amax", "logsumexp"]), p.chance(0.6)
    dims = p.random.sample([*ragged, *x.features], min(p.random.choice([1, 1, 2]), x.rank - 1))
    if x.has_one_ragged_axis and sum(x.model.lengths()) and p.chance(0.15):
        dims = list({*dims, *x.axes})
    lacks_values = name != "sum" and any(0 in (x.model.lengths(x.axes.index(a)) or [0]) for a in ragged if a in dims)

    def reduced(row):
        return getattr(row, name if all(row.size(dim) for dim in dims) else "sum")(dims, keepdim)

    def model():
        if batch in dims:
            return reduced(torch.cat(x.model.parts, ragged[0]))
        left = [axis for axis in x.axes if axis not in dims]
        return x.model.map(reduced, axes=left if keepdim else without(left, dims))

    p.let(f"{x}.{name}({dims}, {keepdim}){'.nan_to_num(0, 0, 0)' * lacks_values}", model)


@step(3)
def along_an_axis(p):
    x = p.pick()
    axis = spelled(p, p.random.choice([*x.axes[1:], *x.features]), x.rank)
    p.let(f"{x}.{p.random.choice(['softmax', 'log_softmax', 'cumsum', 'cumsum', 'flip', 'logcumsumexp'])}({axis})")
