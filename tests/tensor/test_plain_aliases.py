"""History that an edit gives to a JaggedTensor or to a plain alias reaches the other, or the program raises."""

import pytest
import torch

import jagged
from tests.oracle import randn, random_rows

LENGTHS = [2, 1]
ALIASES = {
    "row": lambda x: x[0],
    "values": lambda x: x.values(),
    "flattened": lambda x: x.view(-1, 2),
    "view of a view": lambda x: x.mT[0][1:],
    "rows again": lambda x: x.with_values(x.values()),
}
each_alias = pytest.mark.parametrize("take", ALIASES.values(), ids=ALIASES)


@each_alias
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[..., :1], lambda x: x[:, 1:]])
def test_first_history_is_refused_while_an_alias_is_alive(take, part):
    x, w = random_rows(LENGTHS, 2) + 0, randn(1, requires_grad=True)
    alias, before = take(x), x.clone()
    with pytest.raises(RuntimeError, match="take that afterwards"):
        part(x).mul_(w)
    assert torch.equal(x, before)
    del alias
    part(x).mul_(w)
    torch.testing.assert_close(torch.autograd.grad(x.sum(), w)[0][0], part(before).sum())


@each_alias
def test_first_history_is_refused_under_an_alias_of_another_tensor_on_the_same_values(take):
    values, w = randn(3, 2), randn(1, requires_grad=True)
    x, alias = jagged.from_lengths(values, LENGTHS), take(jagged.from_lengths(values, LENGTHS))
    with pytest.raises(RuntimeError, match="take that afterwards"):
        x.mul_(w)
    del alias
    x.mul_(w)
    assert values.requires_grad


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x + 0])
def test_an_alias_of_a_detached_tensor_is_no_obstacle(make):
    x, w = make(random_rows(LENGTHS, 2)), randn(1, requires_grad=True)
    row, before = x.detach()[0], x[0].clone()
    x.mul_(w)
    assert torch.equal(row, before * w) and not row.requires_grad


@pytest.mark.parametrize("take", [*ALIASES.values(), lambda x: x.chunk(2, -1)[0], lambda x: x[:1]])
def test_an_alias_taken_without_gradients_refuses_an_edit_with_them(take):
    hidden = random_rows(LENGTHS, 2, requires_grad=True) * 1
    with torch.no_grad():
        alias = take(hidden)
    with pytest.raises(RuntimeError, match=r"in-?place"):
        alias.mul_(2)


@pytest.mark.parametrize("last", [lambda x: x, lambda x: x[:, 1:]])
@pytest.mark.parametrize(
    ("first", "then"),
    [
        (lambda x: x.chunk(2, -1)[0], lambda x, part: part[..., :1]),
        (lambda x: x.with_values(x.values()), lambda x, rows: rows.unsqueeze(-1)),
        (lambda x: x.view(-1, 2), lambda x, flat: x.with_values(flat)),
        (lambda x: x.values(), lambda x, values: x.with_values(values)),
        (lambda x: x.view(-1, 2), lambda x, flat: flat.T),
        (lambda x: x.view(-1, 2), lambda x, flat: flat[1:]),
        (lambda x: x.view(-1, 2), lambda x, flat: flat.view(2, 2, 2)),
        (lambda x: x.view(-1, 2).view(2, 2, 2), lambda x, rows: rows.mT),
        (lambda x: x.values(), lambda x, values: x.with_values(values).values()),
        (lambda x: x.clone().mul_(2).values(), lambda x, values: values[1:]),
    ],
)
def test_so_does_one_that_was_taken_of_an_alias_with_history(first, then, last):
    hidden = random_rows(LENGTHS, 2, requires_grad=True) * 1
    alias = first(hidden)
    with torch.no_grad():
        alias = then(hidden, alias)
    with pytest.raises(RuntimeError, match=r"in-?place"):
        last(alias).mul_(2)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[..., :1], lambda x: x[:, 1:]])
def test_values_that_gained_history_see_the_whole_gradient(part):
    values, w = randn(3, 2), randn(1, requires_grad=True)
    x = jagged.from_lengths(values, LENGTHS)
    part(x).mul_(w)
    (grad,) = torch.autograd.grad((x * 2).sum() + (values * 3).sum(), values)
    assert grad.eq(5).all()


def test_an_edit_that_a_column_of_a_part_could_not_show_changes_nothing():
    hidden = random_rows(LENGTHS, 2, requires_grad=True) * 1
    part, before = hidden.chunk(2, -1)[0], hidden.clone()
    column = part[:, 0]
    with pytest.raises(NotImplementedError, match="while a plain copy"):
        hidden.mul_(2)
    assert torch.equal(hidden, before) and torch.equal(column, before[:, 0, :1])


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[..., :1], lambda x: x[:, 1:]])
def test_the_values_that_a_tensor_was_built_on_gain_its_history(part):
    buffer, w = torch.ones_like(randn(4, 2)), randn(1, requires_grad=True)
    x = jagged.from_lengths(buffer[:3], LENGTHS)
    count = part(x).sum()
    part(x).mul_(w)
    part(x).exp_()
    for total in (buffer.sum(), x.sum()):
        torch.testing.assert_close(torch.autograd.grad(total, w, retain_graph=True)[0], count * w.exp())


@pytest.mark.parametrize("use", [lambda x: x.sum(), lambda x: x.mT.clone(), lambda x: x.values(), lambda x: x.neg_()])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[..., :1], lambda x: x[:, 1:]])
def test_a_tensor_whose_values_have_gained_history_raises(use, part):
    buffer = torch.zeros_like(randn(3, 2))
    x = part(jagged.from_lengths(buffer, LENGTHS))
    buffer[1:] = randn(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="build it after the edit"):
        use(x)
    assert jagged.from_lengths(buffer, LENGTHS).requires_grad
