"""A user's autograd Function gives on JaggedTensors what the operator that it spells out gives."""

import pytest
import torch

import jagged
from jagged import JaggedTensor, testing
from tests.oracle import randn, random_rows
from tests.tensor.programs.prelude import Squared

LENGTHS = [3, 1]


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(x, scale, dense):
        return x * dense * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], inputs[2])
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        x, dense = ctx.saved_tensors
        return grad * dense * ctx.scale, None, grad * x * ctx.scale


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, through_values):
        (x.values() if through_values else x).exp_()
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


@pytest.mark.parametrize(
    "prepare", [lambda f: f, torch.compile(backend="aot_eager", dynamic=False)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("shape", [(2, 3), (3,), (2, 1)])
def test_a_dense_input_gets_a_dense_gradient(shape, prepare):
    x, w = random_rows(LENGTHS), randn(*shape, requires_grad=True)

    def gradient(multiply):
        dense = w.flip(-1)
        return torch.autograd.grad(multiply(x, dense).sum() + dense.sin().sum(), w)[0]

    found = gradient(prepare(lambda x, dense: Multiply.apply(x, 2, dense)))
    assert type(found) is torch.Tensor
    torch.testing.assert_close(found, gradient(lambda x, dense: x * dense * 2))


def test_a_jagged_input_gets_a_jagged_gradient():
    x = random_rows(LENGTHS, requires_grad=True)
    Total.apply(x).backward()
    assert isinstance(x.grad, JaggedTensor) and x.grad.tolist() == [[1, 1, 1], [1]]


@pytest.mark.parametrize("through_values", [False, True])
@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[..., :1], lambda h: h[:, 1:], lambda h: h[:, 1:].mT])
def test_an_edit_enters_the_history_of_the_base(part, through_values):
    x = random_rows(LENGTHS, 2, requires_grad=True)

    def result(edit):
        hidden = x * 1
        edit(part(hidden))
        return hidden, torch.autograd.grad(hidden.sin().sum(), x)[0]

    for found, expected in zip(result(lambda h: Exp.apply(h, through_values)), result(torch.exp_), strict=True):
        testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "alias", [lambda h: h.values(), lambda h: h[0], lambda h: h.chunk(2, -1)[0], lambda h: h.view(-1, 2)]
)
@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[:, 1:]])
def test_an_edit_of_what_was_saved_is_noticed(alias, part):
    hidden = random_rows(LENGTHS, 2, requires_grad=True) * 1
    loss = Squared.apply(part(hidden)).sum()
    with torch.no_grad():
        alias(hidden).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_optimisers_step_before_the_backward_pass_is_noticed():
    weight = randn(4, requires_grad=True)
    x = jagged.from_lengths(weight, LENGTHS)
    loss = Squared.apply(x).sum()
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="that Squared saved"):
        loss.backward()
    torch.testing.assert_close(torch.autograd.grad(Squared.apply(x).sum(), weight)[0], 2 * weight)
