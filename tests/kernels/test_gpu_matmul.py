"""What only a GPU can show about attention and products: rounding, huge tensors, reads, graphs and compilations."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import JaggedTensor, testing
from jagged_kernels.common import tuning
from tests.kernels.test_gpu import PAST_INT32, marked, no_device_reads

pytestmark = pytest.mark.gpu

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def attend(q, k, v, causal=True):
    """On `[B, j, H, D]`."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def with_gradients(out, leaves, grad):
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def assert_as_accurate_as_torch(ours, on_each_row, inputs):
    """Results and gradients: our error against float64 is at most twice torch's, at its worst and on average."""
    leaves, exact = (
        [x.detach().to(dtype).requires_grad_() for x in inputs] for dtype in (inputs[0].dtype, torch.float64)
    )
    grad = torch.randn_like(out := ours(*leaves))
    found, torchs = (with_gradients(result, leaves, grad) for result in (out, on_each_row(*leaves)))
    for own, other, wanted in zip(found, torchs, with_gradients(on_each_row(*exact), exact, grad), strict=True):
        for order in (1, torch.inf):
            errors = [torch.linalg.vector_norm(x - wanted, order) for x in (own, other)]
            assert errors[0] <= 2 * errors[1]


@halves
@pytest.mark.parametrize(("size", "causal"), [(64, True), (64, False), (96, True), (128, True), (256, False)])
@pytest.mark.parametrize("lengths", [[90, 1, 61, 0, 130] * 4, [2100, 17, 1500]], ids=["short", "long"])
def test_attention_rounds_like_torch(dtype, size, causal, lengths):
    def on_each_row(*values):
        rows = zip(*(x[None].split(lengths, 1) for x in values), strict=True)
        return torch.cat([attend(*row, causal) for row in rows if row[0].numel()], 1)[0]

    for work in (0, 1 << 62):  # with and without the kernels for Hopper
        with tuning.forced(hopper_work=work):
            assert_as_accurate_as_torch(
                lambda *values: attend(*(jagged.from_lengths(x, lengths) for x in values), causal).values(),
                on_each_row,
                [random(sum(lengths), heads, size, dtype=dtype) * gain for heads, gain in ((4, 2), (2, 1), (2, 1))],
            )


@halves
@pytest.mark.parametrize(("depth", "columns"), [(3, 3), (100, 36), (256, 256), (1032, 520)])
def test_products_round_like_torch(dtype, depth, columns):
    lengths = [300, 0, 1, 9000, 129]
    assert_as_accurate_as_torch(
        lambda x, w: (jagged.from_lengths(x, lengths) @ w).values(),
        lambda x, w: torch.cat(list(map(torch.matmul, x.split(lengths), w))),
        [random(sum(lengths), depth, dtype=dtype), random(len(lengths), depth, columns, dtype=dtype)],
    )


def test_float32_follows_torchs_setting_for_tf32(monkeypatch):
    x, w = jagged.from_lengths(random(300, 64, dtype=torch.float32), [200, 100]), random(2, 64, 64, dtype=torch.float32)
    expected = (x.double() @ w.double()).values()
    assert ((x @ w).values() - expected).abs().max() < 1e-4
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert 1e-3 < ((x @ w).values() - expected).abs().max() < 0.1


