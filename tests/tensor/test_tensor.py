"""Constructors, methods, conversions and the caches beside the offsets."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from torch._subclasses.fake_tensor import FakeTensorMode

import jagged
from jagged import JaggedTensor, testing
from jagged._ops import backend as _backend
from jagged._structure import offsets_cache
from jagged_kernels import reference
from tests.oracle import DEVICE, randn, random_rows, split, tensor


@given(testing.jagged_tensors(device=DEVICE))
def test_constructors_agree(x):
    rows = split(x.values(), x)
    assert x.shape == (len(rows), max(map(len, rows), default=0), *x.values().shape[1:])
    for twin in (x, jagged.from_rows(rows), jagged.from_lengths(x.values(), x.lengths()), x.with_values(x.values())):
        testing.assert_close(twin, rows, rtol=0, atol=0)
    assert x.tolist() == [row.tolist() for row in rows] == [row.tolist() for row in x]
    for index in range(-len(rows), len(rows)):
        assert torch.equal(x[index], rows[index])


def test_memory_is_shared_or_not_as_documented():
    values = torch.zeros(3, device=DEVICE)
    x, copied = JaggedTensor(values, tensor([0, 1, 3])), jagged.from_rows([values])
    x[1] = tensor([4.0, 5.0])
    x[0].add_(1)
    assert values.tolist() == [1, 4, 5] and copied.tolist() == [[0, 0, 0]]
    y = random_rows([2, 3], 4)
    assert y.mT.contiguous().is_contiguous() and y.mT.contiguous().values().data_ptr() != y.values().data_ptr()


@pytest.mark.parametrize(
    ("rows", "shape", "dtype"),
    [
        ([], (0, 0), torch.float32),
        ([[], [1, 2]], (2, 2), torch.int64),
        ([[1], [2.5, 3]], (2, 2), torch.float32),
        ([[], [[1, 2, 3]]], (2, 1, 3), torch.int64),
        ([np.ones((2, 3), dtype=np.int32)[::-1], [], np.ones((1, 3), dtype=np.int32)], (3, 2, 3), torch.int32),
        ([torch.ones(2, 3), torch.empty(0), torch.ones(2, 3).double()], (3, 2, 3), torch.float64),
        ([[torch.ones(2), torch.ones(2)], []], (2, 2, 2), torch.float32),
        ((range(n) for n in (3, 0)), (2, 3), torch.int64),
    ],
)
def test_from_rows_takes_tensors_arrays_and_lists(rows, shape, dtype):
    x = jagged.from_rows(rows, device=DEVICE)
    assert (x.shape, x.dtype, x.device.type) == (shape, dtype, DEVICE)


def test_from_rows_converts_without_a_detour():
    assert jagged.from_rows([[0.1]], dtype=torch.float64).tolist() == [[0.1]]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda v: JaggedTensor(v, tensor([0, 4, 2, 5])), ValueError, "never decrease, but row 1 runs from 4 to 2"),
        (lambda v: JaggedTensor(v, tensor([1, 5])), ValueError, "must start at 0, not at 1"),
        (lambda v: JaggedTensor(v, tensor([0, 4])), ValueError, "must end at the number of values, 5"),
        (lambda v: JaggedTensor(v, tensor([0.0, 5.0])), ValueError, "not torch.float32; convert with .long"),
        (lambda v: JaggedTensor(v, tensor([0, 5]).to("meta")), ValueError, "offsets are on meta"),
        (lambda v: JaggedTensor(v, tensor([[0, 5]])), ValueError, "must be 1-D"),
        (lambda v: JaggedTensor(v, tensor([]).long()), ValueError, r"at least \[0\]"),
        (lambda v: JaggedTensor(v, [0, 5]), TypeError, "offsets must be a tensor"),
        (lambda v: JaggedTensor(v[0], tensor([0])), ValueError, "values must have at least 1"),
        (lambda v: JaggedTensor(v, tensor([0, 5]), 4), ValueError, "max_len is 4 but .* length 5"),
        (lambda v: JaggedTensor(v, tensor([0, 5]), 5.0), TypeError, "max_len must be an integer"),
        (lambda v: jagged.from_lengths(v, [6, -1]), ValueError, "row 1 has length -1"),
        (lambda v: jagged.from_lengths(v, [2, 2]), ValueError, "add up to the number of values, 5"),
        (lambda v: jagged.from_lengths(v, [2.5, 2.5]), ValueError, "lengths must be integers"),
        (lambda v: jagged.from_lengths(v, [5]).with_values(v[1:]), ValueError, "hold 5 values, but 4"),
        (lambda v: jagged.from_lengths(v, [5])[1], IndexError, "row 1 is out of range"),
        (lambda v: jagged.from_rows([v[:, None], v]), ValueError, r"row 1 has \[5\]"),
        (lambda v: jagged.from_rows([[[1, 2]], [[3]]]), ValueError, "only in their first axis"),
        (lambda v: jagged.from_rows([1, 2]), ValueError, "at least one axis"),
    ],
)
def test_bad_input(build, error, message):
    with pytest.raises(error, match=message):
        build(randn(5))


def test_repr():
    x = jagged.from_rows([[float(n)] * n for n in range(8)], requires_grad=True)
    assert repr(x).splitlines()[2:5] == [
        "              [2., 2.],",
        "              ...,",
        "              [5., 5., 5., 5., 5.],",
    ]
    assert str(x).endswith("shape=(8, 7), requires_grad=True)")
    assert (
        repr(x.detach().t().to("meta")) == "JaggedTensor(..., shape=(7, 8), batch_dim=1, ragged_dim=0, device='meta')"
    )


def test_to_moves_offsets_and_keeps_history():
    x = jagged.from_rows([[1.0, 2.0], [3.0]], requires_grad=True)
    moved = x.to(DEVICE, torch.float64)
    assert (moved.dtype, moved.offsets().device.type) == (torch.float64, DEVICE) and x.to(torch.float32) is x
    (moved * moved).sum().backward()
    testing.assert_close(x.grad, [[2, 4], [6]])
    assert x.to("meta").to_dense().shape == (2, 2)


def test_the_inverse_is_built_once_and_dies_with_its_offsets():
    offsets = tensor([0, 2, 3])
    x, y = JaggedTensor(randn(3), offsets), JaggedTensor(randn(3, 2), offsets)
    assert x.inverse_offsets() is y.inverse_offsets() is (x * 2).inverse_offsets()
    inverse, key = weakref.ref(x.inverse_offsets()), id(offsets)
    del x, y, offsets
    gc.collect()
    assert inverse() is None and key not in offsets_cache._known


@pytest.mark.parametrize("check", [True, False])
def test_edited_offsets_never_meet_a_stale_cache(backend, check):
    offsets, scale = tensor([0, 2, 3]), tensor([[10], [100]])
    x, y = JaggedTensor(tensor([1, 2, 3]), offsets, 2, check=check), jagged.from_lengths(tensor([1, 1, 1]), [2, 1])
    assert ((x + y) * scale).tolist() == [[20, 30], [400]]
    offsets[1:].sub_(tensor([1, 0]))
    assert (x * scale).tolist() == [[10], [200, 300]] and x[0].tolist() == [1]
    with pytest.raises(ValueError, match="row 0 has length 1 on the left"):
        x + y
    x.inverse_offsets().zero_()
    assert x.inverse_offsets().tolist() == [0, 1, 1]


def test_an_edit_that_breaks_the_bound_is_refused():
    x = jagged.from_rows([[1, 2], [3]], device=DEVICE)
    x.offsets()[1] = 3
    with pytest.raises(ValueError, match="max_len is 2 but the offsets, which were edited in place"):
        x.to_dense()


def test_a_tracer_leaves_nothing_in_the_cache():
    x = random_rows([2, 1])
    with FakeTensorMode(allow_non_fake_inputs=True):
        x.inverse_offsets()
    assert x.inverse_offsets().tolist() == [0, 0, 1]


def test_edits_that_torch_cannot_count():
    buffer = np.array([0, 2, 3])
    offsets = torch.from_numpy(buffer)
    JaggedTensor(torch.ones(3), offsets).inverse_offsets()
    buffer[1] = 1
    assert JaggedTensor(torch.ones(3), offsets).inverse_offsets().tolist() == [0, 1, 1]

    with torch.inference_mode():
        offsets, dense = tensor([0, 2, 3]), tensor([[1, 2], [3, 4]])
        x = JaggedTensor(randn(3), offsets)
        assert jagged.functional.dense_to_jagged(dense, offsets).tolist() == [1, 2, 3]
        assert x.inverse_offsets() is x.inverse_offsets()
        offsets[1] = x.offsets()[1] = 1
        assert jagged.functional.dense_to_jagged(dense, offsets).tolist() == [1, 3, 4]
        assert x.inverse_offsets().tolist() == [0, 1, 1]


def test_cost_follows_the_values_and_not_the_padded_size():
    """Padded, this batch would take 320 GB."""
    x = jagged.from_lengths(torch.ones(1_010_000, 8, device=DEVICE), [1] * 10_000 + [1_000_000]).requires_grad_()
    c, table = (torch.ones(shape, device=DEVICE, requires_grad=True) for shape in ((10_001, 1, 8), (1_000_000, 8)))
    y = torch.cat([c, torch.maximum(x * c + table, c)], 1).chunk(2, -1)[0][..., 1:]
    (y.sum() + x[3].sum()).backward()
    assert (c.grad[-1, 0, 1], table.grad[0, 1], x.grad[3][0, 1]) == (1_000_001, 10_001, 2)


def test_the_backend_reaches_the_backward_pass(monkeypatch):
    calls, twin = [], reference.from_dense_fwd
    monkeypatch.setattr(
        reference, "from_dense_fwd", lambda *args: calls.append(_backend.requested.get()) or twin(*args)
    )
    x = random_rows([2, 1], requires_grad=True)
    with jagged.backend("torch"):
        dense = x.to_dense()
    dense.sum().backward()
    assert calls == ["torch"]
    with pytest.raises(ValueError, match="'triton' or 'torch', not 'cuda'"), jagged.backend("cuda"):
        pass
    with pytest.raises(RuntimeError, match="'triton' backend"), jagged.backend("triton"):
        x.detach().to("meta").to_dense()


def test_flatten_keeps_a_batch_axis_of_size_1_apart_from_its_neighbours():
    x = jagged.from_lengths(torch.ones(3, 2, 1, 1), [3]).permute(2, 3, 0, 4, 1)[..., 1:]  # [2, 1, B, 1, j]
    assert x.flatten(0, 1)._layout.axes == (1, 3)


@pytest.mark.parametrize("ragged_axes", [1, 2])
@pytest.mark.parametrize("spelling", ["expand", "broadcast_to", "expand_as"])
def test_the_gradient_of_expand_keeps_axes_of_size_1_in_place(spelling, ragged_axes):
    x = jagged.from_lengths(torch.ones(1, 1), [1])
    x = (x if ragged_axes == 1 else x[:, None] * x[:, :, None]).requires_grad_()
    shape = 2, *x.shape
    getattr(x, spelling)(torch.ones(shape) if spelling == "expand_as" else shape).sum().backward()
    assert x.grad._layout.axes == x._layout.axes and x.grad.item() == 2


def test_longer_rows_that_had_to_be_copied_take_edits():
    x = jagged.from_lengths(torch.ones(2, 3).t(), [2, 1]).requires_grad_()
    x.flatten(1).mul_(2).sum().backward()
    assert x.tolist() == [[[1, 1], [1, 1]], [[1, 1]]] and x.grad.tolist() == [[[2, 2], [2, 2]], [[2, 2]]]


PIECES = [".flatten(1, 2)", ".view(2, -1, 2)", ".diagonal(0, 2, 3)", ".unfold(2, 1, 1)", "[1:]", ".split(1)[1]"]


@pytest.mark.parametrize("of_a_slice", [False, True])
@pytest.mark.parametrize("view", [*PIECES, ".unbind(2)[0]", ".tensor_split(2, 3)[1]", ".chunk(2, 3)[1]"])
def test_a_view_that_cannot_follow_its_base_into_a_history_says_so(view, of_a_slice):
    x, weight = jagged.from_lengths(torch.ones(5, 2, 2), [2, 3]), torch.ones((), requires_grad=True)
    x = x[:, 1:] if of_a_slice else x
    y = eval(f"x{view}")
    y.mul_(2)
    x.mul_(3)
    assert x.amax() == y.amin() == 6
    with pytest.raises(RuntimeError, match="cannot follow"):
        y.mul_(weight)
    x.mul_(weight)
    with pytest.raises(RuntimeError, match="modified inplace"):
        y.sum()


def test_a_shape_is_compared_and_saved_like_any_other(tmp_path):
    x = random_rows([3, 1], 4)
    torch.testing.assert_close((x.shape, x.size(1)), ((2, 3, 4), 3))
    torch.save((x.shape, x.size(1)), tmp_path / "shape.pt")
    shape, size = torch.load(tmp_path / "shape.pt", weights_only=True)
    assert (shape, size, type(size)) == ((2, 3, 4), 3, int)
