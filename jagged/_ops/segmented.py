"""The kernels that work along rows, as registered ops. `reduce.py`, `softmax.py` and `scan.py` add derivatives."""

from types import ModuleType
from typing import Any, NamedTuple

import torch

from jagged._ops import padding
from jagged._ops.backend import launchers_for
from jagged._ops.library import ARITHMETIC_DTYPES, memo_of, registered
from jagged._structure import offsets_cache
from jagged_kernels.common.reduction_dtypes import result_dtypes
from jagged_kernels.common.tokens import per_token


class Rows(NamedTuple):
    """The rows of some values, and a bound on their lengths."""

    offsets: torch.Tensor
    max_len: int

    def lengths(self, like: torch.Tensor, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Shaped to broadcast against `like [B, *F]`. Shared, so never to be edited."""
        return per_token(
            offsets_cache.cached(self.offsets, ("lengths", dtype), lambda: self.offsets.diff().to(dtype)), like
        )

    def repeat(self, per_row: torch.Tensor, total: int) -> torch.Tensor:
        """Each token's entry of `per_row [B, *F]`."""
        return padding.from_dense(per_row.unsqueeze(1), self.offsets, total, "row", self.max_len)


def launchers_along_rows(values: torch.Tensor, dtype: torch.dtype) -> ModuleType:
    computable = (values.dtype in ARITHMETIC_DTYPES or values.dtype is torch.bool) and not dtype.is_complex
    return launchers_for(values, computable)


def _empty_results(values: torch.Tensor, length: int, op: str, dtype: torch.dtype) -> list[torch.Tensor]:
    return [
        values.new_empty((length, *values.shape[1:]), dtype=kind) for kind in result_dtypes(op, values.dtype, dtype)
    ]


@registered(
    "reduce(Tensor values, Tensor? center, Tensor offsets, SymInt max_len, str op, str? term, ScalarType dtype) "
    "-> Tensor[]",
    lambda values, center, offsets, max_len, op, term, dtype: _empty_results(values, offsets.size(0) - 1, op, dtype),
)
def run_reduce(
    values: torch.Tensor,
    center: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    op: str,
    term: str | None,
    dtype: torch.dtype,
) -> Any:
    return launchers_along_rows(values, dtype).reduce_fwd(
        values, center, offsets, op, term, dtype, max_len, memo_of(offsets)
    )


@registered(
    "row_map(Tensor x, Tensor? y, Tensor[] statistics, Tensor offsets, SymInt max_len, str op, ScalarType dtype) "
    "-> Tensor",
    lambda x, y, statistics, offsets, max_len, op, dtype: x.new_empty(x.shape, dtype=dtype),
)
def run_row_map(
    x: torch.Tensor,
    y: torch.Tensor | None,
    statistics: list[torch.Tensor],
    offsets: torch.Tensor,
    max_len: int,
    op: str,
    dtype: torch.dtype,
) -> Any:
    return launchers_along_rows(x, dtype).row_map_fwd(x, y, statistics, offsets, op, dtype, max_len, memo_of(offsets))


@registered(
    "reduce_bwd(Tensor grad, Tensor[] extremes, Tensor offsets, SymInt max_len, SymInt total, ScalarType dtype) "
    "-> Tensor",
    lambda grad, extremes, offsets, max_len, total, dtype: grad.new_empty((total, *grad.shape[1:]), dtype=dtype),
)
def run_reduce_bwd(
    grad: torch.Tensor,
    extremes: list[torch.Tensor],
    offsets: torch.Tensor,
    max_len: int,
    total: int,
    dtype: torch.dtype,
) -> Any:
    return launchers_along_rows(grad, dtype).reduce_bwd(
        grad, extremes, offsets, total, dtype, max_len, memo_of(offsets)
    )


@registered(
    "scan(Tensor values, Tensor? factors, Tensor offsets, SymInt max_len, str op, bool reverse, ScalarType dtype) "
    "-> Tensor[]",
    lambda values, factors, offsets, max_len, op, reverse, dtype: _empty_results(values, values.size(0), op, dtype),
)
def run_scan(
    values: torch.Tensor,
    factors: torch.Tensor | None,
    offsets: torch.Tensor,
    max_len: int,
    op: str,
    reverse: bool,
    dtype: torch.dtype,
) -> Any:
    return launchers_along_rows(values, dtype).scan_fwd(
        values, factors, offsets, op, reverse, dtype, max_len, memo_of(offsets)
    )


@registered(
    "select(Tensor keys, Tensor ranks, Tensor offsets, SymInt max_len) -> Tensor",
    lambda keys, ranks, offsets, max_len: keys.new_empty(ranks.shape),
)
def run_select(keys: torch.Tensor, ranks: torch.Tensor, offsets: torch.Tensor, max_len: int) -> Any:
    return launchers_for(keys).select_fwd(keys, ranks, offsets, max_len, memo_of(offsets))
