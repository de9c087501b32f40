"""Run a function and its backward pass, and note each operator that reaches plain tensors."""

import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from jagged._base import replay_private, torch_private
from jagged._replay.arguments import Call, taken_apart
from jagged._replay.operators import CHECK_PROBABILITIES, index_sizes, literal, upload
from jagged._replay.steps import Mismatch, Refusal, Step, Value, flat_results, size_at, written
from jagged._tensor import rule_table
from jagged._tensor.dispatch import tensors_in

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))
_READS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_aten = torch.ops.aten


class Read(NamedTuple):
    """A number that the host took from a tensor, after so many steps."""

    value: Value
    number: Any
    steps: int


class Trace(NamedTuple):
    """The part of a recording whose numbers may be sizes."""

    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
    inputs: tuple[Value, ...]
    held: tuple[Value, ...]  # the tensors that are no arguments, such as weights
    results: tuple[Any, ...]  # the leaves of what the function returned
    outputs: tuple[Value, ...]  # the tensors among those
    tangents: tuple[Value | None, ...]  # the gradient of each output that has one
    leaves: tuple[Value, ...]  # the inputs and held tensors that get a gradient
    grads: tuple[Value | None, ...]
    reads: tuple[Read, ...]


class Recording(NamedTuple):
    trace: Trace
    spec: Any  # the tree of the results
    held: list[torch.Tensor]
    places: list[str]  # of the steps, for errors
    modules: list[nn.Module]
    is_compiled: bool
    tangents: list[torch.Tensor | None]
    answers: tuple[list[Any], list[Any]]  # copies of the outputs, and of the gradients
    temporaries: list[tuple[Any, str]]  # a weak reference to the memory of each, and what made it


def _view_of(x: torch.Tensor) -> tuple[Any, ...]:
    return x.storage_offset(), x.shape, x.stride(), x.dtype, x.is_conj(), x.is_neg()


