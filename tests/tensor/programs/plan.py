"""What Hypothesis draws, and how that becomes a program."""

import contextlib
import itertools
import random
from typing import NamedTuple

from hypothesis import strategies as st

from jagged import testing
from tests.tensor.programs import steps
from tests.tensor.programs.compiled import can_compile, run_again_compiled
from tests.tensor.programs.program import Program, Skipped


class Plan(NamedTuple):
    lengths: list[int]
    features: tuple[int, ...]
    slack: int
    seed: int
    steps: list[int]  # a seed for each, which gives its kind, its operands and its arguments


LENGTHS = [[], [0, 0], [1], [3], [1, 1], [1, 0, 1], [2, 2], [3, 1, 2]]
FEATURES = [(), (1,), (2,), (4,), (2, 3), (1, 2), (2, 1, 1)]
SLACKS = [0, 0, 2]  # by which the bound exceeds the longest row

_seeds = st.integers(0, 2**32)
plans = st.builds(
    Plan,
    st.sampled_from(LENGTHS) | testing.lengths(st.integers(1, 4), max_total=10),
    st.sampled_from(FEATURES),
    st.sampled_from(SLACKS),
    _seeds,
    # Each list adds about five steps. A least size would keep a failing program from shrinking below it.
    st.tuples(*[st.lists(_seeds, max_size=10)] * 3).map(lambda lists: [*itertools.chain(*lists)]),
)


def sample_plans(count, length=14):
    """The same plans under every profile and version of Hypothesis."""
    for seed in range(count):
        choose = random.Random(seed).choice
        yield Plan(choose(LENGTHS), choose(FEATURES), choose(SLACKS), seed, list(range(length)))


def run(plan, inference_from=None, compiled_from=None):
    """Run a program to its end, or raise a Fault.

    From step `inference_from` on it is in inference mode. From step `compiled_from` on it is one compiled function.
    """
    # Each program favours a few kinds of step, and so reaches the corners where just those meet.
    taste = random.Random(plan.seed)
    kinds = [step for step in steps.STEPS if compiled_from is None or can_compile(step)]
    favour = {step: taste.choice([0.2, 1, 1, 5]) for step in dict.fromkeys(kinds)}
    weights, unrecorded = [favour[step] for step in kinds], taste.choice([0, 0.1, 0.3])
    p, starts = Program(focus=taste.choice([1, 20])), []

    def take(seed, step=None):
        is_inference = inference_from is not None and len(starts) >= inference_from
        starts.append(len(p.lines))
        p.begin(f"{plan.seed} {seed}", "inference_mode" * is_inference)
        if step is None:
            step = p.random.choices(kinds, weights)[0]
            p.mode = p.mode or "no_grad" * p.chance(unrecorded)
        with contextlib.suppress(Skipped):
            step(p)
            p.tally[step.__name__] += 1

    def start(p):
        x = steps.operands.new_rows(p, plan.lengths, plan.features, slack=plan.slack)
        p.shared = p.let(f"{x} + 1").memory

    take("start", start)
    for seed in dict.fromkeys(plan.steps):
        take(seed)
        if p.is_undefined:
            return p
    if compiled_from is not None and not run_again_compiled(
        p, [*starts, len(p.lines)][min(compiled_from, len(starts))]
    ):
        return p
    for step in (steps.readings.read_all, steps.gradients.backward, steps.readings.touch_all, steps.readings.read_all):
        take("end", step)
    return p
