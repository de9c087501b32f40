"""Under autocast, every case of the table gives the dtypes of the dense call on the same device."""

import re

import pytest
import torch

from jagged import JaggedTensor
from tests.oracle import DEVICE
from tests.rules.cases import TABLE
from tests.rules.cases._check import results_of
from tests.rules.cases._operands import Operands

LOW = torch.bfloat16
# The dtype of the jagged operands, and that of the dense ones and the parameters.
DTYPES = [(torch.float32, torch.float32), (LOW, torch.float32), (LOW, LOW)]
REFUSALS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError)


def dtypes_of(case, expression, names):
    with torch.autocast(DEVICE, LOW):
        results = results_of(case.evaluate(expression, names))
    results = [result[0] if isinstance(result, list) and result else result for result in results]
    return [getattr(result, "dtype", None) for result in results]


def convert(operands, jagged_dtype, dense_dtype):
    for group, dtype in ((operands.ragged, jagged_dtype), (operands.dense, dense_dtype)):
        group.update({name: x.detach().to(dtype) for name, x in group.items() if x.is_floating_point()})
    for net in (operands.net, operands.oracle_net):
        net.to(dense_dtype)


def dense_forms(case, operands):
    """Expressions with their dense operands. The later ones are for cases that use more than torch's own operators."""
    padded = {name: x.to_dense() if isinstance(x, JaggedTensor) else x for name, x in operands.as_jagged().items()}
    padded |= {name: padded[name][..., : max(operands.lengths), :] for name in ("d", "table") if name in padded}
    forms = [(case.expression, padded), (case.expression, next(operands.each_row()))]
    return [*forms, (case.expected, operands.as_lists())] if case.expected else forms


def is_out_of_range(case, form):
    """Ask the CPU, since on a GPU such an index trips an assertion that ends all later CUDA calls."""
    try:
        case.evaluate(*dense_forms(case, Operands(case, case.fit([4, 4, 4]), device="cpu"))[form])
    except REFUSALS as error:
        return re.search("out of (bounds|range)", str(error)) is not None
    return False


def compare(case):
    """The dtypes that the library gives, and those that torch does, for each pair of dtypes that torch takes."""
    for form in range(2 + bool(case.expected)):
        operands, found, expected = Operands(case, case.fit([4, 4, 4])), {}, {}
        if DEVICE != "cpu" and is_out_of_range(case, form):
            continue
        for dtypes in DTYPES:
            convert(operands, *dtypes)
            try:
                expected[dtypes] = dtypes_of(case, *dense_forms(case, operands)[form])
            except REFUSALS:
                continue
            found[dtypes] = dtypes_of(case, case.expression, operands.as_jagged())
        if expected:
            break
    return found, expected


@pytest.mark.parametrize("case", TABLE, ids=str)
def test_results_have_the_dtypes_of_dense_ones(case):
    found, expected = compare(case)
    if not expected:
        pytest.skip("torch refuses it under autocast")
    assert found == expected
