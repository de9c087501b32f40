"""History through the wrapper: hooks, accumulation, checkpoints, autocast, and edits that must be refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import jagged
from jagged import JaggedTensor, testing
from tests.oracle import DEVICE, randn, random_rows
from tests.tensor.programs.prelude import Squared

LENGTHS = [2, 0, 3]


def leaf(*features):
    return random_rows(LENGTHS, *features, requires_grad=True)


def test_hooks_and_retained_gradients_are_jagged():
    x, seen = leaf(4), []
    hidden = x * 3
    hidden.retain_grad()
    hidden.register_hook(lambda grad: seen.append(type(grad)) or grad * 2)
    hidden.sum().backward()
    assert seen == [JaggedTensor]
    testing.assert_close(hidden.grad, torch.full_like(x, 2))
    testing.assert_close(x.grad, torch.full_like(x, 6))


def test_gradients_accumulate_without_sharing_memory():
    x, y = leaf(4), leaf(4)
    grad = torch.ones_like(x)
    (x + y).backward(grad)
    (x * 5).backward(grad)
    assert [t.values().unique().tolist() for t in (x.grad, y.grad, grad)] == [[6], [1], [1]]


def test_backward_takes_a_padded_gradient_and_chosen_inputs():
    x, unused, c = leaf(4), leaf(4), randn(3, 1, 4, requires_grad=True)
    (x * c).backward(x.detach().to_dense(float("nan")), inputs=[x])
    testing.assert_close(x.grad, x * c)
    assert c.grad is None
    testing.assert_close(torch.autograd.grad(x.sum(), [x, unused], materialize_grads=True)[1], torch.zeros_like(x))
    with pytest.raises(ValueError, match="row 0 has length 2 on the left and 3"):
        (x * 2).backward(random_rows([3, 0, 2], 4))


def test_second_derivative_through_views_edits_and_features():
    def model(values, weight, c):
        x = F.layer_norm(F.linear(jagged.from_lengths(values, LENGTHS), weight), (4,)).mT.tanh() * 1
        x[:, :2].mul_(c)
        return (x.mT.reshape(-1, 4).softmax(-1).view(3, 3, 2, 2).sum(2) * x.mean()).values()

    leaves = [randn(*shape, requires_grad=True) for shape in ((5, 4), (4, 4), (3, 2, 1))]
    assert torch.autograd.gradcheck(model, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(model, leaves, fast_mode=True)


def test_a_gradient_penalty_on_a_jagged_leaf():
    x = leaf(4)
    (first,) = torch.autograd.grad((x**3).sum(), x, create_graph=True)
    testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * x)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("from_jagged", [True, False])
def test_checkpoint(reentrant, from_jagged):
    x, c, linear = leaf(4), randn(3, 1, 4, requires_grad=True), nn.Linear(4, 4).to(DEVICE, torch.float64)

    def block(x):
        flattened = linear(x.view(-1, 4)).view(x.shape)
        return torch.cat([c, F.gelu(linear(x)) * c + flattened], 1)

    def grads(output):
        output.backward(torch.ones_like(output)) if from_jagged else output.sum().backward()
        found = [x.grad.values(), c.grad, linear.weight.grad]
        x.grad = c.grad = linear.weight.grad = None
        return found

    torch.testing.assert_close(grads(checkpoint(block, x, use_reentrant=reentrant)), grads(block(x)))


def test_backward_from_a_flattened_output_of_a_checkpoint():
    x = leaf(4)
    flattened = checkpoint(lambda x: (x * x).view(-1, 4).sin(), x, use_reentrant=False)
    flattened.backward(torch.ones_like(flattened))
    testing.assert_close(x.grad, 2 * x * (x * x).cos())


def test_autocast_follows_the_dense_model():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)).to(DEVICE)
    x = leaf(4).detach().float()
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = model(x), model(x.values())
    assert found.dtype == torch.bfloat16 and torch.equal(found.values(), expected)
    grads = [
        torch.autograd.grad(out.float().sum(), list(model.parameters()), retain_graph=True) for out in (found, expected)
    ]
    torch.testing.assert_close(*grads)


def test_a_custom_function_saves_and_returns_jagged_tensors():
    x = leaf(4)
    testing.assert_close(torch.autograd.grad(Squared.apply(x).sum(), x)[0], 2 * x)
    hidden = x * 1
    loss = Squared.apply(hidden).sum()
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_parameter_trains():
    weight = nn.Parameter(leaf(4).detach())
    optimizer, before = torch.optim.SGD([weight], lr=0.25), weight.detach().clone()
    for _ in range(2):
        optimizer.zero_grad()
        (weight**2).sum().backward()
        optimizer.step()
    testing.assert_close(weight, before / 4)


def test_assigning_a_row_is_differentiated():
    x, row = leaf(4), randn(3, 4, requires_grad=True)
    hidden = x * 2
    hidden[2] = row * 5
    hidden.sum().backward()
    assert x.grad.values()[:, 0].tolist() == [2, 2, 0, 0, 0] and row.grad.unique().tolist() == [5]


def use_after_edit(view, edit=lambda x: x.mul_(2)):
    def scenario(x):
        hidden = x * 1
        alias = view(hidden)
        edit(hidden)
        alias.sum().backward()

    return scenario


@pytest.mark.parametrize(
    "scenario",
    [
        lambda x: x.mul_(2),
        lambda x: x[..., 0].mul_(2),
        lambda x: (x * 1).values().mul_(2),
        lambda x: (x * 1)[0].mul_(2),
        lambda x: (x * 1).view(-1, 4).mul_(2),
        lambda x: x.with_values(x.values() * 1).mul_(2),
        lambda x: x.detach()[0].mul_(x[0]),
        lambda x: torch.zeros_like(x).chunk(2, -1)[0].copy_(x[..., :2]),
        use_after_edit(lambda x: x.view(-1, 4)),
        use_after_edit(lambda x: x.with_values(x.values())),
        use_after_edit(lambda x: x.chunk(2, -1)[0]),
        use_after_edit(lambda x: x[0]),
        use_after_edit(torch.sin),
        use_after_edit(torch.sin, lambda x: x.detach().mT.zero_()),
    ],
)
def test_an_edit_that_autograd_would_miss_is_refused(scenario):
    with pytest.raises(RuntimeError, match=r"in-?place"):
        scenario(leaf(4))


def test_forward_mode_is_refused_rather_than_dropped():
    with torch.autograd.forward_ad.dual_level():
        dense = torch.autograd.forward_ad.make_dual(randn(3, 3), randn(3, 3))
        with pytest.raises(NotImplementedError, match="jvp"):
            jagged.from_dense(dense, LENGTHS)
