"""Append to a paged KV cache, and attend to it."""

import torch

from jagged._api.attention import Window, scale_of, scoring_of
from jagged._base import dynamo_private
from jagged._base.checks import require_same_device
from jagged._ops.library import FLOAT_DTYPES, needs_history
from jagged._ops.serving.paged import OP, append, attend, opaque_copy
from jagged.serving._checks import count_segments, index_vector
from jagged.serving._operands import dense, edit_in_place, entry, like, require_same_rows, values_of
from jagged_kernels.common.operands import log_sum_exp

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
    key, value = values_of(append_key, OP, "append_key", _CACHE_DTYPES), values_of(append_value, OP, "append_value")
    require_same_rows(OP, append_key=append_key, append_value=append_value)
    if key.dim() != 3 or key.shape != value.shape or key.dtype != value.dtype:
        raise ValueError(
            f"{OP}: append_key and append_value must be [nnz, H, D], or jagged [B, j, H, D], and alike; but they are "
            f"{list(append_key.shape)} of {key.dtype} and {list(append_value.shape)} of {value.dtype}"
        )
    caches, heads = _checked_caches(OP, paged_kv_cache, kv_layout, key, "the new tokens")
    if heads != key.size(1):
        raise _misfit(OP, caches, kv_layout, *key.shape[1:])
    table = _checked_table(
        OP, kv_indices, kv_indptr, kv_last_page_len, count_segments(append_indptr, OP, "append_indptr")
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


@entry(kv_indices="kv_indptr", q="qo_indptr")
def paged_attention(
    q: torch.Tensor,
    paged_kv_cache: Cache,
    kv_indices: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_last_page_len: torch.Tensor,
    kv_layout: str = "NHD",
    qo_indptr: torch.Tensor | None = None,
    *,
    causal: bool = True,
    window: Window = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention of the last tokens of B requests to all that `append_paged_kv_cache` wrote for them. No gradient.

    `q` is `[B, H, D]` for one token each. For more it is jagged `[B, j, H, D]`, or `[nnz, H, D]` with
    `qo_indptr [B + 1]`. The result has its form. The cache and its table are as for the append, and the cache's heads
    must divide H. The options are those of `jagged.functional.attention`, but `causal` is on by default.

    No device is read. On one, a page that is not in the cache counts as zeros; on the CPU that is an error.

    >>> cache = torch.zeros(3, 2, 2, 1, 1)  # equal keys, so attention is a mean
    >>> cache[:, 1, :, 0, 0] = torch.tensor([[6.0, 0.0], [4.0, 0.0], [1.0, 2.0]])
    >>> paged_attention(torch.ones(2, 1, 1), cache, jagged.from_rows([[2, 0], [1]]), torch.tensor([1, 1])).flatten()
    tensor([3., 4.])
    """
    op = "paged_attention"
    if (queries := values_of(q, op, "q", FLOAT_DTYPES)).dim() != 3:
        raise ValueError(f"{op}: q must be [B, H, D], [nnz, H, D] or jagged [B, j, H, D], but it is {list(q.shape)}")
    caches, heads = _checked_caches(op, paged_kv_cache, kv_layout, queries, "the queries")
    if heads == 0 or queries.size(1) % heads:
        raise ValueError(
            f"{op}: in the layout {kv_layout} the cache has {heads} heads, which must divide the {queries.size(1)} of q"
        )
    requests = count_segments(kv_indptr, op, "kv_indptr")
    table = _checked_table(op, kv_indices, kv_indptr, kv_last_page_len, requests)
    if qo_indptr is not None:
        if (given := count_segments(qo_indptr, op, "qo_indptr")) != requests:
            raise ValueError(f"{op}: there are queries for {given} requests, but pages for {requests}")
    elif queries.size(0) != requests:
        raise ValueError(
            f"{op}: q has {queries.size(0)} tokens for {requests} requests; for other than one each, pass qo_indptr"
        )
    require_same_device(op, (queries, *table, *caches, queries if qo_indptr is None else qo_indptr))
    scoring = scoring_of(op, queries, requests, causal, window, softcap, sinks, alibi_slopes)
    if needs_history(queries, *caches, queries if scoring.sinks is None else scoring.sinks):
        raise RuntimeError(
            f"{op} has no gradient, but an operand requires one; "
            "call it under torch.no_grad(), or use jagged.functional.attention"
        )
    operands = queries, qo_indptr, *table, kv_layout == "HND", *(*caches, None)[:2]
    out, statistics = attend(*operands, scale_of(op, scale, queries), bool(causal), *scoring)
    return (like(q, out), like(q, log_sum_exp(statistics).clone())) if return_lse else like(q, out)


def _with_fixed_offset(cache: torch.Tensor) -> torch.Tensor:
    """A view that starts at a dynamic offset is edited through a copy. For a cache, a guard on it costs far less."""
    if not dynamo_private.is_misplaced(cache):
        return cache
    fixed = cache.as_strided(cache.shape, cache.stride(), int(cache.storage_offset()))
    return cache if dynamo_private.is_misplaced(fixed) else fixed


def _checked_table(
    op: str, indices: torch.Tensor, indptr: torch.Tensor, last_page_len: torch.Tensor, requests: int
) -> tuple[torch.Tensor, ...]:
    return (
        index_vector(values_of(indices, op, "kv_indices"), op, "kv_indices"),
        index_vector(indptr, op, "kv_indptr", requests + 1),
        index_vector(last_page_len, op, "kv_last_page_len", requests),
    )


def _checked_caches(
    op: str, given: Cache, layout: str, tokens: torch.Tensor, name: str
) -> tuple[tuple[torch.Tensor, ...], int]:
    """One combined cache, or those of the keys and of the values, that suit these tokens; and their number of heads."""
    if layout not in ("NHD", "HND"):
        raise KeyError(f"{op}: kv_layout must be 'NHD' or 'HND', not {layout!r}")
    is_combined = isinstance(given, torch.Tensor)
    caches = (given,) if isinstance(given, torch.Tensor) else given
    if not (is_combined or (isinstance(given, tuple) and len(given) == 2)):
        found = f"a tuple of {len(given)}" if isinstance(given, tuple) else type(given).__name__
        raise KeyError(f"{op}: paged_kv_cache must be a tensor or a tuple (k_cache, v_cache), not {found}")
    for cache in caches:
        if dense(cache, op, "paged_kv_cache").dtype != tokens.dtype:
            raise ValueError(f"{op}: the cache is {cache.dtype} but {name} are {tokens.dtype}; convert them")

    (_, heads, size), shape = tokens.shape, tuple(caches[0].shape)
    page = shape[1 + is_combined :]
    token = page if len(page) != 3 else page[1:] if layout == "NHD" else page[::2]
    if len(token) != 2 or token[1] != size or (shape[1] != 2 if is_combined else caches[-1].shape != shape):
        raise _misfit(op, caches, layout, heads if op == OP else "H", size)
    return caches, token[0]


def _misfit(op: str, caches: tuple[torch.Tensor, ...], layout: str, heads: int | str, size: int) -> ValueError:
    form = f"P, {heads}, {size}" if layout == "NHD" else f"{heads}, P, {size}"
    return ValueError(
        f"{op}: in the layout {layout}, the cache for {heads} heads of {size} must be [N, 2, {form}] or two of "
        f"[N, {form}], but it is {' and '.join(str(list(cache.shape)) for cache in caches)}"
    )
