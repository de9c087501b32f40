"""Rotary position embedding."""

import math

import torch

from jagged._base.checks import require_same_device, require_size
from jagged._ops.library import FLOAT_DTYPES
from jagged._ops.serving import rope
from jagged._ops.serving.segments import require_segments
from jagged._structure import offsets_cache
from jagged._tensor.sizes import RaggedSize
from jagged._tensor.tensor import JaggedTensor
from jagged.serving._checks import require_real
from jagged.serving._operands import dense, edit_in_place, entry, like, require_same_rows, values_of
from jagged_kernels.common.serving import Frequencies


@entry(q="indptr")
def apply_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    offsets: torch.Tensor,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
    *,
    rotary_dim: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """New `(q, k)`, with pair j of each head turned by `position * rope_theta^(-2j / D) / rope_scale`.

    `q` is `[nnz, Hq, D]` and `k` is `[nnz, Hk, D]`, for an even D. Token `indptr[b] + i` has position
    `offsets[b] + i`, for `indptr [B + 1]` and `offsets [B]`; tokens outside every row are copied. For jagged
    `[B, j, H, D]`, leave `indptr` out. For a position for each token, `offsets` are jagged `[B, j]`, or `[nnz]` with
    an `indptr` of None.

    Pair j is elements `(j, j + D / 2)`, or `(2j, 2j + 1)` with `interleave`. An even `rotary_dim` turns only so many
    first elements, and takes the place of D. `q` and `k` get gradients.

    >>> from jagged import serving
    >>> q = torch.tensor([[[1.0, 2.0, 3.0, 4.0]]])
    >>> serving.apply_rope(q, q, torch.tensor([0, 1]), torch.tensor([2]))[0]
    tensor([[[-3.1440,  1.9196, -0.3391,  4.0392]]])
    """
    op = "apply_rope"
    return _rotated(op, q, k, indptr, offsets, interleave, _plain_spectrum(op, rope_scale, rope_theta), rotary_dim)


@entry(q="indptr")
def apply_rope_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    offsets: torch.Tensor,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
    *,
    rotary_dim: int | None = None,
) -> None:
    """`apply_rope`, written over `q [nnz, Hq, D]` and `k [nnz, Hk, D]`, which must not overlap. It has no gradient.

    >>> from jagged import serving
    >>> qkv = torch.tensor([1.0, 2.0, 3.0, 4.0]).repeat(1, 3, 1)
    >>> serving.apply_rope_inplace(qkv[:, :1], qkv[:, 1:2], torch.tensor([0, 1]), torch.tensor([2]), interleave=True)
    >>> qkv
    tensor([[[-2.2347,  0.0770,  2.9194,  4.0592],
             [-2.2347,  0.0770,  2.9194,  4.0592],
             [ 1.0000,  2.0000,  3.0000,  4.0000]]])
    """
    op = "apply_rope_inplace"
    _rotate(op, q, k, indptr, offsets, interleave, _plain_spectrum(op, rope_scale, rope_theta), rotary_dim)


