"""Operators for serving language models, under the names and signatures of FlashInfer 0.1.5."""

from jagged.serving._sampling import (
    min_p_sampling_from_probs,
    sample,
    sampling_from_probs,
    top_k_sampling_from_probs,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
    top_p_sampling_from_probs,
)
from jagged.serving._speculative import chain_speculative_sampling
from jagged.serving._truncation import top_k_mask_logits, top_k_renorm_prob, top_p_renorm_prob

__all__ = [
    "chain_speculative_sampling",
    "min_p_sampling_from_probs",
    "sample",
    "sampling_from_probs",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_sampling_from_probs",
]
