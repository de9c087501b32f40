"""The parts of the references that trace with dynamic sizes, which the decompositions for export share with them."""

from jagged_kernels.reference.attention import by_distance, hstu_mask, softmax_with_sinks
from jagged_kernels.reference.padding import OPERATIONS
from jagged_kernels.reference.reduce import NO_TOKEN, map_group, reduce_group
from jagged_kernels.reference.row_groups import Group
from jagged_kernels.reference.scan import JOINS, State

__all__ = [
    "JOINS",
    "NO_TOKEN",
    "OPERATIONS",
    "Group",
    "State",
    "by_distance",
    "hstu_mask",
    "map_group",
    "reduce_group",
    "softmax_with_sinks",
]
