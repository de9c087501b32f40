"""Inverse offsets, to_dense, from_dense and packing."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from jagged.functional import dense_to_jagged, pack_sequence, unpack_sequence
from tests.oracle import ALL_DTYPES, DEVICE, assert_same_bits, kernels_under, randn, split, tensor, tunings

pytestmark = pytest.mark.usefixtures("backend")

any_dtype = st.sampled_from(ALL_DTYPES)
sides = st.sampled_from(["right", "left"])
features = st.sampled_from([(), (1,), (3,), (16,), (20,), (2, 4), (3, 1, 2), (0,)])
GRID = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]


def windows(length, columns, side):
    """The slice of a row, and the slice of its padded line, that meet."""
    kept = min(length, columns)
    if side == "right":
        return slice(0, kept), slice(0, kept)
    return slice(length - kept, length), slice(columns - kept, columns)


def padded(values, lengths, columns, side, fill=0):
    out = torch.full((len(lengths), columns, *values.shape[1:]), fill, dtype=values.dtype, device=DEVICE)
    for index, row in enumerate(values[: sum(lengths)].split(lengths) if lengths else ()):
        in_row, in_line = windows(len(row), columns, side)
        out[index, in_line] = row[in_row]
    return out


def packed(dense, lengths, side, total):
    out = torch.zeros((total, *dense.shape[2:]), dtype=dense.dtype, device=DEVICE)
    for line, row in zip(dense, out[: sum(lengths)].split(lengths) if lengths else (), strict=True):
        in_row, in_line = windows(len(row), dense.size(1), side)
        row[in_row] = line[in_line]
    return out


@given(testing.lengths(max_total=2100), st.sampled_from([torch.int32, torch.int64]), tunings)
@example([], torch.int32, {})
@example([0] * 5000 + [3] + [0] * 70 + [1025, 0], torch.int64, {})
def test_inverse_offsets_positions_and_mask(lengths, dtype, settings):
    x = JaggedTensor(torch.zeros(sum(lengths), device=DEVICE), tensor([0, *lengths]).cumsum(0).to(dtype))
    with kernels_under(settings):
        assert x.inverse_offsets().tolist() == [row for row, length in enumerate(lengths) for _ in range(length)]
        assert x.positions().tolist() == [list(range(length)) for length in lengths]
    assert x.mask().shape == x.shape and x.mask().sum(1).tolist() == lengths
    assert not (x.mask()[:, 1:] > x.mask()[:, :-1]).any()


@given(testing.jagged_tensors(None, features, any_dtype, device=DEVICE), sides, st.integers(-3, 3), tunings)
def test_to_dense_is_bit_exact(x, side, extra, settings):
    columns, fill = max(x.max_len + extra, 0), 1.5 - 2j if x.is_complex() else 1
    with kernels_under(settings):
        dense = x.to_dense(fill, columns, padding_side=side)
    assert dense.is_contiguous()
    assert_same_bits(dense, padded(x.values(), x.lengths().tolist(), columns, side, fill))


@given(
    testing.lengths(), st.sampled_from([1, 3, 5]), st.sampled_from([torch.uint8, torch.half, torch.int]), sides, tunings
)
@example([7, 0, 1, 7], 1, torch.half, "left", {})
def test_to_dense_of_narrow_contiguous_values(lengths, width, dtype, side, settings):
    values = (torch.arange(sum(lengths) * width, device=DEVICE) % 100 + 1).to(dtype).view(-1, width)
    for columns in (max(lengths, default=0) + 2, 9):
        with kernels_under(settings):
            dense = jagged.from_lengths(values, lengths).to_dense(101, columns, padding_side=side)
        assert_same_bits(dense, padded(values, lengths, columns, side, 101))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        (torch.float32, -0.0),
        (torch.float32, 0.0),
        (torch.float16, float("-inf")),
        (torch.bfloat16, float("nan")),
        (torch.float64, 0.1),
        (torch.int64, 2**62 + 1),
        (torch.int32, -(2**31)),
        (torch.uint8, 255),
        (torch.bool, True),
        (torch.complex128, 3 - 4j),
    ],
)
def test_any_fill(dtype, fill):
    x = jagged.from_rows([[1, 0], []], dtype=dtype, device=DEVICE)
    assert_same_bits(x.to_dense(fill, 5), padded(x.values(), [2, 0], 5, "right", fill))


def test_a_tensor_as_fill_gets_its_gradient():
    fill = tensor([7.0, 8.0], requires_grad=True)
    dense = jagged.from_rows([[[1.0, 2.0]], []], device=DEVICE).to_dense(fill, 2)
    assert dense.tolist() == [[[1, 2], [7, 8]], [[7, 8], [7, 8]]]
    assert torch.autograd.grad(dense.sum(), fill)[0].tolist() == [3, 3]


@given(st.data(), testing.lengths(), features, any_dtype, sides, st.integers(-3, 3), st.integers(0, 2), tunings)
def test_pack_is_bit_exact(data, lengths, shape, dtype, side, extra, spare, settings):
    columns, total = max(max(lengths, default=0) + extra, 0), sum(lengths) + spare
    dense = data.draw(testing.tensors((len(lengths), columns, *shape), dtype, device=DEVICE))
    offset_dtypes = st.sampled_from([torch.int32, torch.int64, torch.uint32])
    offsets = data.draw(testing.offsets(lengths, dtype=offset_dtypes, device=DEVICE))
    with kernels_under(settings):
        (values,) = pack_sequence([dense], offsets, total, side)
    assert_same_bits(values, packed(dense, lengths, side, total))


@given(st.data(), testing.lengths(), features, sides, st.integers(-3, 3), st.integers(0, 2), tunings)
def test_pack_and_unpack_are_each_others_gradient(data, lengths, shape, side, extra, spare, settings):
    columns, total = max(max(lengths, default=0) + extra, 0), sum(lengths) + spare
    dense = data.draw(testing.tensors((len(lengths), columns, *shape), torch.float32, device=DEVICE)).requires_grad_()
    values = data.draw(testing.tensors((total, *shape), torch.float32, device=DEVICE)).requires_grad_()
    offsets = data.draw(testing.offsets(lengths, device=DEVICE))
    with kernels_under(settings):
        (dense_grad,) = torch.autograd.grad(pack_sequence([dense], offsets, total, side), dense, values)
        unpacked = unpack_sequence([values], offsets, len(lengths), columns, side)
        (values_grad,) = torch.autograd.grad(unpacked, values, dense)
    assert_same_bits(dense_grad, padded(values.detach(), lengths, columns, side))
    assert_same_bits(values_grad, packed(dense.detach(), lengths, side, total))


@given(testing.jagged_tensors(device=DEVICE, slack=st.integers(0, 2)), sides)
def test_every_from_dense_undoes_to_dense(x, side):
    dense, mask = x.to_dense(float("nan"), padding_side=side), x.mask().flip(1) if side == "left" else x.mask()
    for which in ({"like": x}, {"lengths": x.lengths()}, {"lengths": x.lengths().tolist()}, {"mask": mask.long()}):
        testing.assert_close(jagged.from_dense(dense, **which, padding_side=side), split(x.values(), x), rtol=0, atol=0)


def test_a_mask_may_have_gaps():
    dense = tensor(GRID, dtype=torch.float32, requires_grad=True)
    mask = tensor([[1, 0, 1], [0, 0, 0], [0, 1, 0]], dtype=torch.bool)
    x = jagged.from_dense(dense, mask=mask)
    assert x.tolist() == [[1, 3], [], [8]]
    assert torch.equal(torch.autograd.grad(x.sum(), dense)[0], mask.float())


def test_second_derivative():
    offsets = tensor([0, 2, 2, 5])

    def round_trip(dense):
        return unpack_sequence([pack_sequence([dense], offsets, 5)[0] ** 2], offsets, 3, 2, "right")[0]

    assert torch.autograd.gradgradcheck(round_trip, randn(3, 3, requires_grad=True), fast_mode=True)


def test_worked_examples():
    grid, offsets = tensor(GRID), tensor([0, 2, 2, 3])
    left, right = pack_sequence((grid, grid.double()), offsets, 3), pack_sequence([grid], offsets, 3, "right")
    assert [t.tolist() for t in left + right] == [[2, 3, 9], [2, 3, 9], [1, 2, 7]]
    assert unpack_sequence(left, offsets, 3, 3)[0].tolist() == [[0, 2, 3], [0, 0, 0], [0, 0, 9]]
    assert unpack_sequence(left, offsets, 3, 3, "right")[0].tolist() == [[2, 3, 0], [0, 0, 0], [9, 0, 0]]
    assert pack_sequence([], offsets, 3) == unpack_sequence((), offsets, 3, 3) == []
    for inverse in (None, tensor([0, 0, 2]), tensor([0, 0, 2], dtype=torch.int32)):
        assert dense_to_jagged(grid, offsets, inverse).tolist() == [1, 2, 7]
        assert dense_to_jagged(grid[:, :1], offsets, inverse, 5).tolist() == [1, 0, 7, 0, 0]


def test_an_axis_of_size_1_may_have_any_stride():
    dense = tensor([1.0, 2.0, 3.0]).as_strided((1, 1, 3), (2**40, 2**33 + 1, 1))
    x = jagged.from_lengths(dense[0], [1])
    for result in (jagged.from_dense(dense, [1]), x.to_dense(), torch.cat([x, x[..., :0]], 2), torch.maximum(x, dense)):
        assert result.tolist() == [[[1, 2, 3]]]
    assert torch.cat([x, dense], 1).tolist() == [[[1, 2, 3]] * 2]


def test_lazy_conjugates_are_resolved():
    dense = tensor([[1 + 2j, 3 + 4j]]).conj()
    assert jagged.from_dense(dense, [1]).tolist() == [[1 - 2j]]
    assert jagged.from_dense(dense.imag, [2]).tolist() == [[-2, -4]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g, o: pack_sequence(g, o, 3), TypeError, "inputs must be a list"),
        (lambda g, o: pack_sequence([g], o, 2), ValueError, "end at 3, but total_tokens is only 2"),
        (lambda g, o: pack_sequence([g[:2]], o, 3), ValueError, r"size\(0\) is 2"),
        (lambda g, o: pack_sequence([g], o, 3, "up"), ValueError, "padding_side"),
        (lambda g, o: pack_sequence([g], o.float(), 3), ValueError, "cu_seqlens must be int32"),
        (lambda g, o: pack_sequence([g], o.flip(0), 3), ValueError, "cu_seqlens must start at 0"),
        (lambda g, o: pack_sequence([g], o, 3, kernel_backend="cuda"), ValueError, "kernel_backend"),
        (lambda g, o: unpack_sequence([g[0, :2]], o, 3, 3), ValueError, r"length of inputs\[0\] is only 2"),
        (lambda g, o: unpack_sequence([g], o, 2, 3), ValueError, "batch_size is 2"),
        (lambda g, o: unpack_sequence([g], o, 3, -1), ValueError, "sequence_length must not be negative"),
        (lambda g, o: dense_to_jagged(g, o, o[:2], 3), ValueError, "inverse_offsets is only 2"),
        (lambda g, o: jagged.from_dense(g), ValueError, "exactly one"),
        (lambda g, o: jagged.from_dense(g, [4, 0, 0]), ValueError, "too short"),
        (lambda g, o: jagged.from_dense(g, [1, 1]), ValueError, "3 rows, but 2 lengths"),
        (lambda g, o: jagged.from_dense(g, mask=g.float()), ValueError, "mask must be bool or integer"),
        (lambda g, o: jagged.from_dense(g, mask=g[:2]), ValueError, "mask must have the shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(tensor(GRID), tensor([0, 2, 2, 3]))
