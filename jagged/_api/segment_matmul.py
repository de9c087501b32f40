"""A product in which each row picks its matrix, which torch can spell only by gathering the matrices."""

from collections.abc import Sequence

import torch

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import integer_vector, require_tensor
from jagged._rules.matmul.matmul import by_own_matrix
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES
from jagged._structure.offsets_cache import upload
from jagged._tensor.tensor import JaggedTensor
from jagged._tensor.wrapper import Wrapper


def segment_matmul(
    x: JaggedTensor, weights: torch.Tensor, indices: torch.Tensor | Sequence[int] | None = None
) -> JaggedTensor:
    """Row i of `x [B, j, K]` times `weights[indices[i]]`, for `weights [W, K, N]`. The result is `[B, j, N]`.

    This is `x @ weights[indices]`, without a copy of a matrix for each row in either pass. As there, a negative
    index counts from the end. Without `indices [B]`, W is B and row i meets `weights[i]`. Checking the indices
    reads them if they are on a device; in a graph it is an assertion there.

    >>> x = jagged.from_rows([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0]], [[7.0, 8.0]]])
    >>> weights = torch.tensor([[[1.0], [0.0]], [[0.0], [10.0]]])
    >>> segment_matmul(x, weights, [1, 0, 1]).tolist()
    [[[20.0], [40.0]], [[5.0]], [[80.0]]]
    """
    if not isinstance(x, JaggedTensor):
        raise TypeError(f"x must be a JaggedTensor, not {type(x).__name__}")
    require_tensor(weights, "weights", 0)
    return _segment_matmul(x, weights, None if indices is None else integer_vector(indices, "indices"))


@dynamo_private.allow_in_graph
def _segment_matmul(x: JaggedTensor, weights: torch.Tensor, indices: torch.Tensor | None) -> JaggedTensor:
    with torch_private.no_torch_function():
        if type(x) is not JaggedTensor or not x._layout.is_sequences or x.dim() != 3 or x._layout.axes != STANDARD_AXES:
            raise ValueError(f"segment_matmul: x must be [B, j, K], in that order, but its shape is {list(x.shape)}")
        if isinstance(weights, Wrapper) or weights.dim() != 3 or weights.size(1) != x.size(2):
            raise ValueError(
                f"segment_matmul: weights must be a dense [W, {x.size(2)}, N] to meet x, {list(x.shape)}, "
                f"but their shape is {list(weights.shape)}"
            )
        name, count = ("weights", weights.size(0)) if indices is None else ("indices", indices.size(0))
        if count != x.size(0):
            raise ValueError(f"segment_matmul: x has {x.size(0)} rows, so it needs as many {name}, not {count}")
        if indices is not None:
            indices = _checked(Wrapper._plain(indices), weights.size(0), x._offsets)
        return by_own_matrix("segment_matmul", x, weights, indices)


def _checked(indices: torch.Tensor, count: int, offsets: torch.Tensor) -> torch.Tensor:
    """A copy of `indices` beside `offsets`, each from 0 to `count - 1`."""
    missing = (indices < -count) | (indices >= count)
    if not offsets_cache.is_readable(indices):
        torch_private.assert_on_device(~missing.any(), "segment_matmul: an index is out of range for the weights")
    elif missing.any():
        row = int(missing.nonzero()[0])
        raise IndexError(f"segment_matmul: index {int(indices[row])} of row {row} is out of range for {count} weights")
    indices = (indices % count).contiguous()
    return upload(indices, offsets.device) if indices.is_cpu else indices.to(offsets.device)
