"""Operators that act on feature axes alone, and so run on the values unchanged."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._arguments import one_list, positive_dim
from jagged._layout import Layout
from jagged._routing import Builtin, implements, name_of, unsupported
from jagged._rules.broadcasting import align, align_call, common_layout, per_value, require_only_first, wrap_all
from jagged._rules.pointwise import pointwise_in_place
from jagged._tensor import JaggedTensor, is_recorded, unwrap, wrap

_SOUND = Builtin.SOUND_WITHIN_ROWS


class DimArgument(NamedTuple):
    """Where an operator takes its axes: its position among the arguments, and its default."""

    position: int
    default: int | tuple[int, ...] | None = None

    def keyword(self, kwargs: dict[str, Any]) -> str:
        return "dims" if "dims" in kwargs else "dim"

    def read(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], rank: int) -> list[int] | None:
        """The logical axes of a call, or None if it names none."""
        dims = args[self.position] if len(args) > self.position else kwargs.get(self.keyword(kwargs), self.default)
        if dims is None or isinstance(dims, bool):  # `x.var(True)` gives `unbiased`
            return None
        listed = dims if isinstance(dims, (list, tuple)) else [dims]
        return [positive_dim(int(dim), rank, name_of(func)) for dim in listed]

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], dims: Sequence[int]) -> Any:
        """Repeat a call with other axes, as a list if the caller gave a list."""
        given = args[self.position] if len(args) > self.position else kwargs.get(self.keyword(kwargs), self.default)
        replacement = list(dims) if isinstance(given, (list, tuple)) else dims[0]
        if len(args) > self.position:
            return func(*args[: self.position], replacement, *args[self.position + 1 :], **kwargs)
        return func(*args, **{**kwargs, self.keyword(kwargs): replacement})


def axis_name(layout: Layout, dims: Sequence[int] | None) -> str:
    """For an error: which structural axes `dims` names."""
    batch, ragged = (dims is None or axis in dims for axis in layout.axes)
    return f"along the {'batch and ragged axes' if batch and ragged else 'ragged axis' if ragged else 'batch axis'}"


def require_features(func: Any, layout: Layout, dims: list[int] | None) -> list[int]:
    """The axes of the values that hold these logical axes, which must all be feature axes."""
    if dims is None or any(axis in dims for axis in layout.axes):
        raise unsupported(func, axis_name(layout, dims))
    return [layout.values_dim(axis) for axis in dims]


def along_features(
    func: Any, dim: DimArgument, args: Sequence[Any], kwargs: dict[str, Any], layout: Layout, dims: list[int] | None
) -> Any:
    """Run a call, whose operands are already values, along feature axes. It may drop those axes."""
    result = dim.call(func, args, kwargs, require_features(func, layout, dims))
    rank = max(arg.dim() for arg in args if isinstance(arg, torch.Tensor))
    dropped = (result if isinstance(result, torch.Tensor) else result[0]).dim() < rank
    return wrap_all(result, layout.removing(dims or ()) if dropped else layout)


def one_operand(dim: DimArgument, func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
    require_only_first(func, x, args, kwargs)
    dims = dim.read(func, (x, *args), kwargs, x.dim())
    return along_features(func, dim, (unwrap(x), *args), kwargs, x._layout, dims)


def several_operands(dim: DimArgument, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every tensor operand has an entry for each value; these operators do not all broadcast one."""
    x, layout, rank = common_layout(func, [*args, *kwargs.values()])
    dims = dim.read(func, args, kwargs, rank)
    require_features(func, layout, dims)  # first, or an operand's size would be blamed for an unsupported axis
    _, operands, options = align_call(func, args, kwargs)
    options = {key: per_value(option, x, rank) for key, option in options.items()}
    return along_features(func, dim, [per_value(operand, x, rank) for operand in operands], options, layout, dims)


