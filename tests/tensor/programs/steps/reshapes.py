"""Steps that merge the batch with features, split it into groups, or split the ragged axis into patches.

The model has one batch axis, so a line that splits or merges the batch also undoes that.
"""

from tests.tensor.programs.model import ALL
from tests.tensor.programs.steps._common import can_grow, require, step
from tests.tensor.programs.steps.views import factors
from tests.tensor.programs.variable import Trait


def _has_rows(x):
    return can_grow(x) and x.has_one_ragged_axis and bool(x.model.rows)


def _regrouped(p, x):
    """Source for a view of `x` with another batch, for what undoes it, and the place of its ragged axis."""
    batch, ragged = x.axes
    beside = [axis for axis in x.features if abs(axis - batch) == 1]
    if beside and p.chance(0.6):
        first = min(batch, p.random.choice(beside))
        back = f"unflatten({first}, {x.shape[first : first + 2]})"
        require(x.real._values.is_contiguous() and 1 not in x.shape[first : first + 2])
        return f"{x}.flatten({first}, {first + 1})", back, ragged - (ragged > first)
    there, swap = f"{x}.unflatten({batch}, {factors(p, x.shape[batch])})", f"transpose({batch}, {batch + 1})"
    return f"{there}.{swap}", f"{swap}.flatten({batch}, {batch + 1})", ragged + (ragged > batch)


@step(2)
def through_another_batch(p):
    x = p.pick(_has_rows)
    there, back, ragged = _regrouped(p, x)
    if p.chance(0.5):
        p.let(f"{there}.{back}", lambda: x.model.map(lambda row: row[...]), view_of=x, traits=Trait.ALIAS)
    else:
        p.let(f"({there}.cumsum({ragged}).{back} * 2)", lambda: x.model.map(lambda row: row.cumsum(x.axes[1]) * 2))


@step(1)
def edit_through_another_batch(p):
    x = p.pick(lambda x: _has_rows(x) and x.is_editable)
    p.edit(x, f"{_regrouped(p, x)[0]}.mul_(2)", lambda: x.model.map(lambda row: row.mul_(2)), Trait.ALIAS)


@step(1)
def pick_from_groups(p):
    x = p.pick(_has_rows)
    batch, (groups, size) = x.axes[0], factors(p, x.shape[x.axes[0]])
    row = p.random.randrange(size)
    entries = [list(range(row, groups * size, size)) if axis == batch else ALL for axis in range(x.rank)]
    source = f"({x}.unflatten({batch}, {[groups, size]}).select({batch + 1}, {row}) * 1)"
    p.let(source, lambda: x.model.index(entries))


@step(2)
def patches(p):
    def sizes(x):
        return [size for size in (1, 2, 3) if not any(length % size for length in (*x.model.lengths(), x.shape[1]))]

    x = p.pick(lambda x: _has_rows(x) and x.axes == (0, 1) and x.real._values.is_contiguous() and x.shape[1])
    size = sizes(x)[-1]

    def split(row):
        return row.view(1, row.size(1) // size, size, *row.shape[2:])

    p.let(f"{x}.unflatten(1, (-1, {size}))", lambda: x.model.map(split), view_of=x, traits=Trait.ALIAS)
