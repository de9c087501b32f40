"""Gradients that pass a wrapper by must look the same to whoever asks for them. The oracle is a dense batch."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook

import jagged
from tests.oracle import randn
from tests.rules.cases import TABLE
from tests.rules.cases._check import check
from tests.rules.cases._operands import Operands
from tests.tensor.programs.prelude import Squared

RESULTS = {
    "result": lambda x: x.sin(),
    "view": lambda x: x.sin().view(2, 3, 2, 2),
    "transpose": lambda x: x.sin().view(2, 3, 2, 2).transpose(1, 2),
    "piece": lambda x: x.sin().chunk(2, 2)[1],
    "index": lambda x: x.sin()[None, ..., 1:3],
    "expansion": lambda x: x.sin().unsqueeze(2).expand(-1, -1, 2, -1),
    "copy": lambda x: x.sin().clone(),
    "along features": lambda x: x.cumsum(2),
}
results = pytest.mark.parametrize("make", RESULTS.values(), ids=RESULTS)
moments = pytest.mark.parametrize("late", [False, True], ids=["before its use", "after its use"])


class Triple(torch.autograd.Function):
    """Takes the wrapper itself, and so never the shortcut."""

    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def dense(x):
    return x.to_dense() if isinstance(x, jagged.JaggedTensor) else x


def assert_as_dense(program):
    """`program` takes `[2, 3, 4]` and returns tensors. Their values, and the input's gradient, must agree."""
    values, found = randn(6, 4), []
    for build in (lambda v: jagged.from_lengths(v, [3, 3]), lambda v: v.view(2, 3, 4)):
        leaf = values.clone().requires_grad_()
        found.append([[dense(result) for result in program(build(leaf))], leaf.grad])
    torch.testing.assert_close(*found)


def use(h, late=False, watch=lambda h: None):
    """A loss that reaches `h` both ways."""
    if not late:
        watch(h)
    loss = h.exp().sum() + Triple.apply(h).square().sum()
    if late:
        watch(h)
    return loss


def python_nodes(node):
    names = [] if node is None or not isinstance(node, torch.autograd.function.BackwardCFunction) else [node.name()]
    return names + [name for child, _ in (node.next_functions if node else ()) for name in python_nodes(child)]


def test_a_chain_of_operators_has_no_crossings():
    weight = randn(4, 4, requires_grad=True)
    h = F.layer_norm(F.linear(jagged.from_lengths(randn(6, 4), [5, 1]), weight), (4,))
    h = h.split(2, 2)[0].view(2, 5, 2, 1).transpose(1, 2).permute(0, 2, 1, 3).reshape(2, 5, 2)
    assert python_nodes((h * 2).sum().grad_fn) == []
    assert python_nodes(Triple.apply(h).sum().grad_fn) == ["_UnwrapBackward", "TripleBackward", "_ViewBackward"]


def test_nor_have_the_usual_blocks_of_a_language_model():
    x = jagged.from_lengths(randn(6, 4, requires_grad=True), [5, 1]) + 1
    h = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).to(x.device, x.dtype)(x)
    h = (h.float() * h.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype).unflatten(2, (2, 2))
    h = torch.cat([-h[..., 1:], h[..., :1]], -1).flatten(2).softmax(1)
    assert {*python_nodes(h.sum().grad_fn)} == {"_AttentionBackward", "_CatBackward", "_SoftmaxBackward"}


@results
@moments
def test_a_hook_gets_the_whole_gradient_once_and_may_change_it(make, late):
    def program(x):
        seen = []

        def watch(h):
            h.register_hook(lambda grad: seen.append(grad) or grad.tanh())
            h.register_hook(lambda grad: grad * 0).remove()

        use(make(x), late, watch).backward()
        return seen

    assert_as_dense(program)


@results
@moments
def test_a_retained_gradient(make, late):
    def program(x):
        h = make(x)
        loss = use(h, late, lambda h: (h.retain_grad(), h.retain_grad(), h.register_hook(torch.tanh)))
        loss.backward(retain_graph=True)
        loss.backward()
        assert h.retains_grad
        return [h.grad]

    assert_as_dense(program)


@results
def test_as_an_input_of_a_backward_pass(make):
    def program(x):
        h = make(x)
        loss = use(h)
        (first,) = torch.autograd.grad(loss, h, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), h, retain_graph=True)
        loss.backward(inputs=[h])
        return first, second, h.grad

    assert_as_dense(program)


@results
@moments
def test_tools_that_work_on_nodes(make, late):
    def program(x):
        seen, edges = [], []

        def watch(h):
            register_multi_grad_hook([h], seen.extend)
            edges.append(get_gradient_edge(h))

        loss = use(make(x), late, watch)
        loss.backward(retain_graph=True)
        return seen[0], torch.autograd.grad(loss, edges)[0].square().sum()

    assert_as_dense(program)


