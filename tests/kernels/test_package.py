"""The shape of the kernel package: what lies where, and what may import what."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "kernels" / "jagged_kernels"


def imported_by(path):
    """The full name of everything that a file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_under(folder):
    return {name for path in folder.rglob("*.py") for name in imported_by(path)}


def test_only_entry_points_lie_loose():
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "fallback", "launchers"}


def test_no_folders_import_each_other_in_a_circle():
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imported_by(path) if name.startswith("jagged_kernels.")}
        graph.setdefault(own, set()).update(used - {own})
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("common") < order.index("runtime") < order.index("launchers") < order.index("fallback")


def test_common_and_the_references_need_no_triton():
    allowed = "jagged_kernels.common.", "jagged_kernels.reference."
    names = imported_under(PACKAGE / "common") | imported_under(PACKAGE / "reference")
    assert {name for name in names if name.startswith(("triton", "jagged")) and not name.startswith(allowed)} == set()


def test_the_references_are_used_only_through_their_entry_point():
    paths = [path for package in (ROOT / "jagged", PACKAGE) for path in package.rglob("*.py")]
    outside = [path for path in paths if not path.is_relative_to(PACKAGE / "reference")]
    found = {name for path in outside for name in imported_by(path) if name.startswith("jagged_kernels.reference")}
    assert found == {"jagged_kernels.reference"}
