"""Launch each kernel of the norms, the activations and RoPE, for `tests/compile_sm90.py` to build."""

import torch

from jagged import serving


def exercise(dtype, width):
    def ones(*shape):
        return torch.ones(shape, dtype=dtype, requires_grad=True)

    # The widest case has lines longer than a tile, and takes the other activation and the other pairing.
    is_wide = width >= 256
    line = width * 256 if is_wide else width
    activate = serving.gelu_tanh_and_mul if is_wide else serving.silu_and_mul
    q, k, indptr, offsets = ones(3, 4, 2 * width), ones(3, 1, 2 * width), torch.tensor([0, 3]), torch.tensor([5])
    results = [serving.rmsnorm(ones(3, line), ones(line)), activate(ones(3, 2 * width))]
    for result in results:
        result.backward(torch.ones_like(result))
    with torch.no_grad():
        serving.fused_add_rmsnorm(ones(3, width), ones(3, width), ones(width))
        serving.apply_rope_inplace(q, k, indptr, offsets, interleave=is_wide)
