"""Twin of `jagged_kernels.padding.from_dense`."""

from collections.abc import Callable

import torch

from jagged_kernels.common.tokens import as_bits, locate_tokens, per_token, take
from jagged_kernels.reference.row_groups import pieces

OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "rsub": lambda x, d, **out: torch.sub(d, x, **out),
    "mul": torch.mul,
    "div": torch.div,
    "rdiv": lambda x, d, **out: torch.div(d, x, **out),
}


class Entries:
    """The entry of `dense [B, S, *F]` that each token meets."""

    def __init__(self, offsets: torch.Tensor, inverse: torch.Tensor, columns: int, placement: str) -> None:
        self.has_none, self._step = offsets.size(0) == 1 or not columns, int(placement != "row")
        self.index, self.missing = (
            (inverse, None) if self.has_none else locate_tokens(offsets, inverse, inverse.size(0), columns, placement)
        )

    def copy(self, dense: torch.Tensor, tokens: slice, out: torch.Tensor | None = None) -> torch.Tensor:
        """These tokens' entries, or 0 where they have none. It may write them to `out`."""
        index = self.index[tokens]
        if self.has_none or not dense.numel():
            return dense.new_zeros((index.size(0), *dense.shape[2:]))
        if _flattens(dense):
            out = take(dense.flatten(0, 1), index, out)
        else:
            row = index // dense.size(1)
            out = as_bits(dense)[row, index.sub(row, alpha=dense.size(1))].contiguous().view(dense.dtype)
        if self.missing is not None:
            as_bits(out).masked_fill_(per_token(self.missing[tokens], out), 0)
        return out

    def read(self, dense: torch.Tensor, tokens: slice, scratch: torch.Tensor | None) -> torch.Tensor:
        """The same for arithmetic: within one row, a view that broadcasts. It may overwrite `scratch`."""
        if self.missing is None and not self.has_none and _flattens(dense):
            first, last = int(self.index[tokens.start]), int(self.index[tokens.stop - 1])
            if last - first == (tokens.stop - tokens.start - 1) * self._step:
                return dense.flatten(0, 1)[first : last + 1]
        fits = scratch is not None and (scratch.dtype, scratch.shape[1:]) == (dense.dtype, dense.shape[2:])
        return self.copy(dense, tokens, scratch if fits else None)


def _flattens(dense: torch.Tensor) -> bool:
    return 1 in dense.shape[:2] or dense.stride(0) == dense.size(1) * dense.stride(1)


def from_dense_fwd(dense: torch.Tensor, offsets: torch.Tensor, inverse: torch.Tensor, placement: str) -> torch.Tensor:
    return Entries(offsets, inverse, dense.size(1), placement).copy(dense, slice(None))


def combine_fwd(
    values: torch.Tensor,
    dense: torch.Tensor,
    offsets: torch.Tensor,
    inverse: torch.Tensor,
    op: str,
    placement: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    entries, out = Entries(offsets, inverse, dense.size(1), placement), values.new_empty(values.shape, dtype=dtype)
    for part in pieces(values):
        target = out[part]
        OPERATIONS[op](values[part].to(dtype), entries.read(dense, part, target).to(dtype), out=target)
    return out
