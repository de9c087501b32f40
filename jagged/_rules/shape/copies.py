"""Copies, conversions between dtypes and devices, and tensors made in the likeness of a JaggedTensor."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._rules.registry import ANY, DISPATCH, FUNCTION, SOUND, implements
from jagged._structure import levels, offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._structure.size import contiguous_strides
from jagged._tensor.autograd import is_recorded, make_current, unwrap
from jagged._tensor.rule_table import Builtin, unsupported
from jagged._tensor.tensor import JaggedTensor, build, wrap, wrap_result
from jagged._tensor.views import read_only, viewable_values


def _layout_beside(values: torch.Tensor, x: JaggedTensor, non_blocking: bool) -> Layout:
    """The layout of `x`, on the device of these new values."""
    layout, device = x._layout, values.device
    layout.require_current(x._values)
    if layout.starts.device == device:
        return layout
    # The host reads CPU offsets without waiting for a stream, so a copy to it must have finished.
    move = functools.partial(torch.Tensor.to, device=device, non_blocking=non_blocking and device.type != "cpu")
    if not (offsets_cache.is_readable(values) and offsets_cache.is_readable(layout.starts)):  # a graph holds the copy
        return levels.with_offsets(layout, lambda offsets: offsets_cache.copied(offsets, move))
    place = device, torch_private.stream_of(values)
    return levels.with_offsets(layout, lambda offsets: offsets_cache.shared_copy(offsets, x._values, place, move))


def copied_values(
    func: Any, x: JaggedTensor, *args: Any, memory_format: Any = None, **kwargs: Any
) -> tuple[torch.Tensor, Sequence[int] | None]:
    """The new values, and the strides of their wrapper if the format fixes them."""
    make_current(x)
    if memory_format in (torch.channels_last, torch.channels_last_3d):  # the compiler asks for these on its own
        if x._layout.merged:
            return func(x._values, *args, **kwargs), torch.empty(
                x.shape, device="meta", memory_format=memory_format
            ).stride()
        layout, strides = x._layout, torch.empty(x.shape, device="meta", memory_format=memory_format).stride()
        order = [0, *(layout.values_dim(dim) for dim in (0, *range(2, x.dim()), 1) if dim not in layout.axes)]
        values = func(x._values.permute(order), *args, memory_format=torch.contiguous_format, **kwargs)
        return values.movedim(list(range(len(order))), order), strides
    if memory_format is torch.contiguous_format or x.is_contiguous():
        return func(x._values, *args, memory_format=torch.contiguous_format, **kwargs), contiguous_strides(x.shape)
    return func(x._values, *args, **kwargs), None


@implements("clone", "_to_copy", route=DISPATCH, derivative=SOUND, takes=ANY)
def copy(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    values, strides = copied_values(func, x, *args, **kwargs)
    return build(values, _layout_beside(values, x, kwargs.get("non_blocking", False)), strides)


implements(
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    derivative=Builtin.ABSENT,
    route=DISPATCH,
    takes=ANY,
)(copy)


@implements("to", "clone", "float", "double", "half", "bfloat16", route=FUNCTION, takes=ANY)
def copy_with_shortcut(func: Any, x: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A copy that changes at most the dtype, as mixed-precision models make around every norm."""
    is_cast = type(x) is JaggedTensor and all(isinstance(option, torch.dtype) for option in (*args, *kwargs.values()))
    values = viewable_values(x) if is_cast and is_recorded(x) and x._layout.axes == STANDARD_AXES else None
    if values is None:
        return func(x, *args, **kwargs)
    result = func(values, *args, **kwargs)
    if result is values:
        return x
    make_current(x)
    return wrap_result(result, x._layout)


