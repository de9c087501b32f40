"""Append to a paged KV cache."""

import torch

from jagged._base import dynamo_private
from jagged._base.checks import require_same_device
from jagged._ops.library import FLOAT_DTYPES
from jagged._ops.serving.paged import OP, append, opaque_copy
from jagged.serving._checks import count_segments, index_vector
from jagged.serving._operands import dense, edit_in_place, entry, require_same_rows, values_of

Cache = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

_CACHE_DTYPES = FLOAT_DTYPES | {torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8}


@entry(append_key="append_indptr", kv_indices="kv_indptr")
def append_paged_kv_cache(
    append_key: torch.Tensor,
    append_value: torch.Tensor,
    append_indptr: torch.Tensor,
    paged_kv_cache: Cache,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Copy new keys and values `[nnz, H, D]`, bit for bit, to the ends of B requests in a cache of N pages of P slots.

    `append_indptr [B + 1]` cuts the new tokens into requests. The page table describes the cache after the append:
    `kv_indptr [B + 1]` cuts the page numbers `kv_indices` into requests, and `kv_last_page_len [B]`, from 1 to P,
    counts the filled slots of each last page. Jagged keys and values `[B, j, H, D]` need no `append_indptr`, and
    jagged `kv_indices [B, j]` no `kv_indptr`.

    The cache is `[N, 2, P, H, D]`, keys first, or a tuple of two `[N, P, H, D]`. In the layout "HND", H comes before
    P. If P is 1, its axis may be left out.

    No device is read. On one, a token to which the indices give no slot is skipped; on the CPU that is an error.

    >>> cache = torch.zeros(3, 2, 2, 1, 1)
    >>> keys = jagged.from_rows([[1.0, 2.0, 3.0], [4.0]])[..., None, None]
    >>> pages = jagged.from_rows([[2, 0], [1]])
    >>> append_paged_kv_cache(keys, -keys, cache, pages, torch.tensor([1, 1]))
    >>> cache[:, 0, :, 0, 0].tolist()
    [[3.0, 0.0], [4.0, 0.0], [1.0, 2.0]]
    """
    if kv_layout not in ("NHD", "HND"):
        raise KeyError(f"{OP}: kv_layout must be 'NHD' or 'HND', not {kv_layout!r}")
    key, value = values_of(append_key, OP, "append_key", _CACHE_DTYPES), values_of(append_value, OP, "append_value")
    require_same_rows(OP, append_key=append_key, append_value=append_value)
    if key.dim() != 3 or key.shape != value.shape or key.dtype != value.dtype:
        raise ValueError(
            f"{OP}: append_key and append_value must be [nnz, H, D], or jagged [B, j, H, D], and alike; but they are "
            f"{list(append_key.shape)} of {key.dtype} and {list(append_value.shape)} of {value.dtype}"
        )
    caches = _checked_caches(paged_kv_cache, key, kv_layout)
    requests = count_segments(append_indptr, OP, "append_indptr")
    table = (
        index_vector(values_of(kv_indices, OP, "kv_indices"), OP, "kv_indices"),
        index_vector(kv_indptr, OP, "kv_indptr", requests + 1),
        index_vector(kv_last_page_len, OP, "kv_last_page_len", requests),
    )
    require_same_device(OP, (key, value, append_indptr, *table, *caches))

    def edit(*targets: torch.Tensor) -> None:
        edited = [opaque_copy(cache) if dynamo_private.is_misplaced(cache) else cache for cache in targets]
        append(key, value, append_indptr, *table, kv_layout == "HND", *(*edited, None)[:2])
        for cache, result in zip(targets, edited, strict=True):
            if result is not cache:
                cache.copy_(result)

    # A new cache for each call would cost too much, so even a compiled graph edits this one where it can.
    edit_in_place(OP, tuple(map(_with_fixed_offset, caches)), (key, value), edit)


def _with_fixed_offset(cache: torch.Tensor) -> torch.Tensor:
    """A view that starts at a dynamic offset is edited through a copy. For a cache, a guard on it costs far less."""
    if not dynamo_private.is_misplaced(cache):
        return cache
    fixed = cache.as_strided(cache.shape, cache.stride(), int(cache.storage_offset()))
    return cache if dynamo_private.is_misplaced(fixed) else fixed


def _checked_caches(given: Cache, key: torch.Tensor, layout: str) -> tuple[torch.Tensor, ...]:
    """One combined cache, or those of the keys and of the values."""
    is_combined = isinstance(given, torch.Tensor)
    caches = (given,) if isinstance(given, torch.Tensor) else given
    if not (is_combined or (isinstance(given, tuple) and len(given) == 2)):
        found = f"a tuple of {len(given)}" if isinstance(given, tuple) else type(given).__name__
        raise KeyError(f"{OP}: paged_kv_cache must be a tensor or a tuple (k_cache, v_cache), not {found}")
    for cache in caches:
        if dense(cache, OP, "paged_kv_cache").dtype != key.dtype:
            raise ValueError(f"{OP}: the cache is {cache.dtype} but the new tokens are {key.dtype}; convert them")

    (_, heads, size), shape = key.shape, tuple(caches[0].shape)
    page = shape[1 + is_combined :]
    token = page if len(page) != 3 else page[1:] if layout == "NHD" else page[::2]
    if token != (heads, size) or (shape[1] != 2 if is_combined else caches[-1].shape != shape):
        form = f"P, {heads}, {size}" if layout == "NHD" else f"{heads}, P, {size}"
        raise ValueError(
            f"{OP}: in the layout {layout}, the cache for {heads} heads of {size} must be [N, 2, {form}] or two of "
            f"[N, {form}], but it is {' and '.join(str(list(cache.shape)) for cache in caches)}"
        )
    return caches
