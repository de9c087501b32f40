"""Steps that view features, move axes, or cross to the values and back."""

import itertools
import math

from jagged._tensor.flattened import FlattenedTensor
from tests.tensor.programs.model import ALL, without
from tests.tensor.programs.program import shares_memory
from tests.tensor.programs.steps._common import MAX_RANK, can_grow, has_features, require, shifted, spelled, step
from tests.tensor.programs.variable import Trait


@step(4)
def transpose(p):
    x = p.pick()
    if p.chance(0.5):
        order = p.random.sample(range(x.rank), x.rank)
        source = f"{x}.permute({[spelled(p, axis, x.rank) for axis in order]})"
    else:
        order, (first, second) = list(range(x.rank)), p.random.choices(range(x.rank), k=2)
        order[first], order[second] = second, first
        source = f"{x}.transpose({first}, {spelled(p, second, x.rank)})"
    p.let(source, view_of=x, axes=map(order.index, x.axes))


@step(1)
def unsqueeze(p):
    x = p.pick(can_grow)
    place = p.random.randint(0, x.rank)
    source = p.random.choice([f"{x}.unsqueeze({spelled(p, place, x.rank + 1)})", f"{x}[{':, ' * place}None]"])
    p.let(source, view_of=x, axes=shifted(x.axes, place))


def unit_features(x):
    return [axis for axis in x.features if x.shape[axis] == 1] if x.is_jagged else []


@step(1)
def squeeze(p):
    x = p.pick(unit_features)
    axis = p.random.choice(unit_features(x))
    p.let(f"{x}.squeeze({spelled(p, axis, x.rank)})", view_of=x, axes=without(x.axes, [axis]))


@step(1)
def expand(p):
    x = p.pick(can_grow)
    sizes = [p.random.choice([2, -1]) if axis in unit_features(x) else -1 for axis in range(x.rank)]
    leading = [2] * (2 not in sizes and p.chance(0.7))
    traits = Trait.EXPANDED if 2 in (*leading, *sizes) else Trait.NONE
    p.let(f"{x}.expand({leading + sizes})", view_of=x, traits=traits, axes=shifted(x.axes, 0, len(leading)))


def factors(p, size):
    first = p.random.choice([factor for factor in range(1, size + 1) if size % factor == 0])
    return [first, size // first]


@step(1)
def unflatten(p):
    x = p.pick(lambda x: can_grow(x) and has_features(x))
    axis = p.random.choice(x.features)
    source = f"{x}.unflatten({spelled(p, axis, x.rank)}, {factors(p, x.shape[axis])})"
    p.let(source, view_of=x, axes=shifted(x.axes, axis))


def neighbours(x):
    return [axis for axis in x.features if axis + 1 in x.features] if x.is_jagged else []


def _reshape(p, x, source, shape, axes):
    def reshaped(row):
        sizes = list(shape)
        for old, new in zip(x.axes, axes, strict=True):
            sizes[new] = row.size(old)
        return row.view(sizes) if shares_memory(p.result, x.real) else row.reshape(sizes)

    p.let(source, lambda: x.model.map(reshaped, axes=axes), view_of=x, may_copy=True)


@step(1)
def flatten(p):
    x = p.pick(neighbours)
    axis = p.random.choice(neighbours(x))
    shape = [*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]]
    _reshape(p, x, f"{x}.flatten({axis}, {axis + 1})", shape, without(x.axes, [axis]))


@step(3)
def view(p):
    """Regroup the features between the batch and ragged axes. Beside one of size 1, none of size 1 comes or goes."""
    x = p.pick(can_grow)
    shape, places = [], {}
    is_doubtful = any(x.shape[axis] == 1 for axis in x.axes)
    for start, stop in itertools.pairwise([-1, *sorted(x.axes), x.rank]):
        group = x.shape[start + 1 : stop]
        regrouped = p.random.choice([[math.prod(group)], factors(p, math.prod(group))])
        is_clear = not is_doubtful or 1 not in group + regrouped
        shape += regrouped if group and is_clear else group
        places[stop] = len(shape)
        shape += x.shape[stop : stop + 1]
    require(len(shape) <= MAX_RANK)
    source = f"{x}.{p.random.choice(['view', 'reshape'])}({shape})"
    _reshape(p, x, source, shape, [places[axis] for axis in x.axes])


