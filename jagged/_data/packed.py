"""torch's PackedSequence, which holds every row's first value, then every second value, and so on."""

import torch
from torch.nn.utils.rnn import PackedSequence

from jagged._base import dynamo_private
from jagged._rules.nn.recurrent import in_place_order
from jagged._structure import offsets_cache
from jagged._structure.validation import layout_from_host
from jagged._tensor.exports import packing
from jagged._tensor.tensor import JaggedTensor, wrap


@dynamo_private.disable
def from_packed(packed: PackedSequence) -> JaggedTensor:
    """Copy a `PackedSequence` into `[B, j, *F]`, with the rows in the order they had before packing.

    Gradients flow back. If the rows were unsorted and are on a GPU, their order is read from it.

    >>> rows = [torch.tensor([5]), torch.tensor([6, 7])]
    >>> from_packed(torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=False)).tolist()
    [[5], [6, 7]]
    """
    if not isinstance(packed, PackedSequence):
        raise TypeError(f"from_packed: expected a PackedSequence, not {type(packed).__name__}")
    data, batch_sizes, total = packed.data, packed.batch_sizes, packed.data.size(0)
    if not total or batch_sizes.sum() != total or batch_sizes[-1] < 1 or (batch_sizes.diff() > 0).any():
        raise ValueError(
            f"from_packed: batch_sizes must be positive, never rise, and add up to the {total} values, but they are "
            f"{batch_sizes}; build the sequence with pack_sequence"
        )
    falling = batch_sizes.bincount().flip(0).cumsum(0).flip(0)[1:]  # row r lasts while more than r rows remain
    rows = in_order = torch.arange(len(falling), device="cpu")
    if packed.sorted_indices is not None:
        rows = packed.sorted_indices.to("cpu", torch.int64)
        if not torch.equal(rows.sort().values, in_order):
            raise ValueError(f"from_packed: sorted_indices must name each of {len(falling)} rows once, but are {rows}")
    host = offsets_cache.running_sums(in_place_order([falling], rows, 0))
    places, _ = packing(host[rows], falling, data.device)
    return wrap(in_place_order([data], places, 0), layout_from_host(host, total, data.device, None, "lengths"))
