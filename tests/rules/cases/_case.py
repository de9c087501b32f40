"""One line of the table."""

import ast
import dataclasses
import functools
import importlib
import math
from typing import Literal

import torch

import jagged

_COMMON = {
    "torch": torch,
    "F": torch.nn.functional,
    "nn": torch.nn,
    "aten": torch.ops.aten,
    "jagged": jagged,
    "inf": math.inf,
}


@dataclasses.dataclass(frozen=True)
class Case:
    expression: str
    # For an operator that mixes rows, or has no dense form: what it must give, from lists of rows.
    expected: str | None = None
    _: dataclasses.KW_ONLY
    # Expect the expression's result on one row that holds all the values.
    joined: bool = False
    # The fewest values in a row, and the fewest rows, for which the expression is defined.
    min_len: int = 0
    min_rows: int = 1
    # What fills the result of an empty row where torch refuses one; a tuple for several results.
    empty: float | tuple[float, ...] | None = None
    # Builds the module `net`. Its parameters' gradients are compared, and so are its buffers if rows are mixed.
    net: str | None = None
    # What the host waits for, forward or backward. "lengths": the offsets, unless it has a copy. "data": always.
    reads: Literal["lengths", "data"] | None = None
    # Some tensor in it has two ragged axes, so its memory follows the number of pairs.
    pairs: bool = False
    family: str | None = None

    def __str__(self):
        return self.expression if self.net is None else f"{self.expression} with net = {self.net}"

    @functools.cached_property
    def names(self):
        """The variables in its expressions."""
        trees = [ast.parse(text) for text in (self.expression, self.expected) if text]
        return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}

    @functools.cached_property
    def parts(self):
        """The text of each result, if the expression is a tuple; otherwise the expression alone."""
        tree = ast.parse(self.expression, mode="eval").body
        results = tree.elts if isinstance(tree, ast.Tuple) else [tree]
        return [ast.get_source_segment(self.expression, result) for result in results]

    @functools.cached_property
    def scope(self):
        """The names that an expression sees, apart from its operands."""
        return _COMMON | (vars(importlib.import_module(f"{__package__}.{self.family}")) if self.family else {})

    def evaluate(self, expression, operands):
        return eval(_compiled(expression), self.scope | operands)

    def fit(self, lengths):
        """The nearest lengths on which the case is defined."""
        return [max(length, self.min_len) for length in [*lengths, *range(self.min_rows - len(lengths))]]


def each(expressions, **options):
    """Cases with the same options, from expressions separated by semicolons or line breaks."""
    parts = (part.strip() for line in expressions.splitlines() for part in line.split(";"))
    return [Case(part, **options) for part in parts if part]


@functools.cache
def _compiled(expression):
    return compile(expression, expression, "eval")