class Recorder(replay_private.DispatchMode):
    """At other sizes than the call's, the data are made up, so no operator may fail on them."""

    def __init__(self, call: Call, sizes: Sequence[int]) -> None:
        super().__init__()
        self.call, self.sizes, self.device = call, sizes, call.device
        self.is_made_up, self.count = sizes != call.sizes, 0
        self.reads: list[Read] = []
        self.steps: list[Step] = []
        self.places: list[str] = []
        self.held: dict[str, tuple[Value, torch.Tensor]] = {}
        self.modules: dict[int, nn.Module] = {}
        self.is_compiled = self.is_backward = False
        self.originals: list[tuple[torch.Tensor, torch.Tensor]] = []  # of the held tensors that were edited
        self._objects: dict[int, tuple[Any, Any, Value]] = {}
        # Torch makes some aliases unseen, so a tensor is also known by its memory. The weak reference keeps the id.
        self._storages: dict[int, tuple[Any, str, dict[Any, Value]]] = {}
        self._constant: set[str] = set()  # memory that follows from Python's numbers alone
        self._outside: set[str] = set()
        self._computed: set[str] = set()  # memory that follows from a weight, or from random numbers

    def add(self, x: torch.Tensor, is_known: bool = True) -> Value:
        name, storage, self.count = f"v{self.count}", x.untyped_storage(), self.count + 1
        if (key := torch_private.id_of_storage(storage)) not in self._storages:
            self._storages[key] = replay_private.StorageWeakRef(storage), name, {}
        _, memory, views = self._storages[key]
        value = views[_view_of(x)] = Value(name, memory, tuple(x.shape), x.dtype, x.device)
        self._objects[id(x)] = weakref.ref(x), (key, _view_of(x)), value
        if not is_known:
            self.held[name] = value, x
            self._outside.add(memory)
            self._computed.update([memory] * isinstance(x, nn.Parameter))
        return value

    def value_of(self, x: torch.Tensor) -> Value:
        with torch_private.without_torch_function():
            if x.layout is not torch.strided:
                raise self._refusal("a sparse tensor", "a graph holds only dense ones")
            key, view = torch_private.id_of_storage(x.untyped_storage()), _view_of(x)
            if (known := self._objects.get(id(x))) and known[0]() is x and known[1] == (key, view):
                return known[2]
            _, memory, views = self._storages.get(key, (None, None, {}))
            if memory is None or (memory in self._outside and (view not in views or (x.requires_grad and x.is_leaf))):
                return self.add(x, is_known=False)
            if view not in views:
                raise self._refusal("a view that no operator made", "take it with an operator of torch")
            return views[view]

    def temporaries(self) -> list[tuple[Any, str]]:
        references = {memory: reference for reference, memory, _ in self._storages.values()}
        return [
            (references[value.memory], step.name + place)
            for step, place in zip(self.steps, self.places, strict=True)
            for value in step.results
            if value and value.name == value.memory and value.memory in self._computed
        ]

    def _described(self, item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return tuple(map(self._described, item))
        if isinstance(item, torch.Tensor):
            return self.value_of(item)
        return int(item) if isinstance(item, int) and type(item) is not bool else item

    def _place(self) -> str:
        """Where the user's code is. On the way, note the outermost module, and whether anything was compiled."""
        frame, place, module = inspect.currentframe(), "", None
        while frame is not None and (code := frame.f_code) is not record.__code__:
            if code is torch_private.MODULE_CALL:
                module = frame
            elif not (place or code.co_filename.startswith(_LIBRARIES)):
                place = f" at {code.co_filename}:{frame.f_lineno}"
            elif replay_private.is_compiled_call(code):
                self.is_compiled = True
            frame = frame.f_back
        if module is not None:
            self.modules.setdefault(id(own := module.f_locals["self"]), own)
        node = replay_private.running_node()
        return place if node is None else f" in {node.name()}"

    def _refusal(self, what: str, why: str) -> Refusal:
        return Refusal(what + self._place(), why)

    def _note(self, op: Any, arguments: dict[str, Any], results: Sequence[Any]) -> Step:
        step = Step(op, arguments, tuple(self.add(x) if isinstance(x, torch.Tensor) else None for x in results))
        self.steps.append(step)
        self.places.append(self._place())
        return step

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass first turns it into calls on plain tensors
        with torch_private.without_torch_function():
            if op.namespace == "profiler":
                return op(*args, **kwargs or {})
            if op is _aten.lift_fresh.default:
                return self._literal(*args)
            if op is _aten._local_scalar_dense.default and self._is_read_ahead(args[0]):
                return self._read(*args)
            return self._run(op, dict(zip(torch_private.parameter_defaults(op), args, strict=False)) | (kwargs or {}))

    def _is_read_ahead(self, x: torch.Tensor) -> bool:
        memory = self.value_of(x).memory
        is_whole = not (x.is_floating_point() or x.is_complex()) and x.device == self.device
        return is_whole and memory not in self._computed and memory not in self._constant

    def _read(self, x: torch.Tensor) -> Any:
        """Such as the total of a slice, or `mask.all()`. It is computed again before each replay."""
        reads = self.call.reads
        if not self.is_made_up and len(reads) == len(self.reads):
            self.call.add_read(x.item())
        if len(reads) == len(self.reads):
            raise Mismatch
        number = size_at(reads[len(self.reads)], self.sizes if self.is_made_up else self.call.sizes)
        self.reads.append(Read(self.value_of(x), number, len(self.steps)))
        return number

    def _literal(self, x: torch.Tensor) -> torch.Tensor:
        """From `torch.tensor`. Each replay gets a copy, which it may edit."""
        arguments = {"data": self._described(x.tolist()), "dtype": x.dtype, "device": x.device}
        source = self._note(literal, arguments, [torch.empty_like(x)]).results[0]
        self._constant.add(self._note(_aten.clone.default, {"self": source}, [x]).results[0].memory)
        return x

    def _run(self, op: Any, arguments: dict[str, Any]) -> Any:
        name, step = rule_table.name_of(op), Step(op, {key: self._described(x) for key, x in arguments.items()}, ())
        is_random = step.is_random
        is_constant = not is_random and all(value.memory in self._constant for _, value in step.operands)
        is_computed = is_random or any(value.memory in self._computed for _, value in step.operands)
        self._require_capturable(step, arguments, is_constant)
        for x in tensors_in([arguments.get(key) for key in written(op, arguments)]):
            if self.value_of(x).memory in self._outside and not any(x is own for own, _ in self.originals):
                self.originals.append((x, x.clone()))
        if self.is_made_up and name.startswith("_assert"):
            result = None
        else:
            with _as_if_capturing(False):  # a replay runs the operator anew
                result = op(**(_harmless(name, arguments) if self.is_made_up else arguments))
        results = flat_results(result)
        devices = {x.device for x in tensors_in(results)} or {value.device for _, value in step.operands}
        self._require_on_device(step, devices, is_random)
        if devices == {self.device}:
            step = self._with_uploads(step)
        if torch.Tag.inplace_view in op.tags and (op := _out_of_place(op)) is None:  # a value never changes its shape
            raise self._refusal(name, "it gives a tensor other memory; make a new tensor instead")
        step = self._note(op, step.arguments, results)
        for value in filter(None, (*step.results, *step.targets)):
            (self._constant.add if is_constant else self._constant.discard)(value.memory)
            self._computed.update([value.memory] * is_computed)
        return result

    def _require_capturable(self, step: Step, arguments: dict[str, Any], is_constant: bool) -> None:
        name = step.name
        if torch_private.is_accumulating():
            raise Refusal("a call of backward()", "return the loss, and call it and the optimiser outside")
        if "c10d" in name:
            raise self._refusal(name, "it communicates. Wrap the graphed module in DDP, and not the reverse")
        if arguments.get("generator") is not None:
            raise self._refusal(name, "a graph draws only from the device's default generator; leave `generator` out")
        if name == "index":
            reads = any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in([arguments["indices"]]))
        else:
            reads = not _READS.isdisjoint(step.op.tags) and arguments.get("output_size") is None
        is_on_device = any(value.device == self.device for _, value in step.operands)
        if reads and is_on_device and not (is_constant and torch.Tag.data_dependent_output in step.op.tags):
            raise self._refusal(
                "item(), or a tensor as a Python number or condition," if name == "_local_scalar_dense" else name,
                "the host would have to wait for the data. Keep the value in a tensor, as torch.where does, or move "
                "this out of the graphed function",
            )

    def _require_on_device(self, step: Step, devices: set[torch.device], is_random: bool) -> None:
        if is_random and self.is_backward:
            raise self._refusal(step.name, "the backward pass draws random numbers again; do not checkpoint dropout")
        if devices <= {self.device}:
            return
        if is_random or any(value.memory in self._outside for value in step.targets):
            raise self._refusal(step.name, f"a replay would not repeat it, as it is not on {self.device}")
        leaves_device = any(value.device == self.device for _, value in step.operands) and self.device not in devices
        if leaves_device or any(own.type != "cpu" for own in devices - {self.device}):
            raise self._refusal(step.name, f"a graph keeps its data on {self.device}; move the result instead")

    def _with_uploads(self, step: Step) -> Step:
        """A graph cannot copy from the host, so that is done once, before the capture."""

        def uploaded(item: Any) -> Any:
            if type(item) is tuple:
                return tuple(map(uploaded, item))
            if type(item) is not Value or item.device == self.device or not (item.shape or "copy" in step.name):
                return item
            stand_in = torch.empty(item.shape, dtype=item.dtype, device=self.device)
            return self._note(upload, {"x": item, "device": self.device}, [stand_in]).results[0]

        return step._replace(arguments={key: uploaded(item) for key, item in step.arguments.items()})


