"""Nested tensors, PackedSequence and cu_seqlens, and what every conversion refuses."""

import gc
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nested import nested_tensor_from_jagged
from torch.nn.utils import rnn

import jagged
from jagged import JaggedTensor, from_nested, from_packed, testing
from tests.oracle import DEVICE, randn, random_rows, tensor

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

LAYOUTS = [torch.jagged, torch.strided]


def assert_same_rows(actual, expected, leaf):
    """Two lists of rows, in their values and in the gradient that they give `leaf`."""
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)
    weights = [torch.randn_like(row) for row in expected]
    losses = (sum((row * w).sum() for row, w in zip(rows, weights, strict=True)) for rows in (actual, expected))
    ours, theirs = (torch.autograd.grad(loss, leaf, retain_graph=True) for loss in losses)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("ragged", [1, 2, 3])
@pytest.mark.parametrize("lengths", [[3, 0, 1], [2, 2], [4], [0, 0]], ids=str)
def test_nested_round_trip(layout, ragged, lengths):
    values = randn(sum(lengths), 2, 5, requires_grad=True)
    x = jagged.from_lengths(values, lengths, max_len=6).movedim(1, ragged)
    nested = x.to_nested(layout)
    back = from_nested(nested)
    assert nested.is_nested and nested.layout is layout
    torch.testing.assert_close(nested.unbind(), x.unbind(), rtol=0, atol=0)
    assert_same_rows(back.unbind(), x.unbind(), values)
    if layout is torch.jagged:
        assert nested.values().data_ptr() == back.values().data_ptr() == values.data_ptr()
        assert back.size(ragged) == max(lengths) and back.lengths().tolist() == lengths


def test_nested_without_rows():
    assert from_nested(random_rows([], 3).to_nested()).shape == (0, 0, 3)


def test_torch_computes_on_the_nested_tensor():
    x = jagged.from_lengths(randn(4, 2, 8).float(), [3, 1], max_len=9)
    assert x.to_nested().to_padded_tensor(0.0).equal(x.to_dense(length=3))
    q = x.transpose(1, 2)
    assert q.to_nested().shape == x.to_nested().transpose(1, 2).shape
    theirs = F.scaled_dot_product_attention(*[q.to_nested()] * 3)
    testing.assert_close(from_nested(theirs), F.scaled_dot_product_attention(q, q, q), rtol=1e-2, atol=1e-2)


def test_nested_tensors_on_equal_rows_combine():
    x = random_rows([2, 0, 3], 4)
    y = JaggedTensor(randn(5, 4), tensor([0, 2, 2, 5], dtype=torch.int32), max_len=7)
    for other in (x, x * 2, y):
        testing.assert_close(from_nested(x.to_nested() + other.to_nested()), x + other)


def test_rows_from_a_nested_tensor_combine_with_it():
    first, second = (nested_tensor_from_jagged(randn(3, 2), tensor([0, 2, 3])) for _ in range(2))
    for nested in (first, second):
        assert (nested + (from_nested(nested) * 2).to_nested()).values().equal(nested.values() * 3)


def test_edited_offsets_reach_no_other_nested_tensor():
    x, y = random_rows([2, 1]), random_rows([2, 1])
    earlier = x.to_nested(), y.to_nested()
    x.offsets()[1] = 1
    assert earlier[1].offsets().tolist() == [0, 2, 3] and x.to_nested().offsets().tolist() == [0, 1, 3]
    earlier[0].offsets()[1] = 0
    assert y.to_nested().offsets().tolist() == [0, 2, 3]


def test_offsets_die_with_their_tensors():
    nested = random_rows([7, 1, 7]).to_nested()
    JaggedTensor(nested.values(), nested.offsets()).to_nested()
    offsets = weakref.ref(nested.offsets())
    del nested
    gc.collect()
    assert offsets() is None


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("offsets", "lengths", "is_shared"),
    [
        ([2, 4, 4, 7], None, True),
        ([0, 1, 3], None, True),
        ([1, 3, 8], [2, 1], True),
        ([0, 3, 5, 8], [2, 0, 3], False),
        ([4, 0, 1, 8], [4, 3, 2], False),
    ],
)
def test_nested_tensors_that_use_a_part_of_their_values(offsets, lengths, is_shared, dtype):
    values = randn(3, 8, requires_grad=True)
    nested = nested_tensor_from_jagged(values, tensor(offsets, dtype=dtype), lengths and tensor(lengths), jagged_dim=2)
    lengths = lengths or tensor(offsets).diff().tolist()
    x = from_nested(nested)
    assert_same_rows(x.unbind(), [values[:, at : at + n] for at, n in zip(offsets, lengths, strict=False)], values)
    assert (x.values().data_ptr() == values[:, offsets[0]].data_ptr()) == is_shared


