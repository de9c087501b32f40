"""Sizes are watched for as long as one is alive, and one that outlives its batch never gives that batch's lengths."""

import copy
import gc
import io
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.overrides import _get_current_function_mode_stack as modes
from torch.utils.checkpoint import checkpoint

from jagged.testing import assert_rowwise
from tests.oracle import DEVICE, randn, random_rows


@pytest.fixture(autouse=True)
def _leaves_no_mode():
    yield
    gc.collect()
    assert modes() == []


def backwards(x, T):
    return x * torch.arange(T, device=x.device).flip(0)


def reads(x):
    return backwards(x, x.size(1))


def test_the_mode_comes_and_goes_with_the_sizes():
    x = random_rows([3, 1])
    B, table = x.size(0), torch.arange(x.size(1))
    assert modes() == [] and B == 2 and len(table) == 3
    half = x.size(1) / 2
    assert len(modes()) == 1
    del half
    assert modes() == []


def test_a_collection_never_takes_it_from_under_a_call():
    x, dense, thresholds = random_rows([3, 1]), torch.ones(2, 2), gc.get_threshold()
    try:
        for threshold in range(1, 60):
            gc.set_threshold(0)
            cycle = [x.size(1)]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(gc.get_count()[0] + threshold)
            assert torch.nn.functional.normalize(torch.cat([dense, dense]), 1.0).sum() == 4
    finally:
        gc.set_threshold(*thresholds)


def test_it_goes_after_an_exception():
    def fail(x):
        return torch.zeros(x.size(1)) @ torch.zeros(7)

    with pytest.raises(RuntimeError, match="size"):
        fail(random_rows([3, 1]))


def test_a_dense_loss_keeps_its_weight():
    T, (a, b, weight) = random_rows([3, 1]).size(1), randn(3, 4).abs()
    found = torch.nn.functional.l1_loss(a, b, weight=weight, reduction="none")
    assert len(modes()) == 1 and T == 3 and torch.equal(found, (a - b).abs() * weight)


def test_beside_a_device_context():
    x = random_rows([3, 1])
    with torch.device("meta"):
        T = x.size(1)
        assert torch.arange(T).is_meta
    assert torch.arange(T).is_cpu and torch.arange(T).sum().expand(x.size(0)).tolist() == [3, 0]
    with torch.device("meta"):
        del T
        assert torch.ones(1).is_meta


def test_beside_a_default_device():
    x = random_rows([3, 1])
    T = x.size(1)
    try:
        for device in "meta", DEVICE:
            torch.set_default_device(device)
            assert torch.arange(T).device.type == device
        assert_rowwise(lambda x: x * torch.arange(x.size(1)).flip(0), x)
    finally:
        torch.set_default_device(None)


def test_beside_a_mode_of_the_user():
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    seen, x = [], random_rows([3, 1])
    with Counting():
        found = reads(x)
    assert {"arange", "flip", "mul"} <= set(seen) and found.tolist() == reads(x).tolist()
    assert found[0].tolist() == (x[0] * torch.tensor([2, 1, 0], device=DEVICE)).tolist()


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_a_checkpoint(reentrant):
    x = random_rows([3, 1, 2], requires_grad=True)

    def step(x):
        T = x.size(1)
        table = torch.arange(T, device=DEVICE)
        return checkpoint(lambda h, t: backwards(h, T).sin() * reads(h) * t.flip(0), x, table, use_reentrant=reentrant)

    step(x).sum().backward()
    (expected,) = torch.autograd.grad((reads(x).sin() * reads(x) * reads(torch.ones_like(x))).sum(), x)
    torch.testing.assert_close(x.grad.values(), expected.values())


def test_in_the_context_of_a_function():
    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.size = x.size(1)
            return x.sum(1) / ctx.size

        @staticmethod
        def backward(ctx, grad):
            return (grad / ctx.size)[:, None].expand(-1, ctx.size)

    assert_rowwise(lambda x, y: Mean.apply(x) * Mean.apply(y), random_rows([3, 1, 2]), random_rows([1, 4, 4]))


def test_a_function_cannot_lose_the_gradient_of_a_tensor_for_each_row():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

    with pytest.raises(NotImplementedError, match="cannot pass a gradient"):
        Same.apply(randn(5, requires_grad=True)[: random_rows([3, 1]).size(1)].flip(0))


