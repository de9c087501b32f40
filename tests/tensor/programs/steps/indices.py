"""Steps that read or assign through an index."""

import torch

from tests.oracle import DEVICE
from tests.tensor.programs.model import ALL, Rows
from tests.tensor.programs.steps._common import require, step
from tests.tensor.programs.steps.operands import source_for
from tests.tensor.programs.variable import Trait


def _slice(p, size):
    bounds = [None, None, 1, -1, 2, -2, size]
    return slice(p.random.choice(bounds), p.random.choice(bounds), p.random.choice([None, None, None, 2]))


def _index(p, x, repeats):
    """An entry for each axis."""
    entries = [ALL] * x.rank
    for axis in p.random.sample(range(x.rank), p.random.choice([1, 1, 2])):
        size = x.shape[axis]
        if axis in x.axes[1:]:
            size = min(x.model.lengths(x.axes.index(axis)), default=0)
        if size and p.chance(0.3):
            entries[axis] = p.random.randrange(-size, size)
        elif axis == x.axes[0] and size and p.chance(0.3):
            entries[axis] = (p.random.choices if repeats else p.random.sample)(range(size), k=p.random.randint(1, size))
        else:
            entries[axis] = _slice(p, x.shape[axis])
            require(axis in x.axes or range(size)[entries[axis]])
    return entries


def _indexed(x, entries):
    def text(entry):
        if not isinstance(entry, slice):
            return str(entry)
        return ":".join("" if bound is None else str(bound) for bound in (entry.start, entry.stop, entry.step))

    return f"{x}[{', '.join(text(entry).removesuffix(':') for entry in entries)}]"


def _traits_of_rows(p, x, rows):
    """One row is a view through the values. So are consecutive ones, unless autograd could follow their edits."""
    if not isinstance(rows, slice):
        return Trait.ALIAS if isinstance(rows, int) else Trait.NONE
    size = x.shape[x.axes[0]]
    is_whole = all(range(count)[rows] == range(count) for count in (size, size or 1))
    is_linked = x.real.requires_grad and not (p.mode or x.memory.is_leaf or x.traits & Trait.UNRECORDED)
    return Trait.NONE if is_whole or rows.step or is_linked else Trait.ALIAS


@step(8)
def index(p):
    x = p.pick()
    entries = _index(p, x, repeats=True)
    rows, *positions = (entries[axis] for axis in x.axes)
    is_copy = isinstance(rows, list) or (not isinstance(rows, int) and int in map(type, positions))
    traits = _traits_of_rows(p, x, rows)
    if len(positions) == 2 and not isinstance(rows, int) and any(entries[axis] is not ALL for axis in x.axes):
        traits = Trait.SNAPSHOT
    y = p.let(_indexed(x, entries), lambda: x.model.index(entries), view_of=None if is_copy else x, traits=traits)
    if is_copy and (len(positions) == 2 or not isinstance(rows, list)):
        y.traits |= Trait.SNAPSHOT
    if is_copy and not isinstance(rows, list):
        x.memory.columns.append((y, lambda: x.model.index(entries)))
        x.memory.has_plain_copy = True


@step(3)
def shorten(p):
    """The commonest linked copy."""
    x = p.pick(lambda x: x.has_one_ragged_axis)
    entry = p.random.choice([slice(1, None), slice(-1), slice(2), slice(None, None, 2)])
    entries = [entry if axis == x.axes[1] else ALL for axis in range(x.rank)]
    p.let(_indexed(x, entries), lambda: x.model.index(entries), view_of=x)


@step(1)
def split_each_row(p):
    x = p.pick(lambda x: x.has_one_ragged_axis)
    p.let(f"{x}.tensor_split(2, {x.axes[1]})[{p.random.randrange(2)}]", view_of=x)


@step(1)
def mask(p):
    x = p.pick(lambda x: x.has_one_ragged_axis and x.is_editable)
    if x.axes[0] == 0 and p.chance(0.3):
        p.let(f"{x}[{x} > 0.1]", lambda: torch.cat([row[row > 0.1] for row in x.model.parts]))
    else:
        source = p.random.choice(["{0}[{0} > 0.1] = -1", "{0}[{0} > 0.1] *= -1", "{0}.masked_fill_({0} > 0.1, -1)"])
        edit = (
            (lambda row: row.mul_(1 - 2 * (row > 0.1)))
            if "*=" in source
            else lambda row: row.masked_fill_(row > 0.1, -1)
        )
        p.edit(x, source.format(x), lambda: x.model.map(edit))


@step(4)
def assign(p):
    x = p.pick(lambda x: x.is_jagged and x.is_editable)
    entries = _index(p, x, repeats=False)
    require(x.has_one_ragged_axis or all(entries[axis] is ALL for axis in x.axes))
    with torch.no_grad():
        part = x.model.detach().index(entries)
    shape = [
        len(range(size)[entry]) if isinstance(entry, slice) else len(entry)
        for size, entry in zip(x.shape, entries, strict=True)
        if not isinstance(entry, int)
    ]
    if isinstance(part, Rows):
        for axis in part.axes[1:]:
            shape[axis] = max(x.shape)
    else:
        shape = list(part.shape)
    value = 0.5 if p.chance(0.3) else source_for(p, x, part, shape)
    operator, method = p.random.choice([("=", "copy_"), ("=", "copy_"), ("+=", "add_"), ("*=", "mul_")])

    def model():
        x.model.map(lambda row: row.mul_(1))  # an edit of no rows is an edit too
        target, edit = x.model.index(entries), getattr(torch.Tensor, method)
        other = torch.tensor(value, device=DEVICE) if isinstance(value, float) else value.model
        return target.map(edit, other) if isinstance(target, Rows) else edit(target, other)

    through = Trait.NONE if operator == "=" else _traits_of_rows(p, x, entries[x.axes[0]])
    # A row or a column that was taken from a slice counts as alive for as long as the slice is.
    x.memory.has_plain_copy |= bool(operator != "=" and x.traits & Trait.LINKED)
    p.edit(x, f"{_indexed(x, entries)} {operator} {value}", model, through)
