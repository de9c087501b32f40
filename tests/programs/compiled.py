"""Run a program again with its later lines in one compiled function, and hand it back for the last checks."""

import re

import torch

from tests.programs import steps
from tests.programs.program import PRELUDE
from tests.programs.refusals import REFUSALS


def can_compile(step):
    return step.__module__ not in (steps.gradients.__name__, steps.readings.__name__)


def _names_in(lines):
    return list(dict.fromkeys(re.findall(r"\bx\d+\b", "\n".join(lines))))


def run_again_compiled(p, first):
    """Lines that were refused are left out, and new leaves are made before the function.

    Return whether it ran. The compiler looks at every tensor and traces the backward pass, so it meets refusals early.
    """
    early, late = (
        [line for line in lines if not line.startswith("try:")] for lines in (p.lines[:first], p.lines[first:])
    )
    before, body = (
        [*early, *(line for line in late if "numbers(" in line)],
        [line for line in late if "numbers(" not in line],
    )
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
        if not any(re.search(message, str(error)) for message in REFUSALS):
            raise p.fault(f"{type(error).__name__}: {error}") from error
        return False
    for name, x in p.variables.items():
        x.real = p.names[name]
    return True
