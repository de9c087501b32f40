"""Every operator that has a rule is reached by some case of the table."""

import contextlib

import pytest
import torch

from jagged._tensor import plans, rule_table
from tests.rules.cases import TABLE, each
from tests.rules.cases._check import run
from tests.rules.cases._operands import Operands

EXCUSED = {
    "needs a GPU": "pin_memory _pin_memory record_stream",
    "has no result: test_autograd.py": "backward",
    "watches gradients: test_shortcut.py": "register_hook retain_grad output_nr.__get__",
    "not in every release of torch: test_linear_loss.py": "linear_cross_entropy",
    "stands for many operators: tests/sizes, test_rows_of_rows.py": "<sized> <watched> <noted> <inner_rows>",
    "only under export: test_boundary.py": "<exported_sizes>",
    "reached through Dynamo: test_attention_flex.py": "flex_attention",
    "only raises: test_tokenwise.py": "data_ptr",
    "saving: test_serialization.py": "__reduce_ex__",
    "takes lists: test_foreach.py": " ".join(
        name
        for name, _ in rule_table.table
        if name.startswith(("_foreach_", "_amp_foreach_", "_fused_ad", "_fused_sgd"))
    ),
    "only raises: test_operators.py": "numpy __array__ __dlpack__",
    "torch defines it as another method, whose name it bears": (
        "__abs__ __neg__ __pos__ __pow__ __ipow__ __itruediv__ __rtruediv__"
    ),
}


class Recorder:
    """Stands in for a route's lookup, and notes the names under which it finds rules."""

    def __init__(self, lookup, reached):
        self.lookup, self.reached = lookup, reached

    def __getitem__(self, func):
        rule = self.lookup[func]
        if rule is not None:
            name = rule_table.name_of(func)
            by_tag = rule_table.POINTWISE_IN_PLACE if name.endswith("_") else rule_table.POINTWISE
            self.reached.add(name if (name, self.lookup.route) in rule_table.table else by_tag)
        return rule


def reached_by(cases):
    """Runs the cases itself, so the answer does not depend on which other tests this process ran."""
    reached = set()
    for case in cases:
        # Without autograd's layer, dispatch sees operators that would have come apart above it.
        for mode in (contextlib.nullcontext, torch.inference_mode):
            operands = Operands(case, case.fit([3, 1, 2]))
            names = operands.as_jagged()
            with pytest.MonkeyPatch.context() as patch, mode():
                patch.setattr(plans, "_plans", {})
                for route in ("function_rules", "dispatch_rules"):
                    patch.setattr(rule_table, route, Recorder(getattr(rule_table, route), reached))
                run(case, names, operands.leaves(operands.net))
    return reached


def test_every_rule_has_a_case():
    own = {name for name, _ in rule_table.table if "::" not in name or name.startswith("jagged::")}  # not declared ones
    unreached = own - reached_by(TABLE)
    excused = {name for names in EXCUSED.values() for name in names.split()}
    assert unreached <= excused, f"add cases to tests/rules/cases/ for: {' '.join(sorted(unreached - excused))}"
    assert excused <= unreached, f"these need no excuse: {' '.join(sorted(excused - unreached))}"


def test_only_a_call_on_a_jagged_tensor_counts():
    reached = reached_by(each("x.detach().flip(2) * v.cumsum(0)"))
    assert {"flip", "mul"} <= reached and "cumsum" not in reached
