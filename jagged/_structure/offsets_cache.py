"""What is known about an offsets tensor: its host copy, its inverse, and which other offsets equal it.

The knowledge lives in a weak map beside the tensor, so every JaggedTensor and every plain-tensor call on
those offsets shares it. An in-place edit, which torch counts, throws it away.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from jagged._base import dynamo_private, export_private, torch_private
from jagged._structure import row_order

OFFSET_DTYPES = (torch.int32, torch.int64)
ROWS_DIFFER = "the operands' rows differ in length"

_serials = itertools.count()


class Knowledge:
    """Facts about one version of one offsets tensor."""

    def __init__(self, version: int = -1) -> None:
        self.version = version
        self.serial = next(_serials)  # shared by offsets that are known to be equal
        self.host: torch.Tensor | None = None
        self.pending: Callable[[], torch.Tensor] | None = None  # makes `host` without a device read
        self.summary: tuple[int, int] | None = None  # total and longest row, once `host` is found valid
        self.shortest: int | None = None  # see `shortest_row`
        self.built: dict[Hashable, tuple[torch.Tensor, int]] = {}
        self.copies: dict[Hashable, tuple[weakref.ref[torch.Tensor], set[int]]] = {}  # see `shared_copy`
        self.orders: row_order.Orders | None = None  # see `orders_of`
        self.squared_into = -1  # for a tensor of lengths: the serial of square offsets found to match it
        self.minima: tuple[int, ...] = ()  # each k that `min(k, T)` has given in the place of these lengths
        self.counts_chunks = False  # they came from splitting a ragged axis into parts of one size
        self.edited = False
        self.shared: dict[Hashable, tuple[Any, weakref.ref[torch.Tensor]]] = {}  # see `shared`
        self.trusted = False  # the caller asked for no checks
        self.captured = False  # a CUDA graph uses these offsets; its replays edit without counting, so nothing is kept
        self.is_local = False  # they are made within one capture and used only there, so each replay builds all anew

    def host_if_known(self) -> torch.Tensor | None:
        if self.host is None and self.pending is not None:
            self.host, self.pending = self.pending(), None
        return self.host

    def row_orders(self) -> row_order.Orders:
        if self.orders is None:
            self.orders = frozenset([row_order.RowOrder()])
        return self.orders

    def index_if_built(self, key: Hashable, stream: int) -> torch.Tensor | None:
        entry = self.built.get((key, stream))
        return entry[0] if entry is not None and torch_private.version_of(entry[0]) == entry[1] else None


_known: dict[int, tuple[weakref.ref[torch.Tensor], Knowledge]] = {}


def known(offsets: torch.Tensor, may_be_capturing: bool = True) -> Knowledge:
    """The current facts about `offsets`, or blank ones that are not kept if `track` never saw it.

    Registered ops must not start tracking: a compiled graph reuses its buffers without counting edits.
    Asking whether a graph is being captured is a call into CUDA, which hot paths spare where they can.
    """
    entry = _known.get(id(offsets))
    if entry is None:
        return Knowledge()
    reference, old = entry
    version = torch_private.version_of(offsets)
    if old.version == version and not (old.captured or (may_be_capturing and torch_private.is_capturing(offsets))):
        return old
    if old.is_local and old.version == version:
        return old
    new = Knowledge(version)
    new.edited, new.trusted = old.edited or old.version != version, old.trusted
    new.captured = old.captured or torch_private.is_capturing(offsets)
    _known[id(offsets)] = reference, new
    return new


def track(offsets: torch.Tensor) -> Knowledge:
    """Keep facts about `offsets` for as long as it lives, if its edits can be seen."""
    key = id(offsets)
    if key not in _known and not (torch_private.is_traced(offsets) or offsets.is_inference()):
        knowledge = Knowledge(torch_private.version_of(offsets))
        knowledge.captured = dynamo_private.is_replay_output(offsets)
        _known[key] = weakref.ref(offsets, functools.partial(_known.pop, key)), knowledge
    return known(offsets)


def orders_of(offsets: torch.Tensor) -> row_order.Orders:
    """How these rows are arranged. Offsets that are derived from them inherit that."""
    return known(offsets, False).row_orders()


def lined_up(offsets: torch.Tensor, like: torch.Tensor) -> None:
    """Note that new `offsets` have the rows of `like`, at other lengths."""
    if id(offsets) in _known and offsets.size(0) == like.size(0):
        known(offsets, False).orders = orders_of(like)


def rearranged(offsets: torch.Tensor, arrange: row_order.Arrange, *sources: torch.Tensor) -> None:
    """Note that new `offsets` have rows that were picked from those of `sources`."""
    known(offsets, False).orders = row_order.picked(arrange, *map(orders_of, sources))


def counting_edits(wanted: bool = True) -> AbstractContextManager[Any]:
    """Tensors made in this context have a version counter, even under inference mode."""
    return torch.inference_mode(False) if wanted and torch.is_inference_mode_enabled() else contextlib.nullcontext()


def kept(offsets: torch.Tensor, key: Hashable) -> torch.Tensor | None:
    """What `cached` would return without building it."""
    if id(offsets) not in _known:
        return None
    stream = torch_private.stream_of(offsets)
    return known(offsets, stream != 0).index_if_built(key, stream)


def cached(offsets: torch.Tensor, key: Hashable, build: Callable[[], torch.Tensor]) -> torch.Tensor:
    """An index that depends only on `offsets` and `key`, built at most once for each stream."""
    if id(offsets) not in _known:
        return build()
    stream = torch_private.stream_of(offsets)
    knowledge = known(offsets, stream != 0)  # the default stream cannot be captured
    index = knowledge.index_if_built(key, stream)
    if index is None:
        with counting_edits():
            index = build()
        # Real offsets may be met while a tracer is running, or while the compiler rehearses a CUDA graph.
        if not (torch_private.is_traced(index) or (stream and dynamo_private.is_warming_up(offsets))):
            knowledge.built[key, stream] = index, torch_private.version_of(index)
    return index


def is_readable(offsets: torch.Tensor) -> bool:
    """Whether the host can read `offsets` now. In a graph it cannot, and checks must run on the device."""
    return not (torch_private.is_traced(offsets) or torch_private.is_capturing(offsets))


def is_measured_in_graph(tensor: torch.Tensor) -> bool:
    """Whether a tracer is following. New lengths must then come from operators, and their total from a read."""
    return torch_private.is_traced(tensor) or torch_private.is_recording()


def host_copy(offsets: torch.Tensor, knowledge: Knowledge | None = None) -> torch.Tensor:
    """`offsets` as int64 on the CPU. Reads the device unless that is already known."""
    knowledge = knowledge or known(offsets)
    host = knowledge.host_if_known()
    if host is None:
        if torch_private.is_capturing(offsets):
            raise NotImplementedError(
                "a captured graph cannot take the lengths of a JaggedTensor to the host, as a replay may have others; "
                "take rows or slices before the capture, or after the replay"
            )
        host = knowledge.host = offsets.to("cpu", torch.int64, copy=True)
    return host


def reread(offsets: torch.Tensor) -> Knowledge:
    """Read `offsets` afresh, which also catches edits that torch cannot count, such as NumPy's."""
    knowledge = track(offsets)
    host, before = offsets.to("cpu", torch.int64, copy=True), knowledge.host_if_known()
    if before is None or not torch.equal(host, before):
        knowledge.serial, knowledge.host, knowledge.summary = next(_serials), host, None
        knowledge.shortest = None
        knowledge.built.clear()
        knowledge.shared.clear()
    return knowledge


