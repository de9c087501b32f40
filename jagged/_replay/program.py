"""A trace as three lists of steps that run on buffers of any sizes: set-up, forward and backward."""

import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import dynamo_private, replay_private, torch_private
from jagged._replay import filler
from jagged._replay.arguments import Call
from jagged._replay.filler.axes import LetsFillerIn, Rule, as_is
from jagged._replay.filler.moves import counts_from_end
from jagged._replay.operators import literal, upload
from jagged._replay.recorder import Trace
from jagged._replay.run import Run
from jagged._replay.steps import Linear, Refusal, Step, Value, flat_results, found, size_at, symbols_in
from jagged._structure import offsets_cache
from jagged._tensor.dispatch import tensors_in

_aten = torch.ops.aten
_WAY_OUT = "Move it out of the graphed function, which may return jagged and per-row results"
UNSEEN = "so the function must run a kernel past torch's dispatcher. Move that out of the graphed function"
_TO_THE_END = 2**62


class Action(NamedTuple):
    step: Step
    place: str
    rule: Rule


class Bucket(NamedTuple):
    """For each symbol, the size of the buffers, and the least that a batch in them may have."""

    sizes: tuple[int, ...]
    floors: tuple[int, ...]


class Pass:
    """Some steps as a function from the tensors `needs` to those that it `gives`."""

    def __init__(self, actions: Sequence[Action], gives: Sequence[Value], edited: set[str]) -> None:
        """Leaves out the steps that nothing needs, unless they edit memory of `edited`."""
        self.gives, self.actions = gives, []
        self.varying = [at for at, value in enumerate(gives) if value.varying]
        needs, edited = {value.name: value for value in gives}, edited | {value.memory for value in gives}
        self._last_uses: list[list[str]] = []
        for action in reversed(actions):
            step = action.step
            is_wanted = any(value.name in needs for value in filter(None, step.results))
            if is_wanted or _has_effect(step) or any(value.memory in edited for value in step.targets):
                unused = [value.name for value in filter(None, step.results) if needs.pop(value.name, None) is None]
                operands = {value.name: value for _, value in step.operands}
                self.actions.append(action)
                self._last_uses.append([*unused, *(name for name in operands if name not in needs)])
                needs |= operands
                edited |= {value.memory for value in operands.values()}
        self.actions.reverse()
        self._last_uses.reverse()
        self.needs = [*needs.values()]
        self._compiled: Callable[..., Any] | None = None

    def run(self, run: Run) -> list[torch.Tensor]:
        for (step, place, rule), last_uses in zip(self.actions, self._last_uses, strict=True):
            try:
                result = rule(run, step)
            except LetsFillerIn as error:
                raise Refusal(step.name + place, f"{error.why}. {_WAY_OUT}", error.symbols) from None
            except RuntimeError as error:
                if "synchronizing CUDA operation" not in str(error):
                    raise
                raise Refusal(step.name + place, f"it waits for the device. {_WAY_OUT}") from None
            for value, x in zip(step.results, flat_results(result), strict=False):
                if value is not None:
                    target = next((run.get(own) for own in step.targets if own.memory == value.memory), x)
                    x = x if x is target else target.copy_(x)  # a rule may have computed beside its target
                    run.tensors[value.name] = x if x.dtype == value.dtype else x.to(value.dtype)
            for value in step.targets:
                run.forget(value.memory)
            for name in last_uses:
                del run.tensors[name]
        return [run.tensors[value.name] for value in self.gives]

    def run_compiled(self, run: Run, counts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """With symbolic sizes, so that one compilation serves every bucket."""

        def whole(blanks: list[torch.Tensor], counts: list[torch.Tensor], tensors: list[torch.Tensor]) -> Any:
            named = {value.name: x for value, x in zip(self.needs, tensors, strict=True)}
            sizes = [blank.size(0) for blank in blanks]
            for value, x in zip(self.needs, tensors, strict=True):
                for dim in value.varying:
                    dynamo_private.assume_equal(x.size(dim), value.shape[dim].at(sizes))
            traced = Run(named, sizes, counts)
            traced.offsets = self._offsets
            return self.run(traced)

        if self._compiled is None:
            self._compiled = _compiled(whole)
        blanks = [counts[0].new_empty((size, 0)) for size in run.sizes]
        self._offsets = {*run.offsets}
        tensors = [x if value.name in run.offsets else x.detach() for value in self.needs for x in [run.get(value)]]
        for x, dims in (*((x, [0]) for x in blanks), *zip(tensors, (own.varying for own in self.needs), strict=True)):
            replay_private.vary(x, dims)
        return self._compiled(blanks, [*counts], tensors)  # type: ignore[no-any-return]


def _compiled(whole: Callable[..., Any]) -> Any:
    """Dynamo has nothing to find in it. It counts compilations by code object, so each pass gets its own."""

    def call(*arguments: Any) -> Any:
        return whole(*arguments)

    torch.compiler.allow_in_graph(whole)
    own = types.FunctionType(call.__code__.replace(co_name=f"pass_{id(whole)}"), globals(), closure=call.__closure__)
    return torch.compile(own, fullgraph=True)


class Program:
    def __init__(self, trace: Trace, places: Sequence[str], held: Sequence[torch.Tensor], call: Call) -> None:
        self.trace, self.device, self.is_compiled = trace, call.device, False
        self._offsets = {trace.inputs[place].name for place in call.layouts}
        self.held = {value.name: x for value, x in zip(trace.held, held, strict=True)}
        steps, outside = (*trace.forward, *trace.backward), {value.memory for value in trace.held}
        self._edits = {value.memory: at for at, step in enumerate(steps) for value in step.targets}
        self._cut: set[str] = set()
        self.counted: set[int] = set()  # the symbols whose counts a pass uses
        actions = [self._action(at, step, place) for at, (step, place) in enumerate(zip(steps, places, strict=True))]
        forward, self._backward = actions[: len(trace.forward)], actions[len(trace.forward) :]
        self._backward = [action for action in self._backward if not self._is_set_up(action.step)]
        self.edited = [x for value, x in zip(trace.held, held, strict=True) if value.memory in self._edits]
        self._outside = outside & self._edits.keys()
        self._passes: dict[tuple[bool, ...], tuple[Pass, list[int]]] = {}

        tangents = {value.name for value in filter(None, trace.tangents)}
        backward, _ = self.backward((True,) * len(trace.outputs))
        saved = [own for own in backward.needs if own.name not in tangents]
        read = {value.memory for action in backward.actions for value in _read_by(action.step)}
        self.read_back = [x for name, x in self.held.items() if name in read]
        early = [action for action in actions if self._is_set_up(action.step)]
        constants = {value.name: value for action in early for value in filter(None, action.step.results)}
        self.saved = [value for value in saved if value.name not in self.held and value.name not in constants]
        forward = [action for action in forward if not self._is_set_up(action.step)]
        self.forward = Pass(forward, [*trace.outputs, *self.saved], self._outside)
        self.set_up = Pass(early, [own for own in (*self.forward.needs, *saved) if own.name in constants], set())

        self._require_seen_writes([*self.forward.actions, *backward.actions])
        self._reads = [
            Pass([own for own in actions[: read.steps] if not _has_effect(own.step)], [read.value], set())
            for read in trace.reads
        ]
        for step, place, _ in (action for own in self._reads for action in own.actions):
            if any(value.memory in outside for value in step.targets):
                raise Refusal(step.name + place, "the host reads what it edits; keep that value in a tensor")

        made = [value for step in steps for value in filter(None, step.results) if value.memory not in outside]
        self._clearable = {
            value.name
            for value in (*trace.inputs, *filter(None, trace.tangents), *made)
            if value.dtype.is_floating_point and value.name not in self._cut
        }

    def _require_seen_writes(self, actions: Sequence[Action]) -> None:
        """A kernel that is launched past the dispatcher leaves a tensor that nothing seems to have filled."""
        read = {value.memory for value in self.trace.outputs}
        for step, place, _ in reversed(actions):
            if "empty" in step.name and (blank := step.results[0]) and 0 not in blank.shape:
                if blank.memory in read and blank.memory not in self._edits:
                    raise Refusal(step.name + place, f"no operator fills this tensor, {UNSEEN}")
            elif not (step.op.is_view or _is_blank(step)):
                read.update(value.memory for _, value in step.operands)

    def _is_set_up(self, step: Step) -> bool:
        """What the host computes is done once for a bucket."""
        return step.op in (literal, upload) or any(own.device != self.device for own in filter(None, step.results))

    def _action(self, at: int, step: Step, place: str) -> Action:
        """Views need care, since a step's rule sees only its own tensors."""
        name = "torch.tensor" if step.op is literal else step.name

        def refusal(why: str, sizes: Any) -> Refusal:
            return Refusal(name + place, f"{why}. {_WAY_OUT}", symbols_in(sizes))

        if step.op in (literal, upload):
            if symbols_in(step.arguments.get("data")):
                raise refusal("it makes a tensor of a size, which would count the filler", step.arguments["data"])
            return Action(step, place, as_is)
        if falling := [own for own, slope in _slopes_in(step.results) if slope < 0]:
            raise Refusal(name + place, f"its result would shrink as the filler grows. {_WAY_OUT}", falling)
        for target in step.targets:
            if target.memory in (own.memory for own in self.trace.inputs):
                raise Refusal(name + place, "it edits an argument, of which a graph has a copy; clone that first")
            if target.name in self._cut and target.varying:
                raise refusal("it would write filler over real entries", target)
        if step.op.is_view:
            source, end = step.operands[0][1], step.arguments.get("end")
            if (
                name in ("slice", "select", "split_with_sizes")
                and counts_from_end(step)
                and self._edits.get(source.memory, 0) > at
            ):
                raise refusal("it starts at a place that varies, in a tensor that is edited later", step)
            for result in filter(None, step.results):
                # Its filler lies on entries that are real in its base.
                is_short = name == "slice" and step.arguments.get("dim", 0) % len(result.shape) in result.varying
                if source.name in self._cut or name == "unfold" or (is_short and _ends_early(end)):
                    self._cut.add(result.name)
            if name == "view" and "size" in step.arguments and self._edits.get(source.memory, 0) <= at:
                # A rule may give other strides than the operator did.
                step = Step(_aten.reshape.default, {"self": source, "shape": step.arguments["size"]}, step.results)
        if name == "_efficientzerotensor":  # which has no memory
            step = step._replace(op=_aten.zeros.default)
        rule = filler.rule_for(step)
        if self._is_set_up(step) and symbols_in(step):
            rule = filler.on_host
        return Action(step, place, rule)

    def backward(self, given: tuple[bool, ...]) -> tuple[Pass, list[int]]:
        """The pass for gradients of only some outputs, and which leaves it gives one.

        A step that follows only from the other outputs is left out, as autograd would.
        """
        if given not in self._passes:
            trace, actions = self.trace, []
            absent = {
                own.name: own for own, is_given in zip(trace.tangents, given, strict=True) if own and not is_given
            }
            present = {own.name for own in filter(None, trace.tangents)} - absent.keys()
            for action in self._backward:
                step = action.step
                is_blank = _is_blank(step)
                names = {value.name for _, value in step.operands}
                missing, results = (
                    [absent[name] for name in sorted(names & absent.keys())],
                    [*filter(None, step.results)],
                )
                is_edited = step.targets or any(value.memory in self._edits for value in results)
                if missing and not (names & present or is_blank or is_edited):
                    absent |= {value.name: value for value in results}
                    continue
                if not is_blank and (names & present or missing):
                    present |= {value.name for value in results}
                actions += _without(missing, action)
            places = [at for at, grad in enumerate(trace.grads) if grad is not None and grad.name not in absent]
            self._passes[given] = Pass(actions, [trace.grads[at] for at in places], self._outside), places  # type: ignore[misc]
        return self._passes[given]

    def reads_agree(self, call: Call) -> bool:
        """Repeat the function's reads, and add the symbols that they define. One of offsets alone stays on the host."""
        tensors = self.held | {value.name: x for value, x in zip(self.trace.inputs, call.tensors, strict=True)}
        for own, (value, expected, _), symbol in zip(self._reads, self.trace.reads, call.reads, strict=True):
            is_on_host = all(need.name in self._offsets for need in own.needs)
            place = offsets_cache.host_copy if is_on_host else lambda x: x.to(self.device).contiguous()
            run = Run({need.name: place(tensors[need.name]) for need in own.needs}, call.sizes, [])
            for step in (action.step for action in own.actions):
                result = run.call(step, **{"device": "cpu"} if is_on_host and "device" in step.arguments else {})
                run.tensors.update(zip((x.name for x in step.results if x), tensors_in([result]), strict=True))
            number = run.get(value).item()
            if len(call.sizes) in symbols_in(symbol):
                call.sizes.append(number)
            if not number == size_at(expected, call.sizes) == size_at(symbol, call.sizes):
                return False
        return True

    def constants(self, bucket: Bucket) -> dict[str, torch.Tensor]:
        """The tensors that are the same at each replay of a bucket."""
        made = self.set_up.run(Run(dict(self.held), bucket.sizes, []))
        return self.held | {value.name: x for value, x in zip(self.set_up.gives, made, strict=True)}

    def run(self, own: Pass, tensors: dict[str, torch.Tensor], bucket: Bucket, counts: Sequence[torch.Tensor]) -> Any:
        needed = {value.name: tensors[value.name] for value in own.needs}
        run = Run(needed, bucket.sizes, counts, bucket.floors, self._clearable)
        with torch.no_grad(), replay_private.without_autocast(), torch_private.without_torch_function():
            offsets = {value.name: run.as_offsets(value) for value in own.needs if value.name in self._offsets}
            run.tensors, run.offsets = needed | offsets, offsets.keys()
            results = own.run_compiled(run, counts) if self.is_compiled and own.actions else own.run(run)
        self.counted |= run.counted
        return results


def _slopes_in(item: Any) -> list[tuple[int, int]]:
    return [term for size in found(Linear, item) for term in size.slopes]


def _has_effect(step: Step) -> bool:
    return step.name.startswith("_assert") or step.is_random


def _read_by(step: Step) -> list[Value]:
    """In training, a batch norm's derivative takes the running statistics but ignores them, so they may move on."""
    is_training = step.arguments.get("train", step.name == "cudnn_batch_norm_backward")
    return [value for key, value in step.operands if not (is_training and key.startswith("running_"))]


def _is_blank(step: Step) -> bool:
    """Whether it takes only the form of its operand."""
    return step.name.startswith("new_") or step.name.endswith("_like")


def _ends_early(end: Any) -> bool:
    return type(end) is Linear or (end is not None and end < _TO_THE_END)


def _without(missing: Sequence[Value], action: Action) -> list[Action]:
    """A step some of whose operands are gradients that were not given."""
    step, others = action.step, [own for _, own in action.step.operands if own not in missing]
    is_sum = step.op is _aten.add.Tensor and len(step.arguments) == 2 and len(missing) == len(others) == 1
    if is_sum and others[0][2:] == step.results[0][2:]:
        return [Action(Step(_aten.alias.default, {"self": others[0]}, step.results), action.place, as_is)]
    zeros = [Step(_aten.zeros.default, {"size": x.shape, "dtype": x.dtype, "device": x.device}, (x,)) for x in missing]
    return [*(Action(own, action.place, as_is) for own in zeros), action]


def shape_at(value: Value, sizes: Sequence[int]) -> list[int]:
    return [size_at(size, sizes) for size in value.shape]
