"""The one kind of attention for which torch's variable-length kernel is faster than ours."""

import torch

from jagged_kernels.common.operands import Attention, Ragged
from jagged_kernels.runtime.devices import describe_device

_LONG_ROW = 4096


def suits_torch(call: Attention) -> bool:
    """One query in each of a few long rows, with grouped heads. Torch divides the keys among programs then."""
    q, _, v, queries, keys, weighting, bias, _, _ = call
    if queries.max_len != 1 or not q.is_cuda or min(keys.max_len, keys.total) < _LONG_ROW:
        return False
    (total, heads, size), device = q.shape, describe_device(q.get_device())
    is_plain = bias is None and not weighting.dropout and weighting.silu_scale is None and weighting.causal != "start"
    is_supported = (
        q.itemsize == 2 and size == v.size(2) and size % 8 == 0 and weighting.scale > 0 and keys.total < 2**31
    )
    is_aligned = all(x.stride(2) == 1 and (x.stride(0) | x.stride(1) | x.data_ptr() // 2) % 8 == 0 for x in call[:3])
    leaves_room = keys.total * heads < 2 * device.processors * keys.max_len
    is_decoding = total == queries.offsets.size(0) - 1 and heads > v.size(1)
    has_kernel = device.is_hopper and torch.backends.cuda.is_flash_attention_available()
    return is_plain and is_supported and is_aligned and leaves_room and is_decoding and has_kernel


def _safe_offsets(axis: Ragged) -> torch.Tensor:
    """Torch trusts them, so they must rise within the total even if nobody checked them."""
    return axis.memo(("int32", axis.total), lambda: axis.offsets.clamp(0, axis.total).cummax(0).values.int())


def torch_attention_fwd(call: Attention) -> tuple[torch.Tensor, torch.Tensor]:
    """`attention_fwd` for a call that `suits_torch`."""
    q, k, v, queries, keys, weighting = call[:6]
    sides = _safe_offsets(queries), _safe_offsets(keys), 1, min(keys.max_len, keys.total)
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *sides, 0.0, False, False, scale=weighting.scale
    )
    return out.contiguous(), log_sums.reshape(q.size(1), q.size(0)).repeat(2, 1, 1)
