"""Run each line of a program on the library and on the model, and compare them."""

import collections
import contextlib
import itertools
import random
import re

import torch

from jagged import JaggedTensor
from tests.tensor.programs import prelude
from tests.tensor.programs.model import Rows, agrees, carriers, gradient, owning, plain
from tests.tensor.programs.refusals import Call, reason_for
from tests.tensor.programs.variable import Memory, Trait, Variable

PRELUDE = {name: getattr(prelude, name) for name in prelude.__all__}
MODES = {"": torch.enable_grad, "no_grad": torch.no_grad, "inference_mode": torch.inference_mode}


class Skipped(Exception):
    """The step does not apply, or was refused with good reason. The program goes on."""


class Fault(AssertionError):
    """Its text is the program so far, which fails when it is run."""


def shares_memory(first, second):
    return first is not None and torch._C._is_alias_of(*map(JaggedTensor._plain, (first, second)))


class Program:
    def __init__(self, focus=1):
        self.focus, self.shared = focus, None  # how much more often a step picks an alias of this memory
        self.lines, self.pool = [], []
        self.result = None  # of the latest line, on the library
        self.variables = {}  # also those that have left the pool
        self.names, self.numbers = dict(PRELUDE), itertools.count()
        self.tally = collections.Counter()
        self.has_hooks = self.has_second_order = self.is_undefined = False
        self.begin("")

    def begin(self, seed, mode=""):
        """Start a step. Its choices depend on its own seed alone, so that shrinking may delete the others."""
        self.seed, self.mode, self.random, self.made = seed, mode, random.Random(seed), 0

    def pick(self, condition=lambda x: x.is_jagged):
        """A live tensor, more likely one at the end of a long chain."""
        salt = self.random.random()
        fitting = [x for x in self.pool if condition(x)]
        if not fitting:
            raise Skipped
        return max(fitting, key=lambda x: random.Random(f"{salt} {x.key}").random() ** (1 / self._weight(x)))

    def _weight(self, x):
        return (1 + x.depth) * (self.focus if x.memory is self.shared else 1)

    def chance(self, probability):
        return self.random.random() < probability

    def fault(self, what, *last_lines):
        lines = ["from tests.tensor.programs.prelude import *", *self.lines, *last_lines]
        return Fault(f"{what}\n\n" + "\n".join(lines))

    def operands_of(self, source):
        return [self.variables[name] for name in dict.fromkeys(re.findall(r"\bx\d+\b", source))]

    def on_rows(self, source, **options):
        """The model of a line that reads the same for each row alone."""
        operands = sorted(self.operands_of(source), key=lambda x: -len(getattr(x.model, "axes", ())))
        function = eval(f"lambda {', '.join(x.name for x in operands)}: {source}", PRELUDE)
        first, *others = (x.model for x in operands)
        return first.map(function, *others, **options) if isinstance(first, Rows) else function(first, *others)

    @contextlib.contextmanager
    def _modelling(self):
        """The model's derivatives keep copies, so it has the true gradient whatever is edited later."""
        keeping = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved)
        with torch.set_grad_enabled(not self.mode), keeping:
            yield

    def _run(self, source, model, target=None, through=Trait.NONE, name=None):
        """Run a line on the library and then `model()`, whose result this returns."""
        operands = self.operands_of(source)
        recorded = not self.mode and any(x.real.requires_grad for x in operands)
        spoiled = any(x.memory.is_spoiled for x in self.variables.values())
        line = f"{name} = {source}" if name else source
        shown = f"with torch.{self.mode}(): {line}" if self.mode else line
        self.result = None
        try:
            with MODES[self.mode]():
                exec(line, self.names)
        except Exception as error:
            reason = reason_for(error, Call(source, operands, target, through, recorded, spoiled))
            if reason is None and not self._is_refused(model):
                raise self.fault(f"{type(error).__name__}: {error}", shown) from error
            self.tally.update(["refusals", reason] if reason else ["dense rows refuse it too"])
            self.lines.append(f"try:\n    {shown}\nexcept {type(error).__name__}: pass")
            raise Skipped from None
        self.lines.append(shown)
        self.result = self.names.get(name)
        try:
            with self._modelling():
                result = model()
        except RuntimeError as error:
            if not re.search("view size is not compatible|modified inplace|used in an in-place", str(error)):
                raise
            self.tally["only dense rows refuse it"] += 1
            if target is not None:
                raise self.fault(f"dense rows refuse this edit: {error}") from None
            raise Skipped from None
        for x in operands:
            x.memory.is_saved |= recorded
        self.tally["lines"] += 1
        return result

    def _is_refused(self, model):
        try:
            with self._modelling():
                model()
        except RuntimeError as error:
            return bool(re.search("modified inplace|used in an in-place", str(error)))
        return False

    def let(self, source, model=None, *, view_of=None, traits=Trait.NONE, may_copy=False, **options):
        """Add the result of an expression to the pool.

        With `view_of` it shares that variable's memory, or with `may_copy` does so if the strides allow.
        """
        name, operands = f"x{next(self.numbers)}", self.operands_of(source)

        def is_view():
            return view_of is not None and (not may_copy or shares_memory(self.result, view_of.real))

        def make():
            result = model() if model else self.on_rows(source, **options)
            return result if is_view() else owning(result)

        result, real = self._run(source, make, name=name), self.result
        if any(real is x.real for x in operands):
            raise Skipped
        self.made += 1
        depth = max((x.depth + 1 for x in operands), default=0)
        x = Variable(name, real, result, f"{self.seed} {self.made}", depth, Memory(), Trait.NONE, 0, False)
        if is_view():
            self._share(x, view_of, traits)
        elif real._is_view():  # of a tensor that nobody holds, as with `keepdim`
            x.is_view, x.traits = True, Trait.UNRECORDED if self.mode else Trait.NONE
        x.memory.has_history |= real.requires_grad
        x.memory.is_saved |= real.requires_grad
        self.variables[name] = x
        self.pool.append(x)
        return x

    def _share(self, x, source, traits):
        x.memory, x.is_view, x.traits = source.memory, True, source.traits | traits
        x.edits_at_birth = source.edits_at_birth if source.is_view else source.memory.edits
        if getattr(x.real, "_origin", None) is not None:
            x.traits |= Trait.LINKED
        elif source.traits & Trait.LINKED:
            x.traits |= Trait.SNAPSHOT
        if not x.is_jagged:
            x.memory.has_plain_alias = True
            x.memory.has_plain_copy |= bool(x.traits & Trait.SNAPSHOT)
        if self.mode:
            x.traits |= Trait.UNRECORDED

    def leaf(self, source, model):
        """`source` has no history, and `model` takes its result."""
        needs_grad = self.chance(0.6) and self.mode != "inference_mode"

        def make():
            copy = model(self.result.detach())
            return copy.requires_grad_() if needs_grad else copy

        mode, self.mode = self.mode, self.mode.replace("no_grad", "")
        x = self.let(source + ".requires_grad_()" * needs_grad, make)
        self.mode = mode
        if needs_grad:
            x.retains_grad = x.memory.is_leaf = True
        return x

    def do(self, source, model):
        self._run(source, model)

    def edit(self, target, source, model=None, through=Trait.NONE):
        if not self._is_defined(target):
            raise Skipped
        memory = target.memory
        try:
            self._run(source, model or (lambda: self.on_rows(source)), target, through)
        except Skipped:
            # `s[i] *= v` is an edit and then an assignment. Only the second may have been refused.
            self.is_undefined = bool(target.traits & Trait.LINKED and re.search(r"\] \S= ", source))
            raise
        memory.edits += 1
        memory.is_spoiled |= memory.is_saved
        memory.has_history |= target.real.requires_grad
        self.tally["edits"] += 1
        self._retire_columns(memory, is_seen=target.is_jagged)
        if not target.is_jagged:  # then no code of the library runs, which could refill a plain copy of a slice
            self.pool = [x for x in self.pool if x.memory is not memory or not x.traits & Trait.SNAPSHOT]

    def _retire_columns(self, memory, is_seen):
        """A column takes in an edit that the library sees, or else raises. The model's does not, so it ends here."""
        while memory.columns:
            column, take = memory.columns.pop()
            if is_seen and column in self.pool:
                with contextlib.suppress(Skipped), torch.no_grad():
                    self.check(column.name, owning(take()))
            self.pool = [x for x in self.pool if x.memory is not column.memory]
            column.memory.edits += 1
            column.memory.is_spoiled, column.retains_grad = True, False

    def _is_defined(self, target):
        """Whether torch and the docs say what an edit must do."""
        return not (target.is_view and target.memory.has_hooked_view)  # a dense view drops them; the library may not

    def check(self, source, model):
        """Compare the value of an expression, which the program does not keep."""
        name = f"seen{next(self.numbers)}"
        mode, self.mode = self.mode, self.mode or "no_grad"
        try:
            self._run(f"{source}.clone()", lambda: None, name=name)
        finally:
            self.mode = mode
        with torch.no_grad():
            if not agrees(self.names[name], model):
                expected = plain(model)
                listed = [row.tolist() for row in expected] if isinstance(expected, list) else None
                expected = listed if listed is not None else f"{name}.new_tensor({expected.tolist()})"
                raise self.fault(f"{source} is wrong", f"assert_close({name}, {expected})")
        self.tally["checks"] += 1

    def check_gradient(self, x):
        found = [carrier.grad for carrier in carriers(x.model)]
        with torch.no_grad():
            expected = gradient(x.model, found)
        self.check(f"(torch.zeros_like({x}.detach()) if {x}.grad is None else {x}.grad)", expected)
        self.tally["gradients"] += any(grad is not None and bool(grad.any()) for grad in found)