def in_place(name: str, rule: Any, func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
    """Compute beside `x` and copy back. The derivative may need the old values, so it gets its own."""
    source = x.clone() if any(isinstance(t, torch.Tensor) and is_recorded(t) for t in (x, *args)) else x
    return pointwise_in_place(torch.Tensor.copy_, x, rule(getattr(torch.ops.aten, name), source, *args, **kwargs))


_FFTS = " ".join(f"fft_{name}" for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"))
_ALONG = [
    (one_operand, DimArgument(1), "softmax log_softmax softmin _softmax _log_softmax _safe_softmax"),
    (one_operand, DimArgument(1), "special_softmax special_log_softmax"),
    (one_operand, DimArgument(1), "cumsum cumprod cummax cummin logcumsumexp index_select index_fill"),
    (one_operand, DimArgument(1, -1), "sort argsort glu"),
    (one_operand, DimArgument(2, -1), f"topk kthvalue diff {_FFTS}"),
    (one_operand, DimArgument(2, (-2, -1)), "fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2"),
    (one_operand, DimArgument(2), "fft_fftn fft_ifftn fft_rfftn fft_irfftn"),
    (one_operand, DimArgument(2, 1), "normalize"),
    (one_operand, DimArgument(2), "roll repeat_interleave"),
    (one_operand, DimArgument(4, -1), "gumbel_softmax"),
    (several_operands, DimArgument(1), "gather scatter scatter_add scatter_reduce"),
    (several_operands, DimArgument(2), "cross take_along_dim _softmax_backward_data _log_softmax_backward_data"),
    (several_operands, DimArgument(2, 1), "cosine_similarity"),
    (several_operands, DimArgument(2, -1), "linalg_cross linalg_vecdot"),
]
for _rule, _dim, _names in _ALONG:
    for _name in _names.split():
        _bound = implements(_name, derivative=_SOUND)(functools.partial(_rule, _dim))
        if hasattr(torch.Tensor, f"{_name}_"):
            implements(f"{_name}_")(functools.partial(in_place, _name, _bound))


@implements("index_add", "index_copy", dispatch=False)
def index_update(func: Any, x: JaggedTensor, dim: int, index: torch.Tensor, source: torch.Tensor, **kwargs: Any) -> Any:
    """The index is shared by all values, so it must not be aligned with the rows."""
    if isinstance(index, JaggedTensor):
        raise unsupported(func, "as the index")
    model, layout, rank = common_layout(func, (x, source))
    (values_dim,) = require_features(func, layout, [positive_dim(dim, rank, name_of(func))])
    values, source = (per_value(operand, model, rank) for operand in align(func, (x, source))[1])
    return wrap(func(values, values_dim, index, source, **kwargs), layout)


@implements("flip", derivative=_SOUND)
def flip(func: Any, x: JaggedTensor, *listed: Any, **named: Any) -> Any:
    return one_operand(DimArgument(1), torch.flip, x, one_list(*listed, *named.values()))


def trailing_features(x: JaggedTensor) -> int:
    """How many of the last axes are feature axes."""
    return x._values.dim() - max(x._layout.axes)


def _on_last_axes(count: int, func: Any, x: JaggedTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operator that reads the last `count` axes, and may replace them."""
    require_only_first(func, x, args, kwargs)
    layout = x._layout
    if count > trailing_features(x):
        raise unsupported(func, "when the last axes, on which it acts, include the batch or the ragged axis")
    result = func(unwrap(x), *args, **kwargs)
    return wrap(result, layout) if type(result) is torch.Tensor else wrap_all(result, layout)


def last_axes(count: int, func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    return _on_last_axes(count, func, x, args, kwargs)


for _count, _names in enumerate(("one_hot bucketize isin", "linear", "tril triu")):
    implements(*_names.split())(functools.partial(last_axes, _count))


@implements("diag_embed")
def diag_embed(func: Any, x: JaggedTensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    dims = [positive_dim(dim, x.dim() + 1, "diag_embed") for dim in (dim1, dim2)]
    if min(dims) <= max(x._layout.axes):
        raise unsupported(func, "unless dim1 and dim2 follow the batch and ragged axes")
    return last_axes(1, func, x, offset, *(dim - x.dim() - 1 for dim in dims))


@implements("layer_norm", "rms_norm", "native_layer_norm", "_fused_rms_norm")
def norm_over_last_axes(func: Any, x: JaggedTensor, *args: Any, **kwargs: Any) -> Any:
    if func is torch.nn.functional.layer_norm:  # its Python body would only look for subclasses a second time
        func = torch.layer_norm
    return _on_last_axes(len(args[0] if args else kwargs["normalized_shape"]), func, x, args, kwargs)


@implements("embedding")
def embedding(func: Any, *args: Any, **kwargs: Any) -> Any:
    """`F.embedding` takes the indices first, and ATen the table."""
    if func is torch.nn.functional.embedding:
        return last_axes(0, func, *args, **kwargs)
    weight, *rest = args
    ids = rest.pop(0) if rest else kwargs.pop("indices")
    require_only_first(func, ids, [weight], kwargs)
    return wrap(func(weight, unwrap(ids), *rest, **kwargs), ids._layout)


@implements("pad", "constant_pad_nd")
def pad(func: Any, x: JaggedTensor, pad: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    pad = list(pad)
    while len(pad) > 2 and pad[-2:] == [0, 0]:
        del pad[-2:]
    return last_axes(len(pad) // 2, func, x, pad, *args, **kwargs)


@implements("bilinear", dispatch=False)
def bilinear(func: Any, first: torch.Tensor, second: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not all(isinstance(x, JaggedTensor) and trailing_features(x) for x in (first, second)):
        raise unsupported(func, "unless both inputs are jagged, with features last")
    layout, operands = align(func, (first, second))
    return wrap(func(*operands, *args, **kwargs), layout)


@implements("matmul", "__matmul__", "linalg_matmul")
def matmul(func: Any, left: torch.Tensor, other: torch.Tensor) -> Any:
    """A product with one shared matrix or vector, or between matrices that lie wholly in the features."""
    if not isinstance(other, JaggedTensor) and other.dim() <= 2:
        return last_axes(1, torch.matmul, left, other)  # type: ignore[arg-type]
    if any(x.dim() < 2 or (isinstance(x, JaggedTensor) and trailing_features(x) < 2) for x in (left, other)):
        raise unsupported(func, "when a matrix of the product spans the batch or the ragged axis")
    layout, operands = align(func, (left, other))
    return wrap(torch.matmul(*operands), layout)
