"""The indices that kernels need beside the offsets, built on first use and cached."""

import torch

from jagged._base import torch_private
from jagged._ops.backend import launchers_for
from jagged._ops.library import registered
from jagged._structure import offsets_cache
from jagged_kernels.common.operands import inverse_key


@registered(
    "inverse_offsets(Tensor offsets, SymInt count, int step) -> Tensor",
    lambda offsets, count, step: offsets.new_empty(count, dtype=torch.int32),
)
def _inverse_offsets(offsets: torch.Tensor, count: int, step: int) -> torch.Tensor:
    return launchers_for(offsets).inverse_offsets_fwd(offsets, count, step)


def inverse_offsets(offsets: torch.Tensor, count: int, step: int = 1) -> torch.Tensor:
    """The row of tokens `0, step, 2 * step, ...`, as int32 `[count]`. Tokens past the last row get B."""
    return offsets_cache.cached(offsets, inverse_key(count, step), lambda: _inverse_offsets(offsets, count, step))


def inverse_if_built(offsets: torch.Tensor, count: int) -> torch.Tensor | None:
    return offsets_cache.kept(offsets, inverse_key(count))


def longest_first(offsets: torch.Tensor) -> torch.Tensor:
    """The rows in order of falling length."""
    return offsets_cache.cached(offsets, "longest first", lambda: offsets.diff().argsort(descending=True, stable=True))


def uniform_offsets(like: torch.Tensor, rows: int, length: int) -> torch.Tensor:
    """Offsets for `rows` rows of one length, on the device of the offsets `like`."""

    def build() -> torch.Tensor:
        offsets = torch.arange(rows + 1, device=like.device) * length
        if not torch_private.is_traced(offsets):
            offsets_cache.track(offsets).pending = lambda: torch.arange(rows + 1, device="cpu") * length
        return offsets

    return offsets_cache.cached(like, ("uniform", rows, length), build)
