"""Offsets that nobody checked may give wrong numbers, but no access outside a tensor.

The interpreter checks each access. `tests/kernels/memcheck` gives garbage to every kernel, also on a GPU.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, functional
from tests.oracle import DEVICE, kernels_under, tensor, tunings

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

garbage = st.integers(-5, 50) | st.sampled_from([-(2**31), 2**31 - 1, 2**32 + 3, 2**62, -(2**63)])


def garbage_of(size):
    return st.lists(garbage, min_size=size, max_size=size).map(tensor)


def ones(*shape):
    return torch.ones(shape, device=DEVICE, requires_grad=True)


def assert_finishes(result, leaves):
    grads = torch.autograd.grad(result, leaves, torch.ones_like(result))
    assert [grad.cpu().shape for grad in grads] == [leaf.shape for leaf in leaves]


@given(garbage_of(5), garbage_of(5), st.sampled_from([1, 3, 8]), st.sampled_from(["left", "right"]), tunings)
def test_tensor_operators(backend, offsets, others, width, side, tiles):
    values = ones(40, width)
    x, z = (JaggedTensor(values, bad, 20, check=False) for bad in (offsets, others))
    with kernels_under(tiles):
        assert_finishes(x.to_dense(padding_side=side), [values])
        assert_finishes(torch.cat([x, z], 1).values(), [values])
        for dense in (ones(4, 20, width), ones(4, 1, width), ones(20, width)):
            assert_finishes((x * dense).values(), [values, dense])


@settings(max_examples=settings.default.max_examples // 2)
@given(garbage_of(5), st.sampled_from([1, 3, 8]), tunings)
def test_operators_along_rows(backend, offsets, width, tiles):
    values = ones(40, width)
    x = JaggedTensor(values, offsets, 20, check=False)
    with kernels_under(tiles):
        for result in (x.var(1), x.amax(1), x.max(1).values, x.softmax(1).values(), x.cumprod(1).values()):
            assert_finishes(result, [values])
        assert x.detach().char().median(1).values.cpu().shape == (4, width)
        assert jagged.from_lengths(values, [3, 37]).sum(1)[:, 0].tolist() == [3, 37]  # no counter was left raised


@settings(max_examples=settings.default.max_examples // 3)
@given(garbage_of(5))
def test_products(backend, offsets):
    values, weights = ones(40, 3), ones(4, 3, 3)
    x = JaggedTensor(values, offsets, 20, check=False)
    assert_finishes(x.mT @ (x @ weights), [values, weights])
    assert_finishes(jagged.segment_matmul(x, weights, [2, 0, 2, 3]).values(), [values, weights])


@given(garbage_of(5), garbage_of(4), garbage_of(12), st.sampled_from([1, 8]), tunings)
def test_functional_operators(backend, offsets, lengths, inverse, width, tiles):
    dense, x, y = ones(4, 5, width), ones(200), ones(9, 9)
    with kernels_under(tiles):
        assert_finishes(functional.dense_to_jagged(dense, offsets, inverse, check=False), [dense])
        square_mul = functional.jagged_dense_elementwise_mul_jagged_out
        assert_finishes(square_mul(x, y, lengths, offsets, 9, check=False), [x, y])


@settings(max_examples=settings.default.max_examples // 3)
@given(garbage_of(5), garbage_of(5), st.sampled_from([3, 16]))
def test_attention_and_products(backend, offsets, others, width):
    values, weights = ones(40, width), ones(4, width, width)
    x, z = (JaggedTensor(values, bad, 20, check=False) for bad in (offsets, others))
    mask = torch.ones(20, 20, dtype=torch.bool, device=DEVICE)
    with kernels_under({"min_chunk_tokens": 4}):
        assert_finishes(torch.nn.functional.scaled_dot_product_attention(x, z, z, mask).values(), [values])
        assert_finishes((x @ weights).values(), [values, weights])