def test_a_narrowed_dense_tensor():
    dense = randn(2, 5, 3)
    nested = torch.nested.narrow(dense, 1, tensor([1, 0]), tensor([2, 4]), layout=torch.jagged)
    testing.assert_close(from_nested(nested), [dense[0, 1:3], dense[1, :4]])


def test_the_strided_layout_is_shared_if_contiguous():
    nested = torch.nested.nested_tensor([randn(2, 4), randn(0, 4), randn(3, 4), randn(1, 4)])
    assert from_nested(nested).values().data_ptr() == nested.values().data_ptr()
    for view in (nested, nested.narrow(0, 0, 3), nested.narrow(0, 2, 2), nested.mT, nested.chunk(2, -1)[1]):
        testing.assert_close(from_nested(view), view.unbind())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_nested_in_inference_mode(layout):
    with torch.inference_mode():
        rows = [randn(2, 3), randn(1, 3)]
        x = from_nested(torch.nested.nested_tensor(rows, layout=layout))
        testing.assert_close(from_nested(x.to_nested(layout) + x.to_nested(layout)), [row * 2 for row in rows])


@given(testing.lengths(st.integers(1, 9), min_len=1, max_total=60), st.sampled_from([(), (2, 3)]), st.booleans())
@example([3, 1, 3, 2], (2,), True)
def test_packed_as_torch_packs(lengths, features, transposed):
    values = randn(sum(lengths), *features, requires_grad=True)
    x, rows = jagged.from_lengths(values, lengths), values.split(lengths)
    ours, theirs = (x.transpose(0, 1) if transposed else x).to_packed(), rnn.pack_sequence(rows, enforce_sorted=False)
    assert ours.batch_sizes.equal(theirs.batch_sizes)
    padded, found = rnn.pad_packed_sequence(ours, batch_first=True)
    assert_same_rows([row[:length] for row, length in zip(padded, found, strict=True)], rows, values)
    assert_same_rows(from_packed(theirs).unbind(), rows, values)
    falling = sorted(rows, key=len, reverse=True)
    assert_same_rows(from_packed(rnn.pack_sequence(falling)).unbind(), falling, values)


def test_a_recurrent_layer_takes_the_packed_rows():
    x, gru = random_rows([1, 4, 2], 3), torch.nn.GRU(3, 2, bidirectional=True).to(DEVICE, torch.float64)
    output, state = gru(x.to_packed())
    outputs, states = zip(*map(gru, x.unbind()), strict=True)
    testing.assert_close(from_packed(output), outputs)
    torch.testing.assert_close(state, torch.stack(states, 1))


def test_cu_seqlens_are_cached_until_an_edit():
    x = JaggedTensor(randn(3, 2), tensor([0, 2, 3]), max_len=4)
    cu_seqlens, max_len = x.cu_seqlens()
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, max_len) == ([0, 2, 3], torch.int32, 4)
    assert (x * 2).mT.cu_seqlens()[0] is cu_seqlens is JaggedTensor(x.values(), cu_seqlens).cu_seqlens()[0]
    x.offsets()[1] = 1
    assert x.cu_seqlens()[0].tolist() == [0, 1, 3]


def test_cu_seqlens_refuse_to_overflow():
    def rows_of(total):
        return jagged.from_lengths(torch.zeros(()).expand(total), [total])

    assert rows_of(2**31 - 1).cu_seqlens()[0].tolist() == [0, 2**31 - 1]
    with pytest.raises(ValueError, match=r"cu_seqlens: .* there are 2147483648; split the batch"):
        rows_of(2**31).cu_seqlens()