def summarize(offsets: torch.Tensor, name: str, knowledge: Knowledge | None = None) -> tuple[int, int]:
    """The total and the longest row. Raises unless `offsets` start at 0 and never decrease."""
    knowledge = knowledge or known(offsets)
    if knowledge.summary is None:
        host = host_copy(offsets, knowledge)
        if host[0] != 0:
            raise ValueError(f"{name} must start at 0, not at {int(host[0])}; subtract that and slice the values")
        lengths = host.diff()
        shortest, longest = map(int, lengths.aminmax()) if lengths.numel() else (0, 0)
        if shortest < 0:
            row = int((lengths < 0).nonzero()[0])
            raise ValueError(
                f"{name} must never decrease, but row {row} runs from {int(host[row])} to {int(host[row + 1])}; "
                "offsets are the running sums of the lengths"
            )
        knowledge.summary, knowledge.shortest = (int(host[-1]), longest), shortest
    return knowledge.summary


def shortest_row(offsets: torch.Tensor) -> int:
    """Its length, or 0 if there is no row. Reads the device the first time."""
    knowledge = known(offsets)
    if knowledge.shortest is None:
        knowledge.shortest = int(host_copy(offsets, knowledge).diff().min()) if offsets.size(0) > 1 else 0
    return knowledge.shortest


