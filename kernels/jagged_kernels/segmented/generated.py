"""Write a prologue out as a Triton function."""

import functools
import hashlib
import linecache
import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from jagged_kernels.common.prologue import EXPRESSIONS, Prologue, Step
from jagged_kernels.runtime.launch import TRITON_DTYPES


def _type(dtype: torch.dtype) -> str:
    return f"tl.{'int1' if dtype is torch.bool else TRITON_DTYPES[dtype].codegen_name()}"


def _expression(step: Step) -> str:
    if step.op != "constant":
        return EXPRESSIONS[step.op].format(*(f"v{value}.to({_type(dtype)})" for value, dtype in step.conversions))
    (number,) = step.arguments
    return f"tl.full((), {number if math.isfinite(number) else f'float({str(number)!r})'}, {_type(step.dtype)})"


def source_of(prologue: Prologue) -> str:
    """A function from a tuple of operands to a tuple of the values to reduce, and then those to store."""
    count = len(prologue.placements)
    lines = [f"operands[{place}]" for place in range(count)] + [*map(_expression, prologue.steps)]
    results = [reduction.value for reduction in prologue.reductions] + [value for value, _ in prologue.stores]
    body = "".join(f"    v{value} = {line}\n" for value, line in enumerate(lines))
    return f"def prologue(operands):\n{body}    return ({''.join(f'v{value}, ' for value in results)})\n"


@functools.cache
def jit(source: str) -> Any:
    """Triton reads a function's source with `inspect`, which finds it in `linecache`."""
    name = f"<prologue {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    names = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(source, name, "exec"), names)
    return triton.jit(names["prologue"])