def test_in_other_threads():
    x, found = random_rows([3, 1]), {}
    T = x.size(1)

    def work(name, lengths):
        own = random_rows(lengths)
        for _ in range(20):
            found[name] = (own.sum(1) / own.size(1) - own.mean(1)).abs().max().item()

    threads = [threading.Thread(target=work, args=item) for item in enumerate([[1, 5], [2, 2, 7]])]
    threads.append(threading.Thread(target=lambda: found.update(given=(x.sum(1) / T - x.mean(1)).abs().max().item())))
    threads.append(threading.Thread(target=lambda: found.update(dense=len(modes()))))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == pytest.approx({0: 0, 1: 0, "given": 0, "dense": 0})


def test_saved_sizes_and_tables_are_plain():
    x = random_rows([3, 1])
    saved = {"shape": x.shape, "count": x.numel(), "table": torch.arange(x.size(1))}
    torch.save(saved, file := io.BytesIO())
    for found in pickle.loads(pickle.dumps(saved)), torch.load(io.BytesIO(file.getvalue())):
        assert [*map(type, [*found["shape"], found["count"], found["table"]])] == [int, int, int, torch.Tensor]
        assert (found["shape"], found["count"], found["table"].tolist()) == ((2, 3), 4, [0, 1, 2])
    assert type(copy.deepcopy(saved)["table"]) is torch.Tensor
    for item in saved["table"].flip(0), 1 / x.size(1):
        with pytest.raises(TypeError, match="max_len"):
            pickle.dumps(item)


def test_edited_offsets_spoil_a_size():
    x = random_rows([3, 1])
    T = x.size(1)
    x.offsets()[1] = 2
    with pytest.raises(ValueError, match="edited since"):
        x.sum(1) / T


class Caching(nn.Module):
    """Keeps what `make` gives for the longest batch so far."""

    def __init__(self, make, use):
        super().__init__()
        self.make, self.use, self.longest = make, use, 0

    def forward(self, x):
        if x.size(1) > self.longest:
            self.longest, self.kept = x.size(1), self.make(x.size(1))
        return self.use(x, self.kept)


def rising(T):
    return torch.arange(T, device=DEVICE).sin()


@pytest.mark.parametrize("lengths", [[2, 4, 3], [5, 5, 1], [4, 1]])
def test_a_cached_table_serves_later_batches(lengths):
    model = Caching(rising, lambda x, kept: x * kept[: x.size(1)].flip(0) + kept[: x.size(1)])
    model(random_rows([1, 2, 5]))
    assert_rowwise(model, random_rows(lengths))


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda T: T, lambda x, T: x.sum(1) / T),
        (lambda T: T**-0.5, lambda x, scale: x * scale),
        (lambda T: T, lambda x, T: x[:, : T // 2].sum(1)),
        (rising, lambda x, kept: x * kept.flip(0)),
        (lambda T: rising(T).sum(), lambda x, kept: x * kept),
    ],
)
def test_what_is_cached_for_each_row_is_refused_for_another_batch(make, use):
    model, first = Caching(make, use), random_rows([1, 2, 5])
    assert model(first).tolist() == model(first).tolist()
    for later in random_rows([5, 3, 3]), randn(3, 5):
        with pytest.raises(ValueError, match="kept from an earlier call"):
            model(later)


def test_inputs_are_not_judged_by_a_size_of_the_batch_before():
    class Scaled(nn.Module):
        def forward(self, x, weights):
            return weights / x.size(1)

    before = random_rows([1, 1]).size(1)
    assert before == 1 and Scaled()(random_rows([4, 2]), torch.ones(2, device=DEVICE)).tolist() == [0.25, 0.5]


def test_einops_caches_no_size():
    einops = pytest.importorskip("einops")

    def run(x):
        tiled = einops.repeat(x.sum(1), "b d -> b t d", t=x.size(1))
        x = einops.rearrange(einops.rearrange(x, "b t d -> (b t) d").sin(), "(b t) d -> b t d", b=x.size(0))
        return einops.rearrange(
            einops.rearrange(x + tiled, "b t (h d) -> (b h) t d", h=2), "(b h) t d -> b t (h d)", h=2
        )

    for lengths in [3, 1, 2], [1, 3, 3]:
        assert_rowwise(run, random_rows(lengths, 4))
