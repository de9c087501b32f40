"""Move the rows of a JaggedTensor between the processes of a `torch.distributed` group, with gradients.

Both calls are three `all_to_all_single`s, the one collective that takes uneven sizes on every backend: a header of
fixed size, the lengths, and the values. The header lets every rank judge every other's arguments, so that all raise
together where one alone would leave the others waiting.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import integer_vector
from jagged._structure import offsets_cache
from jagged._structure.validation import layout_from_host
from jagged._tensor.autograd import is_recorded, make_current, unwrap
from jagged._tensor.tensor import JaggedTensor, wrap

__all__ = ["all_gather", "all_to_all"]

_REFUSED = -1  # the digest of a rank whose own arguments are wrong
_EVERY_ROW = object()  # in the place of `rows_per_rank`


@dynamo_private.disable
def all_gather(x: JaggedTensor, group: dist.ProcessGroup | None = None) -> JaggedTensor:
    """The rows of every rank's `x [B_r, j, *F]`, in the order of the ranks: `[sum(B_r), j, *F]`.

    The gradient of `x` is the sum of all the ranks' gradients for its rows, so all must run the backward pass.
    The bound is the largest of the ranks' bounds. If the ranks' tensors do not match, each raises ValueError.
    """
    with torch_private.no_torch_function():
        return _send_rows("all_gather", x, _EVERY_ROW, group)[0]


@dynamo_private.disable
def all_to_all(
    x: JaggedTensor, rows_per_rank: torch.Tensor | Sequence[int], group: dist.ProcessGroup | None = None
) -> tuple[JaggedTensor, list[int]]:
    """Send the first `rows_per_rank[0]` rows of `x` to rank 0 of the group, the next ones to rank 1, and so on.

    Returns the rows that arrived, in the order of their senders, and how many came from each. Passing those counts
    to a second call sends rows back to where they came from. Gradients go back the same way, so all ranks must run
    the backward pass. Bounds and errors are as in `all_gather`.
    """
    with torch_private.no_torch_function():
        return _send_rows("all_to_all", x, rows_per_rank, group)


class _Header(NamedTuple):
    """What one rank tells another before it sends rows."""

    digest: int  # of its statement: what it is about to send, or why it cannot
    statement_size: int
    max_len: int = 0
    rows: int = 0
    total: int = 0


def _send_rows(
    name: str, x: JaggedTensor, rows_per_rank: Any, group: dist.ProcessGroup | None
) -> tuple[JaggedTensor, list[int]]:
    if dist.get_rank(group) < 0:
        raise ValueError(f"{name}: rank {dist.get_rank()} is not in this group; call it only on the group's members")
    ranks, to_everyone = dist.get_world_size(group), rows_per_rank is _EVERY_ROW
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    channel = _Channel(group, ranks, _device_for_sizes(kinds, x))
    try:
        host = _checked_offsets(x, kinds)
        spans = [(0, host.size(0) - 1)] * ranks if to_everyone else _spans(rows_per_rank, host.size(0) - 1, ranks)
    except Exception as error:  # of any kind, since the other ranks are waiting for a header
        raise channel.refuse(name, str(error)) from error

    starts, stops = host[torch.tensor(spans, device="cpu")].unbind(1)
    sent_rows, sent_totals = [stop - start for start, stop in spans], (stops - starts).tolist()
    headers = channel.agree(name, _describe(name, x), x.max_len, sent_rows, sent_totals)
    rows, totals = [header.rows for header in headers], [header.total for header in headers]

    lengths, values = host.diff(), unwrap(x)
    if to_everyone:
        lengths, values = (part.expand(ranks, *part.shape).flatten(0, 1) for part in (lengths, values))
    offsets = offsets_cache.running_sums(channel.swap(lengths, sent_rows, rows))
    total, max_len = sum(totals), max(header.max_len for header in headers)
    layout = layout_from_host(offsets, total, x.device, max_len, "lengths", offsets_cache.dtype_for(x._offsets, total))
    return wrap(_Exchange.apply(values, sent_totals, totals, group), layout.moved(*x._layout.axes)), rows


def _device_for_sizes(kinds: list[str], x: object) -> torch.device:
    """The host if the group serves it, as that spares the reads. Every rank picks the same kind, whatever its `x`."""
    if "cpu" in kinds:
        return torch.device("cpu")
    return x.device if isinstance(x, torch.Tensor) and x.device.type == kinds[0] else torch.device(kinds[0])


def _checked_offsets(x: JaggedTensor, kinds: list[str]) -> torch.Tensor:
    """The host's copy of the offsets, checked even if they were trusted, since other ranks allocate by them."""
    if not isinstance(x, JaggedTensor):
        raise ValueError(f"x must be a JaggedTensor, not {type(x).__name__}; build one with jagged.from_dense")
    if not x._layout.is_sequences:
        raise ValueError(
            "x must have one ragged axis and one batch axis that is not merged; send the tensors that it was made from"
        )
    if x.device.type not in kinds:
        raise ValueError(f"x is on {x.device}, but the group serves {' and '.join(kinds)}; move it with .to()")
    make_current(x)
    knowledge = offsets_cache.known(x._offsets)
    offsets_cache.check_rows(x._offsets, x._values.size(0), x.max_len, "offsets", knowledge)
    return offsets_cache.host_copy(x._offsets, knowledge)


