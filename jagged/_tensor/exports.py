"""What every conversion out of a JaggedTensor asks of its rows."""

import torch

from jagged._rules.generic.lengths import host_offsets
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor


def checked_offsets(op: str, x: JaggedTensor) -> torch.Tensor:
    """The offsets on the CPU. Even with `check=False` they must be valid, as other libraries index with them."""
    host, offsets = host_offsets(op, x), x._offsets
    offsets_cache.check_rows(
        offsets, x._values.size(0), x.max_len, f"offsets given to {op}", offsets_cache.known(offsets)
    )
    return host


def misplaced_axes(op: str, x: JaggedTensor, expected: str) -> ValueError:
    axes = x._layout.axes
    return ValueError(
        f"{op}: expected {expected}, but in {list(x.shape)} the batch and ragged axes are {axes}; "
        f"call movedim({axes}, (0, 1)) first"
    )