def check_rows(offsets: torch.Tensor, total: int, max_len: int | None, name: str, knowledge: Knowledge) -> int:
    """Check `offsets` against the number of values and the bound, and return the longest row."""
    end, longest = summarize(offsets, name, knowledge)
    if end != total:
        raise ValueError(f"{name} must end at the number of values, {total}, but the rows add up to {end}")
    if max_len is not None and max_len < longest:
        raise ValueError(
            f"max_len is {max_len} but the {name} describe a row of length {longest}; "
            "build the tensor with a larger max_len, or leave it out"
        )
    return longest


def assert_valid(offsets: torch.Tensor, fits: torch.Tensor, message: str) -> None:
    """The checks of `summarize`, and the caller's `fits`, as one assertion on the device."""
    torch_private.assert_on_device((offsets[0] == 0) & (offsets.diff() >= 0).all() & fits, message)


def usable(offsets: object, device: torch.device, name: str) -> torch.Tensor:
    """Check what needs no read, and return `offsets` as contiguous int32 or int64."""
    if not isinstance(offsets, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(offsets).__name__}")
    dtype = offsets.dtype
    if dtype not in OFFSET_DTYPES and dtype is not torch.uint32:
        raise ValueError(f"{name} must be int32, int64 or uint32, not {dtype}; convert with .long()")
    if offsets.dim() != 1:
        raise ValueError(f"{name} must be 1-D, not of shape {list(offsets.shape)}")
    if offsets.device != device:
        raise ValueError(f"{name} are on {offsets.device} but the data is on {device}; move them with .to()")
    if type(offsets) is not torch.Tensor:
        export_private.assume_several_rows(offsets)
    track(offsets)
    if dtype is torch.uint32 or not offsets.is_contiguous():
        offsets = cached(offsets, "usable", offsets.long if dtype is torch.uint32 else offsets.contiguous)
        track(offsets)
    return offsets


def running_sums(lengths: torch.Tensor) -> torch.Tensor:
    """The int64 offsets of rows of these lengths."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def dtype_for(like: torch.Tensor, total: int) -> torch.dtype:
    """The dtype of offsets derived from `like`: the same, if `total` fits it."""
    return torch.int32 if like.dtype is torch.int32 and total < 2**31 else torch.int64


def from_host(host: torch.Tensor, device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Offsets on `device` that remember `host`, an int64 CPU tensor that nobody else will edit."""
    with counting_edits():
        offsets = host.to(device, dtype, non_blocking=device.type == "cuda", copy=True)
    track(offsets).host = host
    return offsets


