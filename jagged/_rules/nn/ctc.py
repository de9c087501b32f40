"""The CTC loss, by torch's kernel, which takes padded rows and their lengths.

Rows of similar lengths share a call, so that the padding stays within a multiple of the real steps. Each call's longest
row is under a third of the one before it, so most batches take one or two, however many lengths they have.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from jagged._base.checks import integer_vector
from jagged._rules.generic.lengths import host_offsets
from jagged._rules.nn.losses import reduction_of
from jagged._rules.nn.windows import require_long_rows
from jagged._rules.registry import FUNCTION, implements
from jagged._structure.layout import STANDARD_AXES
from jagged._structure.offsets_cache import running_sums, upload
from jagged._tensor.autograd import unwrap
from jagged._tensor.signatures import Call
from jagged._tensor.tensor import JaggedTensor

_MOST_GROWTH = 3


def _lengths(call: Call, name: str, rows: int) -> torch.Tensor:
    given = call[name]
    if isinstance(given, JaggedTensor):
        raise ValueError(f"ctc_loss: {name} must be dense, with an entry for each row, as x.lengths() is")
    lengths = integer_vector(JaggedTensor._plain(given).flatten() if torch.is_tensor(given) else given, name).cpu()
    if lengths.size(0) != rows:
        raise ValueError(f"ctc_loss: {name} needs an entry for each of the {rows} rows, but has {lengths.size(0)}")
    return lengths


def _starts(name: str, offsets: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Where the rows start, once each is known to hold what `lengths` says."""
    if (wrong := ((lengths < 0) | (lengths > offsets.diff())).nonzero()).numel():
        row = int(wrong[0])
        raise ValueError(
            f"ctc_loss: {name} gives row {row} a length of {int(lengths[row])}, but it has {int(offsets.diff()[row])}; "
            "a JaggedTensor's own are its lengths()"
        )
    return offsets[:-1]


def _end_to_end(x: torch.Tensor, batch_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows of a jagged or a padded operand, one after another, and their offsets on the host."""
    if isinstance(x, JaggedTensor):
        return unwrap(x), host_offsets("ctc_loss", x)
    x = x.movedim(batch_dim, 0)
    return x.flatten(0, 1), torch.arange(x.size(0) + 1, device="cpu") * x.size(1)


def _groups(lengths: torch.Tensor) -> Iterator[torch.Tensor]:
    """The numbers of the rows of each call, longest first."""
    lengths, order = lengths.clamp(min=1).sort(descending=True, stable=True)
    while order.numel():
        count = int(((lengths[0] - _MOST_GROWTH * lengths).cumsum(0) <= 0).sum())
        yield order[:count]
        lengths, order = lengths[count:], order[count:]


def _padded_tokens(starts: torch.Tensor, lengths: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`[rows, longest]` tokens of `source`. Past a row's end come any, which torch ignores and gives no gradient."""
    steps = torch.arange(max(int(lengths.max()), 1), device=source.device)
    return (upload(starts, source.device)[:, None] + steps).clamp_(max=source.size(0) - 1)


@implements("ctc_loss", route=FUNCTION)
def ctc_loss(func: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """`log_probs` are `[j, B, C]`. Targets may be jagged, padded or concatenated. Reads the lengths."""
    call = Call(func, args, kwargs)
    scores, targets, reduction = call["log_probs"], call["targets"], reduction_of(call)
    if scores.dim() != 3 or (isinstance(scores, JaggedTensor) and scores._layout.axes != (1, 0)):
        raise ValueError(
            f"ctc_loss: log_probs {list(scores.shape)} must be [j, B, C], with the ragged axis first; from [B, j, C], "
            "use transpose(0, 1)"
        )
    if isinstance(targets, JaggedTensor) and (targets.dim() != 2 or targets._layout.axes != STANDARD_AXES):
        raise ValueError(f"ctc_loss: jagged targets must be [B, j], but they are {list(targets.shape)}")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"ctc_loss: reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    rows = scores.size(1)
    values, offsets = _end_to_end(scores, 1)
    if isinstance(scores, JaggedTensor):
        require_long_rows(func, scores, 1, "an alignment")
    steps, counts = _lengths(call, "input_lengths", rows), _lengths(call, "target_lengths", rows)
    labels, label_offsets = (targets, running_sums(counts)) if targets.dim() == 1 else _end_to_end(targets, 0)
    if not rows or label_offsets.size(0) != rows + 1 or labels.shape != (int(label_offsets[-1]),):
        raise ValueError(
            f"ctc_loss: the targets {list(targets.shape)} must be [{rows}, S] for at least one row, or as many labels "
            f"in all as target_lengths add up to, {int(counts.sum())}"
        )
    starts, label_starts = _starts("input_lengths", offsets, steps), _starts("target_lengths", label_offsets, counts)
    labels = F.pad(JaggedTensor._plain(labels), (0, 1))  # so that there is one to pad with

    groups = list(_groups(steps))
    tokens = [_padded_tokens(starts[group], steps[group], values).T for group in groups]
    # One gather for all, since the gradient of each would be as large as the values.
    blocks = values.index_select(0, torch.cat([each.flatten() for each in tokens])).split([t.numel() for t in tokens])
    parts = [
        F.ctc_loss(
            block.unflatten(0, own.shape),
            labels[_padded_tokens(label_starts[group], counts[group], labels)],
            steps[group].tolist(),  # type: ignore[arg-type]
            counts[group].tolist(),  # type: ignore[arg-type]
            call["blank"],
            "none",
            call["zero_infinity"],
        )
        for group, own, block in zip(groups, tokens, blocks, strict=True)
    ]
    losses = torch.cat(parts).index_select(0, upload(torch.cat(groups).argsort(), values.device))
    if reduction == "mean":
        return (losses / upload(counts.clamp(min=1), values.device)).mean()
    return losses.sum() if reduction == "sum" else losses
