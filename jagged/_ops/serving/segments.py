"""An indptr cuts tokens into segments. Unlike a JaggedTensor's offsets, it may leave tokens out at either end."""

import torch

from jagged._base import torch_private
from jagged._ops.backend import launchers_for
from jagged._ops.library import needs_history, ragged, registered
from jagged._ops.product import Matrix, multiply
from jagged._structure import offsets_cache
from jagged_kernels.common.serving import unclaimed


def require_segments(op: str, name: str, indptr: torch.Tensor, total: int) -> None:
    """Raise if the host can tell, without reading a device, that `indptr` is no set of segments of `total` tokens."""
    if indptr.is_cpu and not torch_private.is_traced(indptr):
        if (falls := (indptr[1:] < indptr[:-1]).nonzero()).numel():
            segment = int(falls[0])
            start, stop = indptr[segment : segment + 2].tolist()
            raise ValueError(f"{op}: {name} must never decrease, but segment {segment} runs from {start} to {stop}")
        start, stop = int(indptr[0]), int(indptr[-1])
    else:
        start, (stop, _) = 0, offsets_cache.known(indptr).summary or (0, 0)
    if start < 0 or stop > total:
        raise ValueError(f"{op}: {name} must stay within [0, {total}], but it runs from {start} to {stop}")


@registered("clear_unclaimed(Tensor(a!) out, Tensor indptr, Tensor? index, SymInt matrices) -> ()", lambda *_: None)
def _clear_unclaimed(out: torch.Tensor, indptr: torch.Tensor, index: torch.Tensor | None, matrices: int) -> None:
    launchers_for(out).clear_unclaimed_fwd(out, indptr, index, matrices)


def segment_product(
    x: torch.Tensor, weights: torch.Tensor, indptr: torch.Tensor, index: torch.Tensor | None, max_len: int | None
) -> torch.Tensor:
    """Each of the B > 0 segments of `x [T, K]` times its matrix of `weights [W, K, N]`; 0 for a row that has none.

    A `max_len` promises that the segments are no longer, and cover `x`. The indices are contiguous, and are not read.
    """
    total, matrices = x.size(0), weights.size(0)

    def product(x: torch.Tensor) -> torch.Tensor:
        rows = ragged(indptr, total, total if max_len is None else max_len)
        return multiply(Matrix(x.unsqueeze(1), rows), Matrix(weights.unsqueeze(1)), None, index).squeeze(1)

    if max_len is not None and index is None:
        return product(x)
    if needs_history(x, weights):  # the rows must be left out of both gradients too
        left_out = unclaimed(total, indptr, index, matrices)
        return product(x.masked_fill(left_out, 0)).masked_fill(left_out, 0)
    out = product(x)
    _clear_unclaimed(out, indptr, index, matrices)
    return out
