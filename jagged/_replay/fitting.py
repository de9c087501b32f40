"""Find the program of a function, and the sizes for which it holds, by recording it at several.

Python hides what it does with a size, as in `loss / len(labels)` or `if T > 512`. Two recordings show it: a number
that follows a size becomes a formula, and any other difference limits the sizes that the program serves.
"""

import copy
import gc
import itertools
import math
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from jagged._base import replay_private, torch_private
from jagged._replay import names
from jagged._replay.arguments import Call
from jagged._replay.pool import collecting_no_garbage, refusing_to_wait
from jagged._replay.program import UNSEEN, Bucket, Program, shape_at
from jagged._replay.reach import Reach
from jagged._replay.recorder import Recording, Trace, leaving_no_trace, outside_inference, record
from jagged._replay.state import Attributes, State
from jagged._replay.steps import BOUND, ROWS, TOTAL, Mismatch, Refusal, fitted, fixed
from jagged._tensor import comparisons

_TOLERANCE = 0.05  # of a replay against the function itself: only atomic additions set them apart


class Fit:
    """`ranges` has the least and the greatest size of each symbol at which the program was found to hold."""

    def __init__(self, function: Any, call: Call) -> None:
        self.function, self.key, self._given = function, call.key, len(call.sizes)
        _refuse_ddp(Reach([function], names.Names()))
        record(function, call, call.sizes)  # which builds what is built on first use
        with collecting_no_garbage(), names.noting() as named:  # a collection runs code that is not the function's
            modules = record(function, call, call.sizes).modules
        _refuse_ddp(reach := Reach([function, tuple(call.forms), *modules], named))
        self._attributes = Attributes(reach)
        call.forget_reads(self._given)
        with comparisons.noting() as distances:
            draws, first = _random_state(), record(function, call, call.sizes)
        if _random_state() != draws:
            raise Refusal("a function that draws from Python's or NumPy's generator", "draw with torch, on the device")
        self._base, self._kinds, self._reads = [*call.sizes], call.kinds, call.reads
        if changed := self._attributes.change():
            raise Refusal(
                f"a function that changes `{changed}` at every call",
                "a replay runs no Python. Return the value, or keep it in a buffer and edit that in place",
            )
        _require_nothing_kept(first)
        self._first = first._replace(tangents=[], answers=([], []), temporaries=[])
        self._trace, self.spec = first.trace, first.spec
        self.ranges = [[size, size] for size in call.sizes]
        self._limits: list[list[float]] = [[size - 1, size + 1] for size in call.sizes]  # where it does not hold
        self._corners: set[tuple[int, ...]] = set()  # those that were tried, and held
        bounds = [size for kind, size in zip(call.kinds, call.sizes, strict=True) if kind == BOUND]
        self._named = reach.numbers | {bound + own for bound in bounds for own in distances if own is not None}
        self._verdicts = dict.fromkeys(self._special(call), True)
        self._reasons: list[Exception] = []  # why a symbol has only one size
        for symbol in sorted(range(len(call.sizes)), key=lambda symbol: (call.kinds[symbol] != TOTAL, -symbol)):
            if not (call.kinds[symbol] == BOUND and None in distances):
                self._free(call, symbol)
        if call.sizes:  # a hidden counter could pass for a size
            self._compared(self._trace, call, call.sizes, 0)
        self.program = self._checked(call, first)
        self.program.is_compiled = first.is_compiled
        self.state = State(self._attributes, first.held, call.device)

    def _compared(self, trace: Trace, call: Call, sizes: list[int], symbol: int, is_new: bool = False) -> Trace:
        """`trace`, if it is what the function does at these sizes. A symbol that `is_new` gets its slopes."""
        try:
            seen = record(self.function, call, sizes)
        finally:
            self._attributes.restore()
        moved, first = (symbol, self._base[symbol]) if is_new else None, self._first
        steps, others = (*trace.forward, *trace.backward), (*seen.trace.forward, *seen.trace.backward)
        known = []
        try:
            for step, other in zip(steps, others, strict=False):
                known.append(fitted(step, other, sizes, moved))
            rest = fitted(trace[2:], seen.trace[2:], sizes, moved)
            is_same = [(x.data_ptr(), x.shape) for x in seen.held] == [(x.data_ptr(), x.shape) for x in first.held]
            if not is_same or len(steps) != len(others) or seen.spec != first.spec:
                raise Mismatch
        except Mismatch:
            raise Refusal(
                steps[len(known)].name + first.places[len(known)] if len(known) < len(steps) else "this function",
                f"it changes from call to call, or with the {self._kinds[symbol]} in a way that a graph cannot follow. "
                "Compute with tensors, such as x.lengths(), and not with Python's numbers",
            ) from None
        return Trace(tuple(known[: len(trace.forward)]), tuple(known[len(trace.forward) :]), *rest)

    def _free(self, call: Call, symbol: int) -> None:
        """Let a symbol vary, if the function does the same at the next two sizes."""
        base, reason = self._base[symbol], None
        for step in (1, -1):
            if min(base, base + 2 * step) < 2:  # a size of 1 broadcasts
                continue
            near = [size + step * (own == symbol) for own, size in enumerate(self._base)]
            # The other symbols move too, which shows a product of two.
            far = [low if high == size else high for size, (low, high) in zip(self._base, self.ranges, strict=True)]
            far[symbol] = base + 2 * step
            try:
                self._trace = self._compared(self._compared(self._trace, call, near, symbol, True), call, far, symbol)
            except Exception as error:  # whatever the function raises at a size that it does not take
                reason = reason or error.with_traceback(None)
                continue
            self.ranges[symbol] = sorted([base, far[symbol]])
            self._limits[symbol] = [1, math.inf if step == 1 else base + 1]
            return
        # A total that equals another size by chance may have misled the function, or the guess at its arguments.
        is_chance = self._base.count(base) > 1 or any(base in own.shape for own in self._trace.held)
        is_chance = is_chance or any(type(form) is int and base in call.tensors[form].shape for form in call.forms)
        if reason is not None and self._kinds[symbol] == TOTAL and not is_chance:
            raise reason
        self._reasons += [reason] if reason else []

    def _checked(self, call: Call, first: Recording) -> Program:
        """The program, with those rows and bounds fixed whose filler some operator would let in."""
        while True:
            try:
                program = Program(self._trace, first.places, first.held, call)
                _require_same_answers(program, call, first)
                return program
            except Refusal as refusal:
                if not refusal.symbols or TOTAL in (self._kinds[symbol] for symbol in refusal.symbols):
                    raise
                symbol = max(refusal.symbols, key=lambda symbol: self._kinds[symbol])  # rows before bounds
                size, self._trace = self._base[symbol], fixed(self._trace, {symbol: self._base[symbol]})
                self.ranges[symbol], self._limits[symbol] = [size, size], [size - 1, size + 1]
                self._reasons.append(refusal.with_traceback(None))

    def reasons(self) -> list[str]:
        """Why other calls may need another program."""
        return [f"`{name}` changes"] if (name := self._attributes.change()) else [*map(str, self._reasons)]

    def served(self, call: Call) -> Call | None:
        """The call with the sizes that this program reads, unless it is known not to hold for it."""
        if self.key != call.key:
            return None
        inputs = zip(self._trace.inputs, call.tensors, strict=True)
        if not all(shape_at(value, call.sizes) == [*x.shape] for value, x in inputs):
            return None
        if self._reads:
            call = copy.copy(call)
            call.sizes, call.kinds, call.reads = [*call.sizes], [*self._kinds], [*self._reads]
            with torch.no_grad(), replay_private.without_autocast(), torch_private.without_torch_function():
                if not self.program.reads_agree(call):
                    return None
        is_within = all(low < size < high for size, (low, high) in zip(call.sizes, self._limits, strict=True))
        return call if is_within and self.state.is_current() and self._holds_if_special(call) else None

    def _special(self, call: Call) -> list[tuple[int, ...]]:
        """The sizes that a branch could single out: any number of rows, what the code names, and two that are equal."""
        return [
            (symbol, size, count)
            for symbol, size in enumerate(call.sizes)
            if (count := call.sizes.count(size)) > 1 or size in self._named or self._kinds[symbol] == ROWS
        ]

    def _holds_if_special(self, call: Call) -> bool:
        """Trials at other sizes cannot show `if len(x) == 77`, so such a size is tried when it first comes."""
        special = self._special(call)
        if not all(self._verdicts.get(own, True) for own in special):
            return False
        if new := [own for own in special if own not in self._verdicts]:
            with outside_inference():
                self._verdicts |= dict.fromkeys(new, self._holds(call, call.sizes, new[0][0]))
        return not new or self._verdicts[new[0]]

    def widen(self, call: Call, wanted: Bucket) -> Bucket | None:
        """As much of a bucket as the program holds for; None if that leaves out the call itself."""
        for symbol, ends in enumerate(zip(wanted.floors, wanted.sizes, strict=True)):
            for side, size in enumerate(ends):
                if not side and self._kinds[symbol] != TOTAL and size + 1 < (low := self.ranges[symbol][0]):
                    self._extend(call, symbol, side, _roundest(size, low))
                self._extend(call, symbol, side, size)
        while True:
            floors = tuple(max(floor, low) for floor, (low, _) in zip(wanted.floors, self.ranges, strict=True))
            sizes = tuple(min(size, high) for size, (_, high) in zip(wanted.sizes, self.ranges, strict=True))
            if not all(low <= size <= high for low, size, high in zip(floors, call.sizes, sizes, strict=True)):
                return None
            bucket = Bucket(sizes, floors)
            if all(self._try_corner(call, corner) for corner in self._corners_of(bucket)):
                return bucket

    def _corners_of(self, bucket: Bucket) -> Iterator[dict[int, int]]:
        """Two symbols at their ends, where `min(S, T)` or `B * T > 4096` shows, as it need not while one moves alone.

        Every bucket has new totals, so these meet the rows and bounds only in the fullest and the emptiest corner.
        """
        for first, second in itertools.combinations(range(len(self._base)), 2):
            if (self._kinds[first] == TOTAL) == (self._kinds[second] == TOTAL):
                for one, other in itertools.product(bucket, repeat=2):
                    if one[first] != self._base[first] and other[second] != self._base[second]:
                        yield {first: one[first], second: other[second]}
        for one, other in (bucket, bucket[::-1]):
            ends = [(one if kind == TOTAL else other)[symbol] for symbol, kind in enumerate(self._kinds)]
            if len(corner := {symbol: end for symbol, end in enumerate(ends) if end != self._base[symbol]}) > 1:
                yield corner

    def _try_corner(self, call: Call, corner: dict[int, int]) -> bool:
        """Whether the program holds there. If not, one of the symbols gives up a part of its range."""
        sizes, symbol = tuple(corner.get(*own) for own in enumerate(self._base)), max(corner)
        if sizes in self._corners or self._holds(call, [*sizes], symbol):
            self._corners.add(sizes)
            return True
        base = self._base[symbol]
        side = int(corner[symbol] > base)
        self.ranges[symbol][side], self._limits[symbol][side] = base, corner[symbol]
        self._extend(call, symbol, side, corner[symbol], sizes)
        return False

    def _holds(self, call: Call, sizes: list[int], symbol: int) -> bool:
        try:
            self._compared(self._trace, call, sizes, symbol)
        except Exception:  # whatever the function raises at a size that it does not take
            return False
        return True

    def _extend(self, call: Call, symbol: int, side: int, size: int, others: Sequence[int] = ()) -> None:
        """Move one end of a range to `size`, or by bisection as far as the program holds beside the `others`."""
        ends, limits, sign = self.ranges[symbol], self._limits[symbol], 1 if side else -1
        while sign * ends[side] < sign * size and abs(limits[side] - ends[side]) > 1:
            trial = size if sign * size < sign * limits[side] else _roundest(*sorted([ends[side], int(limits[side])]))
            sizes = [trial if own == symbol else base for own, base in enumerate(others or self._base)]
            (ends if self._holds(call, sizes, symbol) else limits)[side] = trial


