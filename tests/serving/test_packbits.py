"""`packbits` and `segment_packbits`."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged._ops.backend import launchers_for
from jagged.serving import packbits, segment_packbits
from tests.oracle import DEVICE, kernels_under, tensor, tunings

X = tensor([1, 0, 1, 1, 0, 0, 1, 1, 1, 0, 1])
orders = st.sampled_from(["big", "little"])
dtypes = st.sampled_from([torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16])


def flags(count, dtype=torch.bool):
    """Half are 0; the others have any one bit of a byte set."""
    return (torch.randint(2, (count,), device=DEVICE) << torch.randint(8, (count,), device=DEVICE)).to(dtype)


def by_numpy(x, order="big"):
    return np.packbits(x.bool().cpu().numpy(), bitorder=order).tolist()


@pytest.mark.parametrize(
    ("order", "whole", "segments"), [((), [179, 160], [128, 206, 128]), (("little",), [205, 5], [1, 115, 1])]
)
def test_the_worked_example(backend, order, whole, segments):
    assert packbits(X, *order).tolist() == whole
    packed, new_indptr = segment_packbits(X, tensor([0, 2, 2, 11], dtype=torch.int32), *order)
    assert (packed.tolist(), new_indptr.tolist()) == (segments, [0, 1, 1, 3])
    assert (packed.dtype, new_indptr.dtype) == (torch.uint8, torch.int32)


@given(
    st.integers(0, 20) | st.integers(500, 530), st.sampled_from([0, 3, 8]), st.integers(1, 2), dtypes, orders, tunings
)
def test_packbits_is_numpys(backend, count, start, step, dtype, order, tiles):
    x = flags(start + count * step, dtype)[start::step]
    with kernels_under(tiles):
        assert packbits(x, order).tolist() == by_numpy(x, order)


def test_any_shape_is_flattened_and_nan_is_set():
    x = tensor([[0.0, float("nan")], [-0.0, 0.25]], requires_grad=True)
    assert packbits(x.T, "little").tolist() == [0b1100] and packbits(x[1, 1]).tolist() == [128]


@given(st.lists(st.integers(0, 20) | st.just(601), max_size=8), st.integers(0, 9), dtypes, orders, tunings)
def test_segments_are_packed_one_by_one(backend, lengths, margin, dtype, order, tiles):
    indptr = list(itertools.accumulate(lengths, initial=margin))
    x = flags(indptr[-1] + margin, dtype)
    inner = x[margin : indptr[-1]]
    expected = [by_numpy(x[start:stop], order) for start, stop in itertools.pairwise(indptr)]
    with kernels_under(tiles):
        assert jagged.JaggedTensor(*segment_packbits(x, tensor(indptr), order)).tolist() == expected
        rows = segment_packbits(jagged.from_lengths(inner, lengths), order)
    assert rows.tolist() == expected and rows.max_len == max(map(len, expected), default=0)


@given(st.lists(st.integers(-20, 40) | st.integers(-(2**63), 2**63 - 1), min_size=8, max_size=8))
def test_unread_indices_reach_nothing_outside(backend, wild):
    assert launchers_for(X).packbits_fwd(flags(21), 6, True, *tensor(wild).chunk(2)).cpu().shape == (6,)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (packbits, (X, "middle"), ValueError, "bitorder must be 'big' or 'little', not 'middle'"),
        (packbits, (jagged.from_lengths(X, [11]),), TypeError, "x must be a plain tensor"),
        (segment_packbits, (X, tensor([0, 11]), None), ValueError, "bitorder"),
        (segment_packbits, (X[None], tensor([0, 11])), ValueError, r"its shape is \[1, 11\]"),
        (segment_packbits, (X, tensor([0.0])), ValueError, "dtype of indptr"),
        (segment_packbits, (X, tensor([0, 12])), ValueError, r"within \[0, 11\], but it runs from 0 to 12"),
        (segment_packbits, (X, tensor([0, 5, 4])), ValueError, "it decreases"),
        (segment_packbits, (jagged.from_lengths(X, [5, 6]), tensor([0, 6, 11])), ValueError, "row 0"),
    ],
)
def test_wrong_arguments(function, arguments, error, message):
    with pytest.raises(error, match=f"{function.__name__}.*{message}"):
        function(*arguments)


def test_compiled():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def pack(x, indptr, rows):
        return packbits(x), *segment_packbits(x, indptr), segment_packbits(rows)

    for lengths in [2, 0, 9], [1, 9, 1]:
        rows = jagged.from_lengths(X.bool(), lengths)
        arguments = X, rows.offsets().clone(), rows
        assert [part.tolist() for part in pack(*arguments)] == [part.tolist() for part in pack.__wrapped__(*arguments)]


def test_a_graph_break_and_a_function_compiled_by_itself():
    packed = torch.compile(lambda rows: segment_packbits(rows), backend="eager")(jagged.from_lengths(X, [2, 0, 9]))
    assert packed.tolist() == [[128], [], [206, 128]]
    assert torch.compile(packbits, fullgraph=True, backend="eager")(X).tolist() == [179, 160]


@pytest.mark.gpu
def test_known_offsets_spare_the_read():
    rows = jagged.from_lengths(X, [2, 0, 9])
    torch.cuda.set_sync_debug_mode("error")
    try:
        packed = segment_packbits(rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert packed.tolist() == [[128], [], [206, 128]]


@pytest.mark.gpu
def test_a_graph_has_room_for_any_segments():
    x, indptr, rows = flags(11), tensor([0, 1, 2, 11]), jagged.from_lengths(X, [11])
    packbits(x), segment_packbits(x, indptr)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        whole, (packed, new_indptr) = packbits(x), segment_packbits(x, indptr)
        with pytest.raises(RuntimeError, match=r"pass x.values\(\) and x.offsets\(\)"):
            segment_packbits(rows)
    x.copy_(X), indptr.copy_(tensor([0, 2, 2, 11]))
    graph.replay()
    assert (whole.tolist(), packed.tolist(), new_indptr.tolist()) == ([179, 160], [128, 206, 128, 0], [0, 1, 1, 3])


@pytest.mark.gpu
def test_flags_past_2_to_the_31():
    x = torch.zeros(2**31 + 11, dtype=torch.bool, device="cuda")
    x[-11:] = X
    assert packbits(x)[-3:].tolist() == [0, 179, 160]
    assert segment_packbits(x, tensor([3, 2**31, 2**31 + 2, 2**31 + 11]))[0][-4:].tolist() == [0, 128, 206, 128]
