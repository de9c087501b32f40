"""The segment GEMM, under the names that serving code knows it by."""

import torch

from jagged._base.checks import require_same_device, require_size
from jagged._ops.library import FLOAT_DTYPES
from jagged._ops.serving.segments import require_segments, segment_product
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor
from jagged.serving._checks import index_vector
from jagged.serving._operands import dense, entry, like, values_of

_OP = "segment_gemm"


class SegmentGEMMWrapper:
    """Multiplies each segment of a batch by a matrix of its own, with the kernels of `x @ w`.

    It keeps no state. Scratch memory comes from torch's allocator, so a workspace is accepted and never used.

    >>> x, weights = torch.tensor([[1.0], [2.0], [3.0], [4.0]]), torch.tensor([[[10.0]], [[100.0]]])
    >>> SegmentGEMMWrapper().forward(x, weights, 2, False, seg_lens=torch.tensor([2, 1])).tolist()
    [[10.0], [20.0], [300.0], [0.0]]
    """

    def __init__(self, workspace_buffer: torch.Tensor | None = None) -> None:
        pass

    def reset_workspace_buffer(self, new_workspace_buffer: torch.Tensor | None) -> None:
        """Does nothing, as no workspace is used."""

    def forward(
        self,
        x: torch.Tensor,
        weights: torch.Tensor,
        batch_size: int,
        weight_column_major: bool,
        seg_lens: torch.Tensor | None = None,
        seg_indptr: torch.Tensor | None = None,
        weight_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Segment b of `x [rows, d_in]` times `weights[weight_indices[b]]`, by default `weights[b]`: `[rows, d_out]`.

        `weights` are `[W, d_in, d_out]`, or `[W, d_out, d_in]` if `weight_column_major`. `seg_indptr [B + 1]`, or else
        `seg_lens [B]`, gives the B = `batch_size` segments; rows outside all of them give 0. A jagged `x [B, j, d_in]`
        needs neither, and gives a jagged result. Gradients flow to `x` and `weights`.

        No device is read. On one, a segment whose index names no matrix gives 0; on the CPU that is an error.

        >>> x, weights = jagged.from_rows([[[1.0], [2.0]], [[3.0]]]), torch.tensor([[[10.0]], [[100.0]]])
        >>> SegmentGEMMWrapper().forward(x, weights, 2, False, weight_indices=torch.tensor([1, 0])).tolist()
        [[[100.0], [200.0]], [[30.0]]]
        """
        return segment_gemm(
            x, weights, batch_size, weight_column_major, seg_lens, seg_indptr=seg_indptr, weight_indices=weight_indices
        )


@entry(x="seg_indptr")
def segment_gemm(
    x: torch.Tensor,
    weights: torch.Tensor,
    batch_size: int,
    weight_column_major: bool,
    seg_lens: torch.Tensor | None,
    seg_indptr: torch.Tensor | None,
    weight_indices: torch.Tensor | None,
) -> torch.Tensor:
    values, max_len = values_of(x, _OP, "x", FLOAT_DTYPES), x.max_len if isinstance(x, JaggedTensor) else None
    if values.dim() != 2:
        raise ValueError(f"{_OP}: x must be [rows, d_in], or jagged [B, j, d_in], but its shape is {list(x.shape)}")
    if max_len is not None and (seg_lens is not None or batch_size != x.size(0)):
        raise ValueError(f"{_OP}: a jagged x of {x.size(0)} rows takes that batch_size, and no seg_lens")
    matrices = _checked_weights(weights, values, weight_column_major)
    indptr = _checked_indptr(seg_lens, seg_indptr, require_size(batch_size, "batch_size"), values.size(0))
    index = _checked_index(weight_indices, batch_size, weights.size(0))
    require_same_device(_OP, (values, weights, indptr, indptr if index is None else index))
    if batch_size == 0:
        return like(x, values[:, :0] @ matrices[:, :0].sum(0))  # zeros, with gradients
    return like(
        x, segment_product(values, matrices[:batch_size] if index is None else matrices, indptr, index, max_len)
    )


def _checked_weights(weights: torch.Tensor, values: torch.Tensor, is_column_major: bool) -> torch.Tensor:
    """As `[W, d_in, d_out]`."""
    shape, depth = dense(weights, _OP, "weights").shape, values.size(1)
    if len(shape) != 3 or shape[2 if is_column_major else 1] != depth:
        form = f"[W, d_out, {depth}], as they are column major," if is_column_major else f"[W, {depth}, d_out]"
        raise ValueError(f"{_OP}: weights must be {form} to meet x, but their shape is {list(shape)}")
    if weights.dtype != values.dtype:
        raise ValueError(f"{_OP}: x is {values.dtype} but the weights are {weights.dtype}; convert one with .to()")
    return weights.mT if is_column_major else weights


def _checked_indptr(lengths: torch.Tensor | None, indptr: torch.Tensor | None, count: int, total: int) -> torch.Tensor:
    if indptr is not None:
        name, indptr = "seg_indptr", index_vector(indptr, _OP, "seg_indptr", count + 1).contiguous()
    elif lengths is not None:
        name, indptr = (
            "the running sum of seg_lens",
            offsets_cache.running_sums(index_vector(lengths, _OP, "seg_lens", count)),
        )
    else:
        raise ValueError(f"{_OP}: a plain x needs seg_lens or seg_indptr")
    require_segments(_OP, name, indptr, total)
    return indptr


def _checked_index(index: torch.Tensor | None, count: int, matrices: int) -> torch.Tensor | None:
    if index is None or dense(index, _OP, "weight_indices").numel() == 0:
        if matrices < count:
            raise ValueError(f"{_OP}: without weight_indices, {count} segments need as many weights, not {matrices}")
        return None
    index = index_vector(index, _OP, "weight_indices", count).contiguous()
    if index.is_cpu and offsets_cache.is_readable(index) and (strays := (index < 0) | (index >= matrices)).any():
        segment = int(strays.nonzero()[0])
        raise IndexError(f"{_OP}: index {index[segment]} of segment {segment} is out of range for {matrices} weights")
    return index
