"""Run a call on the values, if the axes that it names are all feature axes."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._rules.lowering.broadcasting import align_call_per_value, common_layout, require_only_first, wrap_all
from jagged._rules.lowering.ragged import require_no_broadcast
from jagged._structure.layout import Layout
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import Rule, name_of, unsupported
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


def one_feature_axis(rule: Rule, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Rule:
    """Specialize for a call that names one axis, and that runs on the values as they are if it is a feature axis."""
    where, x = dim_parameter(func), args[0]
    others = any(isinstance(item, torch.Tensor) for item in (*args[1:], *kwargs.values()))
    if type(x) is not JaggedTensor or others or where.position != 1 or type(where.given(args, kwargs)) is not int:
        return rule
    rank, is_positional = x.dim(), len(args) > 1
    features = {dim: x._layout.values_dim(dim % rank) for dim in range(-rank, rank) if dim % rank not in x._layout.axes}

    def run(func: Any, x: JaggedTensor, /, *args: Any, **kwargs: Any) -> Any:
        dim = args[0] if is_positional else kwargs.get(where.keyword, where.default)
        if (values_dim := features.get(dim)) is None:
            return rule(func, x, *args, **kwargs)
        if is_positional:
            result = func(unwrap(x), values_dim, *args[1:], **kwargs)
        else:
            result = func(unwrap(x), **{**kwargs, where.keyword: values_dim})
        is_kept = (result if isinstance(result, torch.Tensor) else result[0]).dim() == rank - 1
        return wrap_all(result, x._layout if is_kept else x._layout.removing([dim % rank]))

    return run
