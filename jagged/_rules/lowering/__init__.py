"""Lower a call on any structure to one that its rule takes, or refuse it, so that no rule can mistake a structure."""

import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jagged._ops import rearrange
from jagged._rules.lowering import batch, nested, ragged
from jagged._rules.lowering.broadcasting import layout_at_rank
from jagged._rules.lowering.results import Dims, Run, each_result, standing_for_view
from jagged._tensor.autograd import unwrap
from jagged._tensor.dispatch import tensors_in
from jagged._tensor.inplace import mutate
from jagged._tensor.rule_table import Rule, name_of
from jagged._tensor.signatures import Call, dim_parameter, takes_dim
from jagged._tensor.tensor import JaggedTensor


class Takes(enum.Enum):
    """The structures that a rule handles itself."""

    SEQUENCES = enum.auto()  # one batch axis and one ragged axis
    RAGGED_AXES = enum.auto()  # one batch axis and any ragged axes
    ANY = enum.auto()  # also a batch that is split into groups, or merged with features


class Effect(enum.Enum):
    COMPUTES = enum.auto()
    SWEEPS = enum.auto()  # it reduces or scans one operand along `dim`, and keeps the other axes as they are
    MOVES = enum.auto()  # it only picks or joins entries, so along the batch it can move whole rows
    VIEWS = enum.auto()  # so too, and on a dense tensor it gives views


class Declaration(NamedTuple):
    """What the router must know of an operator. It treats all axes but those that it acts on as batch axes.

    Those are its last `acts_on` axes, or by default the ones that its `dim` argument names. With neither, nothing is
    assumed, and its operands are copied into sequences of the same shape if there are any.
    """

    takes: Takes = Takes.SEQUENCES
    acts_on: int | Callable[[Call], int] | None = None
    broadcasts: bool = False  # dense operands line up from the right; else only those of full rank beside a `dim` do
    effect: Effect = Effect.COMPUTES

    @property
    def moves(self) -> bool:
        return self.effect in (Effect.MOVES, Effect.VIEWS)


def lower(
    func: Any,
    run: Run,
    operands: Sequence[torch.Tensor],
    dims: Dims,
    how: Declaration = Declaration(),  # noqa: B008
) -> Any:
    """`run(operands, dims)`, for a `run` that takes only what `how` says. It acts along `dims`, or None for all."""
    if any(x._layout.groups or x._layout.merged for x in _jagged(operands)):
        return batch.lower(func, functools.partial(_on_one_batch_axis, func, run, how), run, operands, dims, how.moves)
    return _on_one_batch_axis(func, run, how, operands, dims)


def _on_one_batch_axis(func: Any, run: Run, how: Declaration, operands: Sequence[torch.Tensor], dims: Dims) -> Any:
    if any(len(x._layout.ragged) > 1 for x in _jagged(operands)):
        again = functools.partial(_on_one_batch_axis, func, run, how)
        if dims and (step := _nested_step(func, again, operands, dims, how)) is not None:
            return step()
        if how.takes is Takes.SEQUENCES:
            if not how.broadcasts and len(operands) > 1:
                ragged.require_no_broadcast(func, operands, dims)
            return ragged.lower(func, run, operands, dims, how.moves)
    return run(operands, dims)


def _nested_step(
    func: Any, run: Run, operands: Sequence[Any], dims: Sequence[int], how: Declaration
) -> Callable[[], Any] | None:
    """The call on rows of rows as one with a level less, unless it acts along no ragged axis or along all."""
    x = max(filter(nested.is_nested, operands), key=lambda x: len(x._layout.ragged), default=None)
    if x is None:
        return None
    op, rank = name_of(func), max(own.dim() for own in operands)
    layout = layout_at_rank(x, rank) if how.broadcasts else x._layout
    rows, level, *inner = (dim in dims for dim in layout.axes)
    if not (rows or level):
        if not how.broadcasts and len(operands) > 1:
            ragged.require_no_broadcast(func, operands, dims)
        is_along_ragged = any(set(layout_at_rank(own, rank).ragged_dims) & set(dims) for own in _jagged(operands))
        is_within = is_along_ragged or any(inner)
        return (lambda: nested.within_inner_rows(func, run, operands, dims, how.broadcasts)) if is_within else None
    if how.takes is not Takes.SEQUENCES:
        raise layout.refusal(op, "along the batch axis or an outer level")
    if not level or all(inner):
        return None
    if how.moves and len(dims) == 1 and "pad" not in op:  # a pad makes up entries
        count = 1 if op == "repeat_interleave" else len(operands)  # its counts may be jagged too
        return lambda: nested.moved_inner_rows(
            op, operands[:count], lambda tables: run([*tables, *operands[count:]], [1])
        )
    if op in nested.ACROSS_INNER_ROWS and len(operands) == 1:
        if rows:
            return lambda: nested.within_inner_rows(func, run, operands, dims, False)
        if len(layout.ragged) == 2:
            return lambda: nested.across_inner_rows(func, run, x, dims)
    return None


