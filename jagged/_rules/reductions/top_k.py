"""`topk`, whose `k` may have come from `min(k, T)`. Python gives that the bound's answer, which short rows lack."""

from typing import Any

import torch

from jagged._base import torch_private
from jagged._rules.generic.dims import one_operand
from jagged._rules.lowering import Declaration, lowered_call
from jagged._rules.reductions import sorting
from jagged._rules.registry import ANY, DISPATCH, FUNCTION, SOUND, implements
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor

implements("topk", route=DISPATCH, derivative=SOUND)(one_operand)


@implements("topk", route=FUNCTION, takes=ANY)
def topk(func: Any, x: JaggedTensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not _is_minimum_beyond_a_row(x, k, dim):
        return lowered_call(Declaration(), _on_sequences, func, x, k, dim, largest, sorted)
    first = *[slice(None)] * (dim % x.dim()), slice(k)
    with torch_private.torch_function_on():
        values, positions = x.sort(dim, descending=largest)
        return torch.return_types.topk((values[first].clone(), positions[first].clone()))


def _on_sequences(func: Any, x: JaggedTensor, k: int, dim: int, *options: bool) -> Any:
    is_along_rows = -x.dim() <= dim < x.dim() and dim % x.dim() in x._layout.axes
    return (sorting.topk if is_along_rows else one_operand)(func, x, k, dim, *options)


def _is_minimum_beyond_a_row(x: JaggedTensor, k: int, dim: int) -> bool:
    if type(k) is not int or not -x.dim() <= dim < x.dim() or dim % x.dim() not in x._layout.ragged_dims:
        return False
    offsets = x._layout.axis_at(dim % x.dim()).offsets
    return k in offsets_cache.known(offsets).minima and bool((offsets_cache.host_copy(offsets).diff() < k).any())
