"""What enters and leaves a compiled graph: sizes, gradients, and the key of its cache."""

import collections
import gc
import operator
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

from jagged import JaggedTensor, testing
from tests.oracle import DEVICE, randn, random_rows

LENGTHS = [3, 0, 5]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def graphs_for(batches, **options):
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(lambda x: (x * 2).sum(1), fullgraph=True, backend=counter, **options)
    for lengths in batches:
        x = random_rows(lengths, 4)
        torch.testing.assert_close(function(x), (x * 2).sum(1))
    return counter.frame_count


def test_the_total_and_the_bound_are_dynamic_from_the_first_batch():
    """Torch would compile again at the first change of each size."""
    assert graphs_for([[2, 5, 3], [5, 5, 2], [7, 2, 2], [4, 4, 4]]) == 1
    assert graphs_for([[2, 5, 3], [5, 5, 2], [7, 2, 2], [3, 3], [1, 2, 3, 9]]) <= 2


def test_static_shapes_can_still_be_asked_for():
    assert graphs_for([[2, 5, 3], [5, 3, 2], [7, 2, 2], [4, 4, 4]], dynamic=False) == 3


def outputs(x, w):
    hidden = x * w
    return {
        "loss": hidden.square().sum(),
        "marks": hidden > 0,
        "hidden": hidden.sin(),
        "padded": hidden.to_dense(),
        "constant": x * 2,
        "moved": hidden.cos().transpose(0, 1),
        "longer": torch.cat([hidden, x], 1),
        "flattened": hidden.view(-1, 4).exp(),
    }


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_loss_may_use_any_of_the_outputs(dynamic):
    function, w = compiled(outputs, dynamic=dynamic), randn(4, requires_grad=True)
    x = random_rows(LENGTHS, 4)
    for name in ("loss", "hidden", "padded", "moved", "longer", "flattened"):
        grads = [torch.autograd.grad(run(x, w)[name].square().sum(), w) for run in (function, outputs)]
        torch.testing.assert_close(*grads)


def test_an_unused_output_gets_no_padded_gradient():
    w = randn(4, requires_grad=True)
    x = JaggedTensor(randn(8, 4), random_rows(LENGTHS).offsets(), 2**45)
    loss, _ = compiled(lambda x: ((x * w).sum(), (x * w).sin()))(x)
    torch.testing.assert_close(torch.autograd.grad(loss, w)[0], x.values().sum(0))


@pytest.mark.parametrize(
    "form",
    [
        JaggedTensor.to_dense,
        lambda grad: JaggedTensor(grad.values(), grad.offsets().int()),
        lambda grad: torch.cat([grad, grad[:, :0]], 1)[:, -5:],
    ],
    ids=["padded", "int32 offsets", "slice"],
)
def test_a_gradient_may_come_in_any_form(form):
    x, grad = random_rows(LENGTHS, 4, requires_grad=True), random_rows(LENGTHS, 4)
    compiled(torch.sin)(x).backward(form(grad))
    testing.assert_close(x.grad, grad * x.cos())


def test_a_gradient_on_other_rows_is_refused():
    with pytest.raises(ValueError, match="row 0 has length 3 on the left and 5"):
        compiled(torch.sin)(random_rows(LENGTHS, 4, requires_grad=True)).backward(random_rows([5, 0, 3], 4))


def test_outputs_and_their_history_go_without_the_collector():
    function, w = compiled(outputs), randn(4, requires_grad=True)
    function(random_rows(LENGTHS, 4), w)
    gc.disable()
    try:
        results = function(random_rows(LENGTHS, 4), w)
        watched = [weakref.ref(item) for item in (results["hidden"], results["loss"].grad_fn)]
        del results
        assert [reference() for reference in watched] == [None, None]
    finally:
        gc.enable()


def test_flattened_values_cross_a_graph_break_with_their_rows():
    def model(x, w):
        flat = x.view(-1, 4) @ w
        torch._dynamo.graph_break()
        return F.gelu(flat).view(*x.shape[:2], -1)

    counter, w = CompileCounterWithBackend("aot_eager"), randn(4, 2, requires_grad=True)
    function, generator = torch.compile(model, backend=counter), random.Random(0)
    for _ in range(4):
        x = random_rows([generator.randint(2, 30) for _ in range(3)], 4)
        results = function(x, w), model(x, w)
        testing.assert_close(*results)
        assert results[0].shape == results[1].shape
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), w) for result in results))
    assert counter.frame_count == 2


@pytest.mark.parametrize("features", [slice(None), slice(1, None)], ids=["whole", "with a storage offset"])
def test_flattened_values_enter_a_graph(features):
    def unfold(flat):
        return flat.sin().view(3, 5, -1)

    x = random_rows(LENGTHS, 4, requires_grad=True)
    results = [run((x * 2)[..., features].flatten(0, 1)) for run in (compiled(unfold), unfold)]
    testing.assert_close(*results)
    testing.assert_close(*(torch.autograd.grad(result.sum(), x)[0] for result in results))


def test_an_output_that_looks_channels_last():
    def heads(x):
        return x.sin().permute(0, 3, 1, 2)[:, ::2]

    x = random_rows(LENGTHS, 2, 4, requires_grad=True)
    testing.assert_close(*(torch.autograd.grad(run(x).square().sum(), x)[0] for run in (compiled(heads), heads)))


def test_a_stand_in_pickles_to_a_key_without_reading_its_offsets():
    def key(x):
        with FakeTensorMode() as mode:
            return pickle.dumps(mode.from_tensor(x))

    x = random_rows([3, 0, 3], 3)
    assert key(x) == key(random_rows([1, 2, 3], 3)) != key(x.transpose(0, 1).detach())