def lowered_call(how: Declaration, rule: Rule, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `rule` as if it took every structure."""
    if how.effect is Effect.SWEEPS and (swept := ragged.sweep(rule, func, args, kwargs)) is not None:
        return swept
    tensors = tensors_in((*args, *kwargs.values()))
    jagged, name = _jagged(tensors), name_of(func)
    for x in jagged:
        x._layout.require_current(x._values)
    has_one_batch_axis = not any(x._layout.groups or x._layout.merged for x in jagged)
    takes_them = how.takes is Takes.RAGGED_AXES and not (how.acts_on and any(map(nested.is_nested, jagged)))
    if has_one_batch_axis and (takes_them or all(x._layout.is_sequences for x in jagged)):
        return rule(func, *args, **kwargs)

    is_named = how.acts_on is None and takes_dim(name)
    rank = max(x.dim() for x in (tensors if how.broadcasts else jagged))
    is_edit = _is_edit(name, kwargs) and isinstance(args[0], JaggedTensor)

    def is_operand(x: torch.Tensor) -> bool:
        return isinstance(x, JaggedTensor) or (x.dim() > 0 and (how.broadcasts or (is_named and x.dim() == rank)))

    def run(operands: Sequence[torch.Tensor], dims: Dims) -> Any:
        """With dense operands, which are tables of row numbers on the host, it calls the dense operator."""
        is_dense, rest = not _jagged(operands), iter([operands[0].clone(), *operands[1:]] if is_edit else operands)
        new_args, new_kwargs = _mapped(
            args, kwargs, lambda x: next(rest) if is_operand(x) else x.cpu() if is_dense else x
        )
        if is_named and dims:
            new_args, new_kwargs = dim_parameter(func).replaced(new_args, new_kwargs, dims)
        return func(*new_args, **new_kwargs) if is_dense else rule(func, *new_args, **new_kwargs)

    operands = list(filter(is_operand, tensors))
    if is_named and not has_one_batch_axis and not how.broadcasts and any(x.dim() != rank for x in jagged):
        result = _on_copies(func, run, operands, how)  # such as counts or an index, which line up from the left
    elif is_named:
        result = lower(func, run, operands, dim_parameter(func).read(func, args, kwargs, rank) or None, how)
    elif how.acts_on is not None:
        count = how.acts_on if isinstance(how.acts_on, int) else how.acts_on(Call(func, args, kwargs))
        result = lower(func, run, operands, list(range(max(rank - count, 0), rank)), how)
    else:
        result = _on_copies(func, run, operands, how)
    if is_edit:
        return _copy_back(name, args[0], result)
    if how.effect is Effect.VIEWS:
        bases = itertools.cycle(operands)
        return each_result(result, lambda part: standing_for_view(next(bases), part))
    return result


def _jagged(tensors: Sequence[torch.Tensor]) -> list[JaggedTensor]:
    return [x for x in tensors if isinstance(x, JaggedTensor)]


def _is_edit(name: str, kwargs: dict[str, Any]) -> bool:
    is_dunder = name.endswith("__")
    return (
        (name.startswith("__i") and name != "__invert__")
        if is_dunder
        else name[-1] == "_" or kwargs.get("inplace", False)
    )


def _mapped(
    args: Sequence[Any], kwargs: dict[str, Any], change: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments with each tensor changed, in the order of `tensors_in`."""
    return list(_changed(args, change)), dict(zip(kwargs, _changed(kwargs.values(), change), strict=True))


def _changed(items: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[Any]:
    """Not a closure, which by calling itself would keep the operands alive until a garbage collection."""
    for item in items:
        if isinstance(item, (list, tuple)) and tensors_in(item):
            yield (list if isinstance(item, list) else tuple)(_changed(item, change))
        else:
            yield change(item) if isinstance(item, torch.Tensor) else item


def _on_copies(func: Any, run: Run, operands: Sequence[torch.Tensor], how: Declaration) -> Any:
    copies = [batch.with_one_batch_axis(func, x) if isinstance(x, JaggedTensor) else x for x in operands]
    for x in _jagged(copies):
        if how.takes is Takes.SEQUENCES and not x._layout.is_sequences:
            raise x._layout.refusal(name_of(func))
    result = run(copies, None)
    return next((x for x, copy in zip(operands, copies, strict=True) if result is copy), result)


def _copy_back(op: str, x: JaggedTensor, edited: JaggedTensor) -> JaggedTensor:
    if edited.dim() != x.dim() or any(
        edited.size(d) != x.size(d) for d in range(x.dim()) if d not in x._layout.ragged_dims
    ):
        raise ValueError(f"{op}: the result {list(edited.shape)} does not fit {list(x.shape)}")
    values = rearrange.converted(op, unwrap(edited), edited._layout, x._layout, x._values.shape)
    return mutate(x, lambda target: target.copy_(values), [values])
