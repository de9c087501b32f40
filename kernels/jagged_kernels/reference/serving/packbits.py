"""The reference for `jagged_kernels.serving.packbits`."""

import torch


def packbits_fwd(
    x: torch.Tensor, size: int, big: bool, indptr: torch.Tensor | None = None, new_indptr: torch.Tensor | None = None
) -> torch.Tensor:
    count, bit, x = x.size(0), torch.arange(8, device=x.device), x.view(torch.uint8) != 0
    if not size:
        return x.new_empty(0, dtype=torch.uint8)
    if indptr is None or new_indptr is None:
        flags = torch.nn.functional.pad(x, (0, 8 * size - count)).view(size, 8)
    else:
        byte = torch.arange(size, device=x.device)
        segment = torch.searchsorted(new_indptr[1:-1].long(), byte, right=True)
        start = indptr[segment] + 8 * (byte - new_indptr[segment])
        windows = torch.nn.functional.pad(x, (0, 8)).unfold(0, 8, 1)
        flags = windows[start.clamp(0, count)] & (bit < (indptr[1:][segment] - start)[:, None])
    return (flags.view(torch.uint8) << (7 - bit if big else bit).byte()).sum(1, dtype=torch.uint8)
