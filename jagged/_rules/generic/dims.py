"""Run a call on the values, if the axes that it names are all feature axes."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._rules.lowering.broadcasting import align_call_per_value, common_layout, require_only_first, wrap_all
from jagged._rules.lowering.ragged import require_no_broadcast
from jagged._structure.layout import Layout
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import name_of, unsupported
from jagged._tensor.signatures import dim_parameter
from jagged._tensor.tensor import JaggedTensor


def axis_name(layout: Layout, dims: Sequence[int] | None) -> str:
    """For an error: which structural axes `dims` names."""
    batch, ragged = (dims is None or any(dim in dims for dim in own) for own in (layout.batch_dims, layout.ragged_dims))
    return f"along the {'batch and ragged axes' if batch and ragged else 'ragged axis' if ragged else 'batch axis'}"


def require_features(func: Any, layout: Layout, dims: list[int] | None) -> list[int]:
    """The axes of the values that hold these logical axes, which must all be feature axes."""
    if dims is None or any(axis in dims for axis in layout.axes):
        case = axis_name(layout, dims)
        raise unsupported(func, case) if layout.is_sequences else layout.refusal(name_of(func), case)
    return [layout.values_dim(axis) for axis in dims]


def along_features(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], layout: Layout, dims: list[int] | None
) -> Any:
    """Run a call, whose operands are already values, along feature axes. It may drop those axes."""
    result = dim_parameter(func).call(func, args, kwargs, require_features(func, layout, dims))
    rank = max(arg.dim() for arg in args if isinstance(arg, torch.Tensor))
    dropped = (result if isinstance(result, torch.Tensor) else result[0]).dim() < rank
    return wrap_all(result, layout.removing(dims or ()) if dropped else layout)


def one_operand(func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
    require_only_first(func, x, args, kwargs)
    dims = dim_parameter(func).read(func, (x, *args), kwargs, x.dim())
    return along_features(func, (unwrap(x), *args), kwargs, x._layout, dims)


def several_operands(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Every tensor operand has an entry for each value; these operators do not all broadcast one."""
    _, layout, rank = common_layout(func, [*args, *kwargs.values()])
    dims = dim_parameter(func).read(func, args, kwargs, rank)
    require_features(func, layout, dims)  # first, or an operand's size would be blamed for an unsupported axis
    if name_of(func).startswith(("gather", "scatter")):
        require_no_broadcast(func, [*args, *kwargs.values()], dims)
    _, operands, options = align_call_per_value(func, args, kwargs)
    return along_features(func, operands, options, layout, dims)
