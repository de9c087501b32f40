"""A dense batch in which some rows have no value, such as the third chunk of rows that do not all have three.

Code that walks the chunks of a batch goes on to the last chunk of its longest row. What it computes for rows that have
ended is never used, so the error for them waits until something does use it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import dynamo_private, torch_private
from jagged._tensor import sizes, watch


class Missing(NamedTuple):
    rows: frozenset[int]
    cause: str

    def error(self, op: str) -> IndexError:
        return IndexError(f"{op}: this tensor has no value for some rows. It came from {self.cause}")


class SomeRows(torch.Tensor, sizes.ForResolving):
    """Its batch axis is always known, as its origin."""

    _missing: Missing

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return sizes.resolve(func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor {list(self.shape)} with no value for rows {sorted(self._missing.rows)}>"


dynamo_private.run_eagerly(SomeRows.__torch_function__.__func__)  # type: ignore[attr-defined]


def without_rows(tensor: Any, missing: Missing | None) -> torch.Tensor:
    """Change its class, so that whoever holds it sees that."""
    if missing is not None:
        tensor.__class__, tensor._missing = SomeRows, missing
    elif vars(tensor).pop("_missing", None) is not None:
        tensor.__class__ = torch.Tensor
    return tensor  # type: ignore[no-any-return]


def can_change_kind(target: torch.Tensor) -> bool:
    """Whether an edit may leave a plain tensor as another kind: no view would miss that, and no model keeps it."""
    return type(target) is torch.Tensor and not (torch_private.has_aliases(target) or watch.is_buffer(target))
