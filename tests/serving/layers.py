"""What the tests of the norms, the activations and RoPE share."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

import jagged
from tests.oracle import DEVICE, FLOATS, assert_same_bits

# The interpreter does not compute reliably in bfloat16.
each_dtype = pytest.mark.parametrize(
    "dtype", [pytest.param(dtype, marks=[pytest.mark.gpu] * (dtype is torch.bfloat16)) for dtype in FLOATS], ids=str
)
each_form = pytest.mark.parametrize("form", ["plain", "jagged"])
a_third = settings(max_examples=settings().max_examples // 3)  # for each dtype

# In small tiles a few dozen features make a line too long to hold, and a few heads fill several programs.
tunings = st.sampled_from([{}, {"tile_packets": 1}, {"tile_packets": 8, "narrow_index_limit": 0}])
layouts = st.sampled_from(["contiguous", "sliced", "unaligned", "stepped", "reversed"])
leading_axes = st.lists(st.integers(1, 3), max_size=3)


def random(*shape, dtype=torch.float32, layout="contiguous"):
    """Normal numbers under the named strides."""
    *leading, width = shape

    def draw(*sizes):
        return torch.randn(sizes, dtype=torch.float64, device=DEVICE).to(dtype)

    if layout == "reversed":
        return draw(*shape[::-1]).permute(*range(len(leading), -1, -1))
    cut = {"contiguous": (0, 0, 1), "sliced": (8, 8, 1), "unaligned": (1, 2, 1), "stepped": (0, 0, 2)}
    before, after, step = cut[layout]
    return draw(*leading, before + width * step + after)[..., before : before + width * step : step]


def in_form(form, values):
    """The five tokens of `values`, as they are or as three rows."""
    return jagged.from_lengths(values, [2, 0, 3]) if form == "jagged" else values


def plain(x):
    return x.values() if isinstance(x, jagged.JaggedTensor) else x


def assert_compiles(function, make_operands):
    """Results, edits and gradients equal those of an eager call."""
    torch.compiler.reset()
    found = []
    for run in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        operands = make_operands()
        results = run(*operands)
        if leaves := [operand for operand in operands if operand.requires_grad]:
            results = *results, *torch.autograd.grad(sum(plain(result).sin().sum() for result in results), leaves)
        found.append([*results, *operands])
    for eager, compiled in zip(*found, strict=True):
        assert type(compiled) is type(eager)
        torch.testing.assert_close(plain(compiled), plain(eager))


def assert_replays(function, operands, later_operands):
    """A CUDA graph captured on some operands serves others that are copied over them."""
    function(*operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(*operands)
    for operand, later in zip(operands, later_operands, strict=True):
        operand.copy_(later)
    graph.replay()
    expected = function(*later_operands)
    for actual, wanted in zip((*results, *operands), (*expected, *later_operands), strict=True):
        assert_same_bits(actual, wanted)
