"""`graphed`: choose a program and a bucket for each call, and keep a bounded number of both."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from jagged._base import torch_private
from jagged._base.checks import require_size
from jagged._replay.arguments import Call, Rows, put_together
from jagged._replay.fitting import Fit
from jagged._replay.graph import Given, Graph, replay
from jagged._replay.pool import Pool
from jagged._replay.program import Bucket
from jagged._replay.recorder import outside_inference
from jagged._replay.steps import TOTAL, found

_MAX_PROGRAMS = 16
_SMALLEST_STEP = 64  # values; fewer make no difference to a GPU
_BUSY = 4096  # values
_SLACK = 8  # how many times its own rows or bound a batch may find in a bucket


def graphed(fn: Callable[..., Any], *, max_graphs: int = 64) -> Any:
    """A module or function that gives the results and gradients of `fn` by replaying CUDA graphs.

    Rows, totals and lengths may change from call to call. A batch is rounded up to a bucket with filler, which reaches
    no result: each operator leaves it out, or raises NotImplementedError. At most `max_graphs` buckets are kept, in one
    pool of memory. The Python code of `fn` runs only while it is being recorded. Without a GPU this just calls `fn`.

    >>> layer = jagged.graphed(torch.nn.TransformerEncoderLayer(8, 2, batch_first=True))
    >>> layer(jagged.from_lengths(torch.randn(5, 8), [2, 3])).lengths().tolist()
    [2, 3]
    """
    if not callable(fn):
        raise TypeError(f"graphed takes a module or a function, not {type(fn).__name__}")
    if require_size(max_graphs, "max_graphs") == 0:
        raise ValueError("max_graphs must be at least 1")
    if isinstance(fn, nn.Module):
        return GraphedModule(fn, max_graphs)
    replayer = Replayer(max_graphs)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return replayer(fn, args, kwargs)

    call.replayer = replayer  # type: ignore[attr-defined]
    return call


class GraphedModule(nn.Module):
    """Holds the module as `module`, and lends its attributes."""

    def __init__(self, module: nn.Module, max_graphs: int) -> None:
        super().__init__()
        self.module, self.replayer, self.training = module, Replayer(max_graphs), module.training

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(super().__getattr__("module"), name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.replayer(self.module, args, kwargs)


class _Allowance:
    """Lets something slow be done `count` times at once, and then once in `period` calls."""

    def __init__(self, count: int, period: int) -> None:
        self._period, self._most, self._ready = period, count * period, 0

    def take(self, calls: int) -> bool:
        if (ready := max(self._ready, calls) + self._period) > calls + self._most:
            return False
        self._ready = ready
        return True


class _Entry:
    """A program with its graphs, and how its results are put together."""

    def __init__(self, fit: Fit) -> None:
        self.fit, trace = fit, fit.program.trace
        self.graphs: list[Graph] = []
        self.largest = [0] * len(fit.ranges)
        self._inputs = {value.name: at for at, value in enumerate(trace.inputs)}
        offsets = {own.offsets.name for own in found(Rows, trace.results)}
        # A result on the rows of an argument shares its offsets.
        self._wanted = [at for at, own in enumerate(trace.outputs) if own.name not in offsets & self._inputs.keys()]
        # The guess is a loss if there is one, and otherwise the first result.
        tracked = [own for own in trace.tangents if own is not None]
        guess = [own for own in tracked if not own.shape] or tracked[:1]
        self.patterns: list[Given] = [tuple(own in guess for own in trace.tangents)] if tracked else []

    def run(self, graph: Graph, call: Call) -> Any:
        program = self.fit.program
        trace, held = program.trace, program.held
        if self.patterns:
            leaves = [
                held[own.name] if own.name in held else call.tensors[self._inputs[own.name]] for own in trace.leaves
            ]
            outputs = replay(graph, call, self._wanted, *leaves)
        else:
            with torch.no_grad():
                outputs = graph.forward(call, self._wanted)
        named = {name: call.tensors[at] for name, at in self._inputs.items()}
        named |= {trace.outputs[at].name: x for at, x in zip(self._wanted, outputs, strict=True)}
        return put_together(trace.results, self.fit.spec, named, call.sizes)


class Replayer:
    """The programs and graphs of one function. `graphs` has the most recently used last, and `_entries` first."""

    def __init__(self, max_graphs: int) -> None:
        self._max_graphs, self._calls = max_graphs, 0
        self._entries: list[_Entry] = []
        self.graphs: dict[Graph, _Entry] = {}
        self._pools: dict[torch.device, Pool] = {}
        self._recordings, self._captures = _Allowance(_MAX_PROGRAMS, 1000), _Allowance(2 * max_graphs, 100)

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (self._max_graphs,)  # a copy of a module has other weights

    def __call__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return fn(*args, **kwargs)
        leaves, spec = torch_private.tree_flatten((args, kwargs))
        with torch_private.without_torch_function():
            on_gpu = next((x for x in leaves if isinstance(x, torch.Tensor) and Pool.serves(x.device)), None)
            device = None if on_gpu is None or torch_private.is_capturing(on_gpu) else on_gpu.device
        if device is None or 0 in (call := Call(leaves, spec, device)).sizes:
            return fn(*args, **kwargs)
        self._calls += 1
        if (chosen := self._find(fn, call)) is None:
            return fn(*args, **kwargs)
        graph, call = chosen
        self.graphs[graph] = entry = self.graphs.pop(graph)
        return entry.run(graph, call)

    def _find(self, fn: Callable[..., Any], given: Call) -> tuple[Graph, Call] | None:
        for entry in self._entries:
            if (call := entry.fit.served(given)) is None:
                continue
            if entry is not self._entries[0]:
                self._entries.sort(key=lambda own: own is not entry)
            for known in entry.graphs:
                if known.holds(call.sizes) and known.is_complete:
                    return known, call
            if not self._captures.take(self._calls):
                return _give_up("its batches fall into more buckets than max_graphs")
            with outside_inference():
                if (graph := self._capture(entry, call)) is not None:
                    return graph, call
        if not self._recordings.take(self._calls):
            reasons = [f" For one, {reason}" for entry in self._entries[:1] for reason in entry.fit.reasons()[:1]]
            return _give_up(
                "it would have to be recorded anew for too many of them. Pass a number that changes as a tensor, and "
                f"keep the sizes of dense arguments the same.{''.join(reasons)}"
            )
        with outside_inference():
            self._entries.insert(0, entry := _Entry(Fit(fn, given)))
            graph = self._capture(entry, given)
        for old in self._entries[_MAX_PROGRAMS:]:
            self._entries.remove(old)
            for own in old.graphs:
                del self.graphs[own]
        return None if graph is None else (graph, given)

    def _capture(self, entry: _Entry, call: Call) -> Graph | None:
        entry.largest = [*map(max, entry.largest, call.sizes)]
        ends = [*map(_bucket_ends, call.kinds, call.sizes, entry.largest)]
        bucket = entry.fit.widen(call, Bucket(tuple(size for _, size in ends), tuple(floor for floor, _ in ends)))
        if bucket is None:
            return None
        if call.device not in self._pools or not self.graphs:  # a pool ends with its last graph
            self._pools[call.device] = Pool(call.device)
        graph = Graph(entry.fit.program, bucket, self._pools[call.device], entry.patterns, call)
        for old in [own for own in entry.graphs if not own.is_complete]:
            self._drop(old)
        entry.graphs.append(graph)
        self.graphs[graph] = entry
        if len(self.graphs) > self._max_graphs:
            self._drop(next(iter(self.graphs)))
        return graph

    def _drop(self, graph: Graph) -> None:
        self.graphs.pop(graph).graphs.remove(graph)


def _bucket_ends(kind: str, size: int, largest: int) -> tuple[int, int]:
    """Totals have four buckets to each doubling, which makes 9% filler on average; eight where the GPU is busy.

    Filler in rows and bounds costs little, so a bucket has room for the largest that were seen.
    """
    if kind == TOTAL:
        step = max(1 << max((size - 1).bit_length() - (3 if size <= _BUSY else 4), 0), _SMALLEST_STEP)
        top = -(-size // step) * step
        return top - step + 1, top
    top = 1 << (min(largest, size * _SLACK // 2) - 1).bit_length()
    return max(top // _SLACK, 1), top


def _give_up(why: str) -> Any:
    warnings.warn(f"jagged.graphed runs some calls without a graph, as {why}", stacklevel=5)
