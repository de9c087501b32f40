"""The checks that the samplers share: of a batch of distributions, of uniforms and of settings."""

import numbers
from typing import NamedTuple, TypeAlias

import torch

from jagged._base.checks import require_same_device
from jagged._ops.library import ARITHMETIC_DTYPES, FLOAT_DTYPES
from jagged._ops.serving.sampling import valid_number
from jagged.serving._operands import dense, values_of
from jagged_kernels.common.operands import LONGEST_DISTRIBUTION

Setting: TypeAlias = torch.Tensor | float


class Distributions(NamedTuple):
    """The first three arguments of the samplers' registered ops."""

    scores: torch.Tensor
    offsets: torch.Tensor | None
    max_len: int

    @property
    def rows(self) -> int:
        return self.scores.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def uniforms(self, given: torch.Tensor, op: str, spelling: str, *sizes: int) -> torch.Tensor:
        """`uniform_samples` of these sizes, where a first of -1 is any number of rounds but 0."""
        found = dense(given, op, "uniform_samples", FLOAT_DTYPES).shape
        if found != sizes and not (found[1:] == sizes[1:] and sizes[0] == -1 and found[0] > 0):
            raise ValueError(
                f"{op}: uniform_samples must be {spelling} for B = {self.rows} rows, but its shape is {list(found)}"
            )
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
        return None, _number(given, op, name)


def _number(given: float, op: str, name: str) -> float:
    if type(given) is int or (type(given) is float and name != "top_k"):  # the abstract classes are slow to ask
        return valid_number(given, op, name)
    kinds = (numbers.Integral, torch.SymInt) if name == "top_k" else (numbers.Real, torch.SymInt, torch.SymFloat)
    if isinstance(given, bool) or not isinstance(given, kinds):
        kind = "an integer" if name == "top_k" else "a number"
        raise TypeError(f"{op}: {name} must be {kind} or a tensor, not {type(given).__name__}")
    return valid_number(float(given), op, name)


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def distributions(x: torch.Tensor, op: str, name: str) -> Distributions:
    """A dense `[B, V]` or a jagged `[B, j]`."""
    scores, shape = values_of(x, op, name, FLOAT_DTYPES), x.shape
    if len(shape) != 2:
        raise ValueError(f"{op}: {name} must be [B, V], or jagged [B, j], but its shape is {list(shape)}")
    return of_length(scores, None if scores is x else x._offsets, shape[1], op)  # type: ignore[attr-defined]


def of_length(scores: torch.Tensor, offsets: torch.Tensor | None, max_len: int, op: str) -> Distributions:
    if max_len > LONGEST_DISTRIBUTION and scores.size(-1) > LONGEST_DISTRIBUTION:
        raise ValueError(f"{op}: a distribution may have {LONGEST_DISTRIBUTION:,} entries, but these have {max_len:,}")
    return Distributions(_without_history(scores), offsets, max_len)
