"""Write docs/operators.md from the table of cases: `python -m tests.rules.operators_page`."""

import ast
import importlib
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.rules.cases import TABLE, Case

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

# Cases of every family use these to prepare an operand, which does not make them members of that family.
BASIC = ("pointwise", "in_place", "views", "copies")

INTRODUCTION = """\
<!-- Generated from tests/rules/cases/ by `python -m tests.rules.operators_page`. -->

# Operators

Each operator has a case in `tests/rules/cases/`, whose values and gradients are compared with the dense operator on
each row. Where torch offers both a function and a method, both work. So does every operator that ATen tags as
pointwise, listed or not. The [reference](reference.md#operators) has the limits of each family.
"""

READS = """\
## Device reads

A read makes the host wait for the GPU. These operators read, in the forward or the backward pass; the others wait
only where torch would on a plain tensor. [Concepts](concepts.md#device-reads) covers the constructors, and operands
on different offsets. A tensor gets [two ragged axes](pairs.md#device-reads) only once the host has the lengths.

Whether a call reads can depend on its axis and arguments, so each line quotes a case that does and, if there is one,
a case that never does. In them `x` and `y` are jagged `[B, j, 6]`, `xt` and `yt` are their transposes `[B, 6, j]`,
and `ids` is jagged `[B, j]`. [tests/rules/cases](../tests/rules/cases/__init__.py) defines the other names.
"""
KINDS_OF_READ = {
    "lengths": "### Only if the host lacks the lengths\n\nOffsets that came from the host, or were read before, "
    "spare these reads.\n",
    "data": "### On every call\n\nThe size of the result, or whether the call raises, depends on data on the device.\n",
}


class Use(NamedTuple):
    """One result of a case."""

    case: Case
    text: str
    operators: list[str]  # outermost first


def called(node):
    """The operators that an expression applies, outermost first, less those that only make another's argument."""
    if not isinstance(node, ast.Call):
        children = [node.value] if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)
        return [name for child in children for name in called(child)]
    path = ast.unparse(node.func)
    # A helper of the family, or a stack that only gathers the results of a call.
    if isinstance(node.func, ast.Name) or (path == "torch.stack" and isinstance(node.args[0], ast.Call)):
        return [name for argument in node.args[:1] for name in called(argument)]
    if re.fullmatch(r"(torch|F|nn|jagged)(\.\w+)+", path):
        return [path.removeprefix("torch.")]
    if re.fullmatch(r"(aten|operator|copy)(\.\w+)+", path):  # other spellings of what is listed
        return []
    is_method = isinstance(node.func, ast.Attribute) and node.func.attr != "eval"
    return [*([node.func.attr] if is_method else []), *called(node.func)]


def uses():
    """Every use in the table, with only the operators that it is about."""
    texts = [(case, part.replace("net(", f"{case.net}(")) for case in TABLE for part in case.parts]
    found = [Use(case, text, called(ast.parse(text))) for case, text in texts]
    homes = defaultdict(set)
    for outermost_only in (True, False):
        for use in (use for use in found if use.case.family in BASIC):
            for name in use.operators[: 1 if outermost_only else None]:
                if outermost_only or name not in homes:
                    homes[name].add(use.case.family)
    for use in found:
        is_own_table = use.case.family == "pairs"  # its rules stand apart from those of the basic families
        own = [name for name in use.operators if is_own_table or use.case.family in homes.get(name, [use.case.family])]
        yield use._replace(operators=own or use.operators[:1])


def family_section(family, uses):
    summary = importlib.import_module(f"tests.rules.cases.{family}").__doc__.partition(".")[0]
    names = {name for use in uses if use.case.family == family for name in use.operators if name[0] != "_"}
    ordered = sorted(names, key=lambda name: (name.rpartition(".")[0], name.lower()))
    title = family.replace("_", " ").capitalize()
    listed = textwrap.fill(", ".join(f"`{name}`" for name in ordered), 120)
    return f"## {title}\n\n{listed}\n" if summary == title else f"## {title}\n\n{summary}.\n\n{listed}\n"


def reads_section(kind, uses):
    shortest, indices = {}, []
    for use in sorted(uses, key=lambda use: (len(use.text), use.text)):
        if use.operators:
            shortest.setdefault((use.operators[0], use.case.reads), f"`{use.text}`")
        elif use.case.reads == kind and re.fullmatch(r"\w+\[.*\]", use.text):
            indices.append(f"`{use.text}`")
    names = sorted(name for name, reads in shortest if reads == kind)
    lines = [f"| `{name}` | {shortest[name, kind]} | {shortest.get((name, None), '')} |" for name in names]
    table = "\n".join(["| Operator | Reads | Never reads |", "| --- | --- | --- |", *lines])
    return f"{KINDS_OF_READ[kind]}\nIndexing: {', '.join(indices)}.\n\n{table}\n"


def page():
    found = list(uses())
    families = [*BASIC, *sorted({case.family for case in TABLE} - set(BASIC))]
    sections = [family_section(family, found) for family in families]
    reads = [reads_section(kind, [use for use in found if use.case.family != "pairs"]) for kind in KINDS_OF_READ]
    return "\n".join([INTRODUCTION, *sections, READS, *reads])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
