"""Operators that are another name for a view, for its copy, or for flips and transposes. They take what those take."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._base.checks import positive_dim
from jagged._rules.lowering.results import each_result
from jagged._rules.registry import ANY, FUNCTION, implements
from jagged._tensor.rule_table import name_of

_VIEWS = "diagonal expand permute split split_with_sizes squeeze t transpose unbind unfold unsqueeze view".split()


@implements("alias_copy", *(f"{name}_copy" for name in _VIEWS), route=FUNCTION, takes=ANY)
def copy_of_view(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    name = name_of(func).removesuffix("_copy")
    with torch_private.torch_function_on():
        if name == "view":  # the copy can be made whatever the strides are
            x = x.contiguous()
        views = x if name == "alias" else getattr(x, name)(*args, **kwargs)
        return each_result(views, torch.Tensor.clone)


@implements("linalg_diagonal", route=FUNCTION, takes=ANY)
def diagonal(func: Any, A: torch.Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> torch.Tensor:
    with torch_private.torch_function_on():
        return A.diagonal(offset, dim1, dim2)


@implements("rot90", route=FUNCTION, takes=ANY)
def rot90(func: Any, x: torch.Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> torch.Tensor:
    axes = [positive_dim(dim, x.dim(), "rot90") for dim in dims]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ValueError(f"rot90: dims must name two different axes, but it is {dims}")
    with torch_private.torch_function_on():
        if k % 2:
            return x.flip(axes[k % 4 == 1]).transpose(*axes)
        return x.flip(axes) if k % 4 else x.clone()
