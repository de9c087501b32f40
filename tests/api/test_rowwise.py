"""`assert_rowwise` fails where it should, and says where."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from jagged.testing import assert_rowwise
from tests.oracle import DEVICE, randn, random_rows


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    return (
        nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh(), Calls(function)), nn.Linear(2, 2)).double().to(DEVICE)
    )


HIDDEN = {
    "a branch": lambda x: x * 2 if x.size(1) > 2 else x,
    "a loop": lambda x: x * sum(range(x.size(1))),
    "a float on the left": lambda x: x * (1.0 / x.size(1)),
    "mixed rows": lambda x: x - x.mean(),
    "other lengths": lambda x: x[:, : int(x.size(1)) - 1],
}


@pytest.mark.parametrize("function", HIDDEN.values(), ids=HIDDEN)
def test_names_the_first_module_that_differs(function):
    with pytest.raises(AssertionError, match=r"row \d differs .* first module to differ is 1\.1 \(Calls\)"):
        assert_rowwise(around(function), random_rows([3, 2], 2))


def test_compares_gradients():
    def function(x):
        return x + (x - x.detach()) * int(x.size(1))

    with pytest.raises(AssertionError, match=r"not the gradient of the parameter weight of 0 \(Linear\)"):
        assert_rowwise(around(function), random_rows([3, 2], 2))
    with pytest.raises(AssertionError, match="not the gradient of input 0"):
        assert_rowwise(function, random_rows([3, 2], 2))


def test_leaves_the_model_and_its_inputs_as_they_were():
    model, x, c = around(torch.sin), random_rows([3, 0, 2], 2), randn(3, 1, 2)
    before = x.values().clone()
    assert_rowwise(lambda x, scale: {"out": model(x.mul_(scale)), "pooled": x.sum(1)}, x, scale=c, per_row=[c])
    assert torch.equal(x.values(), before) and all(weight.grad is None for weight in model.parameters())


def test_refuses_what_it_cannot_compare():
    for function, given, message in [
        (torch.flatten, random_rows([3, 2]), "no part that stands for a row"),
        (torch.sum, random_rows([3, 2]), "no tensor with a batch axis"),
        (torch.sin, randn(2, 3), "no argument is a JaggedTensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            assert_rowwise(function, given)


def test_needs_no_hypothesis():
    code = "import sys, jagged; sys.modules['hypothesis'] = None\n"
    code += "jagged.testing.assert_rowwise(abs, jagged.from_rows([[1.0]]))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
