"""The checks that the samplers share: of a batch of distributions, of uniforms and of settings."""

import numbers
import operator
from typing import NamedTuple, TypeAlias

import torch

from jagged._arguments import require_same_device
from jagged._ops.library import ARITHMETIC_DTYPES, FLOAT_DTYPES
from jagged._ops.serving.sampling import valid_number
from jagged._tensor import JaggedTensor
from jagged.serving._operands import dense, values_of
from jagged_kernels.operands import LONGEST_DISTRIBUTION

Setting: TypeAlias = torch.Tensor | float


class Distributions(NamedTuple):
    """The first three arguments of the samplers' registered ops."""

    scores: torch.Tensor
    offsets: torch.Tensor | None
    max_len: int

    @property
    def rows(self) -> int:
        return self.scores.size(0) if self.offsets is None else self.offsets.size(0) - 1

    def operand(self, given: torch.Tensor, op: str, name: str, shape: str, *sizes: int | None) -> torch.Tensor:
        """A plain floating operand of these sizes, where None is any positive size. `shape` spells them."""
        found = dense(given, op, name, FLOAT_DTYPES).shape
        if len(found) != len(sizes) or any(
            got < 1 if size is None else got != size for got, size in zip(found, sizes, strict=True)
        ):
            raise ValueError(f"{op}: {name} must be {shape} for B = {self.rows} rows, but its shape is {list(found)}")
        require_same_device(op, (self.scores, given))
        return _without_history(given)

    def setting(self, given: Setting, op: str, name: str) -> tuple[torch.Tensor | None, float]:
        """A tensor `[B]`, whose contents are not read, or a scalar on the CPU; or else a valid number."""
        if isinstance(given, torch.Tensor):
            dense(given, op, name, ARITHMETIC_DTYPES)
            if given.dim() and given.shape != (self.rows,):
                raise ValueError(
                    f"{op}: {name} must be a number or [{self.rows}], but its shape is {list(given.shape)}"
                )
            if given.dim() or not given.is_cpu:
                require_same_device(op, (self.scores, given))
                given = given if given.dim() else given.expand(self.rows)
            return _without_history(given), 0.0
        return None, valid_number(_number(given, op, name), op, name)


def _number(given: float, op: str, name: str) -> float:
    if name == "top_k":
        if isinstance(given, (numbers.Integral, torch.SymInt)) and not isinstance(given, bool):
            return operator.index(given)
    elif isinstance(given, (numbers.Real, torch.SymInt, torch.SymFloat)) and not isinstance(given, bool):
        return float(given)
    kind = "an integer" if name == "top_k" else "a number"
    raise TypeError(f"{op}: {name} must be {kind} or a tensor, not {type(given).__name__}")


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def distributions(x: torch.Tensor, op: str, name: str) -> Distributions:
    """A dense `[B, V]` or a jagged `[B, j]`."""
    scores = values_of(x, op, name, FLOAT_DTYPES)
    if x.dim() != 2:
        raise ValueError(f"{op}: {name} must be [B, V], or jagged [B, j], but its shape is {list(x.shape)}")
    return of_length(scores, x._offsets if isinstance(x, JaggedTensor) else None, x.size(1), op)


def of_length(scores: torch.Tensor, offsets: torch.Tensor | None, max_len: int, op: str) -> Distributions:
    if max_len > LONGEST_DISTRIBUTION and scores.size(-1) > LONGEST_DISTRIBUTION:
        raise ValueError(f"{op}: a distribution may have {LONGEST_DISTRIBUTION:,} entries, but these have {max_len:,}")
    return Distributions(_without_history(scores), offsets, max_len)
