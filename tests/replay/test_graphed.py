"""`graphed` in a training loop. Without a GPU, the steps are run again in the place of each replay."""

import collections
import copy
import functools
import gc
import itertools
import pickle
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import jagged
from jagged._replay import graphed
from jagged._replay.pool import Pool
from jagged._replay.steps import TOTAL
from tests.oracle import DEVICE
from tests.replay.batches import STREAM, WIDTH, assert_replays, assert_same, floats, ids, mlp, programs, with_grads

BLOCK, COUNTER = 20, itertools.count()


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(20, WIDTH), nn.Embedding(BLOCK, WIDTH)
        self.table = nn.Parameter(torch.randn(BLOCK, WIDTH))
        self.register_buffer("mask", torch.ones(BLOCK, BLOCK, dtype=torch.bool).tril())
        self.norm, self.qkv, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 20)

    def forward(self, tokens):
        B, T = tokens.shape
        assert T <= BLOCK
        x = self.tokens(tokens) + self.places(torch.arange(T, device=tokens.device)) + self.table[:T]
        q, k, v = (part.view(B, T, 2, -1).transpose(1, 2) for part in self.qkv(self.norm(x)).split(WIDTH, 2))
        x = x + F.scaled_dot_product_attention(q, k, v, self.mask[:T, :T]).transpose(1, 2).reshape(B, T, WIDTH)
        logits = self.head(x)
        return logits, F.cross_entropy(logits[:, :-1].reshape(-1, 20), tokens[:, 1:].reshape(-1))


def alone(lengths):
    return (floats(lengths),)


def test_a_gpt_with_positions_and_a_causal_mask():
    assert programs(assert_replays(GPT().to(DEVICE), lambda lengths: (ids(lengths),), stream=[*STREAM, [19, 3]])) == 1


