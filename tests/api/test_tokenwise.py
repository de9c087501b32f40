"""Declared code gets all tokens as one dense row, and must give what it gives on each row alone."""

import copy
import pickle

import pytest
import torch
from torch import nn

import jagged
from jagged.testing import assert_rowwise
from tests.oracle import DEVICE


def rows(*features, lengths=(3, 0, 1, 4)):
    return jagged.from_lengths(torch.randn(sum(lengths), *features, device=DEVICE), lengths).requires_grad_()


def plain(x):
    """Fails where a kernel would."""
    assert type(x) in (torch.Tensor, nn.Parameter) and (x.data_ptr() or not x.numel())
    return x


@jagged.tokenwise
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return plain(x) * plain(weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return plain(grad) * weight, (grad * x).sum_to_size(weight.shape)


@torch.library.custom_op("jagged_tests_tokenwise::scale", mutates_args=())
def scale(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return plain(x) * weight


scale.register_autograd(Scale.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
jagged.tokenwise(scale)


class Kernel(nn.Linear):
    def forward(self, x):
        return super().forward(plain(x))


@jagged.tokenwise
class Declared(Kernel):
    pass


@pytest.mark.parametrize(
    "function", [Scale.apply, scale, jagged.tokenwise(lambda x, w: plain(x) * w)], ids=["Function", "op", "function"]
)
@pytest.mark.parametrize(
    "use",
    [
        lambda f, x, w: f(x, w),
        lambda f, x, w: f(x, w).mul_(3),
        lambda f, x, w: f(x.transpose(1, 2), w).transpose(1, 2),
        lambda f, x, w: f(x.transpose(0, 1), w).transpose(0, 1),
        lambda f, x, w: f(x.reshape(-1, 2, 4), w).view(x.shape),
        lambda f, x, w: f(x, w * torch.arange(x.size(1), device=DEVICE)[None, :, None, None]),
    ],
    ids=["rows", "edited", "heads first", "time first", "flattened", "table"],
)
def test_each_row_gets_its_own_answer(function, use):
    x, weight = rows(2, 4), torch.randn(4, device=DEVICE, requires_grad=True)
    found, expected = use(function, x, weight), use(torch.mul, x, weight)
    grads = (torch.autograd.grad(out.square().sum(), (x, weight)) for out in (found, expected))
    torch.testing.assert_close(*((a.values(), b) for a, b in grads))
    torch.testing.assert_close(found.unbind(), expected.unbind())


@pytest.mark.parametrize(
    "build", [lambda: Declared(4, 5), lambda: jagged.tokenwise(Kernel(4, 5))], ids=["class", "instance"]
)
def test_a_module_and_its_copies(build):
    module, x = build().to(DEVICE), rows(4)
    expected = module(x.values()).detach()
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    assert_rowwise(module, rows(4, lengths=[2, 3]))
    nn.init.zeros_(module.weight)
    for other in copies:
        torch.testing.assert_close(other(x).values(), expected)
    with pytest.raises(AssertionError):
        Kernel(4, 5).to(DEVICE)(x)


def test_results_without_tokens_stay_dense():
    x = rows(4)
    found = jagged.tokenwise(lambda x: {"best": x.argmax(-1), "loss": x.mean(), "load": x.sum((0, 1))})(x)
    assert found["best"].tolist() == x.argmax(-1).tolist()
    torch.testing.assert_close((found["loss"], found["load"]), (x.values().mean(), x.values().sum(0)))


def test_a_compiled_function():
    function, x = jagged.tokenwise(lambda x: x * 2), rows(4)
    found = torch.compile(lambda x: function(x) + 1, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(found.values(), x.values() * 2 + 1)


def test_a_false_claim_is_found_by_assert_rowwise():
    with pytest.raises(AssertionError):
        assert_rowwise(jagged.tokenwise(lambda x: x.cumsum(1)), rows(4, lengths=[2, 3]))


def test_what_cannot_be_joined_is_refused():
    add, x, c = jagged.tokenwise(torch.add), rows(4), torch.ones(4, 1, 4, device=DEVICE)
    with pytest.raises(ValueError, match=r"token-wise .*add.* row 0 has length 3"):
        add(x, x.flip(0))
    with pytest.raises(ValueError, match="row 0 has length 3"):
        add(x.flatten(0, 1), x.flip(0).flatten(0, 1))
    with pytest.raises(ValueError, match=r"all tokens as \[1, 8, 4\] and returned \[4, 8, 4\].* c.expand_as\(x\)"):
        add(x, c)
    torch.testing.assert_close(add(x, c.expand_as(x)).values(), x.values() + 1)
    with pytest.raises(ValueError, match="made from a ragged size"):
        add(x[..., 0], torch.arange(x.size(1), device=DEVICE).flip(0))
    with pytest.raises(NotImplementedError, match="token-wise"):
        add(x @ x.mT, 1)
    with pytest.raises(ValueError, match="cumsum is not a custom operator"):
        jagged.tokenwise(torch.ops.aten.cumsum)
    with pytest.raises(TypeError, match="takes a module, a function"):
        jagged.tokenwise(3)


def test_a_kernel_that_was_not_declared_gets_no_null_pointer():
    with pytest.raises(NotImplementedError, match=r"data_ptr is not supported.*jagged\.tokenwise"):
        rows(4).data_ptr()
