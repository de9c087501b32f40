"""Under a `torch.func` transform a call is right, or it raises an error that names the transform and a way out."""

import pytest
import torch
import torch.nn.functional as F
from torch import func

import jagged
from tests.oracle import randn, random_rows

LENGTHS = [4, 2]
REFUSAL = r"inside a torch\.func transform"
TRANSFORMS = {
    "grad": lambda f, w: func.grad(f)(w),
    "vjp": lambda f, w: func.vjp(f, w)[1](w.new_ones(()))[0],
    "jacrev": lambda f, w: func.jacrev(f)(w),
    "jacfwd": lambda f, w: func.jacfwd(f)(w),
    "jvp": lambda f, w: func.jvp(f, (w,), (w,))[1],
    "vmap": lambda f, w: func.vmap(f)(torch.stack([w, 2 * w])),
    "functionalize": lambda f, w: func.functionalize(f)(w),
}
USES = {
    "pointwise": lambda x, w: x * w,
    "linear": lambda x, w: F.linear(x, w[None]),
    "fused": lambda x, w: x * w.expand(2, 1, 3),
    "view": lambda x, w: x.mT.sum(2) * w,
    "edit": lambda x, w: x.clone().mul_(w),
    "constructor": lambda x, w: jagged.from_lengths(x.values() * w, LENGTHS),
    "with_values": lambda x, w: x.with_values(x.values() * w),
    "to_dense": lambda x, w: x.to_dense() * w,
    "two ragged axes": lambda x, w: (x @ x.mT) * w[0],
    "kernel": lambda x, w: jagged.functional.unpack_sequence([x.values() * w], x.offsets(), 2, 4)[0],
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


@each_transform
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_jagged_constant_is_refused(transform, use):
    x = random_rows(LENGTHS, 3)
    with pytest.raises(NotImplementedError, match=REFUSAL):
        transform(lambda w: use(x, w).sum(), randn(3))


@each_transform
def test_its_plain_parts_may_be_used(transform):
    x, w = random_rows(LENGTHS, 3), randn(3)
    values, first = x.values().clone(), x[0].clone()
    found = transform(lambda w: (x.values() * w).sin().sum() + (x[0] @ w).sum() * x.size(2), w)
    torch.testing.assert_close(found, transform(lambda w: (values * w).sin().sum() + (first @ w).sum() * 3, w))


@pytest.mark.parametrize("name", ["grad", "vjp", "jacrev", "jacfwd"])
@pytest.mark.parametrize("pairs", [False, True])
def test_a_derivative_with_respect_to_one_is_refused(name, pairs):
    x = random_rows(LENGTHS, 3)
    with pytest.raises(NotImplementedError, match=r"torch\.autograd\.grad"):
        TRANSFORMS[name](torch.mean, x @ x.mT if pairs else x)


def test_as_the_argument_of_vmap_or_functionalize_it_is_right_or_refused():
    x = random_rows(LENGTHS, 3)
    torch.testing.assert_close(func.vmap(torch.mean)(x), torch.stack([row.mean() for row in x.unbind()]))
    torch.testing.assert_close(func.functionalize(torch.mean)(x), x.values().mean())
    with pytest.raises(NotImplementedError, match=REFUSAL):
        func.vmap(lambda row: row.quantile(0.5, 0))(x)


def test_the_advice_gives_the_gradient_of_each_row():
    def f(row):
        return row.softmax(0).square().mean()

    x = random_rows(LENGTHS, 3)
    jagged.testing.assert_close(jagged.map_rows(func.vmap(func.grad(f)), x), list(map(func.grad(f), x.unbind())))
