"""The judge of every operator: the dense operator on each row alone, in float64."""

import contextlib
import itertools
import math

import torch
from hypothesis import strategies as st

import jagged
from jagged_kernels.common import tuning

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILER = "inductor" if DEVICE == "cuda" else "aot_eager"  # on a CPU, Inductor takes many seconds for each graph

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
ALL_DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64]
ALL_DTYPES += [torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.uint16]

# Relative to the size of the terms, a few roundings each. Data lies in [0.5, 2), so zeros always fail.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}

# Tiles so small that a few dozen tokens cross every tile boundary and reach every level of a tree sum.
TINY_TILES = {
    "tile_packets": 64,
    "dense_tile_packets": 32,
    "run_tile_packets": 16,
    "inverse_tile": 32,
    "square_tile": 64,
    "min_segment_chunk": 1,
    "max_segment_tile_tokens": 2,
    "fan_in": 2,
    "table_rows": 1,
    "interleaved_row_bytes": 64,
    "square_sum_rows": 8,
}
_OTHER_DESIGNS = {"short_row": 0, "table_padding": 0}  # those that small data would not choose
tunings = st.sampled_from([{}, TINY_TILES, TINY_TILES | {"narrow_index_limit": 0}, TINY_TILES | _OTHER_DESIGNS])


@contextlib.contextmanager
def kernels_under(settings):
    """Force launch settings, and poison new memory so that an element left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with tuning.forced(**settings):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def tensor(data, **options):
    return torch.tensor(data, device=DEVICE, **options)


def randn(*shape, requires_grad=False):
    return torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=requires_grad)


def random_rows(lengths, *features, requires_grad=False):
    x = jagged.from_lengths(randn(sum(lengths), *features), lengths)
    return x.requires_grad_(requires_grad)


def split(values, x):
    return list(values.split(x.lengths().tolist())) if len(x) else []


def depth_of(x):
    """How many levels of lists `as_lists` gives: 1 for sequences or images, 2 for rows of those."""
    return len(x._layout.outer_dims) + 1


def as_lists(x, values=None):
    """Nested lists of dense innermost rows, cut by the offsets alone from `values`, by default those of `x`.

    The batch axis and the outer levels must come first.
    """
    depth, values = depth_of(x), x.values() if values is None else values
    dims = sorted(x._layout.ragged_dims)[depth - 1 :]
    shapes = list(zip(*(x.offsets(dim).diff().tolist() for dim in dims), strict=True))
    blocks = values.split([math.prod(shape) for shape in shapes]) if shapes else []
    rows = [
        block.unflatten(0, shape).movedim(list(range(len(dims))), [dim - depth for dim in dims])
        for block, shape in zip(blocks, shapes, strict=True)
    ]
    for dim in reversed(range(1, depth)):
        rows = [rows[start:stop] for start, stop in itertools.pairwise(x.offsets(dim).tolist())]
    return rows


def at_level(level, change, *lists):
    """Nested lists with `change` applied to what lies `level` levels down, in all of them together."""
    if level == 0:
        return change(*lists)
    return [at_level(level - 1, change, *items) for items in zip(*lists, strict=True)]


def innermost(lists):
    return [row for item in lists for row in innermost(item)] if isinstance(lists, list) else [lists]


def exact(leaf):
    return leaf.detach().double().requires_grad_()


def bits(dense):
    return (
        dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist() if dense.numel() else []
    )


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert bits(actual) == bits(expected)


def assert_near(actual, expected, dtype=None, size=1.0):
    """`size` is the magnitude of the terms behind an element, for a sum in which they may cancel."""
    tolerance = TOLERANCE[dtype or actual.dtype]
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance * size)


def gradients(outputs, weights, leaves):
    """The gradients of a weighted sum of outputs, with zeros for a leaf that it does not reach."""
    loss = sum((output * weight).sum() for output, weight in zip(outputs, weights, strict=True))
    if not (torch.is_tensor(loss) and loss.requires_grad):
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(loss, leaves, materialize_grads=True)
