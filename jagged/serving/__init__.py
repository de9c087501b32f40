"""Operators for serving language models, under the names and signatures of FlashInfer 0.1.5."""

from jagged.serving._gated import gelu_tanh_and_mul, silu_and_mul
from jagged.serving._merge import merge_state, merge_state_in_place, merge_states
from jagged.serving._norms import fused_add_rmsnorm, rmsnorm
from jagged.serving._packbits import packbits, segment_packbits
from jagged.serving._paged import append_paged_kv_cache, paged_attention
from jagged.serving._rope import apply_llama31_rope, apply_llama31_rope_inplace, apply_rope, apply_rope_inplace
from jagged.serving._sampling import (
    min_p_sampling_from_probs,
    sample,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from jagged.serving._segment_gemm import SegmentGEMMWrapper
from jagged.serving._speculative import chain_speculative_sampling
from jagged.serving._truncation import top_k_mask_logits, top_k_renorm_prob, top_p_renorm_prob

__all__ = [
    "SegmentGEMMWrapper",
    "append_paged_kv_cache",
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "chain_speculative_sampling",
    "fused_add_rmsnorm",
    "gelu_tanh_and_mul",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "min_p_sampling_from_probs",
    "packbits",
    "paged_attention",
    "rmsnorm",
    "sample",
    "sampling_from_probs",
    "segment_packbits",
    "silu_and_mul",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_sampling_from_probs",
]
