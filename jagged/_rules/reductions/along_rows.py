"""Reductions along the ragged axis. Each takes torch's own arguments, less the input and `dim`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import torch_private
from jagged._ops.library import wide_dtype
from jagged._ops.reduce import locate_extreme, locate_rank, reduce, sum_of_squares
from jagged._ops.segmented import Rows
from jagged._rules.generic.dtypes import convert, require_real
from jagged._structure import offsets_cache
from jagged._structure.ambiguity import mark_batch
from jagged._structure.layout import Layout
from jagged_kernels.common.precision import widest_float
from jagged_kernels.common.tokens import per_token


class Reduction(NamedTuple):
    """One call. Feature axes that it reduces are flattened into the rows, so a kernel reduces only those."""

    name: str
    values: torch.Tensor
    rows: Rows
    layout: Layout
    dims: Sequence[int]
    source_rows: torch.Tensor | None = None  # down the batch axis: the row that each value came from

    def dense(self, result: torch.Tensor, keepdim: bool) -> torch.Tensor:
        """Put the axes of `result [B, *F]` in the caller's order."""
        batch = self.layout.axes[0]
        if place := batch and batch - sum(dim < batch for dim in self.dims):
            result = result.movedim(0, place).contiguous()
        for dim in sorted(self.dims) if keepdim else ():
            result = result.unsqueeze(dim)
        if self.source_rows is not None:
            return result
        return mark_batch(result, self.layout.rows, batch if keepdim else place, self.layout.starts)

    def indices(self, places: torch.Tensor, keepdim: bool) -> torch.Tensor:
        """`dense`, for places in the rows. Down the batch axis an index also counts the rows that are too short."""
        if self.source_rows is not None:
            tokens = (per_token(self.rows.offsets[:-1], places) + places).masked_fill(places < 0, -1)
            places = torch.nn.functional.pad(self.source_rows, (0, 1), value=-1)[tokens].long()
        return self.dense(places, keepdim)

    def pair(self, results: Sequence[torch.Tensor], keepdim: bool) -> Any:
        values, places = results
        return getattr(torch.return_types, self.name)([self.dense(values, keepdim), self.indices(places, keepdim)])

    def tally(self, flags: torch.Tensor) -> torch.Tensor:
        return reduce(flags, self.rows, "sum", torch.int64)


def reduction(name: str, values: torch.Tensor, layout: Layout, dims: Sequence[int]) -> Reduction:
    rows = Rows(layout.offsets, layout.max_len)
    if len(dims) > 1:
        flattened = layout.feature_dims(dims)
        kept = [size for axis, size in enumerate(values.shape) if axis and axis not in flattened]
        scale = math.prod([values.size(axis) for axis in flattened])
        values = values.movedim(flattened, list(range(1, len(flattened) + 1))).reshape(values.size(0) * scale, *kept)
        rows = Rows(_scaled_offsets(layout.offsets, scale), layout.max_len * scale)
    return Reduction(name, values, rows, layout, dims)


def _scaled_offsets(offsets: torch.Tensor, scale: int) -> torch.Tensor:
    def build() -> torch.Tensor:
        return offsets_cache.derive(lambda parents, dtype: parents[0].to(dtype) * scale, [offsets], torch.int64)

    return offsets_cache.cached(offsets, ("scaled", scale), build)


