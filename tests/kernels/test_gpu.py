"""What only a GPU can show: huge tensors, device reads, streams, graphs, memory and compilations."""

import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import JaggedTensor, functional, testing

pytestmark = pytest.mark.gpu

PAST_INT32 = 2**31 + 2**20


def marked(*shape, dtype=torch.uint8):
    return torch.randint(1, 5, shape, device="cuda", dtype=dtype)


@contextlib.contextmanager
def no_device_reads():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_past_2_to_the_31_elements():
    """One test, so that only one worker at a time holds this much memory."""
    for width, offsets_dtype in ((1024, torch.int32), (3, torch.int32), (1, torch.int64)):
        copies_and_arithmetic(width, offsets_dtype)
        torch.cuda.empty_cache()
    gradients_past_int32()
    torch.cuda.empty_cache()
    squares_past_int32()
    torch.cuda.empty_cache()
    for width in (256, 1):
        along_rows_past_int32(width)
        torch.cuda.empty_cache()


def copies_and_arithmetic(width, offsets_dtype):
    half = PAST_INT32 // width // 2
    values = marked(2 * half - 3, width)
    x = JaggedTensor(values, torch.tensor([0, half - 3, 2 * half - 3], dtype=offsets_dtype, device="cuda"))
    dense = x.to_dense(9, padding_side="left")
    assert dense[0, :3].eq(9).all() and torch.equal(dense.flatten(0, 1)[3:], values)
    assert torch.equal(jagged.from_dense(dense, like=x, padding_side="left").values(), values)
    assert torch.equal((x * dense)[1], x[1] * dense[1])
    c = marked(2, 1, width)
    assert torch.equal(torch.cat([c, x], 1)[1], torch.cat([c[1], x[1]]))
    assert torch.equal(functional.cat([values, values], 1)[:, width:], values)


def gradients_past_int32():
    rows, width = 2**12, 2**10
    length = PAST_INT32 // rows // width + 1
    values = marked(rows * length, width, dtype=torch.bfloat16)
    x = jagged.from_lengths(values, [length] * rows)
    last = values[-length:].float()
    for shape in ((rows, length), (rows, 1), (length,)):
        dense = marked(*shape, width, dtype=torch.bfloat16).requires_grad_()
        (grad,) = torch.autograd.grad((x * dense).values(), dense, values)
        if shape == (length,):
            found, expected = grad[-1], values[length - 1 :: length].float().square().sum(0)
        else:
            found, expected = grad[-1], last.square().sum_to_size(shape[1], width)
        assert torch.equal(found, expected.bfloat16())


def along_rows_past_int32(width):
    """With one feature, a single row is longer than int32 can count."""
    length = PAST_INT32 // width
    values = torch.zeros(length + 3, width, dtype=torch.float16, device="cuda")
    values[-5:-3], values[-3:] = 30, 1
    x = jagged.from_lengths(values, [length, 3])
    assert x.sum(1)[:, -1].tolist() == [60, 3]
    assert x.argmax(1)[:, -1].tolist() == [length - 2, 0]
    assert x.cumsum(1).values()[-6:, -1].tolist() == [0, 30, 60, 1, 2, 3]
    assert x.softmax(1).values()[-6:, -1].tolist() == pytest.approx([0, 1 / 2, 1 / 2, 1 / 3, 1 / 3, 1 / 3], abs=1e-3)


def squares_past_int32():
    rows, side = 32_800, 256
    x, y = marked(rows * side * side, dtype=torch.float16), marked(side, side, dtype=torch.float32).requires_grad_()
    lengths = torch.full((rows,), side, device="cuda")
    result = functional.jagged_dense_elementwise_mul_jagged_out(
        x, y, lengths, F.pad((lengths**2).cumsum(0), (1, 0)), side
    )
    assert torch.equal(result.view(rows, side, side), x.view(rows, side, side) * y.half())
    (grad,) = torch.autograd.grad(result, y, x)
    assert torch.equal(grad[-1], x.view(rows, side, side)[:, -1].float().square().sum(0))


