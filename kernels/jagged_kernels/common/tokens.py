"""Tokens in plain PyTorch: their rows, their places in a dense tensor, and indexing that takes every dtype.

A token is one entry along the first axis of `values [T, *F]`, and a run is a range of consecutive tokens.
"""

import contextlib
import math
from contextlib import AbstractContextManager
from typing import Any

import torch

from jagged_kernels.common.operands import inverse_key
from jagged_kernels.common.precision import widest_float

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Measured on one x86 core: the sizes from which a fast path is worth the calls that prepare it.
_MANY_TOKENS = 2**13
_MANY_ELEMENTS = 2**16


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """View as integers of the same size, since indexing is missing for float8 and unsigned dtypes."""
    return tensor.view(_WORDS.get(tensor.itemsize, tensor.dtype))


def per_token(flags: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Shape `flags [T]` to broadcast against `values [T, *F]`."""
    return flags.view(-1, *[1] * (values.dim() - 1))


def width_of(values: torch.Tensor) -> int:
    """The elements of one token of `values [T, *F]`."""
    return math.prod(values.shape[1:])


def as_words(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Tensors `[any, *F]` in the largest elements that suit them all, since a CPU indexes an element at a time."""
    if tensors[0].numel() < _MANY_ELEMENTS or not all(x.is_cpu and x.numel() and x.is_contiguous() for x in tensors):
        return [as_bits(x) for x in tensors]
    starts = [start for x in tensors for start in (x.data_ptr(), x.storage_offset() * x.itemsize)]
    word = _WORDS.get(math.gcd(16, width_of(tensors[0]) * tensors[0].itemsize, *starts), torch.complex128)
    return [x.as_strided((x.numel(),), (1,)).view(word).view(x.size(0), -1) for x in tensors]


def take(source: torch.Tensor, index: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """`source[index]`, contiguous. A CPU reads a vector nearly three times as fast as a column."""
    bits = as_bits(source)
    if bits.dim() > 1 and width_of(bits) == 1:
        out = source.new_empty(index.size(0), *source.shape[1:]) if out is None else out
        torch.index_select(bits.flatten(), 0, index, out=as_bits(out).flatten())
        return out
    return torch.index_select(bits, 0, index, out=None if out is None else as_bits(out)).view(source.dtype)


def put(target: torch.Tensor, index: torch.Tensor, tokens: torch.Tensor) -> None:
    """`target[index] = tokens`, which may be one token for all."""
    target, tokens = as_words(target, tokens)
    target.index_copy_(0, index.long(), tokens.expand(index.size(0), *tokens.shape[1:]))


def known_all(flags: torch.Tensor) -> bool:
    """Whether every flag is set, where finding out costs no device read."""
    return flags.is_cpu and bool(flags.all())


def known_valid(offsets: torch.Tensor, total: int) -> bool:
    """Whether `offsets` rise from 0 to a `total` that is not 0, where finding out costs no device read."""
    if not (offsets.is_cpu and total):
        return False
    return int(offsets[0]) == 0 and int(offsets[-1]) == total and known_all(offsets[1:] >= offsets[:-1])


def can_use_run_tokens(offsets: torch.Tensor, total: int) -> bool:
    """Whether `run_tokens` may be used, and is faster than the inverse offsets."""
    return total >= _MANY_TOKENS and known_valid(offsets, total)


def index_dtype(count: int) -> torch.dtype:
    return torch.int32 if count < 2**31 - 1 else torch.int64


def run_tokens(
    starts: torch.Tensor, offsets: torch.Tensor, total: int, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    """`starts[i] + p` for token p of row i, given valid offsets: a running sum of ones, with a jump at each row."""
    shifts = starts.long() - offsets[:-1]
    jumps = shifts.diff(prepend=shifts.new_ones(1)).to(dtype)
    return jumps.new_ones(total + 1).index_add_(0, offsets[:-1], jumps)[:total].cumsum_(0)


def inverse_offsets_fwd(offsets: torch.Tensor, count: int, step: int = 1) -> torch.Tensor:
    """The row of tokens `0, step, 2 * step, ...`, as int32 `[count]`. Tokens past the last row get B."""
    first_entries = ((offsets[1:].long() + (step - 1)) // step).clamp_(0, count)
    row_starts = offsets.new_zeros(count + 1, dtype=torch.int32)
    row_starts.index_add_(0, first_entries, row_starts.new_ones(1).expand_as(first_entries))
    return row_starts[:count].cumsum(0, dtype=torch.int32)


def locate_tokens(
    offsets: torch.Tensor, inverse: torch.Tensor | None, total: int, columns: int, placement: str
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The entry of a flattened `dense [B, S]` that each token meets; and, unless all surely do, which have none.

    The entries are in range either way, provided that B and S are not 0.
    """
    rows = offsets.size(0) - 1
    if placement != "row" and can_use_run_tokens(offsets, total) and known_all((lengths := offsets.diff()) <= columns):
        starts = torch.arange(rows, device=offsets.device) * (0 if placement == "column" else columns)
        starts = starts + columns - lengths if placement == "left" else starts
        return run_tokens(starts, offsets, total, index_dtype(rows * columns)), None
    inverse = inverse_offsets_fwd(offsets, total) if inverse is None else inverse
    if placement == "row" and inverse.is_cpu and total:
        lowest, highest = map(int, inverse.aminmax())
        if lowest >= 0 and highest < rows:
            return inverse, None
    row = inverse.clamp(0, rows - 1).long()
    entry, exists = row, row == inverse
    if placement != "row":
        origins = offsets[1:].long() - columns if placement == "left" else offsets.long()
        wanted = torch.arange(total, device=inverse.device).sub_(origins.index_select(0, row))
        column = wanted.clamp(0, columns - 1)
        exists.logical_and_(column == wanted)
        entry = column if placement == "column" else column.add_(row, alpha=columns)
    return entry, None if known_all(exists) else exists.logical_not_()


def token_inverse(offsets: torch.Tensor, total: int, memo: Any) -> torch.Tensor:
    """The row of each token as int32, or B if it has none."""
    return memo(inverse_key(total), lambda: inverse_offsets_fwd(offsets, total))


def token_rows(offsets: torch.Tensor, total: int, memo: Any) -> torch.Tensor:
    """The same as int64."""
    return token_inverse(offsets, total, memo).long()


def rows_of(offsets: torch.Tensor, count: int, step: int = 1) -> torch.Tensor:
    """The row of tokens `0, step, 2 * step, ...`, or B past the last row, in operators that ONNX has too."""
    ends = offsets[1:].long()
    ends = (ends if step == 1 else (ends + (step - 1)) // step).clamp(0, count)
    # Not `index_add`, whose ONNX form adds to one entry from several threads.
    return ends.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:-1]


def token_positions(offsets: torch.Tensor, total: int, memo: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's row, and how many tokens of that row precede it and follow it."""
    row, token = token_rows(offsets, total, memo), torch.arange(total, device=offsets.device)
    return row, token - offsets[row], offsets[(row + 1).clamp_(max=offsets.size(0) - 1)] - 1 - token


def widest(terms: torch.Tensor) -> torch.Tensor:
    """Terms add one after another, so rounding errors grow with the count: hence double precision where it exists."""
    if not (terms.is_floating_point() or terms.is_complex()):
        return terms
    if terms.dtype is torch.float16:  # twice as fast on a CPU in two steps
        terms = terms.float()
    return terms.to(torch.promote_types(terms.dtype, widest_float(terms.device)))


def add_at(sums: torch.Tensor, index: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """`sums[index] += terms`, in place."""
    if width_of(sums) == 1:
        sums.view(-1).index_add_(0, index, terms.flatten())
    else:
        sums.index_add_(0, index.long(), terms)  # a CPU has a faster way for int64
    return sums


def sum_at(index: torch.Tensor, terms: torch.Tensor, entries: int) -> torch.Tensor:
    """The sums of `terms [T, *F]` by `index [T]`, as `[entries, *F]`. An index of `entries` drops its term."""
    wide = widest(terms)
    return add_at(wide.new_zeros(entries + 1, *terms.shape[1:]), index, wide)[:entries].to(terms.dtype, copy=True)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()
