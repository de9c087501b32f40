"""HSTU's attention, whose weights are a SiLU of the scores. It runs on the fused attention kernel."""

from typing import Any

import torch

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import require_same_device, require_size, require_tensor
from jagged._ops import attention as fused
from jagged._ops.library import FLOAT_DTYPES, wide_dtype
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES, Layout
from jagged._tensor.autograd import unwrap
from jagged._tensor.tensor import JaggedTensor, wrap
from jagged_kernels.common.operands import Weighting


@dynamo_private.allow_in_graph
def hstu_mha(
    max_seq_len: int,
    alpha: float,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_offsets: torch.Tensor | None = None,
    causal: bool = True,
    dropout_pr: float = 0.0,
    training: bool = True,
    num_targets: torch.Tensor | None = None,
    attn_scale: torch.Tensor | float | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    min_full_attn_seq_len: int = 0,
    *,
    check: bool = True,
) -> torch.Tensor:
    """For each row and head, `out[a] = sum over allowed b of silu(alpha * q[a] . k[b]) / max_seq_len * v[b]`.

    `q` and `k` are `[T, H, D]`, `v` and the result `[T, H, E]`, and `seq_offsets` end at T. Without `seq_offsets` they
    are JaggedTensors `[B, j, H, D]`. `max_seq_len` is only the divisor. `attn_scale` replaces its reciprocal: a number,
    or a tensor with one entry in all or one for each token.

    A token sees itself and those before it. The last `num_targets[i]` tokens of row i do not see each other, and the
    first `contextual_seq_len` see all but those targets. A `max_attn_len` above 0 limits how far a token looks back,
    except for the targets and the `min_full_attn_seq_len` tokens before them, if that is above 0.

    >>> q, v = torch.full((3, 1, 1), 10.0), torch.tensor([1.0, 2.0, 4.0]).view(3, 1, 1)
    >>> hstu_mha(100, 1.0, q, q, v, torch.tensor([0, 2, 3])).flatten()
    tensor([1., 3., 4.])
    """
    if torch_private.in_functional_grad():
        raise NotImplementedError("torch.func cannot differentiate hstu_mha; use torch.autograd.grad")
    if not causal:
        raise ValueError("hstu_mha: causal must be True, as HSTU's mask is defined for no other case")
    if not 0 <= dropout_pr <= 1:
        raise ValueError(f"hstu_mha: dropout_pr must lie in [0, 1], but it is {dropout_pr}")
    if isinstance(alpha, torch.Tensor):
        raise TypeError("hstu_mha: alpha must be a number; multiply q by a tensor instead")
    divisor = require_size(max_seq_len, "max_seq_len")
    window = require_size(max_attn_len, "max_attn_len")
    context = require_size(contextual_seq_len, "contextual_seq_len")
    full = require_size(min_full_attn_seq_len, "min_full_attn_seq_len")
    with torch_private.no_torch_function():
        layout = None
        if seq_offsets is None:
            layout, offsets, (q, k, v, attn_scale) = _unwrapped(q, k, v, attn_scale)
        _require_operands(q, k, v, attn_scale)
        total = q.size(0)
        if seq_offsets is not None:
            offsets = _checked_offsets(seq_offsets, q, check)
        targets = None if num_targets is None else offsets_cache.usable(num_targets, q.device, "num_targets")
        if targets is not None and targets.size(0) != offsets.size(0) - 1:
            raise ValueError(f"hstu_mha: there are {offsets.size(0) - 1} rows, but {targets.size(0)} num_targets")
        if attn_scale is None and divisor == 0 and total != 0:
            raise ValueError("hstu_mha: max_seq_len divides the weights, so it must not be 0")

    dtype = q.dtype
    if isinstance(attn_scale, torch.Tensor):
        gain = 1.0
        if dtype is torch.float16:  # the sums are scaled only afterwards, and until then may lie outside its range
            q, k, v = q.float(), k.float(), v.float()
    else:
        gain = 1 / max(divisor, 1) if attn_scale is None else float(attn_scale)
    dropout = dropout_pr if training else 0.0
    gain, dropout = (0.0, 0.0) if dropout == 1 else (gain, dropout)
    weighting = Weighting(float(alpha), "start", dropout, None, gain, window, context, full)
    out = fused.attention(q, k, v, fused.set_up(q, offsets, offsets, total, total, weighting, targets=targets))
    if isinstance(attn_scale, torch.Tensor):
        out = (out * attn_scale.to(wide_dtype(dtype)).reshape(-1, 1, 1)).to(dtype)
    return out if layout is None else wrap(out, layout)


def _unwrapped(q: Any, k: Any, v: Any, attn_scale: Any) -> tuple[Layout, torch.Tensor, list[Any]]:
    for x in (q, k, v, *([attn_scale] if isinstance(attn_scale, JaggedTensor) else [])):
        if type(x) is not JaggedTensor or not x._layout.is_sequences or x._layout.axes != STANDARD_AXES:
            raise ValueError("hstu_mha: pass seq_offsets, or else q, k and v as JaggedTensors [B, j, H, D]")
        q._layout.require_same_rows(x._layout, "hstu_mha")
    return q._layout, q._offsets, [unwrap(x) if isinstance(x, JaggedTensor) else x for x in (q, k, v, attn_scale)]


def _require_operands(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, attn_scale: Any) -> None:
    tensors = [require_tensor(x, name, 0) for x, name in ((q, "q"), (k, "k"), (v, "v"))]
    tensors += [attn_scale] if isinstance(attn_scale, torch.Tensor) else []
    if any(isinstance(x, JaggedTensor) for x in tensors):
        raise TypeError(
            "hstu_mha: with seq_offsets the operands must be plain tensors; leave those out, or pass values()"
        )
    if q.dim() != 3 or v.dim() != 3 or k.shape != q.shape or v.shape[:2] != q.shape[:2]:
        raise ValueError(
            "hstu_mha: the values of q and k must be [T, H, D] and those of v [T, H, E], but they are "
            f"{list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if q.dtype not in FLOAT_DTYPES or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"hstu_mha: q, k and v need one floating-point dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    require_same_device("hstu_mha", tensors)
    for scale in tensors[3:]:
        if scale.numel() != 1 and not (scale.dim() > 0 and scale.size(0) == scale.numel() == q.size(0)):
            raise ValueError(
                f"hstu_mha: attn_scale needs one entry, or one for each of the {q.size(0)} tokens, "
                f"but its shape is {list(scale.shape)}"
            )


def _checked_offsets(given: torch.Tensor, q: torch.Tensor, check: bool) -> torch.Tensor:
    offsets = offsets_cache.usable(given, q.device, "seq_offsets")
    if offsets.size(0) == 0:
        raise ValueError("seq_offsets need one entry more than there are rows, so at least [0]")
    if check and offsets_cache.is_readable(offsets):
        offsets_cache.check_rows(offsets, q.size(0), None, "seq_offsets", offsets_cache.known(offsets))
    elif check:
        offsets_cache.assert_valid(offsets, offsets[-1] == q.size(0), "seq_offsets must rise from 0 to the length of q")
    return offsets
