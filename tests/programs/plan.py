"""What Hypothesis draws, and how that becomes a program."""

import contextlib
import itertools
import random
from typing import NamedTuple

from hypothesis import strategies as st

from jagged import testing
from tests.programs import steps
from tests.programs.program import Program, Skipped


class Plan(NamedTuple):
    lengths: list[int]
    features: tuple[int, ...]
    slack: int
    seed: int
    steps: list[int]  # a seed for each, which gives its kind, its operands and its arguments


LENGTHS = [[], [0, 0], [1], [3], [1, 1], [1, 0, 1], [2, 2], [3, 1, 2]]
FEATURES = [(), (1,), (2,), (4,), (2, 3), (1, 2)]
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


def sample_plans(count):
    """The same plans under every profile and version of Hypothesis."""
    for seed in range(count):
        choose = random.Random(seed).choice
        yield Plan(choose(LENGTHS), choose(FEATURES), choose(SLACKS), seed, list(range(14)))


def run(plan, inference_from=None):
    """Run a program to its end, or raise a Fault. From step `inference_from` on it is in inference mode."""
    # Each program favours a few kinds of step, and so reaches the corners where just those meet.
    taste = random.Random(plan.seed)
    favour = {step: taste.choice([0.2, 1, 1, 5]) for step in dict.fromkeys(steps.STEPS)}
    weights, unrecorded = [favour[step] for step in steps.STEPS], taste.choice([0, 0.1, 0.3])
    p = Program(focus=taste.choice([1, 20]))

    def take(place, seed, step=None):
        is_inference = inference_from is not None and place >= inference_from
        p.begin(f"{plan.seed} {seed}", "inference_mode" * is_inference)
        if step is None:
            step = p.random.choices(steps.STEPS, weights)[0]
            p.mode = p.mode or "no_grad" * p.chance(unrecorded)
        with contextlib.suppress(Skipped):
            step(p)
            p.tally[step.__name__] += 1

    def start(p):
        x = steps.new_rows(p, plan.lengths, plan.features, slack=plan.slack)
        p.shared = p.let(f"{x} + 1").memory

    take(0, "start", start)
    for place, seed in enumerate(dict.fromkeys(plan.steps), 1):
        take(place, seed)
    for step in (steps.read_all, steps.backward, steps.touch_all, steps.read_all):
        take(len(plan.steps) + 1, "end", step)
    return p
