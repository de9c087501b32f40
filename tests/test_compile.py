"""`torch.compile(fullgraph=True)`."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import jagged
from jagged import JaggedTensor, functional, testing
from tests.oracle import DEVICE, randn, random_rows, tensor


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def model(x, c, table, weight):
    hidden = F.layer_norm(F.linear(x * c + table, weight), (8,))
    hidden = hidden.view(*x.shape[:2], 2, 4).transpose(1, 2).softmax(-1).transpose(1, 2).flatten(2)
    joined = torch.cat([c, torch.cat([hidden, x], -1)[..., 4:12]], 1)
    return joined * 2, jagged.from_dense(joined.to_dense().cumsum(1), like=joined).mean()


def outputs_and_gradients(function, lengths):
    torch.manual_seed(0)
    leaves = [randn(*shape, requires_grad=True) for shape in ((len(lengths), 1, 8), (64, 8), (8, 8))]
    x = random_rows(lengths, 8, requires_grad=True)
    joined, loss = function(x, *leaves)
    x_grad, *grads = torch.autograd.grad(loss + (joined**2).sum(), [x, *leaves])
    return [joined.values(), joined.offsets(), loss, x_grad.values(), *grads]


def test_inductor_forward_and_backward():
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(outputs_and_gradients(compiled, [3, 0, 5]), outputs_and_gradients(model, [3, 0, 5]))


def test_new_batch_shapes_do_not_keep_compiling():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for size in range(3, 9):
        lengths = [0, *range(size + 7, 2 * size + 7)]
        torch.testing.assert_close(outputs_and_gradients(compiled, lengths), outputs_and_gradients(model, lengths))
    assert counter.frame_count <= 2


def test_construction_and_checks_inside_the_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def build(values, offsets):
        x = JaggedTensor(values, offsets, 3)
        return x * x.positions() + x.max_len

    testing.assert_close(build(tensor([1, 2, 3]), tensor([0, 1, 3])), [[3], [3, 6]])
    if DEVICE == "cpu":  # a failed assertion on a GPU would end the process
        with pytest.raises(RuntimeError, match="offsets must rise from 0"):
            build(tensor([1, 2, 3]), tensor([0, 4, 3]))


@pytest.mark.parametrize("view", [lambda x: x.mT, lambda x: x[..., :2], lambda x: x.mul_(2).sin()])
def test_views_and_edits_of_an_input(view):
    x = random_rows([2, 0, 3], 4)
    twin = x.clone()
    testing.assert_close(torch.compile(view, fullgraph=True, backend="aot_eager")(x), view(twin))
    testing.assert_close(x, twin)


def test_functional_operators():
    def round_trip(dense, offsets):
        packed = functional.pack_sequence([dense], offsets, 3)
        return functional.cat(functional.unpack_sequence(packed * 2, offsets, 3, 2, "right"), 1)

    dense, offsets = randn(3, 3, requires_grad=True), tensor([0, 2, 2, 3], dtype=torch.uint32)
    found, expected = (
        torch.compile(round_trip, fullgraph=True, backend="aot_eager")(dense, offsets),
        round_trip(dense, offsets),
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), dense) for result in (found, expected)))


def registered_calls():
    ops, values, offsets, dense = torch.ops.jagged, randn(5, 4), tensor([0, 2, 2, 5]), randn(3, 3, 4)
    square = tensor([2, 0, 1]), tensor([0, 4, 4, 5])
    yield ops.inverse_offsets, (offsets, 5, 1)
    yield ops.to_dense, (values, offsets, 4, "left", 1.5)
    yield ops.from_dense, (dense.mT, offsets, 5, "right", None)
    yield ops.combine, (values.t().contiguous().t(), dense[..., :1], offsets, "mul", "right", torch.float64)
    for placement, operand in (("right", dense), ("row", dense[:, :1]), ("column", dense[:1])):
        yield ops.combine_bwd, (values, values, operand, offsets, "mul", placement, 3, operand.size(1), True)
    yield ops.combine_bwd, (values, None, None, offsets, "add", "right", 3, 3, False)
    yield ops.cat, ([values, values], 1)
    yield ops.cat_rows, ([values, values], [offsets, offsets])
    yield ops.split_rows, (randn(10, 4), [offsets, offsets], [5, 5])
    yield ops.square_mul, (values[:, 0], dense[0], *square)
    yield ops.square_sum, (values[:, 0], values[:, 1], *square, 2, 3)


def test_registered_ops_match_their_schemas_and_fakes(backend):
    for op, arguments in registered_calls():
        report = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(report.values()) == {"SUCCESS"}
