"""Launch each of the samplers' kernels, for tests/compile_sm90.py."""

import torch

import jagged
from jagged import serving


def exercise(dtype, is_jagged):
    """Dense rows are a whole vocabulary with one setting, and jagged ones are short, with a setting each."""
    chain = torch.ones(2, 2, 128_256, dtype=dtype)
    top_k, uniforms = 5, torch.ones(2, 2)
    if is_jagged:
        chain, top_k = jagged.from_lengths(torch.ones(7, 2, dtype=dtype), [3, 4]).mT, torch.tensor([1, 2])
    rows = chain[:, 0]
    serving.sample(rows, top_k=top_k, top_p=0.5)
    serving.chain_speculative_sampling(chain[:, :1], torch.ones(2, 1, dtype=torch.int64), uniforms, chain)
    if is_jagged:
        serving.top_k_renorm_prob(rows, top_k)
    else:
        serving.sampling_from_probs(rows, uniforms[0])
        serving.top_p_renorm_prob(rows, 0.5)
