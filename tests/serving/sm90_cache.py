"""Launch the kernels of the paged cache, the merges, bit packing and the segment GEMM, for `compile_sm90.py`."""

import torch

from jagged import serving


def exercise(dtype, width):
    key, cache = torch.ones(3, 2, width, dtype=dtype), torch.ones(2, 2, 4, 2, width, dtype=dtype)
    indptr, one = torch.tensor([0, 3]), torch.tensor([1])
    serving.append_paged_kv_cache(key, key, indptr, cache, one, torch.tensor([0, 1]), torch.tensor([3]))

    v, s = torch.ones(3, 2, 2, width, dtype=dtype, requires_grad=True), torch.ones(3, 2, 2)
    serving.merge_states(v, s)[0].sum().backward()
    serving.merge_state_in_place(key, s[:, 0], key.clone(), s[:, 1], torch.ones(3, dtype=torch.bool))

    if width > 1:
        serving.segment_packbits(torch.ones(3, dtype=torch.bool), indptr)
    else:
        serving.packbits(torch.ones(3, dtype=torch.bool))
        serving.SegmentGEMMWrapper().forward(key[:, 0], cache[0, 0, :, :1], 1, False, None, indptr, one)
