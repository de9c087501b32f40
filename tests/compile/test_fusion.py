"""The passes that fuse our ops with their neighbours.

Without a GPU they run on the graphs that Inductor would get, which are then run node by node: its C++ is slow to build.
"""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch.utils.checkpoint import checkpoint

import jagged
from jagged._base import compiler_names
from jagged._compile import fusion, patches
from jagged._compile.fusion import nodes
from jagged_kernels.common.prologue import decode
from tests.kernels.test_gpu import no_device_reads
from tests.oracle import DEVICE, assert_same_bits

LENGTHS = [5, 0, 37, 2, 9]


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Each graph after the passes."""
    seen, after_partition = [], fusion.after_partition

    def noting(module):
        after_partition(module)
        module.graph.lint()
        seen.append([(nodes.name_of(node), node.args) for node in module.graph.nodes if nodes.is_ours(node)])

    assert compiler_names.load_inductor()
    monkeypatch.setattr(fusion, "after_partition", noting)
    monkeypatch.setattr(nodes, "has_kernels", lambda tensor: True)
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True) if DEVICE == "cuda" else contextlib.nullcontext():
        yield seen


def passes_alone(module, inputs):
    def compiler(is_joint):
        def run(module, inputs):
            if is_joint:
                fusion.before_partition(module)
            fusion.after_partition(module)
            return make_boxed_func(module)

        return run

    def partition(module, *args, **kwargs):
        fusion.before_partition(module)
        return min_cut_rematerialization_partition(module, *args, **kwargs)

    options = {
        "partition_fn": partition,
        "decompositions": select_decomp_table(),
        "keep_inference_input_mutations": True,
    }
    return aot_autograd(fw_compiler=compiler(False), inference_compiler=compiler(True), **options)(module, inputs)


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="inductor" if DEVICE == "cuda" else passes_alone, **options)


def operands(lengths=LENGTHS, width=16, dtype=torch.float32, requires_grad=True):
    def random(*shape):
        return torch.randn(*shape, width, dtype=dtype, device=DEVICE)

    tensors = jagged.from_lengths(random(sum(lengths)), lengths), random(len(lengths), 1), random(max(lengths))
    return [tensor.requires_grad_(requires_grad) for tensor in tensors]


def outcomes(function, inputs):
    """The results, and the gradients of their weighted sum."""
    results = function(*inputs)
    found = [x.values() if isinstance(x, jagged.JaggedTensor) else x for x in torch.utils._pytree.tree_leaves(results)]
    if losses := [
        (x * torch.arange(x.numel(), device=DEVICE).cos().view(x.shape)).sum() for x in found if x.requires_grad
    ]:
        grads = torch.autograd.grad(sum(losses), inputs, allow_unused=True)
        found += [x.values() if isinstance(x, jagged.JaggedTensor) else x for x in grads if x is not None]
    return found


def assert_as_eager(function, run, inputs):
    exact = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    for found, wanted in zip(outcomes(run, inputs), outcomes(function, exact), strict=True):
        scale = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(found.to(wanted.dtype), wanted, rtol=0, atol=2e-5 * scale, equal_nan=True)


def summary(graph):
    """Our ops, with the number of reductions and of stores of each fused one."""

    def describe(name, args):
        return f"fused {len(decode(args[2]).reductions)}+{len(decode(args[2]).stores)}" if "fused" in name else name

    return ", ".join(describe(*op) for op in graph if "inverse_offsets" not in op[0])


def shared_with_product(x, c, t):
    y = (x * c).sigmoid()
    return ((y @ t[:1].T).softmax(1) * y).sum(1)


def extreme_and_its_values(x, c, t):
    y = (x * c).exp()
    return y * (y == y.amax(1, keepdim=True))


# A chain, and what is left of our ops: without gradients; and in the forward and the backward graph.
CHAINS = {
    "modulate": (lambda x, c, t: F.silu(x * (1 + c) + c), "", "", "fused 2+1"),
    "mean of relu": (lambda x, c, t: x.relu().mean(1), "fused 1+0", "fused 1+1", ""),
    "standardize": (
        lambda x, c, t: (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1),
        *("reduce", "reduce", "fused 2+0"),
    ),
    "target pooling": (
        lambda x, c, t: ((x * c).sum(-1, keepdim=True).softmax(1) * x).sum(1),
        *("reduce, fused 1+0", "reduce, fused 1+0", "row_map, fused 1+0"),
    ),
    "softmax": (lambda x, c, t: (x.softmax(1) * x).sum(1), "reduce, fused 1+0", "reduce, fused 1+1", "row_map"),
    "padded": (lambda x, c, t: F.silu(x * (c + t)), "", "", "combine_bwd"),
    "costly": (lambda x, c, t: F.gelu(x).sum(1), "reduce", "reduce", ""),
    "alone": (lambda x, c, t: x * c, "combine", "combine", "combine_bwd"),
    "table": (lambda x, c, t: F.gelu(x + t).sum(1), "fused 1+0", "fused 1+0", "combine_bwd"),
    "norm": (lambda x, c, t: F.layer_norm(x, (16,), t[0]).norm(dim=1), "fused 1+0", "fused 1+0", ""),
    "stored before": (shared_with_product, "reduce, fused 1+0", "reduce, fused 1+0", "row_map, fused 1+1"),
    "extreme": (extreme_and_its_values, "fused 1+1", "fused 1+1", "fused 1+1"),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_fuse_and_agree_with_eager(name, requires_grad, graphs):
    function, *expected = CHAINS[name]
    assert_as_eager(function, compiled(function), operands(requires_grad=requires_grad))
    assert [*map(summary, graphs)] == (expected[1:] if requires_grad else expected[:1])


def test_the_first_of_equal_extremes_is_found_and_gets_the_gradient(backend, graphs):
    def function(x, c, t):
        return *(x.floor() * 0.5 + c).max(1), x.relu().argmin(1)

    assert_as_eager(function, compiled(function), operands([5, 37, 2, 9]))
    assert {name for name, _ in graphs[0]} >= {"fused_reduce"} and "reduce" not in dict(graphs[0])


POINTWISE = [
    *(torch.neg, torch.abs, torch.sign, torch.relu, torch.reciprocal, torch.sigmoid, torch.exp, torch.exp2),
    *(torch.log, torch.log2, torch.sqrt, torch.rsqrt, torch.erf, torch.sin, torch.cos, torch.floor, torch.ceil),
    *(torch.isnan, torch.square, F.silu, F.leaky_relu, torch.Tensor.bool),
    lambda x: x.sub(x.clamp(-1, 0.5), alpha=3) + x**3,
    lambda x: (x == 0.1) | (x < -1) & ~(x <= -3),
    lambda x: (x != 1).logical_and(x >= 0.1).logical_or(x.logical_not()),
    lambda x: x.masked_fill(x > 0.1, -torch.inf) / 3 + x.half(),
    lambda x: x.nan_to_num(0, 0, 0).int() * 3 - 1,
]
FROM_LIBDEVICE = [torch.tanh, torch.expm1, torch.log1p, lambda x: x**1.5, lambda x: 2.5**x]  # not in the interpreter


def test_every_step_agrees_with_torch(backend, graphs, monkeypatch):
    monkeypatch.setattr(fusion.reductions, "_BUDGET", 1000)
    functions = POINTWISE + FROM_LIBDEVICE * (backend == "torch" or DEVICE == "cuda")
    values = torch.tensor([0, 0.1, 1, -2.5, 7.25, torch.inf, -torch.inf, torch.nan], device=DEVICE)
    x = jagged.from_lengths(values.repeat(2).view(2, 8), [1, 1])
    found = compiled(lambda x: [function(x).sum(1) for function in functions])(x)
    for function, result in zip(functions, found, strict=True):
        torch.testing.assert_close(result[1], function(values)[None].sum(0), equal_nan=True)
    assert {name for name, _ in graphs[0]} == {"fused_reduce"}


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_stream_of_batches_takes_no_more_graphs(dynamic, graphs):
    def function(x, c, t):
        return ((x * c).exp() + c).mean(1), F.silu(x * c)

    run = compiled(function, dynamic=dynamic)
    for lengths in (LENGTHS, [3, 9, 0, 0, 4], [6, 2, 4], [0] * 9 + [40]):
        assert_as_eager(function, run, operands(lengths, requires_grad=False))
    assert [*map(summary, graphs)] == ["fused 1+1"] * (1 if dynamic else 2)


def test_a_dynamic_width_that_is_not_aligned_keeps_the_kernels(graphs):
    function, run = CHAINS["modulate"][0], compiled(CHAINS["modulate"][0], dynamic=True)
    for width in (16, 32, 6, 7):
        assert_as_eager(function, run, operands(width=width, requires_grad=False))
    assert [*map(summary, graphs)] == ["", "combine, combine"]


def test_what_must_be_stored_has_strides_that_any_torch_can_order(monkeypatch):
    def function(x, c, t):
        return F.silu(x * c.sin())

    strides, force = [], compiler_names.force_stride_order
    monkeypatch.setattr(compiler_names, "force_stride_order", lambda x, own: strides.append(own) or force(x, own))
    assert_as_eager(function, compiled(function, dynamic=True), operands(requires_grad=False))
    assert strides == [(1,)]


def test_at_a_width_that_inductor_cannot_vectorize_our_kernel_gathers(graphs):
    def function(x, c, t):
        return F.silu(x * c + t)

    assert_as_eager(function, compiled(function), operands(width=20))
    assert [*map(summary, graphs)] == ["fused 0+1", "fused 1+2, combine_bwd"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_gather_reads_padding_on_either_side(side, graphs):
    def function(x, dense):
        return (jagged.from_dense(dense, like=x, padding_side=side) + 1).values()

    x, dense = operands(requires_grad=False)[0], torch.randn(5, 40, 16, device=DEVICE)
    assert compiled(function)(x, dense).equal(function(x, dense))
    assert [*map(summary, graphs)] == [""]


def test_a_token_without_an_entry_meets_zero(graphs):
    def function(dense, offsets, rows):
        return jagged.functional.dense_to_jagged(dense, offsets, rows, check=False) + 1

    inputs = torch.ones(2, 2, 1), torch.tensor([0, 3, 4]), torch.tensor([0, 0, 0, 1, 2, -7])
    assert compiled(function)(*[x.to(DEVICE) for x in inputs]).flatten().tolist() == [2, 2, 1, 2, 1, 1]
    assert [*map(summary, graphs)] == [""]


def test_an_input_is_read_before_it_is_edited():
    def function(x, c):
        total = (x * c).exp().sum(1)
        c.zero_()
        return total

    x, c, _ = operands(requires_grad=False)
    torch.testing.assert_close(function(x, c.clone()), compiled(function)(x, c))
    assert not c.any()


def test_a_random_mask_is_stored_and_its_numbers_are_not(graphs):
    x = operands(requires_grad=False)[0]
    kept = compiled(lambda x: (2 * x * (torch.rand_like(x) > 0.5)).sum(1))(torch.ones_like(x))
    assert 0.7 < kept.sum() / x.values().numel() < 1.3 and kept.remainder(2).eq(0).all()
    (inputs,) = [args[0] for name, args in graphs[0] if name == "fused_reduce"]
    assert {node.meta["val"].dtype for node in inputs} == {torch.bool, torch.float32} and len(inputs) == 2


def test_a_checkpoint_recomputes_fused_ops():
    def function(*inputs):
        return checkpoint(CHAINS["standardize"][0], *inputs, use_reentrant=False).sin()

    assert_as_eager(function, compiled(function), operands())


def test_without_a_name_of_inductor_nothing_is_patched(monkeypatch):
    passes = compiler_names.compile_fx.post_grad_passes
    monkeypatch.delattr(torch._inductor.pattern_matcher, "fwd_only")
    patches._patch_inductor()
    assert compiler_names.compile_fx.post_grad_passes is passes and not compiler_names.missing


def test_inductor_runs_both_passes(graphs):
    """With its own partitioner, up to the point where it would generate code."""

    def passes_only(module, inputs, **options):
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            compiler_names.compile_fx._recursive_post_grad_passes(copy.deepcopy(module))
        return make_boxed_func(module.forward)

    function, _, *expected = CHAINS["modulate"]
    backend = functools.partial(compiler_names.compile_fx.compile_fx, inner_compile=passes_only)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert_as_eager(function, torch.compile(function, fullgraph=True, backend=backend), operands())
    assert [*map(summary, graphs)] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_results_are_the_same_bits_every_time_with_no_device_read(mode):
    def function(x, c, t):
        return CHAINS["target pooling"][0](CHAINS["standardize"][0](F.silu(x * c + c), c, t), c, t)

    run, batches = compiled(function, mode=mode), [operands(rows) for rows in ([9000, 0, 3, 700], [3, 700, 0, 9000])]
    first = [[x.clone() for x in outcomes(run, inputs)] for inputs in batches]
    for _ in range(3):
        for inputs, expected in zip(batches, first, strict=True):
            with no_device_reads():
                found = outcomes(run, inputs)
            for actual, wanted in zip(found, expected, strict=True):
                assert_same_bits(actual, wanted)
    assert_as_eager(function, run, batches[1])


@pytest.mark.gpu
def test_inductor_never_writes_over_the_cached_inverse():
    def function(x, c):
        counts = (x * c + 1).values().flatten().int()  # as large as the inverse, which is free by then
        return counts.sort().values.cumsum(0, dtype=torch.int32) * 2

    x, c, _ = operands(width=1, requires_grad=False)
    expected = x.inverse_offsets().clone()
    compiled(function)(x, c)
    assert (x * torch.arange(5, device=DEVICE).view(5, 1, 1)).values().equal(x.values() * expected[:, None])


def test_a_gradient_on_other_rows_is_refused_on_the_host_alone(monkeypatch):
    seen = []
    monkeypatch.setattr(fusion, "after_partition", lambda module: seen.extend(map(nodes.name_of, module.graph.nodes)))
    result = compiled(lambda x: x.sin())(operands()[0])
    with pytest.raises(ValueError, match="backward: row 0 has length 5"):
        result.backward(operands(LENGTHS[::-1])[0].detach(), retain_graph=True)
    result.backward(operands()[0].detach())
    assert "cos" in seen and "_assert_async" not in seen


@pytest.mark.gpu
def test_a_softmax_of_large_half_precision_scores_adds_up_to_one():
    x, c, _ = operands(width=128, dtype=torch.bfloat16, requires_grad=False)

    def function(x, c):
        return ((x * c * 100).sum(-1, keepdim=True).softmax(1) * (x * 0 + 1)).sum(1)

    expected = (x.lengths() > 0)[:, None].expand(-1, 128).bfloat16()
    torch.testing.assert_close(compiled(function)(x, c), expected, rtol=0.01, atol=0)


def test_transposed_values_give_contiguous_results_and_no_prologue(graphs):
    def function(x, c):
        return (x * c).values().view(-1).exp(), x.exp().sum(1), x.mean(1), torch.var_mean(x, 1)[1]

    x, c, _ = operands(requires_grad=False)
    x = x.with_values(x.values().T.contiguous().T)
    found = compiled(function)(x, c)
    torch.testing.assert_close(found, function(x, c), equal_nan=True)
    assert "fused" not in summary(graphs[0]) and found[2].data_ptr() != found[3].data_ptr()
