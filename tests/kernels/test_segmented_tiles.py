"""Each class of packet meets each class of row length, with the tiles that real batches get."""

import itertools

import pytest
import torch

pytest.importorskip("triton")

import jagged
from benchmarks.case import assert_rounded
from jagged_kernels.common import tuning
from jagged_kernels.segmented import tiles as segment_tiles
from tests.oracle import DEVICE, kernels_under

# In float16: wide, straddling, half, unaligned in one tile and in several, narrow, scalar and odd.
WIDTHS = [64, 136, 100, 33, 301, 17, 1, 3]
LENGTHS = {
    "short": [3, 1, 9, 5, 2],
    "sparse": [1] * 40 + [45, 2, 230],
    "typical": [40, 1, 23, 17],
    "medium": [130, 65, 1, 97],
    "cut": [1700, *[9] * 20],
    "long": [300, 1900, 70],
}
INTERPRETED = {(33, "short"), (301, "typical"), (1, "medium"), (3, "long"), (64, "typical")}


def results_and_gradients(values, c, lengths):
    leaves = values.requires_grad_(), c.requires_grad_()
    x = jagged.from_lengths(values, lengths)
    for result in (x.mean(1), x.amax(1), x.softmax(1).values(), x.cumsum(1).values(), (x * c).values()):
        weights = torch.randint(-3, 4, result.shape, generator=torch.Generator().manual_seed(0)).to(result)
        yield result.detach()
        yield from torch.autograd.grad(result, leaves, weights, materialize_grads=True)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    ("width", "rows"),
    [
        pytest.param(*case, marks=() if case in INTERPRETED else pytest.mark.gpu)
        for case in itertools.product(WIDTHS, LENGTHS)
    ],
)
def test_values_and_gradients(backend, width, rows):
    lengths = LENGTHS[rows]
    values, c = (
        torch.randn(shape, device=DEVICE).half() for shape in ((sum(lengths), width), (len(lengths), 1, width))
    )
    with jagged.backend("torch"):
        expected = list(results_and_gradients(values.double(), c.double(), lengths))
    with kernels_under({}):
        for found, wanted in zip(results_and_gradients(values, c, lengths), expected, strict=True):
            assert_rounded(found, wanted)


@pytest.mark.parametrize("kind", sorted(segment_tiles._CHOICES.keys() - {"real entries"}))
def test_every_batch_gets_a_tile_that_its_threads_fill(kind):
    packets = [(width, 1 << bits) for width in (1, 2, 17, 33, 64, 129, 1001) for bits in range(4)] + [(1, 3)]
    for (width, vector), rows, mean, skew in itertools.product(packets, (1, 5000), (0, 3, 30, 99, 600, 3000), (1, 99)):
        tiles = segment_tiles.choose_segments(kind, rows, rows * mean, mean * skew, width, vector, 2, tuning.active)[:2]
        for tile in filter(None, tiles):
            assert tile.rows * tile.tokens * tile.packets % (32 * tile.warps) == 0 < tile.rows * tile.tokens
            assert tile.tokens % tile.depth == 0
