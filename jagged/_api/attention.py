"""Attention with the options that `scaled_dot_product_attention` lacks, on the same fused kernels."""

import math
import numbers
from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import require_same_device, require_size, require_tensor
from jagged._ops import attention as fused
from jagged._ops.library import FLOAT_DTYPES, needs_history, wide_dtype
from jagged._rules.generic.dtypes import autocast
from jagged._tensor.autograd import unwrap
from jagged._tensor.sizes import RaggedSize
from jagged._tensor.tensor import JaggedTensor, wrap_result
from jagged_kernels.common.operands import Scoring, Weighting

Window = int | tuple[int | None, int | None] | None

_OP = "attention"


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    window: Window = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Fused attention within each row of jagged `q [B, j, H, D]`, `k [B, k, Hk, D]` and `v [B, k, Hk, E]`.

    The heads may also come before the ragged axis; Hk must divide H. A row's queries are its last tokens: the last
    query's own key is the last key, and `causal`, `window` and ALiBi count from there. A score is

        softcap * tanh(scale * q . k / softcap) - alibi_slope * distance

    A `window` of n shows the keys at a distance below n. A pair `(left, right)` shows so many on each side of the
    query's own, and all for None or -1. `sinks [H]` are the scores of one more key, whose value is 0, and get a
    gradient. `alibi_slopes` are `[H]` or `[B, H]`.

    The result is `[B, j, H, E]`. With `return_lse` it comes with the log-sum-exp `[B, j, H]` of the scores and the
    sink, in base 2 as `jagged.serving.merge_state` takes it. A query that sees nothing gives 0 and -inf.

    >>> v = jagged.from_rows([[1.0, 3.0, 8.0], [5.0]])[..., None, None]
    >>> attention(v * 0, v * 0, v, causal=True, window=2)[..., 0, 0].tolist()  # equal scores give a mean
    [[1.0, 2.0, 5.5], [5.0]]
    """
    return _attention(q, k, v, causal, (window, softcap, sinks, alibi_slopes), scale, return_lse)


@dynamo_private.allow_in_graph
def _attention(q: Any, k: Any, v: Any, causal: bool, options: Any, scale: float | None, return_lse: bool) -> Any:
    if torch_private.in_functional_grad():
        raise NotImplementedError("torch.func cannot differentiate attention on jagged rows; use torch.autograd.grad")
    with torch_private.no_torch_function():
        query, key, value = _checked(q, k, v)
        queries, keys = query._layout, key._layout
        q, k, v = autocast(unwrap(query), unwrap(key), unwrap(value))
        if q.dtype not in FLOAT_DTYPES or not q.dtype == k.dtype == v.dtype:
            raise ValueError(f"{_OP}: q, k and v need one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
        scoring = scoring_of(_OP, q, queries.rows, causal, *options)
        weighting = Weighting(scale_of(_OP, scale, q), "end" if causal else None)
        setup = fused.set_up(q, query._offsets, key._offsets, queries.max_len, keys.max_len, weighting)
        if not return_lse and all(option is None for option in options):
            return wrap_result(fused.attention(q, k, v, setup), queries)
        result = fused.attention_state(q, k, v, scoring, setup, return_lse)
        return tuple(wrap_result(x, queries) for x in result) if return_lse else wrap_result(result, queries)


dynamo_private.run_eagerly(_attention)  # after a graph break


def _checked(q: Any, k: Any, v: Any) -> tuple[JaggedTensor, JaggedTensor, JaggedTensor]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if type(x) is not JaggedTensor:
            raise TypeError(
                f"{_OP}: {name} must be a JaggedTensor, not {type(x).__name__}; "
                "wrap packed values with jagged.JaggedTensor(values, offsets)"
            )
        if not (x.dim() == 4 and x._layout.is_sequences and x._layout.axes in ((0, 1), (0, 2))):
            raise ValueError(f"{_OP}: {name} must be [B, j, H, D] or [B, H, j, D], but its shape is {list(x.shape)}")
    require_same_device(_OP, (q, k, v))
    if q._layout.rows != k._layout.rows:
        raise ValueError(f"{_OP}: q has {q._layout.rows} rows but k {k._layout.rows}; both need the same")
    k._layout.require_same_rows(v._layout, f"{_OP}, comparing k and v")
    (_, heads, size), (total, key_heads, key_size), values = q._values.shape, k._values.shape, v._values.shape
    if total != values[0]:  # unchecked offsets can be equal all the same
        raise ValueError(f"{_OP}: k and v hold {total} and {values[0]} tokens; both need the same lengths")
    if size != key_size or size == 0 or values[2] == 0:
        raise ValueError(
            f"{_OP}: q, k and v have head sizes {size}, {key_size} and {values[2]}; "
            "the first two must be equal, and none 0"
        )
    if key_heads != values[1] or key_heads == 0 or heads % key_heads:
        raise ValueError(
            f"{_OP}: q, k and v have {heads}, {key_heads} and {values[1]} heads; "
            "k and v need the same number, which must divide that of q"
        )
    return q, k, v


def scale_of(op: str, scale: float | None, q: torch.Tensor) -> float:
    return float(max(q.size(2), 1) ** -0.5) if scale is None else _real(op, "scale", scale)


def scoring_of(
    op: str,
    q: torch.Tensor,
    rows: int,
    causal: bool,
    window: Window,
    softcap: float | None,
    sinks: torch.Tensor | None,
    slopes: torch.Tensor | None,
) -> Scoring:
    """Check the options of a call on the values `q [T, H, D]`, and bring them to the kernels' form."""
    heads, (left, right) = q.size(1), _sides(op, window)
    if causal and right > 0 and isinstance(window, (tuple, list)):
        raise ValueError(f"{op}: causal=True hides the {right} later keys that window={window} asks for; drop one")
    if softcap is not None and not (softcap := _real(op, "softcap", softcap)) > 0:
        raise ValueError(f"{op}: softcap must be above 0, or None for no cap, but it is {softcap}")
    if sinks is not None:
        sinks = _for_each_head(op, "sinks", sinks, q, [(heads,)])
    if slopes is not None:
        slopes = _for_each_head(op, "alibi_slopes", slopes, q, [(heads,), (rows, heads)]).view(-1, heads)
        if slopes.requires_grad and needs_history(slopes):
            raise NotImplementedError(
                f"{op}: alibi_slopes get no gradient; detach them, or learn them in an attn_mask of "
                "F.scaled_dot_product_attention"
            )
    return Scoring(sinks, slopes, left, right, softcap or 0.0)