def _refuse_ddp(reach: Reach) -> None:
    if any(isinstance(own, DistributedDataParallel) for own in reach.modules):
        raise Refusal("DistributedDataParallel", "wrap the graphed module in it, and not the reverse")


def _random_state() -> Any:
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and pickle.dumps(numpy.get_state())


def _require_nothing_kept(recording: Recording) -> None:
    """As by a hook that collects activations."""
    if any(not reference.expired() for reference, _ in recording.temporaries):
        gc.collect()
    if kept := [what for reference, what in recording.temporaries if not reference.expired()]:
        raise Refusal(f"a function that keeps the result of {kept[-1]}", "a replay runs no Python. Return it instead")


def _roundest(low: int, high: int) -> int:
    """The number between these with the most factors of two, at which a branch on `T % 8` would show."""
    shift = (low ^ (high - 1)).bit_length() - 1
    return (high - 1) >> shift << shift


def _require_same_answers(program: Program, call: Call, recording: Recording) -> None:
    """Run a program without filler. That tries every rule, and shows what the recorder could not see."""
    trace, bucket = program.trace, Bucket(tuple(call.sizes), tuple(call.sizes))
    counts = [torch.full((), size, device=call.device) for size in call.sizes]
    tensors = program.constants(bucket)
    given = zip((*trace.inputs, *trace.tangents), (*call.resized(call.sizes), *recording.tangents), strict=True)
    tensors |= {value.name: x for value, x in given if value is not None and x is not None}
    backward, places = program.backward((True,) * len(trace.outputs))
    originals = [(x, x.detach().clone()) for x in program.edited]
    with leaving_no_trace(call.device, originals), refusing_to_wait(call.device):
        results = program.run(program.forward, tensors, bucket, counts)
        tensors |= {value.name: x for value, x in zip(program.forward.gives, results, strict=True)}
        grads = program.run(backward, tensors, bucket, counts)
        results = [x.clone() for x in results[: len(trace.outputs)]]  # one may be a buffer that is put back
    outputs, expected = recording.answers
    is_same = all(_are_close([x], [own]) for x, own in zip(results, outputs, strict=True))
    if not (is_same and _are_close(grads, [expected[at] for at in places])):
        raise Refusal("this function", f"its operators alone give another result, {UNSEEN}")


def _are_close(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    error = size = 0.0
    for x, own in zip(found, expected, strict=True):
        if own.is_floating_point():
            x, own = (each.detach().float().nan_to_num(0, 0, 0) for each in (x, own))
            error, size = error + (x - own).square().sum(), size + own.square().sum()  # type: ignore[assignment]
    return not error > _TOLERANCE**2 * size + 1e-8
