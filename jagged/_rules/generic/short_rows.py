"""Dense parts of a batch that some rows are too short for. Those rows are left with no value."""

from collections.abc import Sequence
from typing import Any

import torch

from jagged._structure import offsets_cache
from jagged._structure.ambiguity import mark_batch, origin_of
from jagged._tensor import copied_views
from jagged._tensor.autograd import unwrap
from jagged._tensor.inplace import mutate
from jagged._tensor.some_rows import Missing, SomeRows, can_change_kind, without_rows
from jagged._tensor.tensor import JaggedTensor


def _rows_below(x: JaggedTensor, length: int) -> frozenset[int]:
    lengths = offsets_cache.host_copy(x._offsets).diff().tolist()
    return frozenset(row for row, own in enumerate(lengths) if own < length)


def _chunk_in(x: Any, indices: Sequence[Any] | None) -> int | None:
    """The number of the one chunk that these indices take from each row, if some row has it."""
    if not (isinstance(x, JaggedTensor) and x._layout.is_sequences and indices):
        return None
    place = indices[x._layout.axes[1]]
    if type(place) is not int or place < 0 or sum(index is not None for index in indices) > 1:
        return None
    is_chunks = offsets_cache.known(x._offsets).counts_chunks and offsets_cache.is_readable(x._offsets)
    return place if is_chunks and len(_rows_below(x, place + 1)) < x._layout.rows else None


def _batch_dim(x: JaggedTensor) -> int:
    """Once the ragged axis is gone."""
    batch, ragged = x._layout.axes
    return batch - (ragged < batch)


def _rows_and_tokens(x: JaggedTensor, place: int) -> Sequence[torch.Tensor]:
    """The rows that reach this position, and their tokens there."""

    def build() -> torch.Tensor:
        host = offsets_cache.host_copy(x._offsets)
        (rows,) = (host.diff() > place).nonzero().unbind(1)
        return offsets_cache.upload(torch.stack([rows, host[rows] + place]), x.device)

    return offsets_cache.cached(x._offsets, ("position", place), build).unbind()


def read_chunk(x: Any, indices: Sequence[Any] | None, cause: str) -> torch.Tensor | None:
    """`x[:, i]` along chunks; None for any other index."""
    if (place := _chunk_in(x, indices)) is None:
        return None
    (rows, tokens), values, dim = _rows_and_tokens(x, place), unwrap(x), _batch_dim(x)
    column = values.new_zeros(x._layout.rows, *values.shape[1:]).index_copy(0, rows, values.index_select(0, tokens))
    column = mark_batch(copied_views.watch(x, column.movedim(0, dim) if dim else column), x._layout.rows, dim)
    return without_rows(column, Missing(_rows_below(x, place + 1), cause))


def write_chunk(x: Any, indices: Sequence[Any] | None, value: SomeRows) -> None:
    """`x[:, i] = value`, in the rows that have that chunk."""
    place = _chunk_in(x, indices)
    if place is None or not value._missing.rows <= _rows_below(x, place + 1):
        raise value._missing.error("__setitem__")
    dim = _batch_dim(x)
    if value.dim() != x.dim() - 1 or list(origin_of(value) or ()) != [dim]:
        raise value._missing.error("__setitem__")
    rows, tokens = _rows_and_tokens(x, place)
    source = value.movedim(dim, 0).expand(x._layout.rows, *x._values.shape[1:]).index_select(0, rows).to(x.dtype)
    mutate(x, lambda values: values.index_copy_(0, tokens, source), [source])


def copy_into_dense(target: torch.Tensor, x: Any) -> torch.Tensor | None:
    """As a model keeps its last positions, in `state.copy_(x[..., -4:])`. None if the rows do not fit."""
    if type(x) is not JaggedTensor or not (x._layout.is_sequences and offsets_cache.is_readable(x._offsets)):
        return None
    if x.shape != target.shape:
        return None
    (batch, ragged), size = x._layout.axes, x._layout.max_len
    values = unwrap(x)
    if values.size(0) == x._layout.rows * size:
        return target.copy_(x._layout.restore(values.unflatten(0, (x._layout.rows, size))))
    if list(origin_of(target) or ()) != [batch] or not can_change_kind(target):
        return None
    short = _rows_below(x, size)
    cause = (
        f"copy_: row {min(short)} is shorter than the {size} positions of its target along axis {ragged}. Code that "
        "pads short rows only if `T < n` does not, as Python compares the bound; call it in jagged.map_rows(fn, x)"
    )
    return without_rows(target.copy_(x.to_dense()), Missing(short, cause))
