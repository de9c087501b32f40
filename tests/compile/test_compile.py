"""`torch.compile(fullgraph=True)`."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils.checkpoint import checkpoint

import jagged
from jagged import JaggedTensor, functional, testing
from tests.oracle import COMPILER, DEVICE, randn, random_rows, tensor


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def model(x, c, table, weight):
    hidden = F.layer_norm(F.linear(x * c + table, weight), (8,))
    hidden = hidden.view(*x.shape[:2], 2, 4).transpose(1, 2).softmax(-1).transpose(1, 2).flatten(2)
    joined = torch.cat([c, torch.cat([hidden, x], -1)[..., 4:12]], 1)
    return joined * 2, jagged.from_dense(joined.to_dense().cumsum(1), like=joined).mean()


def outputs_and_gradients(function, lengths):
    torch.manual_seed(0)
    leaves = [randn(*shape, requires_grad=True) for shape in ((len(lengths), 1, 8), (64, 8), (8, 8))]
    x = random_rows(lengths, 8, requires_grad=True)
    joined, loss = function(x, *leaves)
    x_grad, *grads = torch.autograd.grad(loss + (joined**2).sum(), [x, *leaves])
    return [joined.values(), joined.offsets(), loss, x_grad.values(), *grads]


def test_inductor_forward_and_backward():
    compiled = torch.compile(model, fullgraph=True)
    torch.testing.assert_close(outputs_and_gradients(compiled, [3, 0, 5]), outputs_and_gradients(model, [3, 0, 5]))


def test_inductor_divides_integers_by_lengths():
    def divide(x):
        return x.roll(2, 1), F.avg_pool1d(x.mT, 3, 1, 1, count_include_pad=False)

    x = jagged.from_lengths(torch.randint(99, (19, 1)), [3, 11, 5])  # which end in part of a vector
    for found, expected in zip(torch.compile(divide, fullgraph=True)(x), divide(x), strict=True):
        testing.assert_close(found, expected)


@pytest.mark.parametrize("pairs", [False, True], ids=["one ragged axis", "two"])
def test_every_symbolic_size_is_an_argument_of_its_graph(pairs):
    """Inductor's caches drop the guards on any other, and then serve code that was made for another size."""
    missing = []

    def note(graph, inputs):
        sizes = free_symbols([x for x in inputs if isinstance(x, torch.SymInt)])
        missing.append({*free_symbols([x for x in inputs if torch.is_tensor(x)])} - {*sizes})
        return make_boxed_func(graph)

    x = random_rows([3, 0, 8], 4)
    x = (x @ x.mT if pairs else x).requires_grad_()
    torch.compile(lambda x: x.sin() * 2, fullgraph=True, backend=aot_autograd(fw_compiler=note))(x).sum().backward()
    assert missing == [set(), set()]


def test_inductor_convolves_every_batch_in_one_graph():
    net, counter = nn.Conv1d(4, 2, 2, stride=3).to(DEVICE, torch.float64), CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda x: net(x.mT).sin().sum(), fullgraph=True, backend=counter)
    for lengths in ([3, 0, 8], [9, 4, 7]):
        x = random_rows(lengths, 4, requires_grad=True)
        found, expected = (torch.autograd.grad(y, [x, *net.parameters()]) for y in (compiled(x), net(x.mT).sin().sum()))
        for pair in zip(found, expected, strict=True):
            testing.assert_close(*pair)
    assert counter.frame_count == 1


@pytest.mark.parametrize("learned", ["x", "weight", "bias"])
@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
def test_a_compiled_convolution_follows_autocast(convolve, learned):
    operands = {"x": random_rows([3, 0, 8], 4).mT, "weight": randn(4, 4, 3), "bias": randn(4)}
    operands = {name: operand.float().requires_grad_(name == learned) for name, operand in operands.items()}

    def run(x, weight, bias):
        with torch.autocast(DEVICE, torch.bfloat16):
            return convolve(x, weight, bias, padding=1)

    found, expected = torch.compile(run, fullgraph=True, backend="aot_eager")(**operands), run(**operands)
    assert found.dtype is torch.bfloat16
    testing.assert_close(found, expected)
    testing.assert_close(*(torch.autograd.grad(y.sum(), operands[learned])[0] for y in (found, expected)))


