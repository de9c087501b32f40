"""Run a program again with its later lines in one compiled function, and hand it back for the last checks."""

import re

import torch

from tests.tensor.programs import steps
from tests.tensor.programs.program import PRELUDE
from tests.tensor.programs.refusals import REFUSALS


def can_compile(step):
    """Compiled, even a dense custom Function misses an edit of what it saved."""
    is_watching = step.__module__ in (steps.gradients.__name__, steps.readings.__name__)
    return not is_watching and step is not steps.results.save_in_a_function


def _names_in(lines):
    return list(dict.fromkeys(re.findall(r"\bx\d+\b", "\n".join(lines))))


def run_again_compiled(p, first):
    """Lines that were refused are left out, and new leaves are made before the function.

    Return whether it ran. The compiler looks at every tensor and traces the backward pass, so it meets refusals early.
    """
    lines = [(place >= first and "numbers(" not in line, line) for place, line in enumerate(p.lines)]
    before = [line for is_inside, line in lines if not is_inside and not line.startswith("try:")]
    body = [line for is_inside, line in lines if is_inside and not line.startswith("try:")]
    calls = [call for line in body for call in re.findall(r"= (x\d+\.\w+)\(", line)]
    if len(set(calls)) < len(calls):  # torch may merge two equal calls, whose results then share memory
        return False
    given = [name for name in _names_in(body) if name in _names_in(before)]
    made = "".join(f"{name}, " for name in _names_in(body) if name not in given and name in p.variables)
    p.lines = [
        *before,
        '@torch.compile(backend="aot_eager")',
        f"def compiled({', '.join(given)}):",
        *(f"    {line}" for line in body),
        f"    return [{made}]",
        f"[{made}] = compiled({', '.join(given)})",
    ]
    p.names = dict(PRELUDE)
    torch.compiler.reset()
    try:
        exec("\n".join(p.lines), p.names)
    except Exception as error:
        if not any(re.search(message, str(error)) for message in (*REFUSALS, "an earlier inplace edit did not reach")):
            raise p.fault(f"{type(error).__name__}: {error}") from error
        return False
    for name, x in p.variables.items():
        x.real = p.names[name]
    p.tally["compiled"] += 1
    return True