def _spans(rows_per_rank: torch.Tensor | Sequence[int], rows: int, ranks: int) -> list[tuple[int, int]]:
    """Where each rank's rows start and stop."""
    counts = integer_vector(rows_per_rank, "rows_per_rank").tolist()
    if len(counts) != ranks or min(counts) < 0 or sum(counts) != rows:
        raise ValueError(
            f"rows_per_rank must divide the {rows} rows of x among the {ranks} ranks, but it is {counts}; "
            "give a count of 0 or more for each rank"
        )
    return list(itertools.pairwise([0, *itertools.accumulate(counts)]))


def _describe(name: str, x: JaggedTensor) -> str:
    """All that the ranks must have in common."""
    shape = ", ".join(x._layout.arrange("B", "j", map(str, x._values.shape[1:])))
    return f"{name} of {x.dtype} [{shape}] on {x.device.type}, {'with' if is_recorded(x) else 'without'} gradients"


class _Channel(NamedTuple):
    """Carries what the hosts must know to allocate, by way of `device`."""

    group: dist.ProcessGroup | None
    ranks: int
    device: torch.device

    def swap(self, items: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        return _exchange(items.to(self.device, non_blocking=True), sent, received, self.group).cpu()

    def agree(self, name: str, statement: str, max_len: int, rows: list[int], totals: list[int]) -> list[_Header]:
        """Each rank's header for this one. Raises unless all have made the same statement."""
        text = statement.encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
        headers = self._swap_headers([_Header(digest, len(text), max_len, *n) for n in zip(rows, totals, strict=True)])
        if any(header.digest != digest for header in headers):
            raise self._error(name, text, headers)
        return headers

    def refuse(self, name: str, reason: str) -> ValueError:
        """Stand in for `agree`, which then raises the returned error on the other ranks."""
        text = reason.encode()
        return self._error(name, text, self._swap_headers([_Header(_REFUSED, len(text))] * self.ranks))

    def _swap_headers(self, headers: list[_Header]) -> list[_Header]:
        ones = [1] * self.ranks
        return [_Header(*fields) for fields in self.swap(torch.tensor(headers, device="cpu"), ones, ones).tolist()]

    def _error(self, name: str, text: bytes, headers: list[_Header]) -> ValueError:
        """All ranks saw the same digests, so all come here, and can read each other's statements."""
        sizes = [header.statement_size for header in headers]
        copies = torch.tensor([*text], dtype=torch.uint8, device="cpu").repeat(self.ranks)
        parts = self.swap(copies, [len(text)] * self.ranks, sizes).split(sizes)
        statements, digests = [bytes(part.tolist()).decode() for part in parts], [header.digest for header in headers]
        if _REFUSED in digests:
            rank = digests.index(_REFUSED)
            return ValueError(f"{name}: on rank {rank}, {statements[rank]}")
        rank = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        return ValueError(
            f"{name}: rank 0 called {statements[0]}, but rank {rank} called {statements[rank]}; "
            "these must be the same on every rank, also on one that has no values"
        )


def _exchange(
    items: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None
) -> torch.Tensor:
    """`all_to_all_single` along axis 0. It moves bytes, since each backend lacks some dtypes."""
    items = items.resolve_conj().resolve_neg().contiguous()
    arrived = items.new_empty((sum(received), *items.shape[1:]))
    width = math.prod(items.shape[1:]) * items.itemsize
    # A contiguous tensor of one element or none may have any stride, and a view as bytes needs 1.
    target, source = (part.as_strided([part.numel()], [1]).view(torch.uint8) for part in (arrived, items))
    dist.all_to_all_single(target, source, [n * width for n in received], [n * width for n in sent], group)
    return arrived


class _Exchange(torch.autograd.Function):
    """Unlike our other Functions it takes zeros for an absent gradient, since the other ranks are waiting for one."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.way_back = received, sent, group
        return _exchange(values, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None
