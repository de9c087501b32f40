"""Tell a dense operand with an entry for each row, such as `x.mean(1)`, from a table of positions, such as `pos[:T]`.

Both lack an axis, so broadcasting lays either along the ragged one. That is right only for the table.
"""

import torch
from torch.utils.weak import WeakIdKeyDictionary

_per_row = WeakIdKeyDictionary()


def mark_per_row(result: torch.Tensor, rows: int, bound: int) -> torch.Tensor:
    """Remember a result with an entry for each row, in the one case where its size would pass for the bound."""
    if type(rows) is not int or type(bound) is not int or rows == bound:
        _per_row[result] = None
    return result


def require_table(op: str, dense: torch.Tensor, size: int, rows: int, bound: int) -> None:
    """Refuse an operand without a batch axis, and with `size` along a ragged one, that may have meant to have one.

    If that size is the bound, a dense batch reads a table too, and only the operand's origin can speak against it.
    """
    if (size is bound or size == bound) and dense not in _per_row:
        return
    if rows != 1 and dense.size(0) == rows:
        raise ValueError(
            f"{op}: the dense operand {list(dense.shape)} could have an entry for each of the {rows} rows, or for each "
            "position; for rows give it a ragged axis of size 1, as keepdim=True or dense[:, None] does, and for "
            "positions a batch axis of size 1, as dense[None] does"
        )