@entry(q="indptr")
def apply_llama31_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    offsets: torch.Tensor,
    interleave: bool = True,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
    *,
    rotary_dim: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`apply_rope` on `q [nnz, Hq, D]` and `k [nnz, Hk, D]`, with Llama 3.1's frequencies, interleaved by default.

    A pair that makes at least `high_freq_factor` turns over `old_context_len` positions keeps its frequency. One
    that makes at most `low_freq_factor` is slowed by `rope_scale`. Between them the two are blended linearly.

    >>> from jagged import serving
    >>> q = torch.tensor([[[1.0, 0.0, 1.0, 0.0]]])
    >>> serving.apply_llama31_rope(q, q, torch.tensor([0, 1]), torch.tensor([100]))[0]
    tensor([[[ 0.8623, -0.5064,  0.9986,  0.0525]]])
    """
    op = "apply_llama31_rope"
    frequencies = _llama31_spectrum(op, rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len)
    return _rotated(op, q, k, indptr, offsets, interleave, frequencies, rotary_dim)


@entry(q="indptr")
def apply_llama31_rope_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    offsets: torch.Tensor,
    interleave: bool = True,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
    *,
    rotary_dim: int | None = None,
) -> None:
    """`apply_llama31_rope`, written over `q [nnz, Hq, D]` and `k [nnz, Hk, D]`, which must not overlap. No gradient.

    >>> from jagged import serving
    >>> q, k = (jagged.from_rows([torch.tensor([[[1.0, 0.0, 1.0, 0.0]]])]) for _ in "qk")
    >>> serving.apply_llama31_rope_inplace(q, k, torch.tensor([100]))
    >>> k.values()
    tensor([[[ 0.8623, -0.5064,  0.9986,  0.0525]]])
    """
    op = "apply_llama31_rope_inplace"
    frequencies = _llama31_spectrum(op, rope_scale, rope_theta, low_freq_factor, high_freq_factor, old_context_len)
    _rotate(op, q, k, indptr, offsets, interleave, frequencies, rotary_dim)


def _plain_spectrum(op: str, scale: float, theta: float) -> Frequencies:
    slow = 1 / require_real(op, "rope_scale", scale, positive=True)
    return Frequencies(require_real(op, "rope_theta", theta, positive=True), 0.0, 0.0, slow, slow)


def _llama31_spectrum(op: str, scale: float, theta: float, low: float, high: float, context: float) -> Frequencies:
    low = require_real(op, "low_freq_factor", low, positive=False)
    high = require_real(op, "high_freq_factor", high, positive=False)
    if high <= low:
        raise ValueError(f"{op}: high_freq_factor must be above low_freq_factor, but they are {high} and {low}")
    turns = require_real(op, "old_context_len", context, positive=True) / math.tau
    plain = _plain_spectrum(op, scale, theta)
    return Frequencies(plain.theta, turns / (high - low), low / (high - low), plain.slow, 1.0)


def _rotated(
    op: str,
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    offsets: torch.Tensor,
    interleave: bool,
    frequencies: Frequencies,
    rotary_dim: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    values, rows, size = _checked(op, q, k, indptr, offsets, interleave, rotary_dim)
    q_out, k_out = rope.rope(*values, *rows, bool(interleave), frequencies, size)
    return like(q, q_out), like(k, k_out)


def _rotate(
    op: str,
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    offsets: torch.Tensor,
    interleave: bool,
    frequencies: Frequencies,
    rotary_dim: int | None,
) -> None:
    values, rows, size = _checked(op, q, k, indptr, offsets, interleave, rotary_dim)
    settings = *rows, bool(interleave), frequencies
    edit_in_place(
        op, (q, k), (), lambda *own: rope.rope_(*own, *settings, op, size), lambda: rope.rope(*values, *settings, size)
    )


def _checked(
    op: str,
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor | None,
    offsets: torch.Tensor,
    interleave: bool,
    rotary_dim: int | None,
) -> tuple[tuple[torch.Tensor, torch.Tensor], tuple[torch.Tensor | None, torch.Tensor], int]:
    """The values of `q` and `k`, then `indptr` with `starts`, and `rotary_dim`, as the op takes them."""
    queries, keys = values_of(q, op, "q", FLOAT_DTYPES), values_of(k, op, "k")
    require_same_rows(op, q=q, k=k)
    if (
        queries.dim() != 3
        or keys.dim() != 3
        or queries.shape[::2] != keys.shape[::2]
        or (rotary_dim is None and queries.size(2) % 2)
    ):
        tokens = "nnz" if queries is q else "B, j"
        raise ValueError(
            f"{op}: q and k must be [{tokens}, Hq, D] and [{tokens}, Hk, D] for an even D, "
            f"but they are {list(q.shape)} and {list(k.shape)}"
        )
    if keys.dtype != queries.dtype:
        raise ValueError(f"{op}: q and k must have one dtype, but they are {queries.dtype} and {keys.dtype}")
    if isinstance(rotary_dim, RaggedSize):
        raise ValueError(f"{op}: rotary_dim comes from a size that differs from row to row; use the head size")
    size = 0 if rotary_dim is None else int(require_size(rotary_dim, f"{op}: rotary_dim"))
    if rotary_dim is not None and (size % 2 or not 0 < size <= queries.size(2)):
        raise ValueError(f"{op}: rotary_dim must be even, and from 2 to the head size {queries.size(2)}, not {size}")
    if not isinstance(interleave, int) or interleave not in (0, 1):
        raise TypeError(f"{op}: interleave must be True or False, not {interleave!r}")
    if isinstance(offsets, JaggedTensor):
        require_same_rows(op, q=q, offsets=offsets)
        indptr = None
    starts = values_of(offsets, op, "offsets", offsets_cache.OFFSET_DTYPES)
    if indptr is None:
        if starts.shape != queries.shape[:1]:
            raise ValueError(
                f"{op}: jagged offsets, or those without an indptr, need a position for each of the "
                f"{queries.size(0)} tokens, but they are {list(offsets.shape)}"
            )
    elif dense(indptr, op, "indptr", offsets_cache.OFFSET_DTYPES).shape != (starts.numel() + 1,) or starts.dim() != 1:
        raise ValueError(
            f"{op}: indptr must be [B + 1], and offsets [B] with the position of each row's first token, "
            f"but they are {list(indptr.shape)} and {list(offsets.shape)}"
        )
    require_same_device(op, (queries, keys, starts, starts if indptr is None else indptr))
    if indptr is not None:
        require_segments(op, "indptr", indptr, queries.size(0))
    return (queries, keys), (indptr, starts), size
