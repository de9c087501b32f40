"""`SegmentGEMMWrapper`."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jagged
from jagged._ops.serving.segments import segment_product
from jagged.serving import SegmentGEMMWrapper
from tests.oracle import DEVICE, assert_near, gradients, kernels_under, randn, tensor

forward = SegmentGEMMWrapper(torch.empty(8, dtype=torch.uint8)).forward

X = tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
WEIGHTS = tensor([[[1.0, 0.0], [0.0, 2.0]], [[1.0, 2.0], [3.0, 4.0]]])
INDPTR, INDICES = tensor([0, 2, 2, 3]), tensor([1, 0, 0])


def one_by_one(x, weights, indptr, indices):
    out = x.new_zeros(x.size(0), weights.size(2), dtype=torch.float64)
    for (start, stop), index in zip(itertools.pairwise(indptr), indices, strict=True):
        if 0 <= index < len(weights):
            out[start:stop] = x[start:stop].double() @ weights[index].double()
    return out


def test_the_worked_example(backend):
    wrapper = SegmentGEMMWrapper(torch.empty(0))
    wrapper.reset_workspace_buffer(torch.empty(1))
    assert wrapper.forward(X, WEIGHTS, 3, False, None, INDPTR, INDICES).tolist() == [[7, 10], [15, 22], [5, 12]]
    assert wrapper.forward(X, WEIGHTS, 3, True, INDPTR.diff(), None, INDICES).tolist() == [[5, 11], [11, 25], [5, 12]]
    rows = wrapper.forward(jagged.JaggedTensor(X, INDPTR), WEIGHTS, 3, False, weight_indices=INDICES)
    assert rows.tolist() == [[[7, 10], [15, 22]], [], [[5, 12]]]


def test_indptr_wins_and_empty_indices_mean_none():
    found = forward(X, WEIGHTS, 1, False, tensor([3]), tensor([1, 2]), tensor([]))
    assert found.tolist() == [[0, 0], [3, 8], [0, 0]]


@settings(max_examples=settings.default.max_examples * 2 // 3)
@given(
    st.lists(st.integers(0, 19), max_size=4),
    st.tuples(st.sampled_from([0, 1, 34]), st.sampled_from([0, 3])),
    st.sampled_from([(2, 3), (9, 5)]),
    st.sets(st.sampled_from(["column major", "indexed", "int32"])),
    st.randoms(),
)
def test_against_a_loop(backend, lengths, margins, sizes, forms, random):
    indptr, count = list(itertools.accumulate(lengths, initial=margins[0])), len(lengths)
    indices = [random.randrange(5) for _ in lengths] if "indexed" in forms else list(range(count))
    x, weights = randn(indptr[-1] + margins[1], sizes[0]), randn(5, *sizes, requires_grad=True)
    x[: indptr[0]] = x[indptr[-1] :] = math.nan
    dtype, is_column_major = torch.int32 if "int32" in forms else torch.int64, "column major" in forms
    stored = weights.mT.contiguous() if is_column_major else weights
    index = tensor(indices, dtype=dtype) if "indexed" in forms else None
    arguments = x.requires_grad_(), stored, count, is_column_major, None, tensor(indptr, dtype=dtype), index
    expected, grad = one_by_one(x, weights, indptr, indices), randn(x.size(0), sizes[1])
    with kernels_under({"min_chunk_tokens": 4}):
        with torch.no_grad():
            assert_near(forward(*arguments), expected, size=10)
        assert_near(found := forward(*arguments), expected, size=10)
        for pair in zip(*(gradients([out], [grad], [x, weights]) for out in (found, expected)), strict=True):
            assert_near(*pair, size=50)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_an_unread_index_that_names_no_matrix_gives_zeros(backend, needs_grad):
    indptr, indices = [0, 2, 3, 5, 6, 8], [-1, 1, 2, 2**32, 0]
    x, weights = randn(8, 7, requires_grad=needs_grad), randn(2, 7, 70, requires_grad=needs_grad)
    with kernels_under({}):
        results = (
            segment_product(x, weights, tensor(indptr), tensor(indices), None),
            one_by_one(x, weights, indptr, indices),
        )
        torch.testing.assert_close(*[(out, gradients([out], [1], [x, weights])) for out in results])


def test_lengths_stay_integers():
    x, weights = torch.ones(258, 1, dtype=torch.bfloat16, device=DEVICE), tensor([[[2.0]]], dtype=torch.bfloat16)
    assert forward(x, weights, 1, False, tensor([257]))[-2:].tolist() == [[2], [0]]


ON_THE_HOST = pytest.mark.skipif(DEVICE != "cpu", reason="a device is not read")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"seg_indptr": None}, ValueError, "needs seg_lens or seg_indptr"),
        ({"batch_size": 2}, ValueError, r"seg_indptr must be of shape \[3\], but its shape is \[4\]"),
        ({"x": X[None]}, ValueError, r"x must be \[rows, d_in\]"),
        ({"x": jagged.JaggedTensor(X, INDPTR), "seg_lens": INDPTR.diff()}, ValueError, "no seg_lens"),
        ({"weights": WEIGHTS[:, :1]}, ValueError, r"weights must be \[W, 2, d_out\]"),
        ({"weights": WEIGHTS.half()}, ValueError, "the weights are torch.float16"),
        ({"weights": WEIGHTS.to("meta")}, ValueError, "and meta"),
        ({"weight_indices": None}, ValueError, "3 segments need as many weights, not 2"),
        ({"weight_indices": INDICES.float()}, ValueError, "dtype of weight_indices"),
        pytest.param({"weight_indices": -INDICES}, IndexError, "index -1 of segment 0", marks=ON_THE_HOST),
        pytest.param({"seg_indptr": INDPTR + 1}, ValueError, "runs from 1 to 4", marks=ON_THE_HOST),
    ],
)
def test_wrong_arguments(changes, error, message):
    arguments = {"x": X, "weights": WEIGHTS, "batch_size": 3, "seg_indptr": INDPTR, "weight_indices": INDICES}
    with pytest.raises(error, match=f"segment_gemm.*{message}"):
        forward(weight_column_major=False, **arguments | changes)


def test_compiled():
    def both(x, rows, weights):
        plain = forward(x, weights.detach(), 3, True, seg_lens=INDICES, weight_indices=INDICES)
        return plain, forward(rows, weights, 3, False, weight_indices=INDICES).values()

    def run(function):
        weights = WEIGHTS.clone().requires_grad_()
        plain, values = function(X, jagged.JaggedTensor(X.clone(), INDPTR), weights)
        return plain, values, torch.autograd.grad(values.sum(), weights)

    torch.testing.assert_close(run(torch.compile(both, fullgraph=True, backend="aot_eager")), run(both))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "is_column_major"), [(64, False), (512, True)])
def test_a_graph_replays_with_new_segments_in_bfloat16(size, is_column_major):
    x, weights = randn(700, size).bfloat16(), (randn(2, size, size) / size**0.5).bfloat16()
    indptr, indices = tensor([0, 100, 400, 700]), tensor([0, 0, 1])
    arguments = x, weights, 3, is_column_major, None, indptr, indices
    forward(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = forward(*arguments)
    for lists in ([0, 100, 400, 700], [0, 0, 1]), ([7, 300, 310, 650], [1, -1, 0]):
        indptr.copy_(tensor(lists[0])), indices.copy_(tensor(lists[1]))
        graph.replay()
        assert_near(out, one_by_one(x, weights.mT if is_column_major else weights, *lists))