@step(2)
def piece(p):
    x = p.pick(has_features)
    axis = p.random.choice(x.features)
    how = p.random.choice(["chunk(2, ", "split(1, ", "split(2, ", "unbind("])
    source = f"{x}.{how}{spelled(p, axis, x.rank)})[{p.random.choice([0, -1])}]"
    p.let(source, view_of=x, traits=Trait.ALIAS, axes=without(x.axes, [axis] * (how == "unbind(")))


@step(1)
def split_rows(p):
    x = p.pick(lambda x: x.has_one_ragged_axis and x.model.rows)
    size, place = p.random.randint(1, 2), p.random.choice([0, -1])
    start = range(0, len(x.model.rows), size)[place]
    entries = [slice(start, start + size) if axis == x.axes[0] else ALL for axis in range(x.rank)]
    p.let(f"{x}.split({size}, {x.axes[0]})[{place}]", lambda: x.model.index(entries), view_of=x, traits=Trait.ALIAS)


@step(2)
def values(p):
    x = p.pick(lambda x: x.has_one_ragged_axis)
    features = [x.shape[axis] for axis in x.features]
    flattenings = [f"view({[-1, *features]})", f"reshape({[-1, *features]})", "flatten(0, 1)"] * (
        sorted(x.axes) == [0, 1]
    )
    p.let(f"{x}.{p.random.choice(['values()', *flattenings])}", x.model.flat, view_of=x, traits=Trait.ALIAS)


@step(1)
def unfold_values(p):
    """Flattened values, and what is computed from them, can be viewed as rows again."""
    flat = p.pick(lambda x: isinstance(x.real, FlattenedTensor) and x.is_flat)
    layout = flat.real._layout
    shape = layout.arrange(layout.rows, layout.max_len, flat.shape[1:])
    p.let(f"{flat}.view({shape})", lambda: flat.model.unflat(layout.axes), view_of=flat, traits=Trait.ALIAS)


@step(1)
def lengthen(p):
    """Merge the first feature axis into the ragged one."""
    x = p.pick(lambda x: x.axes == (0, 1) and x.rank > 2 and x.shape[2] > 1)

    def merged(row):
        return (
            row.view(1, row.size(1) * row.size(2), *row.shape[3:])
            if shares_memory(p.result, x.real)
            else row.flatten(1, 2)
        )

    p.let(f"{x}.flatten(1, 2)", lambda: x.model.map(merged), view_of=x, traits=Trait.ALIAS, may_copy=True)


@step(1)
def part_of_features(p):
    x = p.pick(has_features)
    axis, others = p.random.choice(x.features), neighbours(x)
    if x.has_one_ragged_axis and others and p.chance(0.4):
        dims = [others[0], others[0] + 1]
        source = f"{x}.diagonal(0, {dims[0]}, {dims[1]})"
        p.let(source, view_of=x, traits=Trait.ALIAS, axes=without(x.axes, dims))
    elif p.chance(0.5):
        p.let(f"{x}.select({axis}, -1)", view_of=x, axes=without(x.axes, [axis]))
    else:
        p.let(f"{x}.narrow({axis}, -1, 1)", view_of=x)


@step(2)
def with_values(p):
    flat = p.pick(lambda x: x.is_flat)
    x = p.pick(lambda x: x.has_one_ragged_axis and x.model.lengths() == flat.model.lengths())
    axes = x.axes if x.rank == flat.rank + 1 else (0, 1)
    source = f"{x}.with_values({flat})"
    p.let(source, lambda: flat.model.unflat(axes), view_of=flat, traits=Trait.ALIAS)


@step(2)
def detach(p):
    x = p.pick(lambda x: True)
    p.let(f"{x}.detach()", x.model.detach, view_of=x)