class Pooling(nn.Module):
    """Inductor fuses these operators on rows with their neighbours."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(20, WIDTH)

    def forward(self, tokens):
        x = self.tokens(tokens)
        x = F.silu(x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1)
        return (x.sum(-1, keepdim=True).softmax(1) * x).sum(1).square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("build", [GPT, Pooling])
def test_compiled_inside(build):
    replayer = assert_replays(build().to(DEVICE), lambda lengths: (ids(lengths),), prepare=torch.compile)
    assert all(graph.program.is_compiled for graph in replayer.graphs)


def test_one_compilation_serves_every_bucket(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=lambda graph, _: graphs.append(0) or graph)
    )
    model = mlp().requires_grad_(False)
    fast = jagged.graphed(torch.compile(lambda x: model(x).mean()))
    for x in map(floats, STREAM):
        torch.testing.assert_close(fast(x), model(x).mean())
    assert len(fast.replayer.graphs) > len(graphs) == 1


def test_several_jagged_and_dense_arguments():
    def fn(queries, weights, documents, scale, *, bias, name):
        scores = (queries * weights[..., None]).sum(1) @ documents.mean(1).T
        return {name: scores * scale[:, None] + bias.sum(), "rows": [documents * 2, None]}

    def make(lengths):
        jagged_ones = (
            floats(lengths).requires_grad_(),
            floats(lengths)[..., 0],
            floats([*lengths[::-1], 6]).requires_grad_(),
        )
        dense = (torch.randn(size, device=DEVICE, requires_grad=True) for size in (len(lengths), 20))
        return dict(
            zip(("queries", "weights", "documents", "scale", "bias"), (*jagged_ones, *dense), strict=True), name="s"
        )

    assert programs(assert_replays(fn, make)) == 1


def test_results_outlive_later_calls_and_gradients_accumulate():
    model, batches = mlp(), [*map(floats, STREAM)]
    oracle, fast = copy.deepcopy(model), jagged.graphed(model)
    model[0].weight.register_hook(lambda grad: grad * 2), oracle[0].weight.register_hook(lambda grad: grad * 2)
    results = []
    for x in batches:
        results.append(fast(x))
        results[-1].square().sum().backward()
        oracle(x).square().sum().backward()
    jagged.testing.assert_close(results[0], oracle(batches[0]))
    assert results[0].offsets() is batches[0].offsets()
    torch.testing.assert_close(*([x.grad for x in own.parameters()] for own in (model, oracle)), rtol=1e-4, atol=1e-4)


def test_several_forward_passes_before_the_backward_ones():
    model, batches = mlp(), [*map(floats, STREAM)]
    fast = jagged.graphed(model)

    def grads(forward):
        losses = [forward(x).sin().sum() for x in batches]
        first = torch.autograd.grad(losses[1], model.parameters(), retain_graph=True)
        with torch.no_grad():
            forward(batches[0])
        return first, torch.autograd.grad(sum(losses), model.parameters())

    torch.testing.assert_close(grads(fast), grads(model), rtol=1e-4, atol=1e-4)


def test_what_autograd_refuses_is_refused():
    model, x = mlp(), floats(STREAM[0])
    fast = jagged.graphed(model)
    (loss := fast(x).sum()).backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(fast(x).sum(), model.parameters(), create_graph=True)
    loss = fast(x).sum()
    nn.init.normal_(model[-1].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_the_backward_pass_of_a_replay_keeps_to_its_thread():
    model, x, found = mlp(), floats(STREAM[0]), []
    fast = jagged.graphed(model)
    model[0].weight.register_hook(lambda _: found.append(torch.autograd.is_multithreading_enabled()))
    gc.collect()
    fast(x).sum().backward()
    model(x.values()).sum().backward()
    assert found == [False, True]


def test_within_a_checkpoint():
    model, x = mlp(), floats(STREAM[0])
    assert_same(functools.partial(checkpoint, jagged.graphed(model), use_reentrant=False), model, x)


def test_only_the_results_in_the_loss_give_gradients():
    body, heads = mlp(), nn.ModuleList([mlp(), mlp()])
    leaves = [*body.parameters(), *heads.parameters()]

    def fn(x):
        return heads[0](h := body(x)), heads[1](h).mean(1)

    fast = jagged.graphed(fn)
    for used in [1], [1], [0], [0, 1]:
        x = floats(STREAM[0])
        torch.testing.assert_close(*(with_grads([each(x)[at] for at in used], leaves) for each in (fast, fn)))


def test_dropout_is_drawn_anew_and_meets_its_own_gradient():
    fast, x = (
        jagged.graphed(lambda x: (torch.rand_like(x), F.dropout(x))[1]),
        (floats([30, 20]).abs() + 1).requires_grad_(),
    )
    first, second = fast(x), fast(x)
    assert 0.3 < (first == 0).float().mean() < 0.7 and not torch.equal(first.values(), second.values())
    jagged.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], (first != 0) * 2.0)
    torch.manual_seed(1)
    first = fast(x)
    torch.manual_seed(1)
    assert torch.equal(first.values(), fast(x).values())


def test_autocast_casts_the_weights_at_each_replay():
    model = mlp()
    fast = jagged.graphed(model)
    for lengths in STREAM[:2]:
        x = floats(lengths)
        with torch.autocast(DEVICE, torch.bfloat16):
            results = model(x), fast(x)
        torch.testing.assert_close(*(with_grads(each, [*model.parameters()]) for each in results), rtol=0.03, atol=0.03)
        nn.init.normal_(model[0].weight)
    assert_same(fast, model, x)


def test_python_runs_only_while_it_is_recorded(capsys):
    fast = jagged.graphed(lambda x: print("ran") or x.sum(1))
    with torch.inference_mode():
        fast(floats([3, 9, 5]))
    assert "ran" in capsys.readouterr().out
    with torch.no_grad():
        torch.testing.assert_close(fast(x := floats([8, 4, 7])), x.sum(1))
    assert not capsys.readouterr().out


def test_the_graphs_are_few_and_hold_little_filler():
    sizes = [int(2 ** random.Random(seed).uniform(9, 17)) for seed in range(2000)]
    ends = [graphed._bucket_ends(TOTAL, size, size) for size in sizes]
    assert all(floor <= size <= top for size, (floor, top) in zip(sizes, ends, strict=True))
    assert len(set(ends)) <= 53 and sum(top / size for size, (_, top) in zip(sizes, ends, strict=True)) < 1.1 * len(
        sizes
    )
    fast = jagged.graphed(torch.sin, max_graphs=2)
    with pytest.warns(UserWarning, match="more buckets than max_graphs"):
        for total in range(60, 400, 64):
            x = floats([9] * (total // 9))
            jagged.testing.assert_close(fast(x), x.sin())
    assert len(fast.replayer.graphs) == 2


@pytest.mark.parametrize("lengths", [[], [0, 0], [1], [1, 1, 1], [0, 7], [WIDTH] * WIDTH])
def test_odd_batches(lengths):
    model = mlp()
    fast = jagged.graphed(lambda x: model(x).sum(1))
    for x in map(floats, (lengths, STREAM[0])):
        torch.testing.assert_close(*(with_grads(each, [*model.parameters()]) for each in (fast(x), model(x).sum(1))))


class Stashing(nn.Module):
    def forward(self, x):
        self.last = x.mean()
        return x


def collecting(kept):
    layer = nn.Linear(WIDTH, 2, device=DEVICE)
    layer.register_forward_hook(lambda module, args, result: kept.append(result))
    return layer


class Unseen(torch.autograd.Function):
    """As a kernel that is launched directly."""

    @staticmethod
    def forward(ctx, x, make):
        out = make(x)
        with torch._C._DisableTorchDispatch():
            return out.copy_(x)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.parametrize(
    ("fn", "match"),
    [
        (collecting([]), "changes `kept` at every call"),
        (collecting(collections.deque()), "keeps the result of addmm"),
        (Stashing(), "changes `last` at every call"),
        (lambda x: x.detach().mul_(2), "mul_ .* edits an argument"),
        (lambda x: x * next(COUNTER), "mul .* changes from call to call"),
        (lambda x: x * 2 if random.random() < 1e-9 else x, "Python's or NumPy's generator"),
        (lambda x: x.sum().backward(), r"a call of backward\(\)"),
        (lambda x: (x, object()), "returns this object"),
        (lambda x: Unseen.apply(x.values(), torch.zeros_like), "past torch's dispatcher"),
        (lambda x: Unseen.apply(x.values(), torch.empty_like), "empty_like at .* past torch's dispatcher"),
        (lambda x: checkpoint(F.dropout, x, use_reentrant=False), "checkpoint dropout"),
        (lambda x: x @ x.mT, "two ragged axes"),
        (lambda x: x.unbind(), "captured graph"),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(fn, match):
    with pytest.raises(NotImplementedError, match=match):
        jagged.graphed(fn)(floats(STREAM[0]).requires_grad_())
    assert_replays(torch.sin, alone, stream=STREAM[:1])


def test_distributed_data_parallel(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        model = mlp()
        oracle, wrapped = copy.deepcopy(model), DistributedDataParallel(jagged.graphed(model))
        reduced = []
        wrapped.register_comm_hook(
            None,
            lambda _, bucket: (
                reduced.append(0)
                or dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
            ),
        )
        for x in map(floats, STREAM):
            wrapped(x).sum().backward(), oracle(x).sum().backward()
        assert len(reduced) == len(STREAM)
        torch.testing.assert_close(*([x.grad for x in own.parameters()] for own in (model, oracle)))
        with pytest.raises(NotImplementedError, match="and not the reverse"):
            jagged.graphed(DistributedDataParallel(oracle))(x)
    finally:
        dist.destroy_process_group()


def test_a_copy_has_its_own_graphs():
    fast, x = jagged.graphed(mlp()), floats(STREAM[0])
    fast(x)
    for other in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        nn.init.normal_(other.module[0].weight)
        assert_same(other, other.module, x)


def test_on_a_cpu_it_calls_the_function(monkeypatch):
    monkeypatch.setattr(graphed, "Pool", Pool)
    assert jagged.graphed(lambda x, anything: x.unbind()[0].item())(jagged.from_rows([[3], [4]]), object()) == 3
