"""A call is planned once for each form of its operands, and a plan serves no other form."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from jagged import JaggedTensor, testing
from jagged._tensor import plans
from tests.oracle import randn, random_rows

CALLS = {
    "scale": lambda x: x * 2,
    "add": lambda x: x + x,
    "bias": lambda x: x + torch.ones(x.size(-1), device=x.device),
    "transpose": lambda x: x.transpose(1, -1),
    "softmax": lambda x: x.softmax(1),
    "sum": lambda x: x.sum(dim=-1),
    "cat": lambda x: torch.cat([x, x], -1),
    "view": lambda x: x.view(x.size(0), x.size(1), *x.shape[2:], 1),
}


@pytest.fixture
def planned(monkeypatch):
    calls, plan = [], plans._plan
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(plans, "_plan", lambda func, *rest: calls.append(func) or plan(func, *rest))
    return calls


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_other_sizes_reuse_the_plan(planned, call):
    call(random_rows([3, 1], 4))
    assert planned
    planned.clear()
    call(random_rows([2, 0, 7], 5))
    assert not planned


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_plan_serves_only_its_form(planned, call):
    forms = [
        lambda x: x,
        lambda x: x.mT,
        lambda x: x[..., 0],
        lambda x: x.unflatten(2, (2, 2)),
        lambda x: x @ x.mT,
        lambda x: (x @ x.mT).mT,
    ]
    x = random_rows([3, 1, 4], 4)
    for form in forms:
        found = call(form(x))
        testing.assert_close(list(found.unbind()), [call(form(row[None]))[0] for row in x.unbind()])


def test_the_rank_of_a_dense_operand_is_part_of_the_form(planned):
    x = random_rows([3, 1], 4)
    for dense in (randn(4), randn(2, 1, 4), randn(1, 3, 4), randn()):
        rows = dense.expand(2, 3, 4)
        testing.assert_close(
            list((x * dense).unbind()), [a * b[: len(a)] for a, b in zip(x.unbind(), rows, strict=True)]
        )


def test_so_is_the_rank_of_a_subclass(planned):
    class Quiet(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

    x = random_rows([3, 1], 4)
    for dense in (randn(4), randn(1, 4, 4)):
        testing.assert_close(torch.maximum(x, dense.as_subclass(Quiet)), torch.maximum(x, dense))


def test_rows_are_checked_on_every_call(planned):
    x = random_rows([3, 1], 4)
    assert (x + JaggedTensor(x.values(), x.offsets(), 5)).shape == (2, 5, 4)
    with pytest.raises(ValueError, match="row 0 has length 3 on the left and 1"):
        x + random_rows([1, 3], 4)


def test_the_type_of_an_integer_is_part_of_the_form(planned):
    x = random_rows([3, 1], 4)
    for one, pad in itertools.product(
        [1, np.int64(1), torch.tensor(1)], [lambda n: (0, 0, n, 0), lambda n: [0, 0, 0, n]]
    ):
        assert type(F.pad(x, pad(one)).max_len) is int
