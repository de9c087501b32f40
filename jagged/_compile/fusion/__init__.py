"""Two passes that run before Inductor's own, and fuse the registered ops with their neighbours.

Each gives a valid graph by itself, and leaves one that holds nothing of ours as it is.
"""

from torch import fx

from jagged._base import compiler_names
from jagged._compile.fusion import assertions, decompositions, gathers, reductions
from jagged._compile.fusion.nodes import is_ours


def _is_wanted(graph: fx.Graph) -> bool:
    """A user who asks Inductor to round as eager code does gets the eager kernels."""
    return any(map(is_ours, graph.nodes)) and not getattr(compiler_names.inductor_config, "emulate_precision_casts", 0)


def before_partition(module: fx.GraphModule) -> None:
    """On the joint graph, so that the backward pass can compute cheap values again instead of saving them."""
    if assertions.drop_gradient_checks(module.graph):
        module.recompile()
    if _is_wanted(module.graph):
        compiler_names.remove_noop_ops(module.graph)  # so that equal tensors are one node
        decompositions.decompose(module.graph)
        module.recompile()


def after_partition(module: fx.GraphModule) -> None:
    """On a forward or a backward graph, where it is known which values must reach memory."""
    if _is_wanted(module.graph):
        reductions.fuse_prologues(module.graph)
        gathers.open_gathers(module.graph)
        module.recompile()
