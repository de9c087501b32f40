"""The `_foreach` operators, and the optimisers built on them, on lists that hold jagged and dense tensors."""

import pytest
import torch
from torch import nn, optim

import jagged
from jagged import testing
from jagged._tensor import rule_table
from tests.oracle import DEVICE, randn, random_rows

NAMES = sorted({name for name, _ in rule_table.table if name.startswith("_foreach_") and hasattr(torch, name)})
OPTIMISERS = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split()
FUSED = ["Adam", "AdamW", "SGD", *["Adagrad"] * (DEVICE == "cpu")]
OPTIONS = {"Adam": {"amsgrad": True}, "RMSprop": {"centered": True, "momentum": 0.5}, "SGD": {"momentum": 0.5}}


def mixed():
    """Each call builds its own offsets."""
    x = random_rows([3, 0, 2], 4)
    return [x.sigmoid(), randn(2).sigmoid(), (x @ x.mT).sigmoid().mT, randn(3, 1).sigmoid()]


def plain(tensors):
    return [(x.values() if isinstance(x, jagged.JaggedTensor) else x).detach().clone() for x in tensors]


@pytest.mark.parametrize("name", NAMES)
def test_every_operator(name):
    func, compared = getattr(torch, name), 0
    for lists, rest in ((1, ()), (2, ()), (3, ()), (1, (2,)), (1, ([1, 2, 3, 4],)), (3, (torch.rand(4),))):
        operands = [mixed() for _ in range(lists)]
        dense = list(map(plain, operands))
        try:
            expected = func(*dense, *rest)
        except (TypeError, RuntimeError):
            continue
        found = func(*operands, *rest)
        torch.testing.assert_close(
            [plain(found or []), plain(operands[0])], [list(expected or []), dense[0]], equal_nan=True
        )
        compared += 1
    assert compared


@pytest.mark.parametrize(
    ("name", "way"), [*((name, "foreach") for name in OPTIMISERS), *((name, "fused") for name in FUSED)]
)
def test_optimisers(name, way):
    starts = mixed()
    sides = [[nn.Parameter(x) for x in side] for side in (plain(starts), starts)]
    for parameters in sides:
        optimiser = getattr(optim, name)(parameters, lr=0.1, **{way: True}, **OPTIONS.get(name, {}))
        scaler = torch.amp.GradScaler(DEVICE)
        for _ in range(3):
            optimiser.zero_grad(set_to_none=False)
            scaler.scale(sum(x.sin().sum() for x in parameters)).backward()
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_(parameters, 0.5)
            scaler.step(optimiser)
            scaler.update()
    torch.testing.assert_close(*map(plain, sides))


def test_autograd_follows_and_sees_edits():
    x = random_rows([3, 0, 2], 4, requires_grad=True)
    (y,) = torch._foreach_mul([x], [x.detach()])
    torch._foreach_add_([y], [x], alpha=2)
    testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x + 2)
    loss = x.square().sum()
    with torch.no_grad():
        torch._foreach_zero_([x])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_errors():
    x = random_rows([3, 2], 4)
    with pytest.raises(ValueError, match="_foreach_add_: row 0 has length 3 on the left and 2"):
        torch._foreach_add_([x], [random_rows([2, 3], 4)])
    with pytest.raises(ValueError, match="one length"):
        torch._foreach_add([x], [x, x])
