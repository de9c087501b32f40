"""An indptr cuts tokens into segments. Unlike a JaggedTensor's offsets, it may leave tokens out at either end."""

import torch

from jagged import _offsets, _torch


def require_segments(op: str, name: str, indptr: torch.Tensor, total: int) -> None:
    """Raise if the host can tell, without reading a device, that `indptr` is no set of segments of `total` tokens."""
    if indptr.is_cpu and not _torch.is_traced(indptr):
        if (falls := (indptr[1:] < indptr[:-1]).nonzero()).numel():
            segment = int(falls[0])
            start, stop = indptr[segment : segment + 2].tolist()
            raise ValueError(f"{op}: {name} must never decrease, but segment {segment} runs from {start} to {stop}")
        start, stop = int(indptr[0]), int(indptr[-1])
    else:
        start, (stop, _) = 0, _offsets.known(indptr).summary or (0, 0)
    if start < 0 or stop > total:
        raise ValueError(f"{op}: {name} must stay within [0, {total}], but it runs from {start} to {stop}")
