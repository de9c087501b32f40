"""Arithmetic between a tensor that has the batch axis and a number for each row, which reads nothing."""

from typing import Any

import torch

from jagged._sizes.lifting import number_on_rows
from jagged._sizes.origins import may_have_batch
from jagged._sizes.uses import ROW_STARTS, Use, batch_of, call_again
from jagged._structure.ambiguity import Batch, set_origin
from jagged._tensor.sizes import PLAIN_BOUND
from jagged._tensor.tensor import JaggedTensor


def _spellings(names: str) -> set[str]:
    return {form.format(name) for name in names.split() for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")}


_SCALINGS = _spellings("mul multiply div divide truediv true_divide")
_ALL = _SCALINGS | _spellings("add sub subtract rsub pow floordiv floor_divide mod remainder fmod eq ne lt le gt ge")


def is_binary(use: Use) -> bool:
    """Whether it is arithmetic between one tensor and one number for each row."""
    if not (use.name in _ALL and len(use.args) == 2 and len(use.tensors) == len(use.numbers) == 1):
        return False
    return {*map(id, use.args)} == {id(use.tensors[0]), id(use.numbers[0])}


def is_with_a_number(use: Use) -> bool:
    return is_binary(use) and len(use.sizes) == 1


def dtypes_of(use: Use) -> tuple[torch.dtype, torch.dtype]:
    """Those of the result and of the number."""
    (x,), (number,) = use.tensors, use.numbers
    # Torch computes with a Python number in at least float32, and lets it promote only an integer tensor.
    empty, one = torch.empty(0, dtype=x.dtype, device="cpu"), type(number.value)(1)
    dtype, wide = (
        use.run(lambda item: empty if item is x else one if item is number else item).dtype,
        torch.result_type(empty, one),
    )
    wide = torch.promote_types(wide, torch.float32 if wide.is_floating_point or wide.is_complex else torch.int64)
    return dtype, wide


def arithmetic(use: Use) -> Any:
    if not is_with_a_number(use):
        return NotImplemented
    (x,), (number,), rows = use.tensors, use.numbers, use.rows()
    batch = batch_of(x) or _batch_by_size(use, x, rows)
    may_count_rows = batch is None and "mul" in use.name and x.numel() == rows > 1 and not x.is_floating_point()
    if may_count_rows or (batch is not None and batch[1].holds_row_numbers):
        raise use.refusal("with the numbers of rows, as in arange(B) * T", ROW_STARTS)
    if not isinstance(x, JaggedTensor) and batch is None:
        return NotImplemented

    dtype, wide = dtypes_of(use)
    place = batch[0] - x.dim() if batch and batch[1].size == rows else None
    operand = number_on_rows(number, x.device, wide, place or -1)
    if not isinstance(x, JaggedTensor) and batch and not place:  # heads that are merged into the batch
        operand = operand.repeat_interleave(batch[1].size // rows).view(-1, *[1] * (x.dim() - batch[0] - 1))
    elif not place:
        operand = _over_groups(x, operand)
    result = call_again(torch.Tensor.to, use.again(lambda item: operand if item is number else item), dtype)
    if batch and not isinstance(result, JaggedTensor):
        set_origin(result, {batch[0]: batch[1]})
    return result


def where(use: Use) -> Any:
    """`where(is_valid, index, T)`."""
    if not (len(use.args) == 3 and len(use.numbers) == 1 and len(use.jagged) == len(use.tensors) == 2):
        return NotImplemented
    (number,), x, rows = use.numbers, use.jagged[1], use.rows()
    if (batch := batch_of(x)) is None or batch[1].size != rows:
        return NotImplemented
    operand = number_on_rows(number, x.device, torch.result_type(x._values, number.value), batch[0] - x.dim())
    return use.again(lambda item: operand if item is number else item)


def _batch_by_size(use: Use, x: torch.Tensor, rows: int) -> tuple[int, Batch] | None:
    if not may_have_batch(x, rows):
        return None
    if use.name not in _SCALINGS or not (x.is_floating_point() or x.is_complex()):
        raise ValueError(
            f"{use.name}: the first axis of the dense operand {list(x.shape)} could be the batch of {rows} rows, or "
            "have that size by chance, and a ragged size has a value for each row. For rows use x.lengths(), and "
            f"otherwise give the operand a leading axis, as dense[None] does. {PLAIN_BOUND}"
        )
    return 0, Batch(rows, rows)


def _over_groups(x: Any, numbers: torch.Tensor) -> torch.Tensor:
    """One for each row, as a dense operand of a batch that is split into groups or merged with features."""
    layout = x._layout
    is_merged = layout.features([False] * x.dim(), merged=True)
    sizes = [
        *[1] * len(layout.ragged),
        *(size if own else 1 for size, own in zip(x._values.shape[1:], is_merged, strict=True)),
    ]
    return layout.restore(numbers.view(layout.rows, *[1] * len(sizes)).expand(-1, *sizes))  # type: ignore[no-any-return]
