"""Each use of a ragged size gives each row its own result."""

import pytest

from jagged.testing import assert_rowwise
from tests.sizes import cases
from tests.sizes.cases import function_of, lines, operands

EVERYWHERE = lines(cases.PREFIXES, cases.ARITHMETIC, cases.SLICES, cases.TABLES, cases.SHAPES)


@pytest.mark.parametrize("expression", [*EVERYWHERE, *lines(cases.NOT_FOR_EMPTY_ROWS)])
def test_agrees_with_each_row_alone(expression):
    run = function_of(expression)
    for lengths in cases.LENGTHS + cases.WITH_EMPTY_ROWS * (expression in EVERYWHERE):
        given = operands(lengths)
        assert_rowwise(run, *given, per_row=[given[4]], tolerance=1e-6)
