"""Every operator that has a rule is reached by some case of the table."""

import contextlib

import pytest
import torch

from jagged._rules.pairs.axes import along
from jagged._tensor import pairs_routing, rule_table
from tests.rules.cases import TABLE, each
from tests.rules.cases._check import run
from tests.rules.cases._operands import Operands

EXCUSED = {
    "needs a GPU": "pin_memory _pin_memory record_stream",
    "has no result: test_autograd.py": "backward",
    "watches gradients: test_shortcut.py": "register_hook retain_grad output_nr.__get__",
    "saving: test_serialization.py": "__reduce_ex__",
    "only raises: test_operators.py": "numpy __array__ __dlpack__",
    "torch defines it as another method, whose name it bears": (
        "__abs__ __neg__ __pos__ __pow__ __ipow__ __itruediv__ __rtruediv__"
    ),
}

# These give no tensor, only raise, or are autograd's own calls.
IN_TEST_PAIRS = """
    tolist equal allclose detach_ __deepcopy__ new_empty new_zeros new_ones new_full
    _local_scalar_dense _is_any_true _is_all_true
"""


class Recorder:
    """Stands in for a route's lookup, and notes the names under which it finds rules."""

    def __init__(self, lookup, reached):
        self.lookup, self.reached = lookup, reached

    def __getitem__(self, func):
        rule = self.lookup[func]
        if rule is not None:
            name = rule_table.name_of(func)
            by_tag = rule_table.POINTWISE_IN_PLACE if name.endswith("_") else rule_table.POINTWISE
            self.reached.add(name if name in self.lookup.by_name else by_tag)
        return rule


def reached_by(cases, routing=rule_table):
    """Runs the cases itself, so the answer does not depend on which other tests this process ran."""
    reached = set()
    for case in cases:
        # Without autograd's layer, dispatch sees operators that would have come apart above it.
        for mode in (contextlib.nullcontext, torch.inference_mode):
            operands = Operands(case, case.fit([3, 1, 2]))
            names = operands.as_jagged()
            with pytest.MonkeyPatch.context() as patch, mode():
                for route in ("front_rule_for", "dispatch_rule_for"):
                    patch.setattr(routing, route, Recorder(getattr(routing, route), reached))
                run(case, names, operands.leaves(operands.net))
    return reached


def test_every_rule_has_a_case():
    unreached = {*rule_table.front_rules, *rule_table.dispatch_rules} - reached_by(
        case for case in TABLE if case.family != "pairs"
    )
    excused = {name for names in EXCUSED.values() for name in names.split()}
    assert unreached <= excused, f"add cases to tests/rules/cases/ for: {' '.join(sorted(unreached - excused))}"
    assert excused <= unreached, f"these need no excuse: {' '.join(sorted(excused - unreached))}"


def test_every_rule_for_two_ragged_axes_has_a_case():
    """Names that share a rule need one case between them, unless that rule must know where each takes its axes."""
    rules = {name: entry.rule for name, entry in pairs_routing.dispatch_rules.items()} | pairs_routing.front_rules
    rules = {name: rule for name, rule in rules.items() if rule is not rule_table.front_rules.get(name)}
    reached = rules.keys() & reached_by([case for case in TABLE if case.pairs], pairs_routing)
    shared = {rules[name] for name in reached if getattr(rules[name], "func", None) is not along}
    unreached = {name for name, rule in rules.items() if name not in reached and rule not in shared}
    assert sorted(unreached) == sorted(IN_TEST_PAIRS.split())


def test_only_a_call_on_a_jagged_tensor_counts():
    reached = reached_by(each("x.detach().flip(2) * v.cumsum(0)"))
    assert {"flip", "mul"} <= reached and "cumsum" not in reached
