"""The kernels that pick, slice and pad rows."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from jagged._structure import offsets_cache
from tests.oracle import ALL_DTYPES, DEVICE, TINY_TILES, assert_same_bits, kernels_under, randn, split, tensor, tunings

batches = testing.jagged_tensors(
    testing.lengths(st.integers(1, 9), max_total=120), dtype=st.sampled_from(ALL_DTYPES), device=DEVICE
)


def assert_rows(result, rows):
    assert result.lengths().tolist() == list(map(len, rows))
    for found, expected in zip(split(result.values(), result), rows, strict=True):
        assert_same_bits(found, expected)


@given(batches, st.data(), st.sampled_from([torch.int32, torch.int64]), tunings)
def test_picked_rows_are_exact_copies(backend, x, data, dtype, settings):
    picks = data.draw(st.lists(st.integers(-len(x), len(x) - 1), max_size=6))
    strided = tensor(picks, dtype=dtype).repeat_interleave(2)[::2]
    with kernels_under(settings):
        assert_rows(x[strided], [x[row] for row in picks])


@given(batches, st.integers(-3, 3), st.integers(0, 3), tunings)
def test_slices_and_padding_are_exact_copies(backend, x, start, left, settings):
    with kernels_under(settings):
        sliced, padded = x[:, start:], F.pad(x, (0, 0) * (x.dim() - 2) + (left, 1))
    assert_rows(sliced, [row[start:] for row in x])
    expected = [row.new_zeros(left + len(row) + 1, *row.shape[1:]) for row in x]
    for target, row in zip(expected, x, strict=True):
        target[left:-1] = row
    assert_rows(padded, expected)


@given(st.lists(st.integers(0, 4), max_size=7) | st.permutations(range(5)), st.sampled_from([1, 3, 8]), tunings)
@example([1] * 300 + [0], 1, TINY_TILES)
def test_the_gradient_of_picked_rows(backend, picks, width, settings):
    lengths = [3, 1, 0, 40, 2]
    values = randn(sum(lengths), width, requires_grad=True)
    expected = torch.cat([values[:0], *(values.split(lengths)[row] for row in picks)])
    weights = torch.randn_like(expected)
    with kernels_under(settings):
        found = jagged.from_lengths(values, lengths)[tensor(picks, dtype=torch.int64)].values()
        torch.testing.assert_close(*(torch.autograd.grad(t, values, weights) for t in (found, expected)))


def test_many_repeats_add_up_in_single_precision():
    x = jagged.from_rows([[1.0]], dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    x[tensor([0] * 1024)].sum().backward()
    assert x.grad.tolist() == [[1024]]


def test_a_missing_row_is_found_in_any_block(backend):
    with pytest.raises(IndexError, match="row 2 is out of range"):
        jagged.from_rows([[1], [2]], device=DEVICE)[tensor([0] * 300 + [2])]


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@given(
    st.lists(st.integers(-5, 50) | st.sampled_from([2**31 - 1, 2**32 + 3, -(2**62)]), min_size=5, max_size=5), tunings
)
def test_unchecked_offsets_reach_nothing_outside(backend, offsets, settings):
    values = torch.ones(40, 3, device=DEVICE, requires_grad=True)
    x = JaggedTensor(values, tensor(offsets), 20, check=False)
    with kernels_under(settings):
        for result in (x.flip(0).values(), F.pad(x, (0, 0, 1, 2)).values()):
            assert torch.autograd.grad(result.sum(), values)[0].cpu().shape == values.shape


def test_the_registered_op_matches_its_schema_and_fake(backend):
    offsets = tensor([0, 2, 2, 5])
    for limits in (None, offsets):
        arguments = randn(4, 5).T, 5, offsets, tensor([3, 0, 1]), limits
        report = torch.library.opcheck(
            torch.ops.jagged.copy_runs, arguments, test_utils=("test_schema", "test_faketensor")
        )
        assert set(report.values()) == {"SUCCESS"}


ENDS = st.none() | st.integers(-12, 12) | st.sampled_from([2**70, -(2**70)])


@given(st.lists(st.integers(0, 9), max_size=6), ENDS, ENDS, st.sampled_from([torch.int32, torch.int64]))
@example([3, 1] * 700, -2, None, torch.int32)
@example([2, 5] * 2100, 1, -1, torch.int64)
def test_a_slice_is_planned_as_python_would(backend, lengths, start, stop, dtype):
    offsets = tensor([0, *lengths], dtype=torch.int64).cumsum(0).to(dtype)
    values = randn(sum(lengths), requires_grad=True)
    sliced = JaggedTensor(values, offsets)[:, start:stop]
    rows = [range(*ends)[start:stop] for ends in itertools.pairwise(offsets.tolist())]
    tokens = tensor([token for row in rows for token in row], dtype=torch.int64)
    assert sliced.offsets().dtype is dtype and sliced.lengths().tolist() == [*map(len, rows)]
    assert torch.equal(offsets_cache.host_copy(sliced.offsets()), sliced.offsets().long().cpu())
    assert torch.equal(sliced.values(), values[tokens])
    (grad,) = torch.autograd.grad(sliced.values(), values, sliced.values().detach())
    assert torch.equal(grad, torch.zeros_like(values).index_put_((tokens,), values[tokens]))