def test_cu_seqlens_in_a_compiled_graph():
    graphs = []

    @torch.compile(fullgraph=True, dynamic=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    def last_and_bound(x):
        cu_seqlens, max_len = x.cu_seqlens()
        return cu_seqlens[-1] * 100 + max_len

    results = [last_and_bound(random_rows(lengths)) for lengths in ([2, 5], [3, 1, 4, 2])]
    assert [int(result) for result in results] == [705, 1004]
    assert results[0].dtype is torch.int32 and len(graphs) == 1


def test_conversions_need_no_read_once_the_host_has_the_offsets():
    """A meta tensor has no data, so a read would raise."""
    values = torch.empty(3, 2, device="meta")
    unread = JaggedTensor(values, torch.empty(3, dtype=torch.int64, device="meta"), 2, check=False)
    assert unread.cu_seqlens()[1] == 2
    x = jagged.from_lengths(values, [1, 2])
    assert x.to_packed().batch_sizes.tolist() == [2, 1] and from_nested(x.to_nested())[1].shape == (2, 2)


@pytest.mark.gpu
def test_conversions_do_not_wait_for_the_gpu():
    x = random_rows([3, 2, 1], 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        x.cu_seqlens()
        results = from_nested(x.to_nested()), from_packed(rnn.PackedSequence(*x.to_packed()[:2]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(result, x) for result in results)


@pytest.mark.gpu
def test_flash_attention_takes_cu_seqlens_with_a_loose_bound():
    from torch.nn.attention.varlen import varlen_attn

    x = jagged.from_lengths(randn(205, 2, 64).half(), [130, 5, 70], max_len=500)
    (cu_seqlens, max_len), values, q = x.cu_seqlens(), x.values(), x.transpose(1, 2)
    out = x.with_values(varlen_attn(values, values, values, cu_seqlens, cu_seqlens, max_len, max_len))
    testing.assert_close(out, F.scaled_dot_product_attention(q, q, q).transpose(1, 2), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("method", ["to_arrow", "to_nested", "to_packed", "cu_seqlens"])
def test_two_ragged_axes_are_refused(method):
    x = random_rows([2, 1], 3)
    with pytest.raises(NotImplementedError, match=f"{method} is not defined .* two ragged axes"):
        getattr(x @ x.mT, method)()


@pytest.mark.parametrize("method", ["to_arrow", "to_nested", "to_packed"])
def test_moved_axes_and_bad_offsets_are_refused(method):
    with pytest.raises(ValueError, match=rf"{method}: expected .* call movedim\(\(2, 0\), \(0, 1\)\) first"):
        getattr(random_rows([2, 1], 3).movedim(0, 2), method)()
    with pytest.raises(ValueError, match=f"offsets given to {method} must end at the number of values, 3"):
        getattr(JaggedTensor(randn(3), tensor([0, 2, 9]), 9, check=False), method)()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_nested(torch.ones(2, 2)), TypeError, "a nested tensor, not Tensor"),
        (lambda: from_nested(torch.nested.nested_tensor([randn(1, 2), randn(2, 1)])), ValueError, r"axes \[1, 2\]"),
        (lambda: from_nested(torch.nested.nested_tensor([randn()])), ValueError, "at least one axis"),
        (lambda: from_nested(nested_tensor_from_jagged(randn(3), tensor([0, 1, 4]))), ValueError, "row 1 starts at 1"),
        (lambda: random_rows([1]).to_nested(torch.sparse_coo), ValueError, "not torch.sparse_coo"),
        (lambda: random_rows([2, 0, 1]).to_packed(), ValueError, r"row 1 is empty; .* x\[x.lengths\(\) > 0\]"),
        (lambda: random_rows([]).to_packed(), ValueError, "there are no rows"),
        (lambda: from_packed(randn(2)), TypeError, "a PackedSequence, not Tensor"),
        (lambda: from_packed(rnn.PackedSequence(randn(3), torch.tensor([1, 2]))), ValueError, "never rise"),
        (lambda: from_packed(rnn.PackedSequence(randn(4), torch.tensor([2, 1]))), ValueError, "the 4 values"),
        (lambda: from_packed(rnn.PackedSequence(randn(2), torch.tensor([2]), tensor([1, 1]))), ValueError, "rows once"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("make", "call", "advice", "expected"),
    [
        (
            lambda: torch.nested.nested_tensor([tensor(1), tensor(2)]),
            "from_nested(nested)",
            "torch.stack(nested.unbind())",
            [1, 2],
        ),
        (
            lambda: torch.nested.nested_tensor([tensor([[1, 2]]), tensor([[3], [4], [5]])]),
            "from_nested(nested)",
            "jagged.from_rows(nested.unbind(), ragged_dims=(0, 1))",
            [[[1, 2]], [[3], [4], [5]]],
        ),
        (lambda: jagged.from_rows([[1], [], [2, 3]]), "x.to_packed()", "x[x.lengths() > 0]", [[1], [2, 3]]),
        (lambda: jagged.from_rows([[1], [], [2, 3]]).t(), "x.to_packed()", "x[:, x.lengths() > 0]", [[1], [2, 3]]),
        (lambda: jagged.from_rows([[1], [2, 3]]).t(), "x.to_nested()", "movedim((1, 0), (0, 1))", [[1], [2, 3]]),
    ],
)
def test_advice_can_be_followed(make, call, advice, expected):
    names = {"x": (given := make()), "nested": given, "movedim": given.movedim, **globals()}
    with pytest.raises(ValueError, match=re.escape(advice)):
        eval(call, names)
    result = eval(advice, names)
    assert (from_packed(result.to_packed()) if "packed" in call else result).tolist() == expected
