"""from_dense, to_dense and packing."""

from collections.abc import Iterator

import torch

import jagged
from benchmarks.case import Case, Peer, fbgemm
from benchmarks.workloads import Batch
from jagged.functional import pack_sequence, unpack_sequence


def cases(b: Batch) -> Iterator[Case]:
    gather_bytes, scatter_bytes = 2 * b.values.nbytes, b.values.nbytes + b.dense.nbytes
    nested, starts = b.nested(b.values), torch.zeros_like(b.lengths)
    gatherers = {
        "nested": Peer(
            lambda: torch.nested.narrow(b.dense, 1, starts, b.lengths, layout=torch.jagged).contiguous(),
            lambda result: result.values(),
        ),
        "padded": Peer(lambda: b.dense[b.mask]),
        "fbgemm": Peer(lambda: fbgemm().dense_to_jagged(b.dense, [b.offsets], b.total)[0]),
    }
    if b.rows > 4096:  # torch.nested copies row by row here, which takes seconds
        del gatherers["nested"]
    yield Case(
        "from_dense",
        lambda dense: jagged.from_dense(dense, like=b.x),
        (b.dense,),
        b.unpad,
        gather_bytes,
        scatter_bytes,
        peers=gatherers,
    )
    yield Case(
        "to_dense",
        lambda x: x.to_dense(length=b.columns),
        (b.x,),
        b.pad,
        scatter_bytes,
        gather_bytes,
        peers={
            "nested": Peer(lambda: torch.nested.to_padded_tensor(nested, 0.0, b.dense.shape)),
            "fbgemm": Peer(lambda: fbgemm().jagged_to_padded_dense(b.values, [b.offsets], [b.columns])),
        },
    )

    left_slot = b.slot + (b.columns - b.lengths)[b.row]
    yield Case(
        "pack (left)",
        lambda dense: pack_sequence([dense], b.offsets, b.total)[0],
        (b.dense,),
        lambda dense: dense.flatten(0, 1).index_select(0, left_slot),
        gather_bytes,
        scatter_bytes,
    )
    yield Case(
        "unpack (left)",
        lambda values: unpack_sequence([values], b.offsets, b.rows, b.columns)[0],
        (b.values,),
        lambda values: b.pad(values, left_slot),
        scatter_bytes,
        gather_bytes,
    )

    # Paid once for each batch. The other cases find it in the cache.
    yield Case(
        "inverse offsets",
        lambda values: jagged.JaggedTensor(values, b.offsets.clone(), b.columns, check=False).inverse_offsets(),
        (b.values,),
        lambda _: torch.repeat_interleave(b.lengths.int(), output_size=b.total),
        4 * b.total + b.offsets.nbytes,
        0,
        bars=None,
    )
