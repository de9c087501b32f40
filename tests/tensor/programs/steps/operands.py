"""New tensors, and operands that fit a tensor."""

import contextlib

import torch

from tests.tensor.programs.model import Rows
from tests.tensor.programs.program import Skipped
from tests.tensor.programs.variable import Trait


def new_numbers(p, shape):
    return f"numbers({', '.join(map(str, [p.random.randrange(100), *shape]))}{', strided=True' * p.chance(0.25)})"


def new_dense(p, shape):
    return p.leaf(new_numbers(p, shape), torch.clone)


def new_rows(p, lengths, features, axes=(0, 1), slack=None):
    slack = p.random.choice([0, 0, 0, 2]) if slack is None else slack
    values = new_numbers(p, [sum(lengths), *features])
    rest = f"{lengths}{f', {max(lengths, default=0) + slack}' * bool(slack)}"
    if p.chance(0.5):
        x = p.leaf(f"jagged.from_lengths({values}, {rest})", lambda real: Rows.of(real.values(), lengths))
    else:
        flat = p.leaf(values, lambda real: Rows.of(real, lengths).flat().copy())
        source = f"jagged.from_lengths({flat}, {rest})"
        x = p.let(source, lambda: flat.model.unflat((0, 1)), view_of=flat, traits=Trait.ALIAS)
    return x if axes == (0, 1) else p.let(f"{x}.movedim((0, 1), {axes})", view_of=x, axes=axes)


def has_rows_of(model, other):
    return other.is_jagged and other.axes == model.axes and all(
        other.model.lengths(which) == model.lengths(which) for which in range(1, len(model.axes))
    )  # fmt: skip


def operand_for(p, model, shape):
    """A live or a new tensor that broadcasts to `shape`, with the rows of `model` if it is jagged."""
    axes = model.axes if isinstance(model, Rows) else ()
    features = [axis for axis in range(len(shape)) if axis not in axes]

    def fits(x):
        if x.is_jagged:
            same = len(axes) > 1 and x.rank == len(shape) and has_rows_of(model, x)
            return same and all(x.shape[axis] in (1, shape[axis]) for axis in features)
        sizes = zip(x.shape[::-1], shape[::-1], strict=False)
        return x.is_dense and x.rank <= len(shape) and all(own in (1, size) for own, size in sizes)

    if p.chance(0.6):
        with contextlib.suppress(Skipped):
            return p.pick(fits)
    sizes = [1 if p.chance(0.3) else size for size in shape]
    if len(axes) == 2 and p.chance(0.5):
        return new_rows(p, model.lengths(), [sizes[axis] for axis in features], axes)
    for axis in axes[1:]:
        sizes[axis] += p.chance(0.3) and sizes[axis] != 1 and shape[axis] > 0
    return new_dense(p, sizes[p.random.choice([0, 0, p.random.randint(0, len(sizes))]) :])


def source_for(p, target, model, shape):
    """The operand of an edit. Torch leaves the result undefined if it overlaps the target."""
    other = operand_for(p, model, shape)
    return p.let(f"{other}.clone()") if other.memory is target.memory else other
