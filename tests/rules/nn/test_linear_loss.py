"""`linear_cross_entropy` takes each value for a sample, as torch's does with the values of all rows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from jagged import JaggedTensor
from tests.oracle import gradients, randn, random_rows

pytestmark = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this release of torch lacks it")
CLASSES = 5


def operands(lengths, *features):
    x = random_rows(lengths, *features, 3, requires_grad=True)
    target = random_rows(lengths, *features, CLASSES).argmax(-1)
    return x, randn(CLASSES, 3, requires_grad=True), target


def assert_as_two_calls(loss, x, weight, target, /, **options):
    logits = F.linear(x.values(), weight).flatten(0, -2)
    expected = F.cross_entropy(logits, target.values().flatten(0, x.dim() - 3), **options)
    found = loss.values().flatten() if isinstance(loss, JaggedTensor) else loss
    torch.testing.assert_close(found, expected)
    upstream = [randn(*expected.shape)]
    torch.testing.assert_close(*(list(gradients([each], upstream, [x, weight])) for each in (found, expected)))


@pytest.mark.parametrize("features", [(), (2,)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize("lengths", [[3, 0, 6], [3, 3, 3]])
def test_a_class_for_each_value(lengths, is_chunked, reduction, features):
    x, weight, target = operands(lengths, *features)
    options = {"reduction": reduction, "ignore_index": 1, "weight": randn(CLASSES).exp()}
    chunks = nn.LinearCrossEntropyOptions(batch_chunk_size=2, allow_retain_graph=True) if is_chunked else None
    loss = F.linear_cross_entropy(x, weight, target, **options, options=chunks)
    assert loss.shape == (target.shape if reduction == "none" else ())
    assert_as_two_calls(loss, x, weight, target, **options)
    if not features:
        flat = F.linear_cross_entropy(x.view(-1, 3), weight, target.view(-1), **options, options=chunks)
        assert_as_two_calls(flat, x, weight, target, **options)


def test_probabilities_a_padded_target_and_the_module():
    x, weight, target = operands([2, 0, 4])
    soft = random_rows([2, 0, 4], CLASSES).softmax(-1)
    assert_as_two_calls(F.linear_cross_entropy(x, weight, soft), x, weight, soft)
    assert_as_two_calls(F.linear_cross_entropy(x, weight, target.to_dense()), x, weight, target)
    net = nn.LinearCrossEntropyLoss(3, CLASSES, device=x.device, dtype=x.dtype)
    assert_as_two_calls(net(x, target), x, net.linear.weight, target)


def test_operands_are_checked():
    x, weight, target = operands([2, 3])
    with pytest.raises(ValueError, match="row 0 has length"):
        F.linear_cross_entropy(x, weight, operands([3, 2])[2])
    with pytest.raises(ValueError, match=r"needs a weight \[C, D\]"):
        F.linear_cross_entropy(x, weight[:, None], target)
    with pytest.raises(NotImplementedError, match="with features last"):
        F.linear_cross_entropy(x.mT, weight, target)
