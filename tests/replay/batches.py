"""Streams of batches, and the judge of `graphed`: the function itself."""

import torch
from torch import nn

import jagged
from jagged import JaggedTensor
from jagged._base.torch_private import tree_leaves
from tests.oracle import DEVICE

WIDTH = 8
STREAM = [5, 3, 9, 4, 2], [7, 2, 11, 3, 6, 4, 5], [12, 10, 9], [13, 14, 15, 12, 11, 9]


def floats(lengths, width=WIDTH):
    return jagged.from_lengths(torch.randn(sum(lengths), width, device=DEVICE), lengths)


def ids(lengths, high=20, low=0):
    return jagged.from_lengths(torch.randint(low, high, (sum(lengths),), device=DEVICE), lengths)


def plain(result):
    return [x.values() if isinstance(x, JaggedTensor) else x for x in tree_leaves(result)]


def with_grads(result, leaves):
    """The results, their lengths, and the gradients of an uneven sum of them."""
    tracked = [x for x in plain(result) if torch.is_tensor(x) and x.requires_grad]
    loss = sum((x * torch.arange(x.numel(), device=x.device).cos().view(x.shape)).sum() for x in tracked)
    grads = torch.autograd.grad(loss, leaves, allow_unused=True) if tracked else ()
    shapes = [(x.lengths(), x.max_len) for x in tree_leaves(result) if isinstance(x, JaggedTensor)]
    return plain(result), shapes, grads


def assert_replays(fn, make, leaves=(), stream=STREAM, prepare=lambda fn: fn):
    """`make` gives a tuple or a dict of arguments for some lengths. Returns what holds the graphs."""
    fast = jagged.graphed(prepare(fn))
    leaves = [x for x in (fn.parameters() if isinstance(fn, torch.nn.Module) else leaves) if x.requires_grad]
    for lengths in stream:
        given = make(lengths)
        args, kwargs = ((), given) if isinstance(given, dict) else (given, {})
        own = [*leaves, *(x for x in tree_leaves(given) if torch.is_tensor(x) and x.requires_grad)]
        found, expected = (with_grads(each(*args, **kwargs), own) for each in (fast, fn))
        torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4, equal_nan=True)
    assert fast.replayer.graphs
    return fast.replayer


def programs(replayer):
    return len({graph.program for graph in replayer.graphs})


def mlp(*more):
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), *more, nn.Linear(16, WIDTH)).to(DEVICE)


def assert_same(fast, model, *args, **kwargs):
    leaves = [x for x in model.parameters() if x.requires_grad]
    torch.testing.assert_close(
        *(with_grads(each(*args, **kwargs), leaves) for each in (fast, model)), rtol=1e-4, atol=1e-4
    )
