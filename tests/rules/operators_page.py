"""Write docs/operators.md from the table of cases and the survey: `python -m tests.rules.operators_page`."""

import ast
import importlib
import re
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.rules.cases import TABLE, Case
from tests.rules.survey import verdicts

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

# Cases of every family use these to prepare an operand, which does not make them members of that family.
BASIC = ("pointwise", "in_place", "views", "copies")

INTRODUCTION = """\
<!-- Generated from tests/rules/cases/ and tests/rules/survey/ by `python -m tests.rules.operators_page`. -->

# Operators

Each operator of a family below has a case in `tests/rules/cases/`, whose values and gradients are compared with the
dense operator on each row. [PyTorch's own samples](#pytorchs-samples) cover the others. Where torch offers both a
function and a method, both work. The [reference](reference.md#operators) has the limits of each family.
"""

SURVEY = """\
## PyTorch's samples

`make survey` reads the samples of PyTorch's OpInfo and ModuleInfo as batches, with each axis in turn as the ragged
one, and compares values and gradients with torch's. An operator that runs may still refuse some axes.
"""
VERDICTS = {
    "at once": "### Others that run at once\n\nNo sample of these takes the fallback's groups.\n",
    "by groups": "### By groups of equal rows\n\nAlong some axes these take [the fallback](reference.md#the-fallback), "
    "which costs a dense call for each distinct length.\n",
    "two axes by groups": "These do so only on a tensor with two ragged axes:\n",
    "refused": "### Refused\n\nNo sample of these runs. Most have no batch axis, or go by a tensor's strides.\n"
    "The linear cross entropy [takes `[B, j, D]`](modules.md#losses), which no sample has.\n",
}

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


def listing(names):
    ordered = sorted(names, key=lambda name: (name.rpartition(".")[0], name.lower(), name))
    return textwrap.fill(", ".join(f"`{name}`" for name in ordered if name[0] != "_"), 120)


def family_section(family, uses):
    summary = importlib.import_module(f"tests.rules.cases.{family}").__doc__.partition(".")[0]
    listed = listing({name for use in uses if use.case.family == family for name in use.operators})
    title = family.replace("_", " ").capitalize()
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


def survey_sections(uses):
    """The variants of an operator count as one. One that a family lists is named again only for its fallback."""
    outcomes = defaultdict(set)
    for name, verdict in verdicts.read().items():
        outcomes[re.match(r"(nn\.functional\.|nn\.|fft\.|linalg\.|special\.)?\w+", name)[0]].add(verdict)
    found = {name.replace("nn.functional.", "F."): verdicts.summary(each) for name, each in outcomes.items()}
    listed = {name for use in uses for name in use.operators}
    for verdict, heading in VERDICTS.items():
        names = [name for name in found if found[name] == verdict and ("groups" in verdict or name not in listed)]
        yield f"{heading}\n{listing(names)}\n"


def page():
    found = list(uses())
    families = [*BASIC, *sorted({case.family for case in TABLE} - set(BASIC))]
    sections = [family_section(family, found) for family in families]
    reads = [reads_section(kind, [use for use in found if use.case.family != "pairs"]) for kind in KINDS_OF_READ]
    return "\n".join([INTRODUCTION, *sections, SURVEY, *survey_sections(found), READS, *reads])


def write():
    PAGE.write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    write()
