"""Check offsets that come from a user or a file, and make a layout of them."""

import torch

from jagged._base import torch_private
from jagged._structure import offsets_cache
from jagged._structure.layout import Layout, sequences


def layout_of_offsets(values: torch.Tensor, offsets: torch.Tensor, max_len: int | None, check: bool) -> Layout:
    """The layout of a user's offsets. Costs one read, or none with `max_len` and no `check`."""
    offsets = with_visible_edits(offsets_cache.usable(offsets, values.device, "offsets"))
    if offsets.size(0) == 0:
        raise ValueError("offsets need one entry more than there are rows, so at least [0]")
    total = values.size(0)
    if not offsets_cache.is_readable(offsets):
        if max_len is None:
            raise ValueError(
                "inside a compiled, exported or captured graph the longest row cannot be read; pass max_len"
            )
        if check:
            fits = (offsets[-1] == total) & (offsets.diff() <= max_len).all()
            offsets_cache.assert_valid(
                offsets, fits, "offsets must rise from 0 to the total in steps of at most max_len"
            )
    elif check or max_len is None:
        knowledge = offsets_cache.reread(offsets)
        longest = offsets_cache.check_rows(offsets, total, max_len, "offsets", knowledge)
        knowledge.trusted, max_len = False, longest if max_len is None else max_len
    else:
        offsets_cache.track(offsets).trusted = True
    return sequences(offsets, offsets.size(0) - 1, max_len)


def with_visible_edits(offsets: torch.Tensor) -> torch.Tensor:
    """Tracked `offsets`; or a copy of an inference tensor, whose edits would go unseen and leave caches stale."""
    if not torch_private.is_traced(offsets) and offsets.is_inference():
        return offsets_cache.copied(offsets, torch.clone)
    offsets_cache.track(offsets)
    return offsets


def layout_from_host(
    host: torch.Tensor,
    total: int,
    device: torch.device,
    max_len: int | None,
    name: str,
    dtype: torch.dtype = torch.int64,
    extremes: tuple[int, int] | None = None,
) -> Layout:
    """The checked layout of offsets that the host already has, as int64. Reads nothing from the device.

    A caller that made them from lengths, and knows the shortest and the longest, spares the checks with `extremes`.
    """
    offsets = offsets_cache.from_host(host, device, dtype)
    knowledge = offsets_cache.known(offsets)
    if extremes is not None:
        knowledge.shortest, knowledge.summary = extremes[0], (total, extremes[1])
    longest = offsets_cache.check_rows(offsets, total, max_len, name, knowledge)
    return sequences(offsets, host.size(0) - 1, longest if max_len is None else max_len)
