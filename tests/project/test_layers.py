"""Imports run one way: down the table of layers in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATHS = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (ROOT / "jagged", ROOT / "kernels" / "jagged_kernels")
    for path in package.rglob("*.py")
}


def imports_of(path):
    """The project's modules that a file imports, other than for a type checker."""
    found, pending = set(), [ast.parse(path.read_text(encoding="utf-8"))]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in PATHS else node.module for name in names}
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)
    return found & PATHS.keys()


IMPORTS = {module: imports_of(path) for module, path in PATHS.items()}
TABLE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("\n\n")[3].splitlines()[2:]
DEPTHS = {name: depth for depth, line in enumerate(TABLE) for name in re.findall(r"`(\w+)`", line.split("|")[2])}


def entry_of(module):
    return module.partition(".")[2].partition(".")[0] or "__init__"


def depth_of(module):
    return len(TABLE) if module.startswith("jagged_kernels") else DEPTHS[entry_of(module)]


def test_the_table_names_every_module():
    assert DEPTHS.keys() == {entry_of(module) for module in PATHS if not module.startswith("jagged_kernels")}


def test_no_import_runs_upward():
    pairs = [(module, imported) for module, imports in IMPORTS.items() for imported in imports]
    assert ("jagged._tensor.tensor", "jagged._tensor.autograd") in pairs
    assert [pair for pair in pairs if depth_of(pair[1]) < depth_of(pair[0])] == []


def test_no_imports_run_in_a_circle():
    assert {*graphlib.TopologicalSorter(IMPORTS).static_order()} == PATHS.keys()


def test_private_names_of_torch_stay_in_two_modules():
    private = re.compile(r"(?<![\w.])torch(?!\.ops\.)(\.\w+)*\._[a-zA-Z]")  # a rule may name any operator
    users = {module for module, path in PATHS.items() if private.search(path.read_text(encoding="utf-8"))}
    assert {module for module in users if module.startswith("jagged.")} == {
        "jagged._base.torch_private",
        "jagged._base.dynamo_private",
    }
