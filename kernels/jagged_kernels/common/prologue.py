"""A prologue: elementwise steps that a reduction carries out on its operands as it reads them.

Values are numbered, the operands first and then the result of each step. A compiled graph holds a prologue as text.
"""

import functools
import json
from typing import Any, NamedTuple

import torch

# Each step's Triton expression, under the name of the torch function that it stands for.
ARITHMETIC = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "neg": "{} * -1",  # Triton's `-x` loses the sign of a zero
    "abs": "tl.abs({})",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
}
FLOATING = {
    "div": "{} / {}",
    "reciprocal": "1 / {}",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    **{name: f"tl.{name}({{}})" for name in "exp exp2 log log2 sqrt rsqrt erf sin cos floor ceil".split()},
    **{name: f"libdevice.{name}({{}})" for name in ("tanh", "expm1", "log1p")},
    "pow": "libdevice.pow(*tl.broadcast({}, {}))",
}
COMPARISONS = {
    **{"eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}", "ge": "{} >= {}"},
    "isnan": "{0} != {0}",
}
LOGICAL = {"logical_and": "{} & {}", "logical_or": "{} | {}", "logical_not": "{} == 0"}
EXPRESSIONS = ARITHMETIC | FLOATING | COMPARISONS | LOGICAL | {"where": "tl.where({}, {}, {})", "to": "{}"}


class Step(NamedTuple):
    op: str  # one of `EXPRESSIONS`, or "constant"
    dtype: torch.dtype  # to which the arguments are converted first, apart from the condition of "where"
    arguments: tuple[Any, ...]  # the numbers of values; or the constant

    @property
    def conversions(self) -> list[tuple[int, torch.dtype]]:
        """Each argument, with the dtype that the op takes it in."""
        first = torch.bool if self.op == "where" else self.dtype
        return [(value, self.dtype if place else first) for place, value in enumerate(self.arguments)]


class Reduction(NamedTuple):
    op: str  # `reduction_dtypes.py` lists them
    value: int
    source: torch.dtype  # that the value would have in memory
    dtype: torch.dtype


class Prologue(NamedTuple):
    # For each operand: "token" if it broadcasts against `[T, *F]`, or else its placement in `padding/from_dense.py`.
    placements: tuple[str, ...]
    steps: tuple[Step, ...]
    reductions: tuple[Reduction, ...]
    stores: tuple[tuple[int, torch.dtype], ...]  # values that are also written out, as `[T, *F]`


def encode(prologue: Prologue) -> str:
    return json.dumps(prologue, default=lambda dtype: str(dtype).removeprefix("torch."), separators=(",", ":"))


@functools.cache
def decode(text: str) -> Prologue:
    placements, steps, reductions, stores = json.loads(text)
    dtype = vars(torch).__getitem__
    return Prologue(
        tuple(placements),
        tuple(Step(op, dtype(kind), tuple(arguments)) for op, kind, arguments in steps),
        tuple(Reduction(op, value, dtype(source), dtype(kind)) for op, value, source, kind in reductions),
        tuple((value, dtype(kind)) for value, kind in stores),
    )
