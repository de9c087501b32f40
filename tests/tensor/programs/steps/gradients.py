"""Steps that watch or take gradients."""

import contextlib

import torch

from tests.tensor.programs.model import carriers, gradient
from tests.tensor.programs.prelude import bend, numbers, weigh
from tests.tensor.programs.program import Skipped
from tests.tensor.programs.steps._common import require, step
from tests.tensor.programs.steps.operands import new_rows
from tests.tensor.programs.variable import Trait


def has_gradient(x):
    """Torch's own views lose their hooks and their place in the graph at an edit, each in its own way."""
    is_watchable = not x.traits & Trait.UNRECORDED and not (x.is_view and x.has_seen_edits)
    return is_watchable and x.real.requires_grad and all(carrier.requires_grad for carrier in carriers(x.model))


def has_defined_gradient(p, x):
    """How much of a second derivative passes an intermediate depends on what each formula happens to save."""
    return has_gradient(x) and not (p.has_second_order and (x.is_view or not x.memory.is_leaf))


@step(2)
def hook(p):
    require(not p.has_second_order)
    x, p.has_hooks = p.pick(has_gradient), True
    p.do(f"{x}.register_hook(bend)", lambda: [carrier.register_hook(bend) for carrier in carriers(x.model)])
    x.memory.has_hooked_view |= x.is_view


@step(2)
def retain_grad(p):
    x = p.pick(has_gradient)
    p.do(f"{x}.retain_grad()", lambda: [carrier.retain_grad() for carrier in carriers(x.model)])
    x.retains_grad = True


def forget_gradient(p, x):
    p.do(f"{x}.grad = None", lambda: [setattr(carrier, "grad", None) for carrier in carriers(x.model)])


def loss_of(p, x):
    seed = p.random.randrange(100)

    def model():
        if x.is_dense:
            return weigh(x.model, seed)
        if x.is_flat:
            return weigh(torch.cat(x.model.parts, 1)[0], seed)
        return sum(part.sum() for part in x.model.map(torch.mul, numbers(seed, *x.shape)).parts)

    loss = p.let(f"weigh({x}, {seed})", model)
    p.pool.remove(loss)
    return loss


def losses(p, share):
    """A loss for about this share of the live tensors that have history."""
    salt, terms = p.random.random(), []
    for x in [x for x in p.pool if x.real.requires_grad or x.model.requires_grad]:
        p.random.seed(f"{salt} {x.key}")
        if p.chance(share):
            with contextlib.suppress(Skipped):
                terms.append(loss_of(p, x))
    p.random.seed(salt)
    return terms


def total(p, terms):
    require(terms)
    zero = "torch.zeros((), requires_grad=True)"  # so that a history which was lost shows as a wrong gradient
    loss = p.let(" + ".join([*map(str, terms), zero]))
    p.pool.remove(loss)
    return loss


@step(2)
def query_gradient(p):
    require(not p.mode)
    x = p.pick(lambda x: has_defined_gradient(p, x))
    again = p.chance(0.4) and not p.has_hooks
    p.has_second_order |= again
    loss = total(p, losses(p, 0.5))
    options = {"retain_graph": True, "create_graph": again, "allow_unused": True}
    source = f"torch.autograd.grad({loss}, {x}, retain_graph=True, create_graph={again}, materialize_grads=True)[0]"
    p.let(f"{source}.clone()", lambda: gradient(x.model, torch.autograd.grad(loss.model, carriers(x.model), **options)))


@step(1)
def query_from_rows(p):
    """Start the backward pass at a JaggedTensor."""
    require(not p.mode)
    y = p.pick(lambda y: y.has_one_ragged_axis and has_gradient(y))
    x = p.pick(lambda x: has_defined_gradient(p, x))
    given = new_rows(p, y.model.lengths(), [y.shape[axis] for axis in y.features], y.axes)

    def model():
        found = torch.autograd.grad(y.model.parts, carriers(x.model), given.model.parts, True, allow_unused=True)
        return gradient(x.model, [None if grad is None else grad.detach() for grad in found])

    p.let(f"torch.autograd.grad({y}, {x}, {given}, True, materialize_grads=True)[0].detach().clone()", model)
    if y.retains_grad:
        forget_gradient(p, y)  # torch retains at a lone root even if it leads nowhere, and the model has several


def _backward(p, terms):
    loss, watched = total(p, terms), [x for x in p.variables.values() if x.retains_grad and has_defined_gradient(p, x)]
    try:
        p.do(f"{loss}.backward(retain_graph=True)", lambda: loss.model.backward(retain_graph=True))
    except Skipped:
        for x in watched:  # which may hold a part of that pass
            forget_gradient(p, x)
        raise
    for x in watched:
        p.check_gradient(x)


def backward(p):
    """If the whole loss is refused, try its terms, or one refusal would hide a wrong gradient beside it."""
    require(not p.mode)
    terms = losses(p, 0.8)
    try:
        _backward(p, terms)
    except Skipped:
        for term in terms:
            with contextlib.suppress(Skipped):
                _backward(p, [term])
        raise
