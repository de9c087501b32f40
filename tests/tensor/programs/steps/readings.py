"""Steps that compare values, and so show which tensors share memory."""

import contextlib

from tests.tensor.programs.program import Skipped
from tests.tensor.programs.steps._common import step


@step(1)
def read(p):
    x = p.pick(lambda x: True)
    p.check(x.name, x.model)


def read_all(p):
    for x in p.pool:
        with contextlib.suppress(Skipped):
            p.check(x.name, x.model)


def touch_all(p):
    """Add another amount through each tensor, so that the next reading shows which share memory."""
    p.mode = p.mode or "no_grad"
    for x in list(p.pool):
        x.memory.has_hooked_view = False  # no gradient is left to take
        if x.is_editable and x in p.pool:
            with contextlib.suppress(Skipped):
                p.edit(x, f"{x}.add_({x.name[1:]})")