def test_matrices_past_2_to_the_31_elements():
    """Only the last row is compared, as it lies beyond the limit."""
    length, width = 512, 512
    rows = PAST_INT32 // (length * width) + 1
    values = marked(rows * length, width, dtype=torch.bfloat16).sub_(2).requires_grad_()
    x = JaggedTensor(values, torch.arange(rows + 1, device="cuda", dtype=torch.int32) * length)
    last = x[-1].detach()[None].float().requires_grad_()
    w = marked(1, width, width, dtype=torch.bfloat16).expand(rows, -1, -1)
    for function in (
        lambda x: attend(*[x.unflatten(2, (8, 64)) / 8] * 3).flatten(2),
        lambda x: x @ w[: len(x)].to(x.dtype),
        lambda x: jagged.segment_matmul(x, w[:1], [0] * rows) if len(x) > 1 else x @ w[0].float(),
    ):
        out, expected = function(x).values(), function(last)
        pairs = (
            (out, expected),
            (torch.autograd.grad(out, values, values)[0], torch.autograd.grad(expected, last, last)[0]),
        )
        for found, wanted in pairs:
            torch.testing.assert_close(
                found[-length:].float(), wanted[0], rtol=0, atol=0.02 * wanted.abs().max().item()
            )
        del out, pairs, found
    with torch.no_grad():
        assert torch.equal((x.mT @ x)[-1], (last.mT @ last)[0].bfloat16())
        scores = x[..., :16] @ x[..., :16].mT
        assert scores.values().numel() > PAST_INT32
        assert torch.equal(scores[-1], (last[..., :16] @ last[..., :16].mT)[0].bfloat16())
        assert torch.equal((scores @ x[..., :16])[-1], (scores[-1].float() @ last[0, :, :16]).bfloat16())


def layer(x, w):
    """Every matrix kernel on `x [B, j, 32]`, forward and backward."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    out = attend(*[(x @ w).unflatten(2, (2, 16))] * 3).values()
    x_grad, w_grad = torch.autograd.grad(out, (x, w), out.detach())
    return out.detach(), x_grad.values(), w_grad


def test_more_than_65535_rows_give_the_same_bits_every_time():
    lengths = [*torch.randint(0, 5, (70_000,)).tolist(), 9000]
    x = jagged.from_lengths(random(sum(lengths), 32, dtype=torch.float32), lengths)
    w = random(len(lengths), 32, 32, dtype=torch.float32) / 6
    first = layer(x, w)
    for _ in range(3):
        torch.testing.assert_close(layer(x, w), first, rtol=0, atol=0)
    with jagged.backend("torch"):
        torch.testing.assert_close(first, layer(x, w), rtol=1e-3, atol=2e-3)


def test_nothing_is_read_and_a_graph_replays_with_new_offsets():
    offsets, w = torch.tensor([0, 100, 100, 3000], device="cuda"), random(3, 32, 32) / 6
    x = JaggedTensor(random(3000, 32), offsets, 3000, check=False)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), no_device_reads():
        layer(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = layer(x, w)
    offsets.copy_(torch.tensor([0, 2000, 2001, 3000]))
    graph.replay()
    expected = layer(jagged.from_lengths(x.values(), [2000, 1, 999], 3000), w)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_large_product_on_a_new_thread_and_in_a_graph():
    offsets, w = torch.tensor([0, 700, 1000], device="cuda"), random(2, 512, 256)
    x = JaggedTensor(random(1000, 512), offsets, 1000, check=False)
    expected, _ = (x @ w).values(), x @ w
    del _  # whose memory the thread then gets without calling CUDA
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(torch.matmul, x, w).result().values(), expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = x @ w
    offsets[1] = 300
    graph.replay()
    assert torch.equal(out.values(), (jagged.from_lengths(x.values(), [300, 700]) @ w).values())


def test_new_batches_soon_compile_nothing(monkeypatch):
    from jagged_kernels.runtime.launch import Kernel

    def batch(rows):
        lengths = torch.randint(1, 200, (rows,))
        layer(jagged.from_lengths(random(int(lengths.sum()), 32), lengths), random(rows, 32, 32))

    batch(64)
    monkeypatch.setattr(Kernel, "compile", lambda self, variant, device: pytest.fail(f"compiled {variant}"))
    for rows in range(50, 90):
        batch(rows)


def test_attention_keeps_no_scores():
    x = jagged.from_lengths(random(20_000, 2, 16), [1] * 10_000 + [10_000]).requires_grad_()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = attend(x, x, x)
    (grad,) = torch.autograd.grad(out, x, out)
    assert torch.cuda.max_memory_allocated() - before < 10 * x.values().nbytes
    testing.assert_close(grad[:10_000].float(), x[:10_000].detach().float(), rtol=0.02, atol=0.02)
