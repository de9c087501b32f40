"""Drop the backward graph's check that a gradient has the rows of its output, which would cost a launch or two.

`Wrapper._at_graph_edge` has made that check on the host, and has given the gradient the output's own offsets.
"""

import torch
from torch import fx

from jagged._compile.fusion import nodes
from jagged._compile.fusion.nodes import name_of, reach, value_of
from jagged._structure.offsets_cache import OFFSET_DTYPES, ROWS_DIFFER


def _may_be_offsets(node: fx.Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and value.dim() == 1 and value.dtype in OFFSET_DTYPES


def drop_gradient_checks(graph: fx.Graph) -> bool:
    """Only where all results share their offsets, so that it is plain whose gradient each is. Says whether it did."""
    checks = [
        node for node in graph.nodes if name_of(node) == "_assert_async" and f"backward: {ROWS_DIFFER}" in node.args
    ]
    offsets = {*filter(_may_be_offsets, graph.output_node().all_input_nodes)}
    if not checks or len(offsets) != 1:
        return False
    known = offsets | {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")}
    for check in checks:
        steps = reach([check], lambda node: () if name_of(node) == "eq" else node.all_input_nodes)
        if all(known.issuperset(node.all_input_nodes) for node in steps if name_of(node) == "eq"):
            nodes.erase_unused([*steps])
    return True
