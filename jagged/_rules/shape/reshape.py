"""`view`, `reshape` and their kin. Each finds what the new shape does to the batch and ragged axes, and does that."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._base.checks import one_list, positive_dim
from jagged._ops import rearrange
from jagged._rules.registry import ANY, DISPATCH, FUNCTION, SOUND, implements
from jagged._rules.shape.reshape_plan import Marks, Plan, regroup, regroup_batch, regroup_features
from jagged._rules.shape.reshape_ragged import changed, merge_ragged, plan_change, recut
from jagged._rules.shape.views import feature_dim
from jagged._structure import levels, nesting
from jagged._structure.factors import BATCH, Factor, factors_of, regrouped, with_factors
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._structure.offsets_cache import host_copy, is_readable
from jagged._structure.size import Bound, contiguous_strides, ragged_places, resolve_sizes
from jagged._tensor import dispatch
from jagged._tensor.autograd import is_recorded, unwrap
from jagged._tensor.flattened import flatten_rows
from jagged._tensor.rule_table import Rule, name_of, unsupported
from jagged._tensor.sizes import BatchSize, RaggedSize, plain_size, resolve
from jagged._tensor.tensor import JaggedTensor, wrap, wrap_alias
from jagged._tensor.views import aliases_of, direct_view, read_only, view_of, viewable_values


def _has_unit_axis(x: JaggedTensor) -> bool:
    """Whether the batch or a ragged axis has size 1, and so could be mistaken for a neighbour."""
    return any(x.size(axis) == 1 for axis in x._layout.axes)


def _reshape_in_front(x: JaggedTensor, axes: Sequence[int], features: Sequence[int], copy: bool) -> torch.Tensor:
    """Reshape with the batch and ragged axes in front, where neither it nor its derivative can mistake them."""
    front = tuple(range(len(axes)))
    moved = x.movedim(x._layout.axes, front)
    shape = *moved.shape[: len(axes)], *features
    return (moved.reshape(shape) if copy else moved.view(shape)).movedim(front, tuple(axes))


def _cannot_reshape(func: Any, x: JaggedTensor, shape: Sequence[int]) -> Exception:
    if resolve_sizes(shape, x.numel()) is None:
        return ValueError(f"{name_of(func)}: shape {list(shape)} is invalid for a tensor of shape {list(x.shape)}")
    case = f"from {list(x.shape)} to {list(shape)}, which mixes the batch or ragged axis with others"
    advice = "To move an axis, use transpose. Regroup one axis at a time, and give a ragged one as -1."
    return unsupported(func, case, advice) if x._layout.is_sequences else x._layout.refusal(name_of(func), case, advice)


@implements("view _unsafe_view _reshape_alias", route=DISPATCH, derivative=SOUND, takes=ANY)
def view(func: Any, x: JaggedTensor, shape: Any, strides: Any = None) -> torch.Tensor:
    if isinstance(shape, torch.dtype):
        if shape.itemsize != x.itemsize:
            feature_dim(func, x, -1)
        return view_of(x, x._values.view(shape))
    if (plan := regroup_features(x._layout, x.shape, shape)) is not None:
        values = x._values.view(x._values.size(0), *plan[1])
    elif (plan := regroup_batch(x._layout, x._values.shape[1:], shape)) is not None:
        values = x._values.reshape(x._values.size(0), *plan[1])  # a merged axis has no stride that torch could go by
    else:  # no flattening here: a composite operator that asks for it goes on to count with the padded sizes
        raise _cannot_reshape(func, x, shape)
    return view_of(x, values, plan[0], contiguous_strides(plan[0].shape(plan[1])) if x.is_contiguous() else None)


def _view_directly(x: JaggedTensor, plan: Plan, shape: Sequence[int]) -> JaggedTensor | None:
    if (values := viewable_values(x)) is None:
        return None
    try:
        return direct_view(values.view(values.size(0), *plan[1]), plan[0], x, torch.Tensor.view, *shape)
    except RuntimeError:  # the strides allow no view, or there are no elements to infer a size from
        return None


def _with_features(x: JaggedTensor, plan: Plan, copy: bool) -> torch.Tensor:
    """Carry out a plan of `regroup_features`."""
    layout, features = plan
    shape = layout.shape(features)
    if (direct := _view_directly(x, plan, shape)) is not None and not _is_doubtful(x, layout):
        return direct
    if _is_doubtful(x, layout) or (_has_unit_axis(x) and (x._layout.axes, layout.axes) != (STANDARD_AXES,) * 2):
        return _reshape_in_front(x, layout.axes, features, copy)
    return x.reshape(shape) if copy else x.view(shape)


def _is_doubtful(x: JaggedTensor, layout: Layout) -> bool:
    """Whether torch, which repeats a view by its sizes after an edit, might put an axis of size 1 elsewhere."""
    return is_recorded(x) and (x._layout.axes, layout.axes) != (STANDARD_AXES,) * 2 and _has_unit_axis(x)


def _with_batch(x: JaggedTensor, plan: Plan, copy: bool) -> torch.Tensor:
    """Carry out any plan. The values keep their order."""
    layout, features = plan
    shape, count = layout.shape(features), x._values.size(0)
    # Torch goes by the sizes alone, when it repeats a view after an edit and when it undoes one for a gradient.
    is_plain = _finds(x._layout, x._values.shape[1:], shape, plan) and _finds(
        layout, features, x.shape, (x._layout, x._values.shape[1:])
    )
    if is_plain and (direct := _view_directly(x, plan, shape)) is not None:
        return direct
    values = unwrap(x).reshape(count, *features)
    if is_plain and torch_private.share_storage(values, x._values):
        return torch.ops.aten.view.default(x, shape)  # type: ignore[no-any-return]
    return _derived(x, values, layout, copy)


def _finds(layout: Layout, features: Sequence[int], shape: Sequence[int], plan: Plan) -> bool:
    """Whether the sizes alone lead to this plan."""
    found, wanted = regroup(layout, features, shape), plan[0]
    return (
        found is not None
        and (found[0].axes, found[0].groups, found[0].merged) == (wanted.axes, wanted.groups, wanted.merged)
        and list(found[1]) == list(plan[1])
    )


def _derived(x: JaggedTensor, values: torch.Tensor, layout: Layout, copy: bool) -> JaggedTensor:
    """Reshaped values of `x`, which torch cannot take again after an edit."""
    if torch_private.share_storage(values, x._values):
        return aliases_of(x, [values.view_as(values)], layout)[0]
    result = wrap(values, layout)
    return result if copy and not x.is_contiguous() else read_only(result, x, "it is a copy that stands for a reshape")


def _flattened(x: JaggedTensor, shape: Sequence[int], marks: Marks, copy: bool) -> torch.Tensor | None:
    """The real values of sequences, if `shape` merges the batch and ragged axes into its first."""
    layout, (total, *features) = x._layout, x._values.shape
    if not shape or marks not in ((), (0,)) or (sorted(layout.axes) != [0, 1] and len(shape) > 1):
        return None
    width, slots, rest = math.prod(features), layout.rows * layout.max_len, math.prod(shape[1:])
    sizes, entries = resolve_sizes(shape[1:], width), 1
    if sizes is None or shape[0] not in (-1, slots):
        if sorted(layout.axes) != [0, 1] or rest <= 0 or width % rest or shape[0] not in (-1, slots * width // rest):
            return None
        sizes, entries = list(shape[1:]), width // rest
    values = x.values()
    return flatten_rows(x, (values.reshape if copy else values.view)(total * entries, *sizes), entries)


def _require_one_reading(func: Any, x: JaggedTensor, shape: Sequence[int]) -> None:
    """At a bound of 1 the number of rows is also `B * T`, and flattening would drop the empty ones."""
    layout = x._layout
    if layout.max_len == 1 and shape[0] == layout.rows and x._values.size(0) != layout.rows:
        raise ValueError(
            f"{name_of(func)}: at a bound of 1, {shape[0]} in {list(shape)} could count the rows or all their values, "
            "and some rows are empty; write flatten(1) to keep the rows, or flatten(0, 1) for the values"
        )


def _levels_merged(x: JaggedTensor, start: int, end: int) -> JaggedTensor | None:
    x._layout.require_current(x._values)
    layout = nesting.with_levels_merged(x._layout, start, end)
    return layout and _derived(x, unwrap(x), layout, copy=False)  # type: ignore[return-value]


def _merge_leading(func: Any, x: JaggedTensor, count: int, copy: bool) -> torch.Tensor | None:
    """`x.flatten(0, count - 1)`, where those axes are the batch, maybe features, and then some ragged axes."""
    layout, dims = x._layout, sorted(x._layout.ragged_dims)
    merged = [dim for dim in dims if dim < count]
    if layout.is_nested and (inner := _levels_merged(x, 0, count - 1)) is not None:
        return inner
    if not merged or max(layout.batch_dims) > dims[0] or merged != list(range(dims[0], count)):
        return None
    rows = rearrange.AsRows(name_of(func), layout, x._values.shape, range(dims[0]))
    values, layout = rearrange.in_logical_order(name_of(func), rows.forward(unwrap(x)), rows.layout)
    if len(merged) == len(dims):
        return _flattened(
            _derived(x, values, levels.segments(layout, len(dims)), copy), [-1, *values.shape[1:]], (), copy
        )
    if len(merged) + 1 < len(dims):
        return None
    return _derived(x, values, levels.segments(layout, 1, (0, dims[-1] - count + 1)), copy)


def _with_ragged(func: Any, x: JaggedTensor, shape: Sequence[int], marks: Marks, copy: bool) -> JaggedTensor | None:
    """Split a ragged axis into patches, or merge it with features; then regroup the rest."""
    if (change := plan_change(x, shape, marks)) is None:
        return None
    values, layout = changed(name_of(func), x, change)
    plan = regroup(layout, values.shape[1:], shape, tuple(sorted({*marks, change.place})))
    return plan and _derived(x, values.reshape(values.size(0), *plan[1]), plan[0], copy)  # type: ignore[return-value]


def _in_steps(func: Any, x: JaggedTensor, shape: Sequence[int], marks: Marks, copy: bool) -> Any:
    """A reshape that merges a ragged axis with the batch or with another ragged axis; None if there is none."""
    layout, old, first = x._layout, list(x.shape), min(x._layout.ragged_dims)
    if len(shape) > 2 and list(shape[:2]) == [1, -1] and marks in ((), (1,)):  # all values as a batch of one
        rows: Any = dispatch.call(torch.Tensor.__getitem__, x, 0) if first > 1 and old[0] == 1 else x
        is_sequences = isinstance(rows, JaggedTensor) and rows._layout.is_sequences
        if is_sequences and (flattened := _flattened(rows, shape[1:], (), copy)) is not None:
            return flattened[None]
    is_traced = layout.is_nested and type(x._values) is not torch.Tensor  # then `B * J` may have no mark
    is_inner_rows = shape and is_traced and first == 1 and shape[0] == old[0] * old[1] and old[1] != 1
    if shape and (shape[0] == -1 or 0 in marks or is_inner_rows):  # the batch takes in a ragged axis
        for count in range(first + 1, len(old) + 1):
            left, rest = sum(dim >= count for dim in layout.ragged_dims), math.prod(old[count:])
            is_rest = resolve_sizes(shape[1:] if left or -1 in shape[1:] else [-1, *shape[1:]], rest) is not None
            has_marks = len([mark for mark in marks if mark]) in (0, left)
            if is_rest and has_marks and (merged := _merge_leading(func, x, count, copy)) is not None:
                with torch_private.torch_function_on():
                    return merged.reshape(merged.size(0) if left or -1 in shape[1:] else -1, *shape[1:])
        is_swap = list(shape[:2]) == [old[1], old[0]]  # `view(T, B, C)` has the sizes of patches of size B
        if layout.axes == STANDARD_AXES and not layout.merged and marks in ((), (0,)) and not is_swap:
            size = shape[0] if shape[0] == -1 else shape[0] // max(old[0], 1)
            if (patches := _with_ragged(func, x, [old[0], size, *shape[1:]], (1,), copy)) is not None:
                return _flattened(patches, [-1, *patches.shape[2:]], (), copy)
    if len(marks) <= 1 and len(shape) < len(old) and (joined := merge_ragged(x)) is not None:
        return _reshape(func, _derived(x, *joined, copy), shape, marks, copy)
    return None


def _inferred_marks(func: Any, x: JaggedTensor, shape: Sequence[int]) -> Marks:
    """No size came from the ragged axis. So that is the -1, unless it is a plain number that equals the bound."""
    layout, features, place = x._layout, x._values.shape[1:], list(shape).index(-1)
    bound, is_time_first = layout.ragged[0].bound, layout.axes[-1] < min(layout.batch_dims)
    is_marked = type(x._values) is torch.Tensor or type(bound) is torch.SymInt  # a constant in a graph has no mark
    if not is_marked or (place == 0 and not (is_time_first and len(shape) >= x.dim())):
        return ()
    if regroup(layout, features, shape, (place,)) is not None:
        return (place,)
    if (plan := regroup(layout, features, shape)) is None:
        return ()
    (dim,), is_batch = plan[0].ragged_dims, place in plan[0].batch_dims
    can_change = not is_batch and plan_change(x, shape, (place,)) is not None
    if can_change and place < dim:  # in `view(B, -1, 4, C)` of `[B, 4, C]`, the 4 is the size of a patch
        return (place,)
    if is_batch or bound == 0 or type(x._values) is not torch.Tensor:
        return ()
    # If every row is full the two readings agree, and if one is partly full only the bound fits.
    has_empty_rows = can_change and x._values.size(0) != layout.rows * bound
    if (has_empty_rows and not (host_copy(layout.starts) % bound).any()) or plan[0].shape(plan[1])[place] == bound != 1:
        raise ValueError(
            f"{name_of(func)}: in {list(shape)}, the ragged axis of {list(x.shape)} could be the -1 or the {bound}; "
            "take its size from x.shape, or use flatten, unflatten or transpose"
        )
    return ()


def _is_one_group(x: JaggedTensor, plan: Plan) -> bool:
    """Whether it is `view(B, K, ...)` of `[B * K, ...]` at B = 1. Its first axis holds rows, as at any other B."""
    layout, features = plan
    return (
        min(layout.axes) == 1 == min(layout.batch_dims) and features[0] == 1 != x.size(0) and 0 in x._layout.batch_dims
    )


def _reshape(func: Any, x: JaggedTensor, shape: Sequence[int], marks: Marks, copy: bool) -> torch.Tensor:
    layout = x._layout
    if not marks and -1 in shape and len(layout.ragged) == 1:
        marks = _inferred_marks(func, x, shape)
    plan = regroup_features(layout, x.shape, shape, marks)
    # Time first and with one row, `view(T, B * H, D)` has the sizes of `view(T * B, H, D)`.
    keeps_rows = layout.rows == 1 and layout.axes == (1, 0) and len(shape) >= x.dim()
    may_flatten = layout.is_sequences and (plan is None or (shape[0] == -1 and len(shape) < x.dim()))
    may_flatten = may_flatten and not (keeps_rows and regroup(layout, x._values.shape[1:], shape, marks))
    if may_flatten and (flattened := _flattened(x, shape, marks, copy)) is not None:
        if not marks:
            _require_one_reading(func, x, shape)
        return flattened
    if plan is not None and not _is_one_group(x, plan):
        return _with_features(x, plan, copy)
    layout.require_current(x._values)
    if (plan := plan or regroup_batch(layout, x._values.shape[1:], shape, marks)) is not None:
        if _is_one_group(x, plan):
            plan = with_factors(plan[0], [[Factor(BATCH, 1, (-1,))], *factors_of(*plan)[1:]])
        return _with_batch(x, plan, copy)
    for attempt in (_with_ragged, _in_steps):
        if (result := attempt(func, x, shape, marks, copy)) is not None:
            return result
    raise _cannot_reshape(func, x, shape)


def _behind_rows(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    """Specialize for `[B, T, ...]`, given as sizes of which no later one came from the ragged axis."""
    x, *sizes = args
    if kwargs or x._layout.axes != STANDARD_AXES or len(sizes) < 2 or type(sizes[1]) not in (int, Bound, RaggedSize):
        return rule
    if any(type(size) not in (int, BatchSize) for size in (sizes[0], *sizes[2:])):
        return rule

    def run(func: Any, x: JaggedTensor, rows: int, bound: int, /, *features: int) -> Any:
        layout, values = x._layout, viewable_values(x)
        is_clear = type(bound) is not int or -1 not in features
        is_whole = is_clear and rows == layout.rows and int(bound) in (layout.max_len, -1)
        if is_whole and values is not None and (total := values.size(0)):
            try:
                return direct_view(values.view(total, *features), layout, x, torch.Tensor.view, rows, bound, *features)
            except RuntimeError:  # the sizes regroup more than the features, or the strides allow no view
                pass
        return rule(func, x, rows, bound, *features)

    return run


@implements("view reshape", route=FUNCTION, takes=ANY, specialize=_behind_rows)
def reshape(func: Any, x: JaggedTensor, *listed: Any, **named: Any) -> torch.Tensor:
    """Flattening is taken here, since its result is shorter than the built-in derivative expects."""
    shape = one_list(*listed, *named.values())
    if shape and isinstance(shape[0], torch.dtype):
        return torch.ops.aten.view.dtype(x, *shape)
    ragged = [size for size in shape if type(size) is RaggedSize]
    # Beside a size that is not the axis's own, -1 may differ from row to row.
    if len(ragged) > 1 or (ragged and -1 in shape and ragged[0] != x._layout.max_len):
        return resolve(func, (x, shape), None)  # type: ignore[no-any-return]
    # At a bound of 1 the number of rows is also `B * T`, but `B` says that it is not.
    keeps_rows = len(shape) > 2 and type(shape[0]) is BatchSize and not ragged and shape[1] == -1
    keeps_rows = keeps_rows and x._layout.form == STANDARD_AXES and x._layout.max_len == shape[0].factor == 1
    shape = plain_size(shape)
    if shape.count(-1) > 1:
        raise ValueError(f"{name_of(func)}: only one size can be -1, but the shape is {shape}")
    marks = (1,) if keeps_rows else ragged_places(shape, x._layout.bounds)
    return _reshape(func, x, shape, marks, name_of(func) == "reshape")


@implements("flatten ravel", route=FUNCTION, takes=ANY)
def flatten(func: Any, x: JaggedTensor, start_dim: int = 0, end_dim: int = -1) -> torch.Tensor:
    layout, (start, end) = x._layout, (positive_dim(dim, x.dim(), "flatten") for dim in (start_dim, end_dim))
    if start >= end:
        return x.flatten(start, end)
    if layout.is_nested and (rows := _levels_merged(x, start, end)) is not None:
        return rows
    if start > max(layout.axes) and not layout.merged:
        features = [*x._values.shape[1:]]
        first, last = start - len(layout.axes), end + 1 - len(layout.axes)
        features[first:last] = [math.prod(features[first:last])]
        return _with_features(x, (layout, features), copy=True)
    shape = [*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]]
    batch, ragged = ([dim for dim in dims if start <= dim <= end] for dims in (layout.batch_dims, layout.ragged_dims))
    features = [dim for dim in range(start, end + 1) if dim not in layout.axes]
    if len(features) == end - start and all(x.size(dim) == 1 for dim in features):
        return torch.ops.aten.squeeze.dims(x, features)
    if not (batch or ragged or layout.merged):
        shorter = layout.removing(range(start, end))
        return _with_features(x, (shorter, shorter.features(shape)), copy=True)
    if not ragged:
        axes = factors_of(layout, x._values.shape[1:])
        axes[start : end + 1] = [[factor for axis in axes[start : end + 1] for factor in axis]]
        return _with_batch(x, with_factors(layout, axes), copy=True)
    if not batch and len(ragged) == len(layout.ragged) and (joined := merge_ragged(x)) is not None:
        return flatten(func, _derived(x, *joined, copy=True), start, end - len(ragged) + 1)  # type: ignore[no-any-return]
    if batch and start == 0 and layout.is_sequences and (flat := _flattened(x, shape, (0,), copy=True)) is not None:
        return flat  # by the sizes alone, one row could pass for a feature of size 1
    marks = {dim if dim < start else max(dim + start - end, start) for dim in layout.ragged_dims}
    return _reshape(func, x, shape, tuple(sorted(marks)), copy=True)


@implements("unflatten", route=FUNCTION, takes=ANY)
def unflatten(func: Any, x: JaggedTensor, dim: int, sizes: Sequence[int]) -> torch.Tensor:
    """`dim` says where the new axes go, which a view would have to guess beside an axis of size 1."""
    layout, dim = x._layout, positive_dim(dim, x.dim(), "unflatten")
    if dim in layout.ragged_dims:
        shape, count = [*x.shape[:dim], *sizes, *x.shape[dim + 1 :]], len(sizes)
        own = ragged_places(sizes, layout.bounds) or [place for place, size in enumerate(sizes) if size == -1]
        marks = [other + (count - 1) * (other > dim) for other in layout.ragged_dims if other != dim]
        return _reshape(func, x, shape, tuple(sorted(marks + [dim + place for place in own])), copy=False)
    if (resolved := resolve_sizes(sizes, x.size(dim))) is None or not sizes:
        return x.unflatten(dim, sizes)  # which raises
    if dim not in layout.axes and not layout.merged:
        longer, shape = layout.inserting(dim, len(sizes) - 1), [*x.shape[:dim], *resolved, *x.shape[dim + 1 :]]
        return _with_features(x, (longer, longer.features(shape)), copy=False)
    axes = factors_of(layout, x._values.shape[1:])
    if len(axes[dim]) == 1 and (whole := axes[dim][0]).kind == BATCH:  # then even a part of size 1 is a batch axis
        parts = [[Factor(BATCH, size, (*whole.order, k))] for k, size in enumerate(resolved)]
    elif (parts := regrouped(axes[dim], resolved)) is None:  # type: ignore[assignment]
        raise _cannot_reshape(func, x, [*x.shape[:dim], *resolved, *x.shape[dim + 1 :]])
    return _with_batch(x, with_factors(layout, [*axes[:dim], *parts, *axes[dim + 1 :]]), copy=False)


def _is_recut(x: JaggedTensor, other: Any) -> bool:
    """Whether `other` has two ragged neighbours, and `x` in their place their product, or two of other lengths."""
    if not isinstance(other, JaggedTensor) or x._layout.is_nested or other._layout.is_nested:
        return False
    own, dims = sorted(x._layout.ragged_dims), sorted(other._layout.ragged_dims)
    if own not in (dims, dims[:1]) or dims[1:] != [dims[0] + 1] or not is_readable(x._layout.starts):
        return False
    if (x.shape[: own[0]], x.shape[own[-1] + 1 :]) != (other.shape[: dims[0]], other.shape[dims[1] + 1 :]):
        return False
    pairs = ([host_copy(each._layout.axis_at(dim).offsets) for each in (x, other)] for dim in dims)
    return own != dims or not all(torch.equal(*pair) for pair in pairs)


@implements("view_as reshape_as", route=FUNCTION, takes=ANY)
def reshape_as(func: Any, source: torch.Tensor, other: Any) -> torch.Tensor:
    """A dense source with one element for each of `other`'s real ones turns jagged."""
    reshaper = torch.Tensor.view if name_of(func) == "view_as" else torch.Tensor.reshape
    if isinstance(source, JaggedTensor):
        marks = tuple(sorted(other._layout.ragged_dims)) if isinstance(other, JaggedTensor) else ()
        if _is_recut(source, other):
            first, ordered = marks[0], levels.in_order(other._layout, marks)
            swapped = recut(
                name_of(func), flatten(func, source, first, max(source._layout.ragged_dims)), ordered.ragged
            )
            return read_only(swapped, source, "it is a copy that stands for a reshape")
        if source.shape == other.shape and marks in ((), tuple(sorted(source._layout.ragged_dims))):
            return torch.ops.aten.alias.default(source)
        return _reshape(reshaper, source, list(other.shape), marks, reshaper is torch.Tensor.reshape)
    assert isinstance(other, JaggedTensor)
    if not other._layout.is_sequences:
        raise other._layout.refusal(name_of(func), "as the model for a dense tensor", "Use x.with_values(values).")
    if source.numel() == other._values.numel() and sorted(other._layout.axes) == [0, 1] and source.shape != other.shape:
        if other._layout.axes[0]:
            raise unsupported(func, "as a time-first model for a dense tensor", "Use x.with_values(values).")
        return wrap_alias(reshaper(source, other._values.shape), other._layout)
    return reshaper(source, other.shape)
