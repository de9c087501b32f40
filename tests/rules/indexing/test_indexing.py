"""Random indices against dense tensors, and bad input. `cases/indexing.py` has a case for each operator."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from tests.oracle import DEVICE, gradients, randn, random_rows, tensor

ALL = slice(None)
many = settings(max_examples=settings().max_examples * 10)
bounds = st.none() | st.integers(-7, 7)
slices = st.builds(slice, bounds, bounds, st.none() | st.integers(1, 3))


@st.composite
def indices(draw, shape, whole=None):
    """An index for this shape. Axis `whole` is left alone, and its index tensors broadcast to at most `[2, 3]`."""
    entries = []
    for axis, size in enumerate(shape):
        numbers = st.integers(-size, size - 1)
        kinds = [st.just(ALL), slices, numbers, st.lists(numbers, min_size=3, max_size=3)]
        kinds.append(st.lists(st.lists(numbers, min_size=1, max_size=1), min_size=2, max_size=2).map(tensor))
        entries += [None] * (draw(st.integers(0, 5)) == 0)
        entries.append(ALL if axis == whole else draw(st.one_of(kinds)))
    return tuple(entries)


def as_dense(result):
    """For rows of one length. The bound may exceed it."""
    if not isinstance(result, JaggedTensor):
        return result
    return result.to_dense(length=int(result.lengths().max()) if len(result.offsets()) > 1 else None)


def spreads_rows(index, batch):
    """Whether an index would put whole rows along more than one axis of the result, which nothing can hold."""
    entries = [entry for entry in index if entry is not None]
    return isinstance(entries[batch], list) and any(isinstance(entry, torch.Tensor) for entry in entries)


@many
@given(st.data(), st.permutations(range(4)))
def test_on_equal_rows_any_index_reads_and_writes_as_on_a_dense_tensor(data, order):
    leaf = randn(3, 4, 2, 5, requires_grad=True)
    x, dense = (jagged.from_dense(leaf, [4] * 3).permute(order), leaf.clone().permute(order))
    index = data.draw(indices(dense.shape))
    if spreads_rows(index, order.index(0)) and isinstance([e for e in index if e is not None][order.index(1)], slice):
        with pytest.raises(NotImplementedError, match="spread its rows"):
            x[index]
        return
    expected, found = dense[index], as_dense(x[index])
    if expected.numel():
        torch.testing.assert_close(found, expected)
        weight = torch.randn_like(expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(t, leaf, weight, retain_graph=True) for t in (found, expected))
        )
    assert found.numel() == expected.numel()

    # Adding to what was read gives the same value wherever an index repeats.
    with torch.no_grad():
        x[index], dense[index] = x[index] + 1, dense[index] + 1
    torch.testing.assert_close(x.to_dense(), dense)


@many
@given(testing.lengths(st.integers(1, 4), max_total=20), slices, slices, st.booleans(), st.integers(0, 2))
def test_slices_have_pythons_meaning_in_each_row(lengths, rows, within, transposed, slack):
    values = randn(sum(lengths), 2, requires_grad=True)
    x = jagged.from_lengths(values, lengths, max(lengths) + slack)
    result = x.transpose(0, 1)[within, rows].transpose(0, 1) if transposed else x[rows, within]
    expected = [row[within] for row in values.split(lengths)[rows]]
    testing.assert_close(result, expected)
    assert all(len(row) <= result.max_len <= x.max_len for row in expected)
    weights = [torch.randn_like(row) for row in expected]
    torch.testing.assert_close(*(gradients(parts, weights, [values]) for parts in (result.unbind(), expected)))


@many
@given(
    testing.lengths(st.integers(1, 4), min_len=3, max_total=20),
    st.sampled_from(["constant", "reflect", "replicate", "circular"]),
    st.integers(-1, 2),
    st.integers(-1, 2),
)
def test_pad_in_every_mode(lengths, mode, left, right):
    x, value = random_rows(lengths, 2).mT, -0.0 if mode == "constant" else None
    expected = [F.pad(row, (left, right), mode, value) for row in x.unbind()]
    padded = F.pad(x, (left, right), mode, value)
    testing.assert_close(padded, expected)
    testing.assert_close(padded.signbit(), [row.signbit() for row in expected])
    assert padded.max_len == x.max_len + left + right


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1), (2, 1, 0)])
def test_masks_list_elements_in_the_dense_order(order):
    x = random_rows([3, 0, 4, 1], 2).permute(order)
    mask, source = x > 0, randn(16)
    dense, marks = x.to_dense(), mask.to_dense()
    assert torch.equal(mask.nonzero(), marks.nonzero())
    for found in (x[mask], x[x.to_dense(1) > 0], dense[mask], x.masked_select(mask), x[mask.nonzero(as_tuple=True)]):
        assert torch.equal(found, dense[marks])
    assert torch.equal(x.masked_scatter(mask, source).to_dense(), dense.masked_scatter(marks, source))
    x[mask] = dense[marks] = source[: int(marks.sum())]
    assert torch.equal(x.to_dense(), dense)


def test_spellings_of_an_index():
    x = jagged.from_rows([[1, 2], [], [3]], device=DEVICE)
    for index in ([2, 0], np.array([0, 2])[::-1], range(2, -1, -2), torch.tensor([-1, 0]), tensor([2, 0]).int()):
        assert x[index].tolist() == x[index, ...].tolist() == [[3], [1, 2]]
    assert x[[True, False, True]].tolist() == [[1, 2], [3]] and x[[]].shape == x[3:].shape == (0, 2)
    assert x[np.int64(2)].tolist() == x[tensor(2)].tolist() == [3]
    assert x[True].shape == (1, 3, 2) and x[..., False].shape == (3, 2, 0)
    assert x[x.lengths() > 0, -1].tolist() == x[::2, -1].tolist() == [2, 3]
    assert x[:, -(10**30) : 10**30 : 10**30].tolist() == [[1], [], [3]]


def test_jagged_indices_into_dense_tensors():
    ids, table = jagged.from_rows([[2, 0], [], [1]], device=DEVICE), torch.arange(9, device=DEVICE).view(3, 3)
    rows = torch.arange(3, device=DEVICE)[:, None]
    assert table[rows, ids].tolist() == table.gather(1, ids).tolist() == [[2, 0], [], [7]]
    assert table[1:, ids].permute(1, 2, 0).tolist() == [[[5, 8], [3, 6]], [], [[4, 7]]]
    assert torch.zeros_like(table).scatter_add_(1, ids, ids + 5).tolist() == [[5, 0, 7], [0, 0, 0], [0, 6, 0]]
    table[rows, ids] = -ids
    assert table.tolist() == [[0, 1, -2], [3, 4, 5], [6, -1, 8]]


def test_pieces_of_the_ragged_axis():
    x = jagged.from_rows([[1, 2, 3, 4, 5], [], [6, 7]], device=DEVICE)
    assert [piece.tolist() for piece in x.split(3, 1)] == [[[1, 2, 3], [], [6, 7]], [[4, 5], [], []]]
    assert [piece.tolist() for piece in x.chunk(3, 1)] == [[[1, 2], [], [6]], [[3, 4], [], [7]], [[5], [], []]]
    assert [piece.tolist() for piece in x[::2].chunk(4, 1)] == [[[1, 2], [6]], [[3, 4], [7]], [[5], []]]
    assert [piece.tolist() for piece in x[:1].split([1, 4], dim=1)] == [[[1]], [[2, 3, 4, 5]]]


def test_scatter_takes_the_first_values_of_a_longer_source():
    x, index = random_rows([3, 2]), jagged.from_rows([[2], [1, 0]], device=DEVICE)
    source = random_rows([2, 3], requires_grad=True)
    result, (a, b) = torch.zeros_like(x).scatter(1, index, source), source.tolist()
    assert result.tolist() == [[0, 0, a[0]], [b[1], b[0]]]
    assert torch.autograd.grad(result.sum(), source)[0].tolist() == [[1, 0], [1, 1, 0]]


def test_sorting_is_stable_and_puts_nan_last():
    x = jagged.from_rows([[torch.nan, 1.0, -torch.inf, 1.0], [0.0, torch.inf]], device=DEVICE)
    assert x.argsort(1).tolist() == [[2, 1, 3, 0], [0, 1]]
    assert x.argsort(1, descending=True).tolist() == [[0, 1, 3, 2], [1, 0]]
    assert x.topk(2).indices.tolist() == [[0, 1], [1, 0]]


def test_flattened_values_and_ids_make_plain_rows():
    x, ids = random_rows([2, 1], 2, requires_grad=True), jagged.from_rows([[1, 0], [1]], device=DEVICE)
    grouped = jagged.from_row_ids(x.view(-1, 2), ids.view(-1))
    assert type(grouped.values()) is type(grouped.offsets()) is torch.Tensor
    testing.assert_close(grouped, [x.values()[[1]], x.values()[[0, 2]]])
    assert torch.autograd.grad(grouped[0].sum(), x)[0].tolist() == [[[0, 0], [1, 1]], [[0, 0]]]


def test_derived_offsets_keep_their_dtype():
    x = JaggedTensor(randn(3), tensor([0, 2, 3], dtype=torch.int32))
    results = x[1:], x[tensor([1, 1])], x[[1]], x[:, 1:], x.flip(0), F.pad(x, (1, 0)), jagged.keep_where(x, x > 0)
    assert {result.offsets().dtype for result in results} == {torch.int32}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x[:, 1], IndexError, "index 1 is out of range for row 2, which has length 1. A loop"),
        (lambda x: x[1:, -2], IndexError, "index -2 is out of range for row 2, which has length 1$"),
        (lambda x: x[1:, tensor([0, 2])], IndexError, "index 2 is out of range for row 1, which has length 2"),
        (lambda x: x[[0, -1], [2, -2]], IndexError, "index -2 is out of range for row 2"),
        (lambda x: x.__setitem__((ALL, 2), 0), IndexError, "index 2 is out of range for row 1"),
        (lambda x: x[[0, 3], 0], IndexError, "row 3 is out of range for a JaggedTensor of 3 rows"),
        (lambda x: x[tensor([0, -4])], IndexError, "row -4 is out of range"),
        (lambda x: x.index_select(0, tensor([-1])), IndexError, "row -1 is out of range"),
        (lambda x: x.index_select(1, tensor([-1])), IndexError, "index -1 is out of range for row 0"),
        (lambda x: x.gather(1, x.positions() + 1), IndexError, "gather: index 3 is out of range for row 0"),
        (lambda x: x.scatter(1, tensor([[0], [-1], [0]]), 1.0), IndexError, "index -1 is out of range for row 1"),
        (lambda x: x.take_along_dim(tensor([[1]]), 1), IndexError, "index 1 is out of range for row 2"),
        (lambda x: x.narrow(1, 1, 2), IndexError, "a run of 2 from 1 is out of range for row 1"),
        (lambda x: x.narrow(0, 2, 2), IndexError, "out of range for an axis of size 3"),
        (lambda x: x.topk(2), IndexError, "k = 2 is out of range for row 2"),
        (lambda x: x.split([2, 1], 1), IndexError, "out of range for row 1"),
        (lambda x: F.pad(x, (1, 0), "reflect"), IndexError, r"reflect padding by \(1, 0\) is out of range for row 2"),
        (lambda x: F.pad(x, (0, -2)), IndexError, "row 2"),
        (lambda x: x[tensor([True, False])], IndexError, r"a mask of shape \[2\] does not fit"),
        (lambda x: x[:, [True, False]], IndexError, "does not fit"),
        (lambda x: x[randn(2)], IndexError, "must hold integers or bools"),
        (lambda x: x[0, 0, 0], IndexError, "too many indices"),
        (lambda x: x[x.flip(0) > 0], ValueError, "row 0 has length 3 on the left and 1"),
        (lambda x: x.__setitem__([0, 1], x[1:]), ValueError, "row 0 has length 3 on the left and 2"),
        (
            lambda x: x.__setitem__((ALL, [0, 0]), x[:, :2]),
            IndexError,
            "2 values in each row is out of range for row 2",
        ),
        (lambda x: x.scatter(1, x.positions(), x[:, :2]), ValueError, "row 0 has length 3 in the index but only 2"),
        (lambda x: x.gather(1, tensor([[0]])), ValueError, "3 rows and another 1"),
        (lambda x: x[:, ::-1], ValueError, "use flip"),
        (lambda x: x[:, x.lengths() :], ValueError, "jagged.slice_rows"),
        (lambda x: x.repeat_interleave(-x.positions(), 1), ValueError, "must not be negative"),
        (lambda x: x.sort(0), NotImplementedError, "along the batch axis"),
        (lambda x: x.gather(0, x.positions()), NotImplementedError, "along the batch axis"),
        (lambda x: F.pad(x, (0, 0, 1, 0)), NotImplementedError, "along the batch axis"),
        (lambda x: x[:, x.positions()], NotImplementedError, "see gather"),
        (lambda x: x.rot90(2, (1, -1)), ValueError, "rot90: dims must name two different axes"),
        (lambda x: jagged.keep_where(x, x), ValueError, "must be bool"),
        (lambda x: jagged.keep_where(x, tensor([[True, False]])), ValueError, "one entry for each value"),
        (lambda x: jagged.keep_where(x, x.values() > 0), ValueError, r"pass x.with_values\(mask\)"),
        (lambda x: x.unfold(1, 2, 1), IndexError, "a window of 2 is out of range for row 2"),
        (lambda x: x.unfold(1, 1, 1).zero_(), NotImplementedError, "cannot pass an in-place edit on"),
        (lambda x: jagged.slice_rows(x, [1, 2]), ValueError, "each of the 3 rows, but has 2"),
        (lambda x: jagged.split_rows(x, randn(3)), ValueError, "must be integers"),
        (lambda x: jagged.split_rows(x.values(), 1), TypeError, "must be a JaggedTensor"),
        (lambda x: jagged.from_row_ids(x[1], [0, 2], 2), IndexError, r"value 1 has row id 2, outside \[0, 2\)"),
        (lambda x: jagged.from_row_ids(x[1], [0, -1]), IndexError, "value 1 has row id -1"),
        (lambda x: jagged.from_row_ids(x[1], [0]), ValueError, "2 values but 1 row ids"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(random_rows([3, 2, 1]))


def test_no_rows_and_no_values():
    for x in (random_rows([], 2), random_rows([0, 0], 2)):
        mask, none = x[..., 0] > 0, tensor([]).long()
        results = [x[:, 1:], x[::2], x.flip(0, 1), x.roll((1, 1), (0, 1)), x.sort(1).values, x.diff(dim=1), x[none]]
        results += [jagged.keep_where(x, mask), *jagged.split_rows(x, 1), x.gather(1, x.argsort(1)), *x.chunk(2)]
        assert [result.values().shape for result in results] == [(0, 2)] * len(results)
        assert x[mask].shape == (0, 2) and x[:, none].shape == x.topk(0, 1).values.shape == (len(x), 0, 2)
    assert jagged.from_row_ids(randn(0, 2), []).shape == (0, 0, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[tensor([2, 0, 1])],
        lambda x: x[tensor([2, 2, 0])],
        lambda x: x[:, 1:].flip(0),
        lambda x: F.pad(x, (0, 0, 1, 2), value=1.0),
        lambda x: x.index_put((x > 0,), x[x > 0] ** 2),
        lambda x: x.scatter_add(1, x.argsort(1), x),
        lambda x: (lambda y: (y[:, 1:].mul_(x[:, :-1]), y)[1])(x * 1),
    ],
)
def test_second_derivatives(function):
    def on_values(values):
        return function(jagged.from_lengths(values, [2, 0, 3])).values() ** 2

    assert torch.autograd.gradgradcheck(on_values, [randn(5, 2, requires_grad=True)], fast_mode=True, nondet_tol=1e-9)