def _accumulate(op: str, call: Reduction, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    values, dtype = convert(call.name, call.values, dtype, None if op == "mean" else torch.int64)
    if dtype is torch.bool and op == "sum":
        op = "max"
    return call.dense(reduce(values, call.rows, op, dtype), keepdim)


def _without_nans(call: Reduction, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    values, dtype = convert(call.name, call.values, dtype, torch.int64 if call.name == "nansum" else None)
    missing = values.isnan()
    values = values.masked_fill(missing, 0)
    if call.name == "nansum":
        return _accumulate("sum", call._replace(values=values), keepdim, dtype=dtype)
    return call.dense((reduce(values, call.rows, "sum", wide_dtype(dtype)) / call.tally(~missing)).to(dtype), keepdim)


def _logsumexp(call: Reduction, keepdim: bool = False) -> torch.Tensor:
    values, dtype = convert("logsumexp", call.values, None, torch.get_default_dtype())
    return call.dense(reduce(values, call.rows, "logsumexp", dtype), keepdim)


def _extreme(op: str, call: Reduction, keepdim: bool = False) -> torch.Tensor:
    return call.dense(reduce(require_real(call.name, call.values), call.rows, op, call.values.dtype), keepdim)


def _both_extremes(call: Reduction, *, keepdim: bool = False) -> Any:
    return torch.return_types.aminmax((_extreme("min", call, keepdim), _extreme("max", call, keepdim)))


def _extreme_and_position(call: Reduction, keepdim: bool = False) -> Any:
    return call.pair(locate_extreme(require_real(call.name, call.values), call.rows, f"arg{call.name}"), keepdim)


def _position(call: Reduction, keepdim: bool = False) -> torch.Tensor:
    return call.indices(locate_extreme(require_real(call.name, call.values).detach(), call.rows, call.name)[1], keepdim)


def _truth(op: str, call: Reduction, keepdim: bool = False) -> torch.Tensor:
    found = call.dense(reduce(call.values.bool(), call.rows, op, torch.bool), keepdim)
    return found.byte() if call.values.dtype is torch.uint8 else found


def _count_nonzero(call: Reduction) -> torch.Tensor:
    return call.dense(call.tally(call.values.bool()), False)


def _power(base: torch.Tensor, exponent: float) -> torch.Tensor:
    """With a slope of 0 at 0, which is what torch's norms and deviations take."""
    if not base.requires_grad:
        return base**exponent
    is_zero = base == 0
    return (base.masked_fill(is_zero, 1) ** exponent).masked_fill(is_zero, 0 if exponent > 0 else math.inf)


def _dispersion(
    call: Reduction, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None
) -> Any:
    """Two passes, since the mean of squares less the square of the mean cancels."""
    values, dtype = convert(call.name, call.values, None, None)
    mean = reduce(values, call.rows, "mean", wide_dtype(dtype))
    if values.is_complex():
        squares = sum_of_squares(torch.view_as_real(values.resolve_conj()), call.rows, torch.view_as_real(mean)).sum(-1)
    else:
        squares = sum_of_squares(values, call.rows, mean)
    correction = (unbiased is not False) if correction is None else correction
    spread = squares / (call.rows.lengths(squares, squares.dtype) - float(correction)).clamp(min=0)
    spread = call.dense((_power(spread, 0.5) if call.name.startswith("std") else spread).to(dtype.to_real()), keepdim)
    return (spread, call.dense(mean.to(dtype), keepdim)) if call.name.endswith("mean") else spread


def _norm(
    call: Reduction, p: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None, *, ord: Any = None
) -> torch.Tensor:
    order = ord if p is None else p
    order = 2 if order in (None, "fro") else float(order)
    values, dtype = convert("norm", call.values, dtype, None)
    magnitudes = values if order == 2 and not values.is_complex() else values.abs()
    wide = wide_dtype(magnitudes.dtype)
    if order == 2:
        found = _power(sum_of_squares(magnitudes, call.rows), 0.5)
    elif math.isinf(order):
        found = reduce(magnitudes, call.rows, "max" if order > 0 else "min", magnitudes.dtype)
        found = found.masked_fill(found < 0, 0)  # an empty row
    elif order in (0, 1):
        found = reduce(magnitudes if order else magnitudes.sign() + magnitudes.isnan(), call.rows, "sum", wide)
    else:
        found = _power(reduce(_power(magnitudes.to(wide), order), call.rows, "sum", wide), 1 / order)
    return call.dense(found.to(dtype.to_real()), keepdim)


def _last_rank(call: Reduction) -> tuple[torch.Tensor, torch.Tensor]:
    """The rank of the largest value that counts; and whether the result is NaN, which sorts last."""
    nans = call.tally(require_real(call.name, call.values).isnan())
    last = call.rows.lengths(nans) - 1
    return (last - nans, last < nans) if call.name.startswith("nan") else (last, (nans > 0) | (last < 0))


def _at_rank(call: Reduction, rank: torch.Tensor, is_nan: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return locate_rank(call.values, call.rows, torch.where(is_nan, call.rows.lengths(rank) - 1, rank.long()))


def _median(call: Reduction, keepdim: bool = False) -> Any:
    last, is_nan = _last_rank(call)
    return call.pair(_at_rank(call, last // 2, is_nan), keepdim)


def _quantile(call: Reduction, q: Any, keepdim: bool = False, *, interpolation: str = "linear") -> torch.Tensor:
    roundings = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    if interpolation not in (*roundings, "linear", "midpoint"):
        raise ValueError(f"{call.name}: interpolation must be linear, midpoint, {', '.join(roundings)}")
    if isinstance(q, torch.Tensor) and not offsets_cache.is_readable(q):
        torch_private.assert_on_device((q >= 0) & (q <= 1), f"{call.name}: q must lie in [0, 1]")
    elif not 0 <= q <= 1:
        raise ValueError(f"{call.name}: q must lie in [0, 1], but it is {float(q)}")
    if widest_float(call.values.device) is not torch.float64 and call.rows.max_len > 1 << 24:
        raise NotImplementedError(
            f"{call.name}: ranks past 2^24 need float64, which {call.values.device} lacks; call it on x.cpu()"
        )
    values, dtype = convert("quantile", call.values, None, None)
    call = call._replace(values=values.to(dtype))
    last, is_nan = _last_rank(call)
    # In the values' precision, so that 0.7 of 10 steps is a whole rank, unless that precision cannot count them.
    rank = q * last.to(wide_dtype(dtype) if call.rows.max_len <= 1 << 24 else torch.float64)
    if interpolation in roundings:
        return call.dense(_at_rank(call, roundings[interpolation](rank), is_nan)[0], keepdim)
    low, high = (_at_rank(call, bound, is_nan)[0] for bound in (rank.floor(), rank.ceil()))
    weight = torch.full_like(low, 0.5) if interpolation == "midpoint" else (rank - rank.floor()).to(dtype)
    return call.dense(low.lerp(high, weight), keepdim)


def _kthvalue(call: Reduction, k: int, keepdim: bool = False) -> Any:
    offsets, what = call.rows.offsets, "row" if call.source_rows is None else "position"
    if k < 1:
        raise IndexError(f"kthvalue: k counts from 1, but it is {k}")
    if not offsets_cache.is_readable(offsets):
        torch_private.assert_on_device((offsets.diff() >= k).all(), f"kthvalue: a {what} has fewer than k values")
    elif (short := (offsets_cache.host_copy(offsets).diff() < k).nonzero()).numel():
        raise IndexError(f"kthvalue: {what} {int(short[0])} has fewer than {k} values")
    ranks = torch.full_like(call.rows.lengths(call.values), k - 1)
    return call.pair(locate_rank(require_real(call.name, call.values), call.rows, ranks), keepdim)


ALONG_ROWS: dict[str, Callable[..., Any]] = {
    **{op: functools.partial(_accumulate, op) for op in ("sum", "mean", "prod")},
    **{name: functools.partial(_extreme, op) for name, op in (("amax", "max"), ("amin", "min"))},
    **{name: functools.partial(_truth, op) for name, op in (("any", "max"), ("all", "min"))},
    **dict.fromkeys(("nansum", "nanmean"), _without_nans),
    **dict.fromkeys(("logsumexp", "special_logsumexp"), _logsumexp),
    **dict.fromkeys(("max", "min"), _extreme_and_position),
    **dict.fromkeys(("argmax", "argmin"), _position),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _dispersion),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), _norm),
    **dict.fromkeys(("median", "nanmedian"), _median),
    **dict.fromkeys(("quantile", "nanquantile"), _quantile),
    "aminmax": _both_extremes,
    "count_nonzero": _count_nonzero,
    "kthvalue": _kthvalue,
}