@implements("contiguous", route=FUNCTION, takes=ANY)
def contiguous(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """On a dense tensor this copies a slice, so that later edits leave the base alone."""
    result = func(x, *args, **kwargs)
    return x.clone() if result is x and x._origin is not None else result


@implements("_conj", "_neg_view", route=DISPATCH, derivative=SOUND, takes=ANY)
def resolve_lazy_view(func: Any, x: JaggedTensor) -> JaggedTensor:
    """A copy, since the flag that makes these lazy is ignored inside dispatch."""
    # Torch still takes it for a view, and makes it share a version counter, which an inference tensor cannot.
    with offsets_cache.counting_edits(not x.is_inference()):
        copy = build(x._values.conj_physical() if func is torch.ops.aten._conj.default else -x._values, x._layout)
    return read_only(copy, x, "conj() gives a copy")


@implements("new_empty", "new_zeros", "new_ones", "new_full", derivative=Builtin.ABSENT, route=DISPATCH, takes=ANY)
def new_dense(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return func(x._values, *args, **kwargs)


@implements("new_empty_strided", derivative=Builtin.ABSENT, route=DISPATCH, takes=ANY)
def new_gradient(func: Any, x: JaggedTensor, size: Sequence[int], stride: Sequence[int], **kwargs: Any) -> torch.Tensor:
    """Autograd asks for this, with a base's strides, to store a gradient and to replay views on it."""
    if list(size) != list(x.shape):
        return func(x._values, size, stride, **kwargs)
    feature_strides = x._layout.features(stride, max(stride))
    order = sorted(range(len(feature_strides)), key=lambda axis: -feature_strides[axis])
    values = torch.empty_permuted(
        x._values.shape, [0, *(axis + 1 for axis in order)], dtype=kwargs.get("dtype") or x.dtype, device=x.device
    )
    return build(values, x._layout, stride)


@implements("is_pinned", derivative=Builtin.ABSENT, takes=ANY)
def is_pinned(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> bool:
    return all(func(part, *args, **kwargs) for part in _parts(x))


def _parts(x: JaggedTensor) -> list[torch.Tensor]:
    return [x._values, x._layout.starts, *(axis.offsets for axis in x._layout.ragged if axis.total is not None)]


@implements("pin_memory", "_pin_memory", derivative=SOUND, takes=ANY)
def pin_memory(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> JaggedTensor:
    if is_pinned(torch.Tensor.is_pinned, x):
        return x
    pin = functools.partial(offsets_cache.shared_copy, values=x._values, place="pinned", copy=torch.Tensor.pin_memory)
    values = unwrap(x).clone() if x._values.is_pinned() else unwrap(x)
    return wrap(values.pin_memory(), levels.with_offsets(x._layout, pin))


@implements("record_stream", "share_memory_", derivative=Builtin.ABSENT, takes=ANY)
def on_all_parts(func: Any, x: JaggedTensor, *args: Any) -> Any:
    results = [func(part, *args) for part in _parts(x)]
    return None if results[0] is None else x


@implements("detach_", derivative=Builtin.ABSENT, route=DISPATCH, takes=ANY)
def detach_in_place(func: Any, x: JaggedTensor) -> JaggedTensor:
    return x


@implements("is_shared", route=FUNCTION, takes=ANY)
def is_shared(func: Any, x: JaggedTensor) -> bool:
    return x._values.is_shared()


@implements("data.__set__", route=FUNCTION, takes=ANY)
def set_data(func: Any, x: torch.Tensor, data: torch.Tensor) -> None:
    if not (isinstance(x, JaggedTensor) and isinstance(data, JaggedTensor)):
        raise ValueError("`.data` cannot turn a dense tensor into a JaggedTensor or back; assign the tensor itself")
    if len(data._layout.ragged) != len(x._layout.ragged):
        raise ValueError("`.data` cannot change the number of ragged axes; assign the tensor itself")
    func(x, data)
    if x._shortcut is not None:
        x._shortcut.version = -1  # its values are no longer these
    x._values, x._layout, x._origin = data._values, data._layout, data._origin and data._origin.detached()
    x._source = None


@implements("numpy", "__array__", "__dlpack__", route=FUNCTION, takes=ANY)
def export_memory(func: Any, *args: Any, **kwargs: Any) -> Any:
    raise unsupported(func)
