"""`flex_attention` against its definition on each row alone."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from jagged._rules.nn import attention_flex
from tests.oracle import DEVICE, gradients, random_rows

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

LENGTHS, KEY_LENGTHS = [140, 0, 3, 20], [260, 5, 130, 0]
TABLE = torch.linspace(-2, 2, 4 * 260, device=DEVICE).view(4, 260)


def score_mod(score, row, head, query, key):
    return score + TABLE[row][key] * (head + 1) - (query - key).abs() / 50


def mask_mod(row, head, query, key):
    return (key <= query + 130) & (query != row)


def operands():
    shapes = (LENGTHS, 2), (KEY_LENGTHS, 1), (KEY_LENGTHS, 1)
    return [random_rows(*shape, 16).float().transpose(1, 2).requires_grad_(DEVICE == "cuda") for shape in shapes]


def each_row(q, k, v, is_masked):
    results = []
    for row, (query, key, value) in enumerate(zip(q.unbind(), k.unbind(), v.unbind(), strict=True)):
        scores = query @ key.mT / 4
        indices = row, *torch.meshgrid([torch.arange(size, device=DEVICE) for size in scores.shape], indexing="ij")
        scores = score_mod(scores, *indices).masked_fill(~mask_mod(*indices) & is_masked, -math.inf)
        results.append((torch.ops.aten._safe_softmax(scores, -1) @ value, scores.detach().logsumexp(-1)))
    return zip(*results, strict=True)


@pytest.mark.parametrize(
    ("compiler", "is_masked"),
    [(None, True), ("aot_eager", True), ("aot_eager", False), pytest.param("inductor", True, marks=pytest.mark.gpu)],
)
def test_each_row_gets_its_own_answer(compiler, is_masked, monkeypatch):
    if compiler == "aot_eager":  # which stands in for the GPU's kernel
        monkeypatch.setattr(attention_flex, "_lacks_kernel", lambda _: False)
    q, k, v = operands()
    mask = create_block_mask(mask_mod, 4, None, q.max_len, k.max_len, DEVICE) if is_masked else None
    run = torch.compile(flex_attention, fullgraph=True, backend=compiler) if compiler else flex_attention
    out, aux = run(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
    expected, lse = each_row(q, k, v, is_masked)
    torch.testing.assert_close((out.unbind(), aux.lse.unbind()), (expected, lse), rtol=1e-4, atol=1e-4)
    if q.requires_grad:  # torch has no backward pass on a CPU
        weights = [torch.randn_like(x) for x in expected]
        for ours, theirs in zip(*(gradients(x, weights, (q, k, v)) for x in (out.unbind(), expected)), strict=True):
            torch.testing.assert_close(ours.values(), theirs.values(), rtol=1e-3, atol=1e-3)
    if compiler == "inductor":
        v = v.detach().clone()
        v.values()[260:265] = math.nan
        out = run(q, k, v.requires_grad_(), score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))[0]
        torch.testing.assert_close(out.unbind(), expected, rtol=1e-4, atol=1e-4)


def test_a_backend_that_would_mix_the_rows_is_refused():
    q = operands()[0]
    with pytest.raises(RuntimeError, match="only on a GPU and with the default backend"):
        torch.compile(lambda q: flex_attention(q, q, q), backend="aot_eager")(q)


def test_dense_queries_give_a_dense_result():
    (_, k, v), q = operands(), torch.randn(4, 1, 2, 16, device=DEVICE)
    torch.testing.assert_close(flex_attention(q, k, v, score_mod), torch.stack(next(each_row(q, k, v, False))))


def test_tokens_before_heads_are_refused():
    q = operands()[0].transpose(1, 2)
    with pytest.raises((ValueError, RuntimeError), match=r"must be \[B, H, j, D\]"):
        flex_attention(q, q, q)


def test_heads_that_do_not_group_are_refused():
    q = random_rows([2, 3], 4, 16).transpose(1, 2)
    with pytest.raises((ValueError, RuntimeError), match="must divide the first"):
        flex_attention(q, q[:, :2], q[:, :3], enable_gqa=True)


def test_a_ragged_size_in_score_mod_is_not_taken_for_the_bound():
    def attend(q):
        length = q.size(2)
        return flex_attention(q, q, q, lambda score, row, head, query, key: score + key / length)

    try:
        with pytest.raises(NotImplementedError, match=r"lengths\[row\]"):
            torch.compile(attend, backend="eager")(random_rows([2, 3], 2, 16).transpose(1, 2))
    finally:
        torch.compiler.reset()  # Dynamo has given up on torch's own frames too
