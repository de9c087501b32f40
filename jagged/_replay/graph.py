"""The forward and backward graphs of one bucket, and the autograd Function that replays them."""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import replay_private, torch_private
from jagged._replay.arguments import Call
from jagged._replay.pool import Captured, Form, Pool
from jagged._replay.program import Bucket, Pass, Program, shape_at
from jagged._replay.recorder import leaving_no_trace
from jagged._replay.steps import Refusal, Value

Given = tuple[bool, ...]  # which outputs have a gradient
awaiting_backward: "weakref.WeakSet[Saved]" = weakref.WeakSet()


def _real(buffer: torch.Tensor, value: Value, sizes: Sequence[int]) -> torch.Tensor:
    for dim in value.varying:
        if (size := value.shape[dim].at(sizes)) != buffer.size(dim):
            buffer = buffer.narrow(dim, 0, size)
    return buffer


class Graph:
    """`patterns` are shared by all graphs of a program: the sets of outputs that were seen to get a gradient."""

    def __init__(self, program: Program, bucket: Bucket, pool: Pool, patterns: list[Given], call: Call) -> None:
        self.program, self.bucket, self.pool, self.patterns = program, bucket, pool, patterns
        self._constants = program.constants(bucket)
        self._counted = [*call.sizes]  # what the counts hold
        self._counts = [torch.full((), size, device=call.device) for size in call.sizes]
        self._warm_up(call)
        forward = pool.capture(self._run_forward, self._forms(program.trace.inputs))
        self._backward = {
            given: pool.released(
                pool.capture(functools.partial(self._run_backward, given, forward), self._forms(self._tangents(given)))
            )
            for given in patterns
        }
        self._forward = pool.released(forward)

    def _forms(self, values: Sequence[Value]) -> list[Form]:
        return [(shape_at(value, self.bucket.sizes), value.dtype) for value in values]

    def _zeros(self, values: Sequence[Value]) -> list[torch.Tensor]:
        return [torch.zeros(shape, dtype=dtype, device=self.pool.device) for shape, dtype in self._forms(values)]

    def _tangents(self, given: Given) -> list[Value]:
        return [own for own, is_given in zip(self.program.trace.tangents, given, strict=True) if own and is_given]

    def _run(self, own: Pass, values: Sequence[Value], tensors: Sequence[torch.Tensor]) -> Any:
        named = self._constants | {value.name: x for value, x in zip(values, tensors, strict=True)}
        return self.program.run(own, named, self.bucket, self._counts)

    def _run_forward(self, inputs: list[torch.Tensor]) -> Any:
        return self._run(self.program.forward, self.program.trace.inputs, inputs)

    def _run_backward(self, given: Given, forward: Captured, tangents: list[torch.Tensor]) -> Any:
        values = [*self.program.forward.gives, *self._tangents(given)]
        return self._run(self.program.backward(given)[0], values, [*forward.outputs, *tangents])

    def _stage(self, buffers: Sequence[Any], values: Sequence[Value], tensors: Any, sizes: Sequence[int]) -> None:
        for buffer, value, x in zip(buffers, values, tensors, strict=True):
            _real(buffer, value, sizes).copy_(x)
        for symbol in self.program.counted:
            if self._counted[symbol] != sizes[symbol]:
                self._counts[symbol].fill_(sizes[symbol])
                self._counted[symbol] = sizes[symbol]

    def _warm_up(self, call: Call) -> None:
        def run() -> None:
            forward = Captured(lambda: None, inputs, self._run_forward(inputs))
            for given in self.patterns:
                self._run_backward(given, forward, self._zeros(self._tangents(given)))

        values = self.program.trace.inputs
        with torch.no_grad(), leaving_no_trace(call.device, [(x, x.clone()) for x in self.program.edited]):
            self._stage(inputs := self._zeros(values), values, call.tensors, call.sizes)
            self.pool.warm_up(run)

    @functools.cached_property
    def saved(self) -> list[torch.Tensor]:
        """The memory that the backward pass reads, as bytes."""
        kept = self._forward.outputs[len(self.program.trace.outputs) :]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in kept}
        for x in self._constants.values():
            storages.pop(x.untyped_storage().data_ptr(), None)
        return [torch.empty(0, dtype=torch.uint8, device=self.pool.device).set_(own) for own in storages.values()]

    @property
    def is_complete(self) -> bool:
        return len(self._backward) == len(self.patterns)

    def holds(self, sizes: Sequence[int]) -> bool:
        return all(map(operator.le, self.bucket.floors, sizes)) and all(map(operator.le, sizes, self.bucket.sizes))

    def forward(self, call: Call, wanted: Sequence[int]) -> list[torch.Tensor]:
        """Copies of the real parts of the `wanted` outputs."""
        self.pool.vacate()
        captured, trace = self._forward, self.program.trace
        self._stage(captured.inputs, trace.inputs, call.tensors, call.sizes)
        captured.replay()
        if self.program.edited:
            torch.autograd.graph.increment_version(self.program.edited)
        return [_real(captured.outputs[at], trace.outputs[at], call.sizes).clone() for at in wanted]

    def backward(self, saved: "Saved", grads: Sequence[Any], sizes: Sequence[int]) -> list[torch.Tensor | None]:
        """A gradient for each leaf, from one for each output."""
        if self.pool.occupant() is not saved:
            self.pool.vacate()
            saved.move_in()
        given = tuple(grad is not None for grad in grads)
        values, captured = self._tangents(given), self._backward.get(given)
        buffers = self._zeros(values) if captured is None else captured.inputs
        self._stage(buffers, values, [grad for grad in grads if grad is not None], sizes)
        if captured is None:  # the next forward pass captures it
            self.patterns += [given] * (given not in self.patterns)
            results = self._run_backward(given, self._forward, buffers)
        else:
            captured.replay()
            results = [*captured.outputs]
        own, places = self.program.backward(given)
        for at in own.varying:
            results[at] = _real(results[at], own.gives[at], sizes)
        found: list[torch.Tensor | None] = [None] * len(self.program.trace.leaves)
        for at, grad in zip(places, replay_private.multiply_each(results, 1) if results else (), strict=True):
            found[at] = grad  # a copy; they take one launch this way
        return found


