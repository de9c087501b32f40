"""For each registered op, its decomposition into core ATen or the reason that it has none."""

from collections.abc import Callable
from typing import Any

from jagged._ops.export import copies, padded, segmented

# Each takes the arguments of the op of its name.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(copies.inverse_offsets, copies.to_dense, copies.from_dense, copies.combine, copies.square_mul),
        *(copies.copy_runs, copies.cat_rows),
        *(segmented.reduce, segmented.row_map, segmented.scan, segmented.linear_scan, segmented.select),
        segmented.softmax_lines,
        *(padded.attention, padded.attention_state, padded.product),
    )
}

# On the "torch" backend these trace as they are.
TRACEABLE = frozenset(
    "cat convolve tap_product windows group_norm gated rmsnorm add_rmsnorm rope opaque_copy sort reorder".split()
)

_REASONS = {
    "it belongs to a backward pass": """
        attention_bwd attention_joined_bwd combine_bwd convolve_bwd reduce_bwd split_rows square_sum gated_backward
        attention_state_bwd linear_scan_bwd merge_states_backward rmsnorm_backward
        filter_bwd group_norm_bwd pick_bwd windows_bwd
    """,
    "it edits its operands": """
        add_rmsnorm_ append_paged_kv_cache clear_unclaimed gated_into merge_state_in_place rope_
    """,
    "it is put into a graph only by Inductor's passes": "fused_reduce kept_inverse_offsets",
    "its reference plans on the host": "draw truncate verify_chain segment_packbits",
    "it is a step of a serving engine, outside the model": "merge_states packbits paged_attention",
}
REASONS = {name: reason for reason, names in _REASONS.items() for name in names.split()}
