"""Copies of a tensor with two ragged axes, conversions, and tensors made in its likeness."""

import copy as copying
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged import _offsets
from jagged._layout import contiguous_strides
from jagged._pairs import PairLayout, PairTensor, build_pairs, implements_on_pairs, unsupported_on_pairs
from jagged._pairs_layout import Axis
from jagged._routing import Builtin
from jagged._tensor import make_current

dispatch_rule = functools.partial(implements_on_pairs, front=False, derivative=Builtin.SOUND_WITHIN_ROWS)
front_rule = functools.partial(implements_on_pairs, dispatch=False)


def _copied(layout: PairLayout, copy: Callable[[torch.Tensor], torch.Tensor]) -> PairLayout:
    lines = _offsets.copied(layout.lines.offsets, copy)
    columns = lines if layout.columns.offsets is layout.lines.offsets else _offsets.copied(layout.columns.offsets, copy)
    return layout._replace(
        pair_offsets=_offsets.copied(layout.pair_offsets, copy),
        lines=Axis.of(lines, layout.lines.total, layout.lines.max_len),
        columns=Axis.of(columns, layout.columns.total, layout.columns.max_len),
    )


@dispatch_rule("clone", "_to_copy")
def copy(func: Any, x: PairTensor, *args: Any, memory_format: Any = None, **kwargs: Any) -> PairTensor:
    if memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        raise unsupported_on_pairs(func, f"with {memory_format}")
    make_current(x)
    contiguous = memory_format is torch.contiguous_format or x.is_contiguous()
    values = func(x._values, *args, memory_format=torch.contiguous_format if contiguous else None, **kwargs)
    layout, device = x._layout, values.device
    if device != layout.pair_offsets.device:
        # The host reads CPU offsets without waiting for a stream, so a copy to it must have finished.
        non_blocking = kwargs.get("non_blocking", False) and device.type != "cpu"
        layout = _copied(layout, functools.partial(torch.Tensor.to, device=device, non_blocking=non_blocking))
    return build_pairs(values, layout, contiguous_strides(x.shape) if contiguous else None)


dispatch_rule(
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    derivative=Builtin.ABSENT,
)(copy)


@front_rule("contiguous")
def contiguous(func: Any, x: PairTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """On a dense tensor this copies a slice, so that later edits leave the base alone."""
    result = func(x, *args, **kwargs)
    return x.clone() if result is x and x._origin is not None else result


@dispatch_rule("_conj", "_neg_view")
def resolve_lazy_view(func: Any, x: PairTensor) -> PairTensor:
    """A copy, since the flag that makes these lazy is ignored inside dispatch."""
    with _offsets.counting_edits(not x.is_inference()):
        return build_pairs(x._values.conj_physical() if func is torch.ops.aten._conj.default else -x._values, x._layout)


@dispatch_rule("new_empty", "new_zeros", "new_ones", "new_full", derivative=Builtin.ABSENT)
@dispatch_rule("_local_scalar_dense", "_is_any_true", "_is_all_true", derivative=Builtin.ABSENT)
def of_all_values(func: Any, x: PairTensor, *args: Any, **kwargs: Any) -> Any:
    return func(x._values, *args, **kwargs)


@dispatch_rule("new_empty_strided", derivative=Builtin.ABSENT)
def new_gradient(func: Any, x: PairTensor, size: Sequence[int], stride: Sequence[int], **kwargs: Any) -> torch.Tensor:
    """Autograd asks for this, with a base's strides, to store a gradient and to replay views on it."""
    if list(size) != list(x.shape):
        return func(x._values, size, stride, **kwargs)
    feature_strides = x._layout.features(stride)
    order = sorted(range(len(feature_strides)), key=lambda axis: -feature_strides[axis])
    values = torch.empty_permuted(
        x._values.shape, [0, *(axis + 1 for axis in order)], dtype=kwargs.get("dtype") or x.dtype, device=x.device
    )
    return build_pairs(values, x._layout, stride)


@dispatch_rule("detach_", derivative=Builtin.ABSENT)
def detach_in_place(func: Any, x: PairTensor) -> PairTensor:
    return x


@front_rule("__deepcopy__")
def deepcopy(func: Any, x: PairTensor, memo: dict[int, Any]) -> PairTensor:
    if not x.is_leaf:
        raise RuntimeError("only a JaggedTensor that is a graph leaf can be deep-copied; detach() it first")
    layout = _copied(x._layout, lambda offsets: copying.deepcopy(offsets, memo))
    twin = build_pairs(copying.deepcopy(x._values, memo), layout, x.stride())
    twin.requires_grad_(x.requires_grad)
    if x.grad is not None:
        twin.grad = deepcopy(func, x.grad, memo)
    vars(twin).update({key: copying.deepcopy(item, memo) for key, item in vars(x).items() if key not in vars(twin)})
    return twin


@front_rule("__reduce_ex__")
def reduce(func: Any, x: PairTensor, protocol: int) -> Any:
    raise NotImplementedError(
        "saving or pickling is not supported on a JaggedTensor with two ragged axes; "
        "save list(x.unbind()), x.to_dense(), or the tensors that it was computed from"
    )