def test_only_index_times_stride_is_large():
    values = torch.empty(3, PAST_INT32 // 2, dtype=torch.uint8, device="cuda")[:, :8].copy_(marked(3, 8))
    x = jagged.from_lengths(values, [1, 2])
    assert torch.equal(x.to_dense()[1], values[1:]) and torch.equal(torch.cat([x, x], 1)[1][2:], values[1:])
    assert torch.equal(jagged.from_dense(values, [0, 0, 8])[2], values[2])


@pytest.mark.parametrize("width", [1, 8])
def test_more_than_65535_rows(width):
    lengths = torch.randint(0, 5, (200_000,))
    x = jagged.from_lengths(marked(int(lengths.sum()), width, dtype=torch.float32), lengths).requires_grad_()
    operands = [
        marked(*shape, width, dtype=torch.float32).requires_grad_() for shape in ((200_000, 1), (200_000, 4), (4,))
    ]

    def run(backend):
        with jagged.backend(backend):
            c, d, table = operands
            dense = torch.cat([x * c, x * d, x * table], 1).to_dense()
            return dense, *torch.autograd.grad(dense.sum(), operands), torch.cat([x, x]).to_dense(padding_side="left")

    torch.testing.assert_close(run("triton"), run("torch"), rtol=0, atol=0)


def along_rows(x):
    """Results and gradients of one operator for each kernel that works along rows."""
    results = [x.mean(1), x.amax(1), x.softmax(1).values(), x.cumsum(1).values(), x.logcumsumexp(1).values()]
    results.append(x.median(1).values)
    return results, [torch.autograd.grad(result, x, result.detach().cos())[0].values() for result in results]


@pytest.mark.parametrize("width", [1, 3, 64, 100])
def test_shared_rows_give_the_same_bits_every_time(width):
    """Thousands of programs race to finish a row, beside more rows than a grid's second axis could hold."""
    lengths = [*torch.randint(1, 5, (70_000,)).tolist(), 600_000, 1, 90_000]
    values = torch.randperm(sum(lengths), device="cuda")[:, None] / sum(lengths) * torch.randn(width, device="cuda")
    x = jagged.from_lengths(values, lengths).requires_grad_()
    first = along_rows(x)
    for _ in range(10):
        torch.testing.assert_close(along_rows(x), first, rtol=0, atol=0)
    with jagged.backend("torch"):
        expected = along_rows(x)
    # The other gradients take in the cosine of a long sum, or depend on which of two equal values is the median.
    for found, wanted in zip(first[0] + first[1][:3], expected[0] + expected[1][:3], strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(found[-90_000:], wanted[-90_000:], rtol=1e-4, atol=1e-9)  # a long softmax is small


def test_shared_rows_on_two_streams_and_in_a_graph():
    offsets = torch.tensor([0, 5, 300_000], device="cuda")
    x = JaggedTensor(marked(300_000, 8, dtype=torch.float32), offsets, 300_000, check=False)
    expected, found, streams = x.sum(1), [], [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for stream in streams * 20:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000 * (len(found) < 2))
            found.append(x.sum(1))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in found)

    x.cumsum(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        sums, running = x.sum(1), x.cumsum(1)
    for cut in (200_000, 7):
        offsets[1] = cut
        graph.replay()
        rows = x.values().split([cut, 300_000 - cut])
        assert torch.equal(sums, torch.stack([row.sum(0) for row in rows]))
        assert torch.equal(running.values(), torch.cat([row.cumsum(0) for row in rows]))


def step(x, c, weight):
    hidden = F.layer_norm(F.linear(x * c, weight), (8,)) + x.positions()[..., None]
    joined = torch.cat([c, hidden, x], 1)
    both = torch.cat([joined, joined], -1)
    return jagged.from_dense(both.to_dense(), like=both).square().mean()


def test_a_training_step_reads_nothing_from_the_device():
    c, weight = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((3, 1, 8), (8, 8)))
    values, offsets = torch.randn(9, 8, device="cuda"), torch.tensor([0, 4, 4, 9], device="cuda")
    with no_device_reads():
        x, y = (jagged.from_lengths(values, [4, 0, 5]) for _ in range(2))
        step(x + y, c, weight).backward()
        step(JaggedTensor(values, offsets, 5, check=False), c, weight).backward()
        row = torch.cat([x, y], 1)[2]
        functional.unpack_sequence([values], offsets, 3, 5, check=False)
    assert row.shape == (10, 8) and c.grad.isfinite().all()
    with no_device_reads(), pytest.raises(RuntimeError, match="synchronizing"):
        JaggedTensor(values, offsets)


def test_a_graph_replays_with_new_offsets():
    c, weight = torch.randn(3, 1, 8, device="cuda"), torch.randn(8, 8, device="cuda")
    offsets = torch.tensor([0, 4, 4, 9], device="cuda")
    x = JaggedTensor(torch.randn(9, 8, device="cuda"), offsets, 6, check=False)
    step(x, c, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step(x, c, weight)
    offsets.copy_(torch.tensor([0, 1, 7, 9]))
    graph.replay()
    torch.testing.assert_close(loss, step(jagged.from_lengths(x.values(), [1, 6, 2]), c, weight))


def test_kernels_run_on_the_current_stream():
    x = jagged.from_lengths(torch.zeros(5, 8, device="cuda"), [2, 3])
    c = torch.ones(2, 1, 8, device="cuda")
    (x + c).to_dense()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(2)
        assert (x + c).to_dense().sum().item() == 3 * 40


def test_pinning_and_moving():
    x = jagged.from_rows([[1.0, 2.0], [], [3.0]])
    pinned = x.pin_memory()
    assert pinned.is_pinned() and pinned.offsets().is_pinned() and not x.is_pinned()
    with no_device_reads():
        row = (pinned.to("cuda", non_blocking=True) * pinned.cuda(non_blocking=True))[0]
    assert row.tolist() == [1, 4]
    testing.assert_close(x.cuda().cpu(), x)
    for other in (x, torch.ones(3, 1)):
        with pytest.raises(ValueError, match="cuda:0 and cpu"):
            x.cuda() * other


def test_a_dense_operand_makes_no_temporary():
    x = jagged.from_lengths(torch.ones(20_000, 256, device="cuda"), [1] * 10_000 + [10_000])
    for dense in (torch.ones(10_001, 1, 256, device="cuda"), torch.ones(10_000, 256, device="cuda")):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        result = x * dense
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 8 * 20_000
        del result


def test_new_sizes_and_input_counts_compile_nothing(monkeypatch):
    from jagged_kernels.runtime.launch import Kernel

    def batch(size):
        lengths = [size + 70, 0, *range(size)]
        x = jagged.from_lengths(torch.ones(sum(lengths), 32, device="cuda"), lengths)
        for dim in range(3):
            torch.cat([x] * (size + 1), dim)
        functional.cat([torch.ones(size + 1, 4 * count, device="cuda") for count in range(1, size + 2)], 1)
        jagged.from_dense((x * x.to_dense()).to_dense(), like=x)
        x.softmax(1).cumsum(1).mean(1)

    for size in (1, 2, 8, 10, 14):
        batch(size)
    monkeypatch.setattr(Kernel, "compile", lambda self, variant, device: pytest.fail(f"compiled {variant}"))
    for size in range(1, 40):
        batch(size)


def test_a_graph_cached_for_a_small_total_does_not_serve_one_past_int32():
    for total in (100, PAST_INT32 // 8):
        torch.compiler.reset()
        x = jagged.from_lengths(marked(total, 8), [total // 4] * 4)
        assert torch.equal(torch.compile(lambda x: x * 3 + 1, fullgraph=True)(x).values(), x.values() * 3 + 1)