def _out_of_place(op: Any) -> Any:
    names = [*torch_private.parameter_defaults(op)]
    others = torch_private.overloads_of(rule_table.name_of(op).removesuffix("_"))
    return next((own for own in others if own.is_view and [*torch_private.parameter_defaults(own)] == names), None)


@contextlib.contextmanager
def _as_if_capturing(is_on: bool) -> Iterator[None]:
    """The library then keeps nothing about offsets, and checks on the device."""
    threads, thread = torch_private.recording_threads, threading.get_ident()
    (threads.add if is_on else threads.discard)(thread)
    try:
        yield
    finally:
        (threads.discard if is_on else threads.add)(thread)


def _harmless(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """With indices and probabilities in range, since a failed assertion on the device ends the process."""
    arguments = dict(arguments)
    for (key, place), size in index_sizes(name, arguments).items():
        if size == 0:
            raise Mismatch
        if place is None:
            arguments[key] = arguments[key].clamp(0, size - 1)
        else:
            arguments[key] = [x.clamp(-size, size - 1) if at == place else x for at, x in enumerate(arguments[key])]
    if name == "repeat_interleave" and "repeats" in arguments:
        arguments["repeats"] = torch.zeros_like(arguments["repeats"])
        arguments["repeats"][0] = arguments["output_size"]
    for key in CHECK_PROBABILITIES.get(name, ()):
        if torch.is_tensor(arguments.get(key)):
            arguments[key] = torch.full_like(arguments[key], 0.5)
    return arguments


def _leaves_of(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    nodes = [torch.autograd.graph.get_gradient_edge(x).node for x in outputs]
    seen = set(nodes)
    for node in nodes:
        nodes += (fresh := [*dict.fromkeys(own for own, _ in node.next_functions if own and own not in seen)])
        seen.update(fresh)
    leaves = [*{id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}.values()]
    if odd := [x for x in leaves if type(x) not in (torch.Tensor, nn.Parameter)]:
        raise Refusal(f"the gradient of a {type(odd[0]).__name__} that is no argument", "pass it as one, or its values")
    return leaves


@contextlib.contextmanager
def leaving_no_trace(device: torch.device, originals: list[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[None]:
    """Afterwards, put back the random state and the contents of these tensors."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            for x, original in reversed(originals):
                x.data.copy_(original)


def outside_inference() -> Any:
    """Inference mode hides the parts of composite operators, and its tensors cannot be edited outside it."""
    stack = contextlib.ExitStack()
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    return stack


def record(function: Any, call: Call, sizes: Sequence[int]) -> Recording:
    """On the call's own data if these are its sizes."""
    tensors = call.resized(sizes)
    outputs: dict[Value, torch.Tensor] = {}
    recorder = Recorder(call, sizes)
    inputs = tuple(map(recorder.add, tensors))

    def take(x: torch.Tensor) -> Value:
        outputs.setdefault((value := recorder.value_of(x)), x)
        return value

    with contextlib.ExitStack() as stack:
        stack.enter_context(leaving_no_trace(call.device, recorder.originals))
        stack.enter_context(_as_if_capturing(True))
        stack.enter_context(replay_private.uncompiled())
        stack.enter_context(replay_private.saving_plainly())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # A cast of a weight that autocast has cached would pass for a constant.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        with recorder:
            args, kwargs = call.arguments(tensors, sizes)
            results, spec = taken_apart(function(*args, **kwargs), take)
        split, recorder.is_backward = len(recorder.steps), True
        is_tracked = [x.requires_grad and torch.is_grad_enabled() for x in outputs.values()]
        tracked = [x for x, own in zip(outputs.values(), is_tracked, strict=True) if own]
        tangents = [_tangent(x) if own else None for x, own in zip(outputs.values(), is_tracked, strict=True)]
        tangent_values = tuple(None if x is None else recorder.add(x) for x in tangents)
        leaves = _leaves_of(tracked)
        for x in leaves:  # one that only the history of a held tensor leads to
            recorder.value_of(x)
        sources = {id(x): value for value, x in (*zip(inputs, tensors, strict=True), *recorder.held.values())}
        leaves = [x for x in leaves if id(x) in sources]
        grads: Sequence[Any] = ()
        if leaves:
            given = [x for x in tangents if x is not None]
            with replay_private.without_hooks(leaves), replay_private.without_autocast(), recorder:
                grads = torch.autograd.grad(tracked, leaves, given, retain_graph=True, allow_unused=True)
        leaf_values = tuple(sources[id(x)] for x in leaves)
        grad_values = tuple(None if x is None else recorder.value_of(x) for x in grads)
        answers = [x.detach().clone() for x in outputs.values()], [x if x is None else x.clone() for x in grads]
    steps, held = tuple(recorder.steps), tuple(value for value, _ in recorder.held.values())
    values = inputs, held, results, (*outputs,), tangent_values, leaf_values, grad_values
    trace = Trace(steps[:split], steps[split:], *values, (*recorder.reads,))
    tensors, modules = [x for _, x in recorder.held.values()], [*recorder.modules.values()]
    return Recording(
        trace, spec, tensors, recorder.places, modules, recorder.is_compiled, tangents, answers, recorder.temporaries()
    )


def _tangent(x: torch.Tensor) -> torch.Tensor:
    """Uneven, or that of a softmax would be rounding alone; and drawn without the generator, which dropout uses."""
    return torch.arange(x.numel(), dtype=torch.float32, device=x.device).cos_().view(x.shape).to(x.dtype)
