"""cat of plain tensors, and of jagged ones along each axis."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from jagged.functional import cat
from tests.oracle import (
    ALL_DTYPES,
    DEVICE,
    assert_same_bits,
    gradients,
    kernels_under,
    randn,
    random_rows,
    tensor,
    tunings,
)

pytestmark = pytest.mark.usefixtures("backend")

counts = st.sampled_from([2, 1, 3, 5, 9])
features = st.sampled_from([(1,), (3,), (8,), (2, 4), (0,)])


@given(st.data(), st.lists(st.integers(0, 5), min_size=1, max_size=3), counts, st.sampled_from(ALL_DTYPES), tunings)
def test_plain_cat_is_bit_exact(data, shape, count, dtype, settings):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    tensors = []
    for _ in range(count):
        shape[dim] = data.draw(st.sampled_from([4, 0, 1, 3, 16]))
        tensors.append(data.draw(testing.tensors(tuple(shape), dtype, device=DEVICE)))
    with kernels_under(settings):
        result = cat(tensors, dim)
    assert_same_bits(result, torch.cat(tensors, dim))


def test_plain_cat_promotes_and_differentiates():
    assert cat([tensor([1, 2]), tensor([])]).dtype == torch.float32
    leaves = [tensor([], requires_grad=True), randn(2, 1, requires_grad=True), randn(2, 3).half().requires_grad_()]
    weights = randn(2, 4)
    torch.testing.assert_close(
        gradients([cat(leaves, -1)], [weights], leaves), gradients([torch.cat(leaves, 1)], [weights], leaves)
    )


def test_plain_cat_of_hundreds_and_of_one():
    columns = [torch.full((2, index % 3), index, device=DEVICE) for index in range(200)]
    assert torch.equal(cat(columns, 1), torch.cat(columns, 1))
    assert cat(columns[1:2]).data_ptr() != columns[1].data_ptr()


@pytest.mark.parametrize("dim", [0, 1, 2])
@given(st.data(), testing.lengths(max_total=80), counts, features, tunings)
def test_jagged_cat_and_its_gradients(dim, data, lengths, count, shape, settings):
    tensors, leaves, rows = [], [], []
    for index in range(count):
        batch = data.draw(st.integers(0, 3)) if dim == 0 else len(lengths)
        sizes = lengths if dim == 2 else data.draw(testing.lengths(batch, max_total=80))
        shape = (data.draw(st.integers(0, 4)), *shape[1:]) if dim == 2 else shape
        if index != count // 2 and data.draw(st.integers(0, 2)) == 2:
            columns = max(lengths, default=0) + 1 if dim == 2 else data.draw(st.integers(0, 3))
            leaf = data.draw(testing.tensors((batch, columns, *shape), torch.float32, device=DEVICE)).requires_grad_()
            tensors.append(leaf)
            rows.append([line[:size] if dim == 2 else line for line, size in zip(leaf, sizes, strict=True)])
        else:
            leaf = data.draw(testing.tensors((sum(sizes), *shape), torch.float32, device=DEVICE)).requires_grad_()
            tensors.append(JaggedTensor(leaf, data.draw(testing.offsets(sizes, device=DEVICE))))
            rows.append(list(leaf.split(sizes)) if sizes else [])
        leaves.append(leaf)
    if dim == 0:
        expected = [row for part in rows for row in part]
    else:
        expected = [torch.cat(pieces, dim - 1) for pieces in zip(*rows, strict=True)]
    weights = [torch.randint_like(row, 9) for row in expected]

    with kernels_under(settings):
        result = torch.cat(tensors, dim)
        found = gradients(result.unbind(), weights, leaves)
    testing.assert_close(result, expected, rtol=0, atol=0)
    assert result.lengths().tolist() == [len(row) for row in expected]
    assert dim != 1 or result.max_len == sum(tensor.size(1) for tensor in tensors)
    torch.testing.assert_close(list(found), list(gradients(expected, weights, leaves)))


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_ragged_cat_takes_every_dtype(dtype):
    x, z = (jagged.from_rows(rows, device=DEVICE).to(dtype) for rows in ([[1, 0], [], [3]], [[4], [0, 6], []]))
    assert_same_bits(torch.cat([x, z], 1).values(), tensor([1, 0, 4, 0, 6, 3]).to(dtype))


def test_ragged_cat_of_transposed_tensors_promotes():
    x, z = random_rows([2, 0], 3), random_rows([1, 4], 3).float()
    testing.assert_close(torch.concat([x.mT, z.mT], dim=-1), [torch.cat(pair).T for pair in zip(x, z, strict=True)])


def test_second_derivative():
    x, z = random_rows([2, 0, 1]), random_rows([1, 2, 0])

    def call(first, second):
        joined = torch.cat([x.with_values(first), z.with_values(second)], 1)
        return torch.cat([joined, joined]).values() ** 3

    assert torch.autograd.gradgradcheck(call, [randn(3, requires_grad=True) for _ in range(2)], fast_mode=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: cat([]), ValueError, "must not be empty"),
        (lambda x: cat(randn(2)), TypeError, "list or tuple"),
        (lambda x: cat([randn(2)], 1), IndexError, "dim must lie in"),
        (lambda x: cat([randn(2, 3), randn(3, 3)], 1), ValueError, r"tensor 1 has \[3, 3\]"),
        (lambda x: torch.cat([x, random_rows([1, 2], 3)], 2), ValueError, "row 0 has length 2 on the left and 1"),
        (lambda x: torch.cat([x, random_rows([3], 3)], 1), ValueError, "every size but the joined one"),
        (lambda x: torch.cat([x, x[..., :1]]), ValueError, "every size but the joined one"),
        (lambda x: torch.cat([x, x.transpose(0, 1)], 2), ValueError, "different places"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(random_rows([2, 1], 3))


def test_equal_appends_share_their_offsets_until_those_are_edited():
    x, new = jagged.from_rows([[1, 2], [3]], device=DEVICE), torch.tensor([[7], [8]], device=DEVICE)
    first, second = torch.cat([x, new], 1), torch.cat([x * 2, new], 1)
    assert first.offsets() is second.offsets()
    assert torch.cat([x, new.repeat(1, 2)], 1).tolist() == [[1, 2, 7, 7], [3, 8, 8]]
    third = torch.cat([x, new], 1)
    third.offsets()[1] = 2
    assert torch.cat([x, new], 1).tolist() == [[1, 2, 7], [3, 8]]
    x.offsets()[1] = 1
    assert torch.cat([x, new], 1).tolist() == [[1, 7], [2, 3, 8]]
