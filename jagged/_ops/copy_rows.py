"""Fill each row with a run of consecutive tokens: the copy behind picking, slicing and padding rows."""

from typing import Any, NamedTuple

import torch

from jagged._ops.backend import launchers_for
from jagged._ops.function import Function
from jagged._ops.indices import inverse_if_built, inverse_offsets
from jagged._ops.library import needs_history, on_saved_backend, registered, save, wide_dtype


class Runs(NamedTuple):
    """Token p of row i is `source[starts[i] + p]`, or 0 outside the source or outside `limits[i] : limits[i + 1]`."""

    total: int
    offsets: torch.Tensor
    starts: torch.Tensor
    limits: torch.Tensor | None = None

    def tokens(self, step: int = 1) -> torch.Tensor:
        """Where each token comes from, as int64 `[total]`, if the runs advance by `step` and stay in their limits."""
        shifts = self.starts.long().sub(self.offsets[:-1], alpha=step)
        shifts = shifts.index_select(0, inverse_offsets(self.offsets, self.total))
        return shifts.add_(torch.arange(self.total, device=shifts.device), alpha=step)


@registered(
    "copy_runs(Tensor source, SymInt total, Tensor offsets, Tensor starts, Tensor? limits) -> Tensor",
    lambda source, total, offsets, starts, limits: source.new_empty((total, *source.shape[1:])),
)
def _copy_runs(
    source: torch.Tensor, total: int, offsets: torch.Tensor, starts: torch.Tensor, limits: torch.Tensor | None
) -> torch.Tensor:
    return launchers_for(source).copy_rows_fwd(source, starts, limits, offsets, total, inverse_if_built(offsets, total))


class _CopyRuns(Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, runs: Runs, back: Runs | None) -> torch.Tensor:
        save(ctx, *runs[1:], *(back[1:] if back else ()))
        ctx.totals = runs.total, source.size(0)
        return _copy_runs(source, *runs)

    @staticmethod
    @on_saved_backend
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        saved, (total, source_total) = ctx.saved_tensors, ctx.totals
        runs = Runs(total, *saved[:3])
        if saved[3:]:
            return copy_runs(grad, Runs(source_total, *saved[3:]), runs), None, None
        return _sum_at(runs.tokens(), grad, source_total), None, None


def _sum_at(tokens: torch.Tensor, terms: torch.Tensor, total: int) -> torch.Tensor:
    """The sums of `terms` by token, in float32 or wider, by whichever operator adds in a fixed order there."""
    wide = terms.to(wide_dtype(terms.dtype))
    sums = wide.new_zeros(total, *terms.shape[1:])
    sums = sums.index_add_(0, tokens, wide) if terms.is_cpu else sums.index_put_((tokens,), wide, accumulate=True)
    return sums.to(terms.dtype)


def copy_runs(source: torch.Tensor, runs: Runs, back: Runs | None) -> torch.Tensor:
    """The values that `runs` describe.

    If no token is read twice, `back` should be the runs that return each to its place: the gradient is then one
    more copy. Without it the gradient is a sum by token, and the runs must stay within the source.
    """
    return _CopyRuns.apply(source, runs, back) if needs_history(source) else _copy_runs(source, *runs)