class Saved:
    """What one forward pass left for its backward pass. It stays in the pool until another replay needs that."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._copies: list[torch.Tensor] | None = None
        graph.pool.occupant = weakref.ref(self)
        awaiting_backward.add(self)

    def move_out(self) -> None:
        if self._copies is None:
            self._copies = [memory.clone() for memory in self.graph.saved]

    def move_in(self) -> None:
        for memory, copy in zip(self.graph.saved, self._copies or (), strict=True):
            memory.copy_(copy)
        self.graph.pool.occupant = weakref.ref(self)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, call: Call, wanted: Sequence[int], *leaves: torch.Tensor) -> Any:
        outputs, tangents = graph.forward(call, wanted), graph.program.trace.tangents
        ctx.saved, ctx.sizes, ctx.wanted = Saved(graph), call.sizes, wanted
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x, at in zip(outputs, wanted, strict=True) if tangents[at] is None])
        ctx.save_for_backward(*graph.program.read_back)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise Refusal("a second derivative", "call the function itself for that")
        _ = ctx.saved_tensors  # raises if a weight was edited since, or this pass has run before
        saved, trace = ctx.saved, ctx.saved.graph.program.trace
        if not replay_private.keeps_graph():
            ctx.saved = None
        given = dict(zip(ctx.wanted, grads, strict=True))
        each = [given.get(at) if own else None for at, own in enumerate(trace.tangents)]
        if all(grad is None for grad in each):
            return (None,) * (3 + len(trace.leaves))
        with torch_private.without_torch_function():
            return None, None, None, *saved.graph.backward(saved, each, ctx.sizes)


replay = torch_private.direct_apply(_Replay)
