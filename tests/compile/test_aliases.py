"""Edits between tensors that share memory across the edges of a compiled graph, against eager code."""

import contextlib
import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import jagged
from jagged import JaggedTensor, testing
from tests.oracle import COMPILER, randn, random_rows, tensor

LENGTHS = [3, 2, 5]
VIEWS = {
    "features": lambda x: x[..., 1:],
    "piece": lambda x: x.split(2, 2)[1].mT,
    "by shape": lambda x: x.view(x.size()),
    "transposed": lambda x: x.mT,
    "detached": torch.detach,
    "values": lambda x: x.values(),
    "flattened": lambda x: x.view(-1, 4),
    "row": lambda x: x[1],
    "slice": lambda x: x[:, 1:],
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
pytestmark = pytest.mark.filterwarnings("error:a graph runs uncompiled")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_as_eager(program, requires_grad=False, fullgraph=True, backend="aot_eager"):
    """`program(prepare, x)` gives tensors, where `prepare` compiles a function or leaves it alone."""
    ways = lambda function: torch.compile(function, backend=backend, fullgraph=fullgraph), lambda function: function
    x = random_rows(LENGTHS, 4)
    results = [program(prepare, copy.deepcopy(x).requires_grad_(requires_grad)) for prepare in ways]
    for found, expected in zip(*results, strict=True):
        testing.assert_close(found, expected)


@each_view
@pytest.mark.parametrize("order", [1, -1], ids=["base edited", "view edited"])
def test_an_edit_of_one_input_shows_in_another(view, order):
    def edit_and_read(edited, other):
        edited.mul_(2)
        return (other + 1).sum()

    def program(prepare, x):
        return prepare(edit_and_read)(*(x, view(x))[::order]), x

    if view is VIEWS["slice"] and order == -1:  # which breaks the graph
        return assert_as_eager(program, fullgraph=False)
    with pytest.warns(UserWarning, match="runs uncompiled, as it edits memory"):
        assert_as_eager(program)


@pytest.mark.parametrize("part", [lambda x: x.values(), lambda x: x.offsets()], ids=["values", "offsets"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_edit_within_one_input_shows_in_another(part, requires_grad):
    def edit_and_read(x, other):
        with torch.no_grad():
            part(x)[1:2].sub_(1)
            return other + 1

    def program(prepare, x):
        hidden = x * 2
        return [prepare(edit_and_read)(hidden, part(hidden).detach()[1:])]

    with pytest.warns(UserWarning, match="runs uncompiled"):
        assert_as_eager(program, requires_grad)


@each_view
@pytest.mark.parametrize("order", [1, -1], ids=["base first", "view first"])
def test_inputs_with_history_that_share_memory_are_compiled(view, order):
    def program(prepare, x):
        hidden = x * 2
        total = prepare(lambda first, second: first.sin().sum() + second.cos().sum())(*(hidden, view(hidden))[::order])
        return total, *torch.autograd.grad(total, x)

    assert_as_eager(program, requires_grad=True)


@each_view
def test_inputs_that_share_memory_are_compiled_if_it_is_not_edited(view):
    def read(x, other, counts, sums):
        counts.add_(1)
        return sums.add_(x).sum() + other.sum()

    counter = CompileCounterWithBackend("aot_eager")
    assert_as_eager(lambda prepare, x: [prepare(read)(x, view(x), tensor([0]), x * 2)], backend=counter)
    assert counter.frame_count == 1


@each_view
@pytest.mark.parametrize(
    "base", [lambda x: x, lambda x: x.mul_(3), lambda x: x * 2], ids=["input", "edited input", "output"]
)
def test_edits_pass_between_a_returned_view_and_its_base(view, base):
    def views(x):
        whole = base(x)
        return whole, (part := view(whole)), part.sum()

    def program(prepare, x):
        whole, part, total = prepare(views)(x)
        part.add_(1)
        whole.mul_(2)
        return x, whole, part, total

    assert_as_eager(program)


def test_views_of_a_base_that_is_not_returned_share_it():
    def views(x):
        hidden = (x * 2)[:, 1:]
        return hidden[..., :3], hidden[..., 1:], hidden.values()

    def program(prepare, x):
        left, right, values = prepare(views)(x)
        left.add_(1)
        return right, values

    assert_as_eager(program, backend=COMPILER)


@pytest.mark.parametrize("name", ["features", "by shape", "slice"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_edit_of_a_returned_view_enters_the_history_of_its_base(name, requires_grad):
    view, scale = VIEWS[name], randn(1, requires_grad=True)

    def views(given):
        hidden = given * 2
        return view(given), hidden, view(hidden)

    def program(prepare, x):
        given = x * 2
        of_given, hidden, of_hidden = prepare(views)(given)
        of_given.mul_(scale), of_hidden.mul_(scale)
        return torch.autograd.grad((given + hidden).sin().sum(), [scale, x][: 1 + requires_grad])

    assert_as_eager(program, requires_grad)


@pytest.mark.parametrize(
    "construct",
    [lambda v, x: JaggedTensor(v, x.offsets(), x.size(1)), lambda v, x: jagged.from_lengths(v, x.lengths(), x.size(1))],
)
def test_a_tensor_built_on_an_edited_input_shares_it(construct):
    def program(prepare, x):
        values = x.values().clone()
        built = prepare(lambda values, x: construct(values.mul_(3), x))(values, x)
        built.add_(1)
        return values, built

    assert_as_eager(program)


@pytest.mark.parametrize("base", [lambda x: x, lambda x: x * 2], ids=["input", "output"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_edit_of_a_returned_column_is_reported(base, requires_grad):
    def first(x):
        whole = base(x)
        return whole[:, 0], whole.mT

    x = random_rows(LENGTHS, 4, requires_grad=requires_grad) * 2
    column, whole = torch.compile(first, fullgraph=True, backend=COMPILER)(x)
    testing.assert_close(column, whole.mT[:, 0])
    column.zero_()
    with pytest.raises(RuntimeError, match="did not reach this JaggedTensor"):
        whole.sum()


@pytest.mark.parametrize("dense", [lambda x: x[:, 0], lambda x: x.sum(1), lambda x: x.to_dense()])
@pytest.mark.parametrize(
    "views", [lambda d: (d, d[1:]), lambda d: (d[:2], d[1:]), lambda d: (d, d.contiguous()), lambda d: d.split(2, -1)]
)
def test_dense_outputs_may_share_memory(dense, views):
    def program(prepare, x):
        left, right = prepare(lambda x: views(dense(x)))(x)
        return left, right, *torch.autograd.grad(left.sin().sum() + right.cos().sum(), x)

    assert_as_eager(program, requires_grad=True)


def test_an_edit_of_a_returned_view_of_a_column_is_reported():
    x = random_rows(LENGTHS, 4, requires_grad=True) * 2
    views = torch.compile(lambda x: ((column := x[:, 0])[:2], column[1:]), fullgraph=True, backend="aot_eager")
    views(x)[1].zero_()
    with pytest.raises(RuntimeError, match="did not reach this JaggedTensor"):
        x.sum()


@pytest.mark.parametrize("base", [lambda x: x, lambda x: x * 2], ids=["leaf", "with history"])
@pytest.mark.parametrize("detach", [torch.detach, lambda x: x.data, lambda x: x.values().detach(), None])
def test_an_input_that_needs_a_gradient_takes_edits_that_autograd_does_not_see(base, detach):
    def clip_and_read(x):
        with torch.set_grad_enabled(detach is not None):
            (detach(x) if detach else x).clamp_(-1, 1)
        return x.sin()

    def program(prepare, x):
        return x, *torch.autograd.grad(prepare(clip_and_read)(base(x)).sum(), x)

    with pytest.warns(UserWarning, match="edit it under no_grad") if detach else contextlib.nullcontext():
        assert_as_eager(program, requires_grad=True)


def test_a_returned_view_keeps_its_grad_mode():
    def views(x):
        with torch.no_grad():
            values = x.values()
        return values, x.mT

    values, view = torch.compile(views, fullgraph=True, backend="aot_eager")(
        random_rows(LENGTHS, 4, requires_grad=True)
    )
    assert (values.grad_fn, view.grad_fn is not None, torch.is_grad_enabled()) == (None, True, True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def test_a_view_with_a_derivative_of_its_own_keeps_it():
    def program(prepare, x):
        return torch.autograd.grad(prepare(lambda x: Reversed.apply(x))(x).sin().sum(), x)

    with pytest.warns(UserWarning, match="runs uncompiled"):
        assert_as_eager(program, requires_grad=True)


@torch.compiler.allow_in_graph
def _edit_and_view(x):
    return x.add_(1).mT


def _view_and_reshape(x):
    values = x.values() * 2
    built = x.with_values(values)
    return built, values.unsqueeze_(0)


def _edit_the_slice(x):
    return x[:, 1:].add_(1)


def _row_and_advance(x, row):
    picked = x[row]
    row += 1
    return picked


@pytest.mark.parametrize(
    "program",
    [
        lambda prepare, x: [prepare(lambda x: _edit_and_view(x))(x), x],
        lambda prepare, x: prepare(_view_and_reshape)(x),
        lambda prepare, x: [prepare(_row_and_advance)(x, torch.tensor(1))],
        lambda prepare, x: [prepare(_edit_the_slice)(x), x],
    ],
    ids=["opaque function", "reshaped base", "edited index", "edited slice"],
)
def test_a_view_that_cannot_be_taken_again_is_taken_once(program):
    with pytest.warns(UserWarning, match="runs uncompiled"):
        assert_as_eager(program)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.view(-1, 4)], ids=["jagged", "flattened"])
@pytest.mark.parametrize("features", [slice(None), slice(1, None)], ids=["whole", "with gaps"])
def test_an_edit_of_an_input_enters_its_history(form, features):
    def program(prepare, x):
        hidden = form(x) * 2
        return torch.autograd.grad(
            prepare(lambda part: part.mul_(3).sum())(hidden[..., features]) + hidden.sin().sum(), x
        )

    assert_as_eager(program, requires_grad=True, fullgraph=False)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="use the out-of-place operator"):
        assert_as_eager(program, requires_grad=True)


def test_an_input_that_is_returned_as_it_is_takes_edits():
    def program(prepare, x):
        hidden = x * 2
        same, _ = prepare(lambda hidden: (hidden.contiguous(), hidden * 2))(hidden)
        same.mul_(3)
        return torch.autograd.grad(hidden.sin().sum(), x)

    assert_as_eager(program, requires_grad=True)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("call", [lambda x: x.sum(1), lambda x: x.amax(1, keepdim=True), lambda x: x.cumsum(1)])
def test_equal_calls_give_independent_outputs(call, requires_grad):
    def program(prepare, x):
        first, second = prepare(lambda x: (call(x), call(x)))(x)
        grads = torch.autograd.grad(first.sum() + 2 * second.sum(), x) if requires_grad else ()
        first.detach().zero_()
        return first, second, *grads

    assert_as_eager(program, requires_grad)


def test_a_graph_that_edits_an_input_refuses_aliases_that_it_was_not_compiled_for():
    edit_and_read = torch.compile(lambda x, other: x.mul_(2) + other, backend="aot_eager")
    x = random_rows(LENGTHS, 4)
    edit_and_read(x, x.clone())
    with pytest.raises(RuntimeError, match="compiled for independent inputs"):
        edit_and_read(x, x.detach())


def test_a_column_shows_an_edit_that_a_graph_makes():
    def inside(x):
        column = x[:, 0]
        x.mul_(2)
        return column + 1

    def program(prepare, x):
        outside = x[:, -1]
        return prepare(inside)(x), outside

    assert_as_eager(program)