def test_max_len_is_not_a_constant():
    counter = CompileCounterWithBackend("aot_eager")
    function = torch.compile(lambda x: x.sum(1) / x.max_len / (x * 2).max_len, fullgraph=True, backend=counter)
    for bound in range(3, 7):
        x = random_rows([2, bound], 4)
        torch.testing.assert_close(function(x), x.sum(1) / bound**2)
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    "view", [lambda x: x.mT, lambda x: x[..., 1:], lambda x: (x * 2).mT, lambda x: x.split(2, 2)[1]]
)
def test_a_view_is_guarded_by_its_own_total(view):
    @torch.compiler.allow_in_graph
    def with_fixed_total(x):
        return x.sum() / operator.index(x.values().size(0))

    function = compiled(lambda x: with_fixed_total(x))
    for lengths in ([3, 5, 2], [4, 5, 4]):
        x = view(random_rows(lengths, 4, requires_grad=True))
        torch.testing.assert_close(function(x), x.sum() / sum(lengths))


def test_a_graph_for_shared_offsets_does_not_serve_others():
    add, x = compiled(lambda x, y: x + y), random_rows(LENGTHS, 4)
    testing.assert_close(add(x, x * 2), x * 3)
    if DEVICE == "cpu":  # a failed assertion on a GPU would end the process
        with pytest.raises(RuntimeError, match="rows differ in length"):
            add(x, random_rows([5, 0, 3], 4))
    y = random_rows(LENGTHS, 4)
    for other in (x.mT.mT, y):
        testing.assert_close(add(x, other), x + other)


def test_an_input_with_history_and_dynamic_features():
    x = random_rows(LENGTHS, 2, 4, requires_grad=True) * 2
    testing.assert_close(compiled(torch.sin, dynamic=True)(x), x.sin())


@pytest.mark.parametrize("loss", [lambda x: F.mse_loss(x, x.detach() * 2), torch.std], ids=["mse", "std"])
@torch._functorch.config.patch(enable_autograd_cache=False)  # as for any graph that builds a JaggedTensor
def test_inductor_with_sizes_that_only_the_inner_tensors_have(loss):
    """The second compilation finds the backward pass in the cache."""
    x = random_rows([3, 2, 7, 9], 6, requires_grad=True)
    for _ in range(2):
        torch.compiler.reset()
        functions = torch.compile(lambda x: loss(x), fullgraph=True), loss
        testing.assert_close(*(torch.autograd.grad(function(x), x)[0] for function in functions))


@pytest.mark.parametrize("build", [lambda x, v: x.with_values(v).to_dense(), lambda x, v: x.positions().values()])
def test_a_function_that_is_left_uncompiled_may_build_tensors(build):
    x, values = random_rows([3, 1]), torch.ones(4, 2, device=DEVICE, requires_grad=True)
    uncompiled = torch.compiler.disable(build, recursive=False)
    found = torch.compile(lambda *arguments: uncompiled(*arguments), backend="aot_eager")(x, values)
    assert torch.equal(found, build(x, values))


def test_backward_within_a_compiled_function():
    def step(x):
        hidden = torch.compiler.disable(torch.sin)(x * 2)
        hidden.softmax(1).square().sum().backward()

    x, counter = random_rows(LENGTHS, 4, requires_grad=True), CompileCounterWithBackend("aot_eager")
    step(x)
    expected, x.grad = x.grad, None
    torch.compile(step, backend=counter)(x)
    testing.assert_close(x.grad, expected)
    assert counter.frame_count == 2  # and none of the package's own functions


@torch._functorch.config.patch(donated_buffer=False)
def test_a_second_derivative_is_refused_as_for_dense_tensors():
    x = random_rows(LENGTHS, 4, requires_grad=True)
    (grad,) = torch.autograd.grad(compiled(torch.sin)(x).sum(), x, create_graph=True)
    testing.assert_close(grad, x.cos())
    with pytest.raises(RuntimeError, match=r"double backward|does not require grad"):
        grad.sum().backward()


def test_export_takes_values_and_offsets_only(monkeypatch):
    # A failed export leaves its hook behind in torch 2.11.
    monkeypatch.setattr(torch.nn.modules.module, "_global_buffer_registration_hooks", collections.OrderedDict())

    class Pool(torch.nn.Module):
        def forward(self, x, offsets=None):
            return (x if offsets is None else JaggedTensor(x, offsets, 8)).softmax(1).square().sum(1)

    x, other = random_rows(LENGTHS, 4), random_rows([2, 5, 1], 4)
    with pytest.raises(NotImplementedError, match="pass its values and offsets"):
        torch.export.export(Pool(), (x,))
    exported = torch.export.export(Pool(), (x.values(), x.offsets())).module()
    torch.testing.assert_close(exported(other.values(), other.offsets()), Pool()(other))


@pytest.mark.parametrize(
    ("shift", "bound"), [(lambda x: x[:, :-1], 2), (lambda x: x[:, 2:], 3), (lambda x: x.to_dense()[:, 1:], 2)]
)
def test_a_jagged_output_beside_a_slice_of_one_column(shift, bound):
    """Tracing the backward pass would make the bound a constant, after torch has counted on a symbol."""

    def model(x):
        return x.sin(), shift(x).square().sum()

    x = random_rows([1, bound, 1], 4, requires_grad=True)
    (hidden, loss), (expected_hidden, expected_loss) = compiled(model)(x), model(x)
    testing.assert_close(hidden, expected_hidden)
    testing.assert_close(*(torch.autograd.grad(result, x)[0] for result in (loss, expected_loss)))