VIEWS = {
    "heads": lambda x: x.view(2, 3, 2, 2).transpose(1, 2),
    "index": lambda x: x[:, None, :, 1::2],
    "column": lambda x: x.unsqueeze(0).permute(3, 2, 0, 1)[2],
    "regrouped": lambda x: x.unflatten(2, (2, 2)).permute(2, 3, 0, 1).flatten(0, 1),
}
views = pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)


@views
@pytest.mark.parametrize("edited", ["base", "view"])
def test_a_view_without_history_gains_that_of_an_edit(take, edited):
    def program(x):
        base = x.detach() + 1
        view = take(base)
        base.mul_(x) if edited == "base" else view.mul_(take(x))
        (use(base) + use(view.cos())).backward()
        return base, view

    assert_as_dense(program)


@views
@pytest.mark.parametrize("edited", ["base", "view"])
@pytest.mark.parametrize("recorded", [True, False])
def test_edits_pass_through_views(take, edited, recorded):
    def program(x):
        base = x + 1
        view = take(base)
        before = (view + 1).square().sum()
        with torch.set_grad_enabled(recorded):
            (base if edited == "base" else view).mul_(3)
        (before + use(base) + use(view.cos())).backward()
        return base, view

    assert_as_dense(program)


def test_a_piece_without_history_refuses_an_edit_with_some():
    piece = jagged.from_lengths(randn(6, 4), [5, 1]).chunk(2, 2)[0]
    with pytest.raises(RuntimeError, match="inplace"):
        piece.mul_(randn(2, requires_grad=True))


def test_a_view_of_a_piece_refuses_edits():
    piece = (jagged.from_lengths(randn(6, 4, requires_grad=True), [5, 1]) + 1).chunk(2, 2)[0]
    with pytest.raises(RuntimeError, match="inplace"):
        piece.transpose(1, 2).mul_(2)


def test_a_view_of_borrowed_values_notices_their_edit():
    values = randn(6, 4, requires_grad=True) + 1
    view = jagged.from_lengths(values, [5, 1]).transpose(1, 2)
    values.mul_(2)
    with pytest.raises(RuntimeError, match="modified inplace"):
        view.sum()


def test_pieces_of_an_inference_tensor():
    with torch.inference_mode():
        x = jagged.from_lengths(randn(6, 4), [5, 1])
        assert torch.equal(x.chunk(2, 2)[1].values(), x.values()[:, 2:])


def test_a_new_history_closes_the_shortcut():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                return x * 2

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def program(x):
        cut, replaced = x.sin().detach_().requires_grad_(), x.cos()
        replaced.data = torch.ones_like(replaced)
        (use(Reverse.apply(x)) + use(cut) + use(replaced)).backward()
        return [cut.grad]

    assert_as_dense(program)


@results
def test_a_shortcut_that_the_backward_pass_takes(make):
    def program(x):
        h = make(x)
        (grad,) = torch.autograd.grad(Squared.apply(h).sum(), h, create_graph=True)
        grad.square().sum().backward()
        return [grad]

    assert_as_dense(program)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_gradient_that_is_retained_late_follows_an_edit(recorded):
    def program(x):
        h = x + 1
        loss = (h + 1).square().sum() + Triple.apply(h).sum()
        h.retain_grad()
        torch.autograd.grad(loss, h, retain_graph=True)
        with torch.set_grad_enabled(recorded):
            h.mul_(2)
        h.register_hook(torch.tanh)
        (loss + use(h)).backward()
        return [h.grad]

    assert_as_dense(program)


def test_watching_too_late_for_an_edited_view_says_so():
    values = randn(6, 4, requires_grad=True)
    x = jagged.from_lengths(values, [5, 1])
    x.sum()
    values.detach().mul_(2)
    with pytest.raises(RuntimeError, match="call retain_grad before the tensor is used"):
        x.retain_grad()


def test_values_without_history_offer_no_shortcut():
    with torch.autograd.forward_ad.dual_level():
        x = jagged.from_lengths(randn(6, 4), [5, 1])
    assert x._shortcut is None


def test_detaching_in_place_lets_go_of_the_history():
    h = jagged.from_lengths(randn(6, 4, requires_grad=True), [5, 1]).sin()
    node = weakref.ref(h._shortcut.node)
    assert torch.equal(copy.deepcopy(h.detach_()), h) and node() is None


def test_values_are_freed_without_the_collector():
    gc.disable()
    try:
        h = (jagged.from_lengths(randn(6, 4, requires_grad=True), [5, 1]) + 1).transpose(1, 2)
        loss, values = h.sum(), weakref.ref(h._shortcut.values)
        h.retain_grad()
        del h
        assert values() is None and loss.requires_grad
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "case", [case for case in TABLE if case.family in ("views", "in_place", "copies", "features")], ids=str
)
def test_operands_that_have_a_shortcut(case, monkeypatch):
    as_jagged = Operands.as_jagged
    monkeypatch.setattr(
        Operands, "as_jagged", lambda self: as_jagged(self, lambda *rows: jagged.from_lengths(*rows) * 1)
    )
    for lengths in ([3, 0, 5, 2], [1], [0, 0]):
        check(case, lengths)
