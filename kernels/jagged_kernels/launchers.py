"""Every Triton launcher, under the same names as in `jagged_kernels.reference`."""

from jagged_kernels.attention.backward import attention_bwd, attention_joined_bwd, attention_state_bwd
from jagged_kernels.attention.decode import paged_attention_fwd
from jagged_kernels.attention.forward import attention_fwd
from jagged_kernels.copy.cat import cat_fwd
from jagged_kernels.copy.cat_rows import cat_rows_bwd, cat_rows_fwd
from jagged_kernels.copy.copy_rows import copy_rows_fwd, pick_rows_fwd, slice_rows_fwd
from jagged_kernels.copy.reorder import pick_bwd, reorder_fwd
from jagged_kernels.layers.group_norm import group_norm_bwd, group_norm_fwd
from jagged_kernels.layers.windows import filter_bwd, windows_bwd, windows_fwd
from jagged_kernels.matmul.product import product_fwd
from jagged_kernels.padding.dense_grad import combine_bwd
from jagged_kernels.padding.from_dense import combine_fwd, from_dense_fwd
from jagged_kernels.padding.square import square_mul_bwd, square_mul_fwd
from jagged_kernels.padding.to_dense import to_dense_fwd
from jagged_kernels.runtime.devices import INTERPRETED
from jagged_kernels.runtime.row_search import inverse_offsets_fwd
from jagged_kernels.segmented.fused_reduce import fused_reduce_fwd
from jagged_kernels.segmented.linear_scan import linear_scan_bwd, linear_scan_fwd
from jagged_kernels.segmented.reduce import reduce_fwd
from jagged_kernels.segmented.reduce_grad import reduce_bwd
from jagged_kernels.segmented.row_map import row_map_fwd
from jagged_kernels.segmented.scan import scan_fwd
from jagged_kernels.segmented.select import select_fwd
from jagged_kernels.segmented.softmax_lines import softmax_lines_fwd
from jagged_kernels.segmented.sort import sort_fwd
from jagged_kernels.serving.draw import draw_fwd
from jagged_kernels.serving.gated import gated_bwd, gated_fwd
from jagged_kernels.serving.merge import merge_bwd, merge_fwd
from jagged_kernels.serving.norms import rmsnorm_bwd, rmsnorm_fwd
from jagged_kernels.serving.packbits import packbits_fwd
from jagged_kernels.serving.paged import append_fwd
from jagged_kernels.serving.rope import rope_fwd
from jagged_kernels.serving.segments import clear_unclaimed_fwd
from jagged_kernels.serving.speculative import verify_fwd
from jagged_kernels.serving.truncate import truncate_fwd

__all__ = [
    "INTERPRETED",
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
