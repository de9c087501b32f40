"""Compare a function of JaggedTensors with itself on each row alone, for calls that the table of cases cannot spell."""

import torch
from torch.utils._pytree import tree_leaves

from jagged import JaggedTensor
from tests.oracle import DEVICE, gradients


def axes_of(x):
    """The batch axis and the ragged ones, or None for a dense tensor."""
    return x._layout.axes if isinstance(x, JaggedTensor) else None


def rows_of(x, dense_batch_dim=0):
    """Each row as a dense batch of one."""
    dim = (axes_of(x) or [dense_batch_dim])[0]
    return [row.unsqueeze(dim) for row in x.unbind(dim)]


def assert_same_rows(results, fn, operands, leaves=(), dense_batch_dim=0):
    """Every operand has a batch axis. The gradients of the `leaves` are compared too."""
    found = [row for result in tree_leaves(results) for row in rows_of(result, dense_batch_dim)]
    alone = [tree_leaves(fn(*rows)) for rows in zip(*map(rows_of, operands), strict=True)]
    expected = [row for column in zip(*alone, strict=True) for row in column]
    torch.testing.assert_close(found, expected)
    if leaves:
        weights = [torch.randn(row.shape, device=DEVICE) for row in expected]
        torch.testing.assert_close(list(gradients(found, weights, leaves)), list(gradients(expected, weights, leaves)))
    return results


def assert_row_by_row(fn, *operands):
    return assert_same_rows(fn(*operands), fn, operands, [x for x in operands if x.requires_grad])


def operator_count(fn):
    """How many operators a call runs, not counting those inside a kernel's reference, which works by groups of rows."""

    def is_counted(event):
        parent = event.cpu_parent
        return parent is None or (not parent.name.startswith("jagged::") and is_counted(parent))

    with torch.autograd.profiler.profile() as profile:
        fn()
    return sum(map(is_counted, profile.function_events))
