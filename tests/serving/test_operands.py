"""What the serving functions share: jagged and flattened operands, and edits in place."""

import pytest
import torch

import jagged
from jagged import serving
from tests.oracle import DEVICE, randn, random_rows, tensor


def test_inductor_keeps_a_copy_apart_from_its_source():
    def step(layers, x, v, s, caches):
        first, second = layers[1].clone(), layers[2].clone()
        serving.fused_add_rmsnorm(first, second, x[0] + 1)
        before = x.clone()
        serving.fused_add_rmsnorm(before, x, layers[0, 0])
        serving.merge_state_in_place(v, s, v.clone(), s.clone(), s[:, 0] > s[:, 0].min())
        cache, one = caches[1].clone(), tensor([0, 1])
        serving.append_paged_kv_cache(v[:1], v[1:], one, cache, one[1:], one, one[1:])
        return torch.stack([first, second]), before, cache + 1

    operands = randn(3, 2, 4), randn(2, 4), randn(2, 1, 4), randn(2, 1), randn(2, 2, 2, 1, 4)
    copies = [operand.clone() for operand in operands]
    torch.testing.assert_close(torch.compile(step, fullgraph=True)(*operands), step(*copies))
    torch.testing.assert_close(list(operands), copies)


def test_two_linked_slices_of_one_base_are_both_edited(backend):
    qkv, offsets = random_rows([2, 3], 2, 2), tensor([1, 2])
    expected = qkv.clone()
    expected[:, 1:] = serving.apply_rope(qkv[:, 1:], qkv[:, 1:], offsets)[0]
    serving.apply_rope_inplace(qkv[:, 1:][:, :, :1], qkv[:, 1:][:, :, 1:], offsets)
    torch.testing.assert_close(qkv.values(), expected.values())

    x, residual, weight = random_rows([2, 3], 4), random_rows([1, 2], 4), randn(4)
    total = x[:, 1:] + residual
    serving.fused_add_rmsnorm(x[:, 1:], residual, weight)
    torch.testing.assert_close(residual.values(), total.values())
    torch.testing.assert_close(x[:, 1:].values(), serving.rmsnorm(total, weight).values())


def test_tokens_are_appended_from_the_cache_itself(backend):
    cache = torch.arange(3.0, device=DEVICE).view(3, 1, 1, 1, 1).repeat(1, 2, 1, 1, 4096)
    rows = tensor([0, 2])
    serving.append_paged_kv_cache(cache[:2, 0, 0], cache[:2, 1, 0], rows, cache, tensor([1, 2]), rows, tensor([1]))
    assert cache.flatten(1).mean(1).tolist() == [0, 0, 1]


def test_flattened_values_can_be_viewed_as_rows_again(backend):
    x, weight = random_rows([1, 3], 4, requires_grad=True), randn(4)
    flattened = serving.silu_and_mul(serving.rmsnorm(x.view(-1, 4), weight)).view(2, 3, 2)
    expected = serving.silu_and_mul(serving.rmsnorm(x, weight))
    torch.testing.assert_close(flattened.values(), expected.values())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0].values() for y in (flattened, expected)))

    own, residual = x.detach().clone(), x.detach().clone()
    serving.fused_add_rmsnorm(own.view(-1, 4), residual.view(-1, 4), weight)
    torch.testing.assert_close(own.values(), serving.rmsnorm(2 * x, weight).values())
    assert serving.sample(x.view(-1, 4), temperature=0).view(2, 3).tolist() == x.argmax(2).tolist()


def test_merges_under_autocast(backend):
    v, s = randn(2, 1, 4).half(), randn(2, 1).float()
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(serving.merge_state(v, s, v, s), (v, s + 1))


def test_a_product_of_no_segments_has_gradients(backend):
    x, weights = randn(3, 2, requires_grad=True), randn(1, 2, 4, requires_grad=True)
    found = serving.SegmentGEMMWrapper().forward(x, weights, 0, False, seg_indptr=tensor([0]))
    assert found.tolist() == [[0] * 4] * 3
    assert not any(grad.any() for grad in torch.autograd.grad(found.sum(), (x, weights)))


@pytest.mark.parametrize(
    "call, error, message",
    [
        ("apply_rope(q, q, two, offsets=three)", ValueError, "2 entries in the place of indptr do not fit 3 jagged"),
        ("apply_rope(q, q, q.offsets() * 2)", ValueError, "comparing the jagged rows with the indptr beside them"),
        ("segment_packbits(q[..., 0, 0], two)", ValueError, "2 entries in the place of indptr"),
        ("gemm.forward(q[:, :, 0], v, 3, False, None, three)", ValueError, "3 entries in the place of seg_indptr"),
        ("gemm.forward(v[0], v.mT, -1, False, None, two[:0])", ValueError, "batch_size must not be negative"),
        ("merge_state_in_place(v, v[..., 0], v + 1, v[..., 0] + 1)", ValueError, "v is .* must not overlap s;"),
        ("silu_and_mul(v, frozen)", RuntimeError, "only in inference mode"),
    ],
)
def test_errors(call, error, message):
    with torch.inference_mode():
        frozen = randn(3, 1, 1)
    names = {"q": jagged.from_lengths(randn(5, 1, 2), [2, 0, 3]), "v": randn(3, 1, 2), "frozen": frozen}
    names |= {"two": tensor([0, 5]), "three": tensor([0, 2, 5]), "gemm": serving.SegmentGEMMWrapper()}
    with pytest.raises(error, match=message):
        eval(call, vars(serving) | names)
