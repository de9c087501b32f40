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
    """The project's modules that a file imports anywhere: also within a function, or for a type checker."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in PATHS else node.module for name in names}
    return found & PATHS.keys()


IMPORTS = {module: imports_of(path) for module, path in PATHS.items()}
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
TABLE = PAGE[PAGE.index("| Layer |") :].split("\n\n")[0].splitlines()[2:]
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


def test_no_folders_import_each_other():
    def folder(module):
        return PATHS[module].parent

    graph = {}
    for module, imports in IMPORTS.items():
        # A loose module may serve the folders beside it, and gather them.
        apart = [
            other
            for other in map(folder, imports)
            if not (other.is_relative_to(folder(module)) or folder(module).is_relative_to(other))
        ]
        graph.setdefault(folder(module), set()).update(apart)
    assert ROOT / "jagged" / "_rules" / "shape" in graph[ROOT / "jagged" / "_rules" / "indexing"]
    assert {*graphlib.TopologicalSorter(graph).static_order()} == graph.keys()


def test_only_entry_points_lie_loose():
    def loose(folder):
        return {path.stem for path in (ROOT / folder).glob("*.py")} - {"__init__"}

    assert {name for name in loose("jagged") if name.startswith("_")} == {"__main__"}
    assert loose("kernels/jagged_kernels") == {"launchers", "fallback"}
    assert not [name for name in loose("tests") if name.startswith("test_")]


def test_private_names_of_torch_stay_in_the_base():
    private = re.compile(r"(?<![\w.])torch(?!\.ops\.)(\.\w+)*\._[a-zA-Z]")  # a rule may name any operator
    users = {module for module, path in PATHS.items() if private.search(path.read_text(encoding="utf-8"))}
    assert {module for module in users if module.startswith("jagged.")} == {
        "jagged._base.compiler_names",
        "jagged._base.dynamo_private",
        "jagged._base.replay_private",
        "jagged._base.torch_private",
    }