def _real(op: str, name: str, number: Any) -> float:
    if not isinstance(number, (numbers.Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{op}: {name} must be a number, not {type(number).__name__}")
    if not -math.inf < (number := float(number)) < math.inf:
        raise ValueError(f"{op}: {name} must be finite, not {number}")
    return float(number)


def _sides(op: str, window: Window) -> tuple[int, ...]:
    """How many keys a query sees before and after its own; -1 for all."""
    if window is None:
        return -1, -1
    if any(isinstance(side, RaggedSize) for side in (window if isinstance(window, (tuple, list)) else [window])):
        raise ValueError(f"{op}: window comes from a size that differs from row to row; for the bound, use x.max_len")
    if isinstance(window, (tuple, list)):
        if len(window) != 2:
            raise ValueError(f"{op}: window must be a number or a pair (left, right), not {window}")
        return tuple(-1 if side is None or side == -1 else require_size(side, "a side of window") for side in window)
    if isinstance(window, bool):
        raise TypeError(f"{op}: window must be a number of keys, a pair (left, right) or None, not {window}")
    if (size := require_size(window, "window")) == 0:
        raise ValueError(f"{op}: a window of 0 would hide every key; pass None for no window")
    return size - 1, size - 1


def _for_each_head(op: str, name: str, x: Any, q: torch.Tensor, shapes: list[tuple[int, ...]]) -> torch.Tensor:
    is_dense = not isinstance(require_tensor(x, name, 0), JaggedTensor)
    if not (is_dense and x.is_floating_point() and any(x.shape == shape for shape in shapes)):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(
            f"{op}: {name} must be a dense floating-point {wanted}, but it is {list(x.shape)} of {x.dtype}"
        )
    require_same_device(op, (q, x))
    return x.to(wide_dtype(q.dtype)).contiguous()  # type: ignore[no-any-return]
