"""The samplers' definitions on Python lists, and inputs on which float32 computes them exactly."""

import itertools
import math

import torch
from hypothesis import strategies as st

import jagged
from tests.oracle import DEVICE

# Rows of a few dozen entries then cover several chunks, steps and rounds of narrowing.
TINY_GROUPS = {"sampler_group": 4, "sampler_chunk": 32, "sampler_tiles": ((4, 1, 1), (16, 1, 1), (32, 1, 1))}
tunings = st.sampled_from([TINY_GROUPS, {}, {**TINY_GROUPS, "narrow_index_limit": 0}])

sixteenths = st.integers(0, 15).map(lambda count: count / 16)


def above(row, cut):
    return [p for p in row if p > cut]


def draw(row, point, cut=0):
    """None if no entry is above the cut."""
    places = [place for place, p in enumerate(row) if p > cut]
    sums = itertools.accumulate(row[place] for place in places)
    return next((place for place, total in zip(places, sums, strict=True) if total > point), (places or [None])[-1])


def is_allowed(row, p, top_k=math.inf, top_p=1, min_p=0):
    larger = above(row, p)
    return len(larger) < top_k and (top_p >= 1 or sum(larger) < top_p) and p >= min_p * max(larger, default=p)


def reject(row, uniforms, mass=1, **filters):
    token, cut = 0, 0
    for uniform in uniforms:
        if (candidate := draw(row, uniform * mass, cut)) is None:
            break
        token, cut, mass = candidate, row[candidate], sum(above(row, row[candidate]))
        if is_allowed(row, cut, **filters):
            return token, True
    return token, False


def top_k_divisor(row, k):
    return sum(top_k(row, k)) if 0 < k < len(row) and len(above(row, 0)) >= k else 1


def top_k(row, k, floor=0):
    return [x if x > floor and len(above(row, x)) < k else floor for x in row]


def top_p(row, limit):
    return [p if p > 0 and is_allowed(row, p, top_p=limit) else 0 for p in row]


def verify(draft, ids, uniforms, target):
    accepted = []
    for token, uniform, drafted, targeted in zip(ids, uniforms, draft, target, strict=False):
        if not (0 <= token < len(drafted) and targeted[token] > 0 and uniform * drafted[token] < targeted[token]):
            break
        accepted.append(token)
    count = len(accepted)
    weights = target[count]
    if count < len(ids):
        excess = [t - d if t > 0 else 0 for t, d in zip(weights, draft[count], strict=True)]
        weights = excess if above(excess, 0) else weights
    drawn = draw(weights, uniforms[min(count + 1, len(ids))] * sum(above(weights, 0)))
    return [*accepted, drawn or 0, *[-1] * (len(ids) - count)]


@st.composite
def probabilities(draw, length):
    """Multiples of 2^-12 with many ties, which mostly sum to 1; among them NaN, zeros and negative entries."""
    generator = draw(st.randoms(use_true_random=True))
    spread, holes = draw(st.sampled_from([0, 1, 3, 8])), draw(st.sampled_from([0, 0, 0.2, 0.9, 1]))
    row = [2 ** generator.uniform(0, spread) * (generator.random() >= holes) for _ in range(length)]
    total = sum(row) * draw(st.sampled_from([1, 1, 1, 2]))
    return [round(4096 * p / total) / 4096 if p else generator.choice([0, math.nan, -0.25, -math.inf]) for p in row]


@st.composite
def logits(draw, length):
    """Any float32, with ties."""
    pool = draw(st.lists(st.floats(width=32) | st.floats(-4, 4, width=32), min_size=1, max_size=40))
    return draw(st.randoms(use_true_random=True)).choices(pool, k=length)


@st.composite
def lengths(draw):
    """The rows' lengths, and the form of their tensor."""
    size, form = st.integers(0, 9) | st.integers(30, 140), draw(st.sampled_from(["dense", "jagged", "strided"]))
    count = draw(st.integers(1, 3))
    return [draw(size) for _ in range(count)] if form == "jagged" else [draw(size)] * count, form


@st.composite
def batches(draw, entries=probabilities):
    """Rows as lists, and as a tensor."""
    sizes, form = draw(lengths())
    rows = [draw(entries(size)) for size in sizes]
    return rows, as_tensor(rows, form)


def as_tensor(rows, form="dense"):
    if form == "jagged":
        return jagged.from_rows(rows, dtype=torch.float32, device=DEVICE)
    x = torch.tensor(rows, dtype=torch.float32, device=DEVICE)
    return torch.cat([x + 1, x, x + 1], -1)[..., x.size(-1) : 2 * x.size(-1)] if form == "strided" else x


@st.composite
def settings(draw, count, valid, invalid=()):
    """A value for each row, and the argument that says so: one number, or a tensor, which may hold invalid ones."""
    if draw(st.booleans()):
        value = draw(valid)
        return [value] * count, value
    values = [draw(valid | valid | st.sampled_from(invalid) if invalid else valid) for _ in range(count)]
    return values, torch.tensor(values, device=DEVICE)


SETTINGS = {
    "top_k": (st.integers(1, 12) | st.integers(1, 150), (0, -3, 2**40)),
    "top_p": (st.integers(1, 34).map(lambda count: count / 32), (0.0, -1.0, math.nan)),
    "min_p": (st.integers(0, 8).map(lambda count: count / 8), (1.5, -1.0)),
}
