"""A vectorised PyTorch reference for each launcher, with the same name and signature.

They serve every device that Triton does not. Attention and matrix products plan on the host, so they read the
offsets, and may give a large row a call of its own. So do the samplers of jagged rows. No other reference reads
from a device. On a CPU, where reading is free, they take fast paths for valid offsets, and work in chunks that stay in
the cache.
"""

from jagged_kernels.common.tokens import inverse_offsets_fwd
from jagged_kernels.reference import formulas as formulas
from jagged_kernels.reference.attention import attention_bwd, attention_fwd, attention_joined_bwd, attention_state_bwd
from jagged_kernels.reference.copy import (
    cat_fwd,
    cat_rows_bwd,
    cat_rows_fwd,
    copy_rows_fwd,
    pick_rows_fwd,
    slice_rows_fwd,
)
from jagged_kernels.reference.fused_reduce import fused_reduce_fwd
from jagged_kernels.reference.group_norm import group_norm_bwd, group_norm_fwd
from jagged_kernels.reference.matmul import product_fwd
from jagged_kernels.reference.padding import (
    combine_bwd,
    combine_fwd,
    from_dense_fwd,
    square_mul_bwd,
    square_mul_fwd,
    to_dense_fwd,
)
from jagged_kernels.reference.reduce import reduce_bwd, reduce_fwd, row_map_fwd, select_fwd, softmax_lines_fwd
from jagged_kernels.reference.scan import linear_scan_bwd, linear_scan_fwd, scan_fwd
from jagged_kernels.reference.serving.draw import draw_fwd
from jagged_kernels.reference.serving.gated import gated_bwd, gated_fwd
from jagged_kernels.reference.serving.merge import merge_bwd, merge_fwd
from jagged_kernels.reference.serving.norms import rmsnorm_bwd, rmsnorm_fwd
from jagged_kernels.reference.serving.packbits import packbits_fwd
from jagged_kernels.reference.serving.paged import append_fwd, paged_attention_fwd
from jagged_kernels.reference.serving.rope import rope_fwd
from jagged_kernels.reference.serving.segments import clear_unclaimed_fwd
from jagged_kernels.reference.serving.speculative import verify_fwd
from jagged_kernels.reference.serving.truncate import truncate_fwd
from jagged_kernels.reference.sort import pick_bwd, reorder_fwd, sort_fwd
from jagged_kernels.reference.windows import filter_bwd, windows_bwd, windows_fwd

__all__ = [
    "append_fwd",
    "attention_bwd",
    "attention_fwd",
    "attention_joined_bwd",
    "attention_state_bwd",
    "cat_fwd",
    "cat_rows_bwd",
    "cat_rows_fwd",
    "clear_unclaimed_fwd",
    "combine_bwd",
    "combine_fwd",
    "copy_rows_fwd",
    "draw_fwd",
    "filter_bwd",
    "from_dense_fwd",
    "fused_reduce_fwd",
    "gated_bwd",
    "gated_fwd",
    "group_norm_bwd",
    "group_norm_fwd",
    "inverse_offsets_fwd",
    "linear_scan_bwd",
    "linear_scan_fwd",
    "merge_bwd",
    "merge_fwd",
    "packbits_fwd",
    "paged_attention_fwd",
    "pick_bwd",
    "pick_rows_fwd",
    "product_fwd",
    "reduce_bwd",
    "reduce_fwd",
    "reorder_fwd",
    "rmsnorm_bwd",
    "rmsnorm_fwd",
    "rope_fwd",
    "row_map_fwd",
    "scan_fwd",
    "select_fwd",
    "slice_rows_fwd",
    "softmax_lines_fwd",
    "sort_fwd",
    "square_mul_bwd",
    "square_mul_fwd",
    "to_dense_fwd",
    "truncate_fwd",
    "verify_fwd",
    "windows_bwd",
    "windows_fwd",
]