class LanguageModel(nn.Module):
    """As people write it for dense input."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(11, 8), nn.Embedding(64, 8)
        self.norm, self.qkv, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 11)

    def block(self, x):
        rows, length, width = x.shape
        q, k, v = (part.view(rows, length, 2, -1).transpose(1, 2) for part in self.qkv(self.norm(x)).split(width, 2))
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(rows, length, width)

    def forward(self, ids, shifts=False, run=lambda block, x: block(x)):
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        logits = self.head(run(self.block, x))
        scores, labels = (logits[:, :-1], ids[:, 1:]) if shifts else (logits, ids)
        return logits, F.cross_entropy(scores.reshape(-1, 11), labels.reshape(-1))


def assert_trains_alike(compiled, net, lengths, tolerance=None, **options):
    ids = jagged.from_lengths(torch.randint(11, (sum(lengths),), device=DEVICE), lengths)
    results = [
        (logits.values(), loss, *torch.autograd.grad(loss, list(net.parameters())))
        for logits, loss in (compiled(ids, **options), net(ids, **options))
    ]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shifts", [False, True])
def test_twenty_batches_compile_at_most_two_graphs(shifts):
    net, counter = LanguageModel().to(DEVICE, torch.float64), CompileCounterWithBackend(COMPILER)
    compiled, generator = torch.compile(net, fullgraph=True, backend=counter), random.Random(0)
    for _ in range(20):
        lengths = [generator.choice([0, 1, generator.randint(2, 64)]) for _ in range(generator.randint(1, 12))]
        assert_trains_alike(compiled, net, [*lengths, generator.randint(3, 64)], shifts=shifts)
    assert counter.frame_count <= 2


def test_checkpointing_and_autocast():
    net = LanguageModel().to(DEVICE)
    run = functools.partial(checkpoint, use_reentrant=False)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_trains_alike(torch.compile(net, fullgraph=True, backend=COMPILER), net, [9, 0, 30], 0.05, run=run)


def test_inductor_joins_no_gradients_of_a_fused_projection():
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.fx_passes.post_grad import post_grad_passes
    from torch._inductor.virtualized import V

    seen = set()

    def note_operators(graph, inputs, **options):
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            post_grad_passes(optimized := copy.deepcopy(graph), False)
        seen.update(node.target for node in optimized.graph.nodes)
        return make_boxed_func(graph.forward)

    net = LanguageModel().to(DEVICE, torch.float64)
    backend = functools.partial(compile_fx, inner_compile=note_operators)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert_trains_alike(torch.compile(net, fullgraph=True, backend=backend), net, [3, 0, 5])
    assert torch.ops.jagged.attention_joined_bwd.default in seen and torch.ops.aten.cat.default not in seen


@pytest.mark.parametrize(
    "build",
    [
        lambda values, lengths: JaggedTensor(values, F.pad(lengths.cumsum(0), (1, 0)), 6),
        lambda values, lengths: jagged.from_lengths(values, lengths, 6),
        lambda values, lengths: jagged.from_lengths(values, [2, 0, values.size(0) - 2]),
        lambda values, lengths: jagged.from_lengths(values, lengths, 6).with_values(values[:, 0] * 2),
        lambda values, lengths: jagged.from_rows([values[:2], values[:0], values.sin()], dtype=torch.float32),
        lambda values, lengths: jagged.from_dense(values.expand(2, -1, -1), (1, values.size(0)), padding_side="left"),
        lambda values, lengths: jagged.from_dense(
            values.expand(3, -1, -1), like=jagged.from_lengths(values, lengths, 6)
        ),
    ],
    ids=["offsets", "lengths", "numbers", "with_values", "rows", "dense", "like"],
)
def test_construction_inside_the_graph(build):
    def running_sums(values, lengths):
        x = build(values, lengths)
        return x.cumsum(1), x.lengths(), x.inverse_offsets(), x.mask(), x.positions().values(), x.to_dense()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(running_sums, fullgraph=True, backend=counter)
    for lengths in ([3, 0, 4], [1, 6, 2], [5, 5, 0], [6, 0, 2]):
        values = randn(sum(lengths), 2, requires_grad=True)
        results = [
            (x.shape, x.values(), *rest, *torch.autograd.grad(x.square().sum(), values))
            for x, *rest in (run(values, tensor(lengths)) for run in (compiled, running_sums))
        ]
        torch.testing.assert_close(*results)
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    ("lengths", "bound", "message"),
    [([2, 2], None, "add up to the number of values"), ([4, -1], None, "negative"), ([1, 2], 1, "max_len is 1")],
)
def test_wrong_lengths_are_refused_while_compiling(lengths, bound, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda values: jagged.from_lengths(values, lengths, bound), backend="aot_eager")(randn(3))


@pytest.mark.parametrize(
    "build",
    [
        lambda dense: jagged.from_rows(row[: place + 1] for place, row in enumerate(dense)),
        lambda dense: jagged.from_rows([dense[0, :1].detach(), dense[1].detach()], requires_grad=True),
        lambda dense: jagged.from_dense(dense, tensor([1, 2])),
        lambda dense: jagged.from_dense(dense, mask=tensor([[1, 0], [1, 1]])),
    ],
    ids=["generator", "leaf", "lengths", "mask"],
)
def test_other_construction_runs_between_graphs(build):
    dense = randn(2, 2, requires_grad=True)
    x = torch.compile(build, backend="aot_eager")(dense)
    testing.assert_close(x, [dense[0, :1], dense[1]])
    assert x.requires_grad and x.is_leaf == build(dense).is_leaf


def test_offsets_are_checked_inside_the_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def build(values, offsets):
        x = JaggedTensor(values, offsets, 3)
        return x * x.positions() + x.max_len

    testing.assert_close(build(tensor([1, 2, 3]), tensor([0, 1, 3])), [[3], [3, 6]])
    if DEVICE == "cpu":  # a failed assertion on a GPU would end the process
        with pytest.raises(RuntimeError, match="offsets must rise from 0"):
            build(tensor([1, 2, 3]), tensor([0, 4, 3]))


@pytest.mark.parametrize("view", [lambda x: x.mT, lambda x: x[..., :2], lambda x: x.mul_(2).sin()])
def test_views_and_edits_of_an_input(view):
    x = random_rows([2, 0, 3], 4)
    twin = x.clone()
    testing.assert_close(torch.compile(view, fullgraph=True, backend="aot_eager")(x), view(twin))
    testing.assert_close(x, twin)


def test_functional_operators():
    def round_trip(dense, offsets):
        packed = functional.pack_sequence([dense], offsets, 3)
        return functional.cat(functional.unpack_sequence(packed * 2, offsets, 3, 2, "right"), 1)

    dense, offsets = randn(3, 3, requires_grad=True), tensor([0, 2, 2, 3], dtype=torch.uint32)
    found, expected = (
        torch.compile(round_trip, fullgraph=True, backend="aot_eager")(dense, offsets),
        round_trip(dense, offsets),
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), dense) for result in (found, expected)))


def registered_calls():
    ops, values, offsets, dense = torch.ops.jagged, randn(5, 4), tensor([0, 2, 2, 5]), randn(3, 3, 4)
    square = tensor([2, 0, 1]), tensor([0, 4, 4, 5])
    yield ops.inverse_offsets, (offsets, 5, 1)
    yield ops.to_dense, (values, offsets, 4, "left", 1.5)
    yield ops.from_dense, (dense.mT, offsets, 5, "right", None)
    yield ops.combine, (values.t().contiguous().t(), dense[..., :1], offsets, "mul", "right", torch.float64)
    for placement, operand in (("right", dense), ("row", dense[:, :1]), ("column", dense[:1])):
        yield ops.combine_bwd, (values, values, operand, offsets, "mul", placement, 3, operand.size(1), True)
    yield ops.combine_bwd, (values, None, None, offsets, "add", "right", 3, 3, False)
    yield ops.cat, ([values, values], 1)
    yield ops.cat_rows, ([values, values], [offsets, offsets])
    yield ops.split_rows, (randn(10, 4), [offsets, offsets], [5, 5])
    yield ops.square_mul, (values[:, 0], dense[0], *square)
    yield ops.square_sum, (values[:, 0], values[:, 1], *square, 2, 3)


def test_registered_ops_match_their_schemas_and_fakes(backend):
    for op, arguments in registered_calls():
        report = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(report.values()) == {"SUCCESS"}
