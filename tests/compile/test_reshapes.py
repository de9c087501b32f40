"""Merged heads, groups and patches as inputs, intermediates and outputs of a compiled function."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import jagged
from tests.oracle import gradients, randn, random_rows


def heads(x):
    B, T, _ = x.shape
    return x.view(B, T, 2, 2).transpose(1, 2).reshape(B * 2, T, 2)


def groups(x):
    return x.view(-1, 2, *x.shape[1:])


def patches(x):
    return x.view(x.size(0), -1, 2, 4)


def attend_time_first(q):
    q = q.transpose(0, 1).contiguous().view(-1, q.size(0) // 2, 4)
    q = q.view(-1, q.size(1) * 2, 2).transpose(0, 1)
    return F.scaled_dot_product_attention(q, q, q, is_causal=True)


# What makes the input, the function, and whether that is one graph.
CASES = {
    "heads": (heads, attend_time_first, True),
    "groups": (groups, lambda x: groups(x.flatten(0, 1).sin()).transpose(0, 1) * 2, True),
    "patches": (patches, lambda x: patches(x.sin().flatten(1, 2)) * 2, True),
    "scores": (heads, lambda q: torch.bmm(torch.bmm(q, q.mT), q), False),
    "one of each group": (groups, lambda x: x[:, 1] * 2, False),
}


@pytest.mark.parametrize(("prepare", "function", "fullgraph"), CASES.values(), ids=CASES)
def test_new_lengths_need_no_new_graph(prepare, function, fullgraph):
    torch._dynamo.reset()
    counter, counts = CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(function, backend=counter, fullgraph=fullgraph)
    for lengths in ([6, 2, 0, 10], [12, 14, 4, 2], [2, 8, 18, 6]):
        x = random_rows(lengths, 4, requires_grad=True)
        found, expected = compiled(prepare(x)), function(prepare(x))
        torch.testing.assert_close(found.to_dense(), expected.to_dense())
        weights = [randn(*expected.shape)]
        jagged.testing.assert_close(*(gradients([result], weights, [x])[0] for result in (found, expected)))
        counts.append(counter.frame_count)
    assert counts[2] == counts[0]
