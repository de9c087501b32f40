"""`nn.EmbeddingBag` on ids `[B, j]`: each row is one bag."""

from typing import Any

import torch

from jagged._base import torch_private
from jagged._ops.reduce import reduce
from jagged._ops.segmented import Rows
from jagged._rules.lowering.broadcasting import align_per_value
from jagged._rules.registry import FUNCTION, implements
from jagged._structure import offsets_cache
from jagged._structure.layout import STANDARD_AXES
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import unsupported
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor


@implements("embedding_bag", route=FUNCTION)
def embedding_bag(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The result is dense, `[B, D]`. An empty row gives zeros in every mode, as torch's empty bags do."""
    if func is not torch.nn.functional.embedding_bag:
        raise unsupported(
            func,
            "except as F.embedding_bag, since this spelling takes offsets of its own",
            "Call F.embedding_bag(ids, weight).",
        )
    call = Call(func, args, kwargs)
    ids, weights = call["input"], call["per_sample_weights"]
    if not isinstance(ids, JaggedTensor) or ids.dim() != 2 or ids._layout.axes != STANDARD_AXES:
        raise unsupported(func, "other than as ids [B, j] and their weights")
    if call["offsets"] is not None:
        raise ValueError("embedding_bag: the rows of a JaggedTensor are the bags, so offsets must be None")
    if weights is not None:
        if weights.dim() != 2:
            raise ValueError(f"embedding_bag: per_sample_weights {list(weights.shape)} must match {list(ids.shape)}")
        weights = align_per_value(func, (ids, weights))[1][1]
    if torch.compiler.is_exporting() or (
        torch_private.is_recording() and not (call["scale_grad_by_freq"] or call["sparse"])
    ):
        return _in_steps(call, ids, weights)
    return call.run(input=unwrap(ids), offsets=_safe_offsets(ids), per_sample_weights=weights, include_last_offset=True)


def _in_steps(call: Call, ids: JaggedTensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Torch's operator would tie an exported program to several rows, and is a loop over the bags in ONNX.

    In `graphed` it would add the filler to the last bag.
    """
    table, mode, skipped, rows = call["weight"], call["mode"], call["padding_idx"], Rows(ids._offsets, ids.max_len)
    if mode not in ("sum", "mean", "max") or (weights is not None and mode != "sum"):
        raise ValueError(f"embedding_bag: mode must be 'sum', or without weights 'mean' or 'max', not {mode!r}")
    vectors = torch.nn.functional.embedding(unwrap(ids), table, skipped, call["max_norm"], call["norm_type"])
    vectors, counts = vectors if weights is None else vectors * weights[:, None], rows.offsets.diff()[:, None]
    if skipped is not None:
        kept = unwrap(ids)[:, None] != skipped % table.size(0)
        vectors = vectors.where(kept, -torch.inf if mode == "max" else 0)
        counts = reduce(kept.long(), rows, "sum", torch.int64)
    pooled = reduce(vectors, rows, "max" if mode == "max" else "sum", table.dtype)
    return (pooled / counts.clamp(min=1) if mode == "mean" else pooled).masked_fill(counts == 0, 0)


def _safe_offsets(ids: JaggedTensor) -> torch.Tensor:
    """Torch's kernels trust their offsets, so ones that nobody checked are forced into range."""
    offsets, total = ids._offsets, ids._values.size(0)
    if offsets_cache.known(offsets).summary is not None or offsets.size(0) == 1:
        return offsets
    inner = offsets[1:-1].clamp(0, total).cummax(0).values
    return torch.cat([offsets.new_zeros(1), inner, offsets.new_full((1,), total)])
