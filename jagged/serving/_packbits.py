"""Pack masks into bits."""

import torch

from jagged._base import torch_private
from jagged._base.checks import require_same_device
from jagged._ops.serving.packbits import pack, pack_segments
from jagged._structure.layout import sequences
from jagged._structure.validation import with_visible_edits
from jagged._tensor.tensor import JaggedTensor, build
from jagged.serving._checks import count_segments
from jagged.serving._operands import dense, entry, values_of


@entry()
def packbits(x: torch.Tensor, bitorder: str = "big") -> torch.Tensor:
    """One bit for each of the n elements of `x`, set if it is not 0, as uint8 `[ceil(n / 8)]`. Spare bits are 0.

    A byte's first element is its highest bit if `bitorder` is "big", and its lowest if "little", as in NumPy.

    >>> packbits(torch.tensor([1, 0, 1, 1, 0, 0, 1, 1, 1, 0, 1])).tolist()
    [179, 160]
    """
    return pack(_as_flags(dense(x, "packbits", "x")).reshape(-1), _is_big(bitorder, "packbits"))


@entry(x="indptr")
def segment_packbits(
    x: torch.Tensor, indptr: torch.Tensor, bitorder: str = "big"
) -> tuple[torch.Tensor, torch.Tensor] | JaggedTensor:
    """`packbits` of each segment `indptr [B + 1]` of `x [n]`: the bytes end to end, and their own indptr.

    A jagged `x [B, j]` needs no `indptr`, and gives one JaggedTensor of bytes.

    The number of bytes takes one read of the device, unless the host knows the offsets. While a CUDA graph is captured
    it is the bound `min(n, (n + 7 * B) // 8)`, and the bytes past the last segment are 0; `x` must then be plain.

    >>> x = torch.tensor([1, 0, 1, 1, 0, 0, 1, 1, 1, 0, 1])
    >>> segment_packbits(x, torch.tensor([0, 2, 2, 11]))
    (tensor([128, 206, 128], dtype=torch.uint8), tensor([0, 1, 1, 3]))
    >>> segment_packbits(jagged.from_lengths(x, [2, 0, 9]), "little").tolist()
    [[1], [], [115, 1]]
    """
    op = "segment_packbits"
    values, segments = values_of(x, op, "x"), count_segments(indptr, op, "indptr")
    if values.dim() != 1:
        raise ValueError(f"{op}: x must be [n], or jagged [B, j], but its shape is {list(x.shape)}")
    require_same_device(op, (values, indptr))
    if isinstance(x, JaggedTensor) and torch_private.is_capturing(values):
        raise RuntimeError(
            f"{op}: a CUDA graph fixes the number of bytes, which for a JaggedTensor must follow its rows; "
            "pass x.values() and x.offsets(), for a result of the largest size that they can need"
        )
    packed, new_indptr = pack_segments(_as_flags(values), indptr, _is_big(bitorder, op))
    if not isinstance(x, JaggedTensor):
        return packed, new_indptr
    return build(packed, sequences(with_visible_edits(new_indptr), segments, (x.max_len + 7) // 8))


def _as_flags(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype in (torch.bool, torch.uint8, torch.int8) else x.bool()


def _is_big(bitorder: str, op: str) -> bool:
    if bitorder not in ("big", "little"):
        raise ValueError(f"{op}: bitorder must be 'big' or 'little', not {bitorder!r}")
    return bitorder == "big"
