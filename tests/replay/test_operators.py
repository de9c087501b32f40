"""Each case of the table gives through `graphed` what it gives alone, while all filler is NaN; or it is refused.

`make test-graphed` takes every case, and otherwise a sample runs.
"""

import os
import re

import pytest
import torch

import jagged
from jagged import JaggedTensor
from tests.rules.cases import TABLE
from tests.rules.cases._check import as_real, results_of
from tests.rules.cases._operands import Operands

BATCHES = [3, 1, 9, 4, 2], [5, 0, 2, 11, 1, 3, 4]


def answers(function, operands, net):
    names = operands.as_jagged()
    del names["net"]
    results = [x.values() if isinstance(x, JaggedTensor) else x for x in results_of(function(**names))]
    tracked = [as_real(x) for x in results if torch.is_tensor(x) and x.requires_grad]
    weights = [torch.arange(x.numel(), device=x.device).sin().view(x.shape).to(x.dtype) for x in tracked]
    leaves = operands.leaves(net)
    grads = torch.autograd.grad(tracked, leaves, weights, materialize_grads=True) if tracked else ()
    return results, grads, dict(net.named_buffers())


def check(case):
    batches = [Operands(case, case.fit(lengths), slack=1) for lengths in BATCHES]
    net, oracle_net = batches[0].net, batches[0].oracle_net
    function = jagged.graphed(lambda **names: case.evaluate(case.expression, names | {"net": net}))
    for operands in batches:
        found = answers(function, operands, net)
        expected = answers(
            lambda **names: case.evaluate(case.expression, names | {"net": oracle_net}), operands, oracle_net
        )
        torch.testing.assert_close(found, expected, equal_nan=True)
    assert function.replayer.graphs
    return function


REFUSED = re.compile(
    r"deepcopy|is_pinned|channels_last|bilinear|multi_margin|stft|binomial|\.dist\(|x\.std\(\)|var\((False|\(0)"
)
CASES = [case for case in TABLE if not (case.pairs or case.reads == "data")]


@pytest.mark.parametrize("case", CASES[:: 1 if os.environ.get("JAGGED_EVERY_CASE") else 16], ids=str)
def test_a_case_replays_or_is_refused(case):
    try:
        check(case)
    except NotImplementedError as error:
        assert re.search("graphed cannot replay|captured graph", str(error))
        assert case.reads or REFUSED.search(str(case))