def derive(combine: Callable[..., torch.Tensor], parents: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """`combine(parents, dtype)` as new offsets, whose host copy comes from the parents' if it is ever wanted."""
    with counting_edits():
        return as_derived(combine(parents, dtype), combine, parents)


def as_derived(
    offsets: torch.Tensor, combine: Callable[..., torch.Tensor], parents: Sequence[torch.Tensor]
) -> torch.Tensor:
    """`derive`, for offsets that a kernel has computed."""
    knowledge = track(offsets)
    facts = [*map(known, parents)]
    hosts = [host for fact in facts if (host := fact.host_if_known()) is not None]
    if id(offsets) in _known and offsets.size(0) == parents[0].size(0):
        knowledge.orders = row_order.aligned(*map(Knowledge.row_orders, facts))
    if len(hosts) == len(parents):
        knowledge.pending = functools.partial(combine, hosts, torch.int64)
    return offsets


def copied(offsets: torch.Tensor, copy: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`copy(offsets)`, such as a move to another device, with all that the host knows carried over."""
    with counting_edits():
        result = copy(offsets)
    if result is not offsets:
        source, target = known(offsets), track(result)
        target.host, target.summary, target.serial = source.host_if_known(), source.summary, source.serial
        target.orders = source.row_orders()
    return result


def shared_copy(
    offsets: torch.Tensor, values: torch.Tensor, place: Hashable, copy: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """`copied`, for `values` that move to `place`; or the copy that other values took there, if it is still equal.

    So the fields of a batch go on sharing their offsets, while two moves of one tensor stay independent.
    """
    source = known(offsets)
    if place in source.copies:
        reference, users = source.copies[place]
        earlier = reference()
        if earlier is not None and id(values) not in users and known(earlier).serial == source.serial:
            users.add(id(values))
            return earlier
    result = copied(offsets, copy)
    source.copies[place] = weakref.ref(result), {id(values)}
    return result


def shared(parents: Sequence[torch.Tensor], key: Hashable, build: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Offsets that depend only on `parents` and `key`: the last ones built so, if they are alive and as they were.

    So the keys and values of all layers of a cache go on sharing their offsets, and the indices that go with those.
    """
    if not _known.keys() >= {*map(id, parents)} or torch_private.stream_of(parents[0]) != 0:
        return build()
    first, others = known(parents[0], False), [(id(own), known(own, False).serial) for own in parents[1:]]
    if key in first.shared and first.shared[key][0] == others:
        earlier = first.shared[key][1]()
        if earlier is not None and not known(earlier, False).edited:
            return earlier
    if id(offsets := build()) in _known:
        first.shared[key] = others, weakref.ref(offsets)
    return offsets


def as_int32(offsets: torch.Tensor, total: int, op: str) -> torch.Tensor:
    """`offsets` that end at `total`, converted at most once."""
    if total >= 2**31:
        raise ValueError(
            f"{op}: int32 offsets count at most {2**31 - 1} values, but there are {total}; split the batch"
        )
    if offsets.dtype is torch.int32 or torch.compiler.is_compiling():
        return offsets.int()
    return cached(offsets, "int32", lambda: copied(offsets, torch.Tensor.int))


def require_equal(left: torch.Tensor, right: torch.Tensor, op: str) -> None:
    """Raise unless two offsets of one size describe the same rows. Compares once, then remembers."""
    first, second = known(left), known(right)
    if first.serial == second.serial:
        return
    if not is_readable(left):
        torch_private.assert_on_device((left == right).all(), f"{op}: {ROWS_DIFFER}")
        return
    ours, theirs = host_copy(left, first), host_copy(right, second)
    if not torch.equal(ours, theirs):
        row = max(int((ours != theirs).nonzero()[0]) - 1, 0)
        is_column = any(bool((host.diff() == 1).all()) for host in (ours, theirs))
        hint = (
            ". A ragged axis does not broadcast here: for x[:, :1], write the dense x[:, 0, None]" if is_column else ""
        )
        raise ValueError(
            f"{op}: row {row} has length {int(ours.diff()[row])} on the left and {int(theirs.diff()[row])} "
            f"on the right; both need the same lengths{hint}"
        )
    first.serial = second.serial = min(first.serial, second.serial)


def require_readable(op: str, offsets: torch.Tensor) -> torch.Tensor:
    """Refuse a result whose size depends on data inside a graph. To torch.compile this error is a graph break."""
    if not is_readable(offsets):
        if torch.compiler.is_exporting():
            raise NotImplementedError(
                f"{op} cannot be exported on a JaggedTensor, as the host plans it from the lengths; call it outside "
                "the exported module, or on x.to_dense() with x.mask()"
            )
        raise NotImplementedError(
            f"{op} cannot run on a JaggedTensor inside a compiled or captured graph, as the size of its result "
            "depends on data; call it outside, or compile without fullgraph"
        )
    return offsets


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor that the library made, and that is on the CPU or there already, without waiting."""
    return tensor.to(device, non_blocking=device.type == "cuda")
