"""Pack a vector of bool, int8 or uint8 into bits."""

import torch

from jagged._base import torch_private
from jagged._ops.backend import launchers_for
from jagged._ops.library import registered
from jagged._structure import offsets_cache


@registered(
    "packbits(Tensor x, bool big) -> Tensor", lambda x, big: x.new_empty((x.size(0) + 7) // 8, dtype=torch.uint8)
)
def pack(x: torch.Tensor, big: bool) -> torch.Tensor:
    return launchers_for(x).packbits_fwd(x, (x.size(0) + 7) // 8, big)


def _fake_segments(x: torch.Tensor, indptr: torch.Tensor, big: bool) -> tuple[torch.Tensor, torch.Tensor]:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8), indptr.new_empty(indptr.shape)


@registered("segment_packbits(Tensor x, Tensor indptr, bool big) -> (Tensor, Tensor)", _fake_segments)
def pack_segments(x: torch.Tensor, indptr: torch.Tensor, big: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes and their indptr. Their number takes a read, unless the host knows `indptr` or a graph is captured."""
    count, segments = x.size(0), indptr.size(0) - 1
    if torch_private.is_capturing(x):
        new_indptr, size = _byte_offsets(indptr), min((count + 7 * segments) // 8, count) if segments else 0
    elif indptr.is_cpu or (host := offsets_cache.known(indptr).host_if_known()) is None:
        new_indptr = _byte_offsets(indptr)
        size = _checked_size(_summary(indptr, new_indptr), count)
    else:
        new_indptr = offsets_cache.cached(indptr, "byte offsets", lambda: _byte_offsets(indptr)).clone()
        size = _checked_size(
            offsets_cache.cached(indptr, "byte summary", lambda: _summary(host, _byte_offsets(host))), count
        )
    return launchers_for(x).packbits_fwd(x, size, big, indptr.contiguous(), new_indptr), new_indptr


def _byte_offsets(indptr: torch.Tensor) -> torch.Tensor:
    lengths = indptr.diff(prepend=indptr[:1])
    return (lengths.neg_() >> 3).cumsum_(0).neg_()  # rounds up, where adding 7 could overflow


def _summary(indptr: torch.Tensor, new_indptr: torch.Tensor) -> torch.Tensor:
    """All that the host must know, for one read."""
    return torch.stack([indptr[0], indptr[-1], (indptr[1:] < indptr[:-1]).any(), new_indptr[-1]])


def _checked_size(summary: torch.Tensor, count: int) -> int:
    start, stop, falls, size = summary.tolist()
    if falls or start < 0 or stop > count:
        found = "decreases" if falls else f"runs from {start} to {stop}"
        raise ValueError(f"segment_packbits: indptr must rise within [0, {count}], but it {found}")
    return size
