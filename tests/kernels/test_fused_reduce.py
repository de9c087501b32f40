"""Reductions with a prologue, and the two reductions that only compiled graphs ask for, against each row alone."""

import itertools
import math

import pytest
import torch

from jagged._ops.fused import fused_reduce
from jagged._ops.segmented import run_reduce
from jagged_kernels.common.prologue import Prologue, Reduction, Step, encode
from tests.oracle import DEVICE, TINY_TILES, assert_near, kernels_under, tensor

WIDE = torch.float32
UNEVEN, MOSTLY_EMPTY = [1, 0, 23, 2, 0, 6], [0, 0, 19, 0, 0, 1, 0, 0]


def offsets_of(lengths):
    return tensor([0, *itertools.accumulate(lengths)])


def random(*shape, dtype=WIDE):
    return (torch.rand(shape, device=DEVICE) + 0.5).to(dtype)


@pytest.mark.parametrize(
    ("lengths", "features", "dtype", "tiles"),
    [
        (UNEVEN, (2, 8), torch.float16, {}),
        (UNEVEN, (3,), WIDE, TINY_TILES | {"short_row": 0, "narrow_index_limit": 0}),
        (MOSTLY_EMPTY, (), WIDE, TINY_TILES),
        ([0, 0], (4,), WIDE, {}),
        ([], (4,), WIDE, {}),
    ],
)
def test_operands_of_every_placement_meet_their_tokens(backend, lengths, features, dtype, tiles):
    total, rows, longest = sum(lengths), len(lengths), max(lengths, default=0)
    x = random(2 * total, *features, dtype=dtype)[::2]
    weight = random(total, *features[:-1], *[1] * bool(features))
    bias = random(*features)
    row, right, left = (random(rows, columns, *features, dtype=dtype) for columns in (1, longest + 1, longest + 2))
    table = random(1, longest, *features, dtype=dtype)
    placements = "token", "token", "token", "row", "right", "left", "column"
    pairs = ("mul", 0, 1), ("add", 7, 2), ("div", 8, 3), ("mul", 4, 5), ("add", 10, 6), ("mul", 9, 11)
    steps = tuple(Step(op, WIDE, (a, b)) for op, a, b in pairs)
    reductions = Reduction("sum", 12, dtype, dtype), Reduction("argmax", 9, WIDE, WIDE)
    prologue = encode(Prologue(placements, steps, reductions, ((11, dtype),)))

    operands = [x, weight, bias, row, right, left, table]
    with kernels_under(tiles):
        sums, tops, places, stored = fused_reduce(operands, offsets_of(lengths), prologue, [total, *features], longest)

    assert sums.shape == tops.shape == places.shape == (rows, *features) and stored.shape == x.shape
    for i, (start, stop) in enumerate(itertools.pairwise(offsets_of(lengths).tolist())):
        part, length = slice(start, stop), stop - start
        first = (x[part].double() * weight[part] + bias) / row[i]
        second = right[i, :length].double() * left[i, longest + 2 - length :] + table[0, :length]
        assert_near(sums[i], (first * second).sum(0))
        assert_near(stored[part], second)
        if length:
            assert_near(tops[i], first.amax(0))
            assert places[i].equal(first.argmax(0))


@pytest.mark.parametrize("tiles", [{}, TINY_TILES], ids=["whole rows", "cut rows"])
@pytest.mark.parametrize(
    ("ops", "dtype"),
    [
        ("argmax argmin max", WIDE),
        ("max_ties min_ties min", WIDE),
        ("prod mean logsumexp", WIDE),
        ("moments exponentials", WIDE),
        ("argmax argmin min", torch.int32),
        ("argmax argmin min", torch.bool),
    ],
)
def test_ties_and_special_values_are_reduced_as_without_a_prologue(backend, ops, dtype, tiles):
    values = torch.randint(-1, 2, (sum(UNEVEN), 4), device=DEVICE).to(dtype)
    if dtype.is_floating_point:
        values[3:9:2, 0], values[4:20:5, 1], values[-6:, 2] = math.nan, math.inf, -math.inf
    offsets, longest = offsets_of(UNEVEN), max(UNEVEN)
    reductions = tuple(Reduction(op, 1, dtype, dtype) for op in ops.split())
    prologue = encode(Prologue(("token",), (Step("to", dtype, (0,)),), reductions, ()))
    with kernels_under(tiles):
        found = fused_reduce([values], offsets, prologue, values.shape, longest)
        expected = [x for op in ops.split() for x in run_reduce(values, None, offsets, longest, op, None, dtype)]
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("lengths", "reduces", "tiles"), [(UNEVEN, True, {}), (MOSTLY_EMPTY, False, TINY_TILES), ([], True, {})]
)
def test_a_store_covers_the_tokens_past_the_last_row(backend, lengths, reduces, tiles):
    total, rows = sum(lengths) + 5, len(lengths)
    x, row, bias = random(total, 3), random(rows, 1, 3), random(3)
    steps, reductions = (Step("add", WIDE, (0, 1)), Step("mul", WIDE, (3, 2))), (Reduction("sum", 4, WIDE, WIDE),)
    prologue = encode(Prologue(("token", "row", "token"), steps, reductions * reduces, ((4, WIDE),)))
    with kernels_under(tiles):
        *sums, stored = fused_reduce([x, row, bias], offsets_of(lengths), prologue, [total, 3], total)
    gathered = torch.cat([row[:, 0], x.new_zeros(1, 3)]).repeat_interleave(tensor([*lengths, 5]), 0)
    assert_near(stored, (x + gathered) * bias)
    for found, part in zip(sums[0] if sums else (), stored.split([*lengths, 5]), strict=False):
        assert_near(found, part.sum(0))


@pytest.mark.parametrize("tiles", [{}, TINY_TILES], ids=["whole rows", "cut rows"])
def test_moments_do_not_cancel(backend, tiles):
    values = random(sum(UNEVEN), 4) + 1000
    values[3, 0], values[4, 1] = math.inf, math.nan
    with kernels_under(tiles):
        means, squares = run_reduce(values, None, offsets_of(UNEVEN), max(UNEVEN), "moments", None, WIDE)
    for row, mean, found in zip(values.double().split(UNEVEN), means, squares, strict=True):
        torch.testing.assert_close(mean.double(), row.mean(0), rtol=1e-6, atol=0, equal_nan=True)
        expected = (row - row.mean(0)).square().sum(0)
        torch.testing.assert_close(found.double(), expected, rtol=2e-3, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("tiles", [{}, TINY_TILES], ids=["whole rows", "cut rows"])
def test_exponentials_give_the_softmax(backend, tiles):
    values = random(sum(UNEVEN), 4) * 200
    values[3, 0], values[4, 1], values[:, 2] = math.inf, -math.inf, -math.inf
    with kernels_under(tiles):
        tops, sums = run_reduce(values, None, offsets_of(UNEVEN), max(UNEVEN), "exponentials", None, WIDE)
    for row, top, total in zip(values.split(UNEVEN), tops, sums, strict=True):
        torch.testing.assert_close((row - top).exp() / total, row.softmax(0), equal_nan=True)
