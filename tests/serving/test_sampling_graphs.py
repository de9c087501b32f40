"""The samplers in compiled and captured graphs, and on whole vocabularies."""

import math

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import jagged
from jagged import serving, testing
from tests.oracle import DEVICE, tensor


def every_sampler(logits, uniforms, top_k):
    probs = logits.softmax(1)
    planes = torch.stack([probs, probs * probs], 1)
    drawn = serving.sampling_from_probs(probs, uniforms[0])
    return (
        drawn,
        *serving.top_k_top_p_sampling_from_probs(probs, uniforms, top_k, 0.8),
        *serving.min_p_sampling_from_probs(probs, uniforms, 0.1),
        serving.top_p_renorm_prob(probs, 0.7),
        serving.top_k_mask_logits(logits, top_k),
        serving.chain_speculative_sampling(planes[:, :1], drawn[:, None], uniforms[:2].t(), planes),
        serving.sample(logits, temperature=0.7, top_k=top_k * 0 + 1, top_p=0.9),
    )


def inputs(rows, width, is_jagged):
    logits = torch.randn(rows, width, device=DEVICE)
    if is_jagged:
        logits = jagged.from_dense(logits, [width - row for row in range(rows)])
    return logits, torch.rand(8, rows, device=DEVICE), torch.randint(1, 9, (rows,), device=DEVICE)


def assert_all_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        (testing if isinstance(ours, jagged.JaggedTensor) else torch.testing).assert_close(ours, theirs)


@pytest.mark.parametrize("is_jagged", [False, True])
def test_new_batches_do_not_keep_compiling(is_jagged):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(every_sampler, fullgraph=True, backend=counter)
    for rows in (3, 4, 5):
        arguments = inputs(rows, 10 * rows, is_jagged)
        assert_all_close(compiled(*arguments), every_sampler(*arguments))
    assert counter.frame_count <= 2


def test_a_compiled_sample_draws_afresh_and_takes_a_generator():
    logits = torch.zeros(4, 1000, device=DEVICE)
    compiled = torch.compile(lambda x: serving.sample(x, top_p=0.9), fullgraph=True, backend="aot_eager")
    assert compiled(logits).tolist() != compiled(logits).tolist()
    compiled = torch.compile(lambda x, generator: serving.sample(x, generator=generator), backend="aot_eager")
    ours, theirs = (torch.Generator(DEVICE).manual_seed(1) for _ in range(2))
    for _ in range(2):
        assert compiled(logits, ours).tolist() == serving.sample(logits, generator=theirs).tolist()


def test_numpy_scalars_are_numbers_in_a_compiled_graph_too():
    compiled = torch.compile(lambda x, k: serving.top_k_mask_logits(x, k), fullgraph=True, backend="aot_eager")
    assert compiled(tensor([[1.0, 2.0]]), np.int64(1)).tolist() == [[-math.inf, 2]]
    with pytest.raises(ValueError, match="top_k must be at least 1, but it is 0"):
        compiled(tensor([[1.0, 2.0]]), np.int64(0))


def test_registered_ops_match_their_schemas_and_fakes(backend):
    ops, probs, uniforms = torch.ops.jagged, torch.rand(2, 3, 4, device=DEVICE), torch.rand(2, 3, device=DEVICE)
    settings = [tensor([1, 2, 3]), None, None, None], [0.0, 0.5, 0.0, 1.0]
    for op, arguments in (
        (ops.draw, (probs[0], None, 4, uniforms, *settings, False, "joint")),
        (ops.draw, (probs[0, 0], tensor([0, 1, 1, 4]), 3, uniforms, *settings, True, "sample")),
        (ops.truncate, (probs[0].t().half(), None, 3, None, 0.5, "top_p")),
        (ops.truncate, (probs[0, 0], tensor([0, 1, 1, 4]), 3, tensor([1, 2, 3]), 0.0, "logits")),
        (ops.verify_chain, (probs, None, 4, probs[:, 1:], tensor([[0, 1], [2, 3]]), uniforms)),
    ):
        report = torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("is_jagged", [False, True])
def test_a_captured_graph_follows_new_inputs(is_jagged):
    arguments = inputs(5, 9000, is_jagged)
    every_sampler(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found, drawn = every_sampler(*arguments), serving.sample(arguments[0])
    seen = set()
    for _ in range(3):
        for old, new in zip(arguments, inputs(5, 9000, is_jagged), strict=True):
            old.copy_(new)
        graph.replay()
        assert_all_close(found, every_sampler(*arguments))
        seen.add(tuple(drawn.tolist()))
    assert len(seen) == 3


@pytest.mark.gpu
def test_a_slice_of_the_uniforms_needs_no_new_kernel():
    from jagged_kernels.serving.draw import _draw_kernel

    probs, uniforms = torch.eye(64, device=DEVICE)[:3], torch.rand(4, 3, device=DEVICE)
    variants = set()
    for own in uniforms:
        assert serving.sampling_from_probs(probs, own).tolist() == [0, 1, 2]
        variants.add(len(_draw_kernel.compiled))
    assert len(variants) == 1


def exact_probabilities(rows, width, spread):
    """Multiples of 2^-23 that sum to at most 1, so that no order of summation matters."""
    return ((spread * torch.randn(rows, width, device=DEVICE)).softmax(1) * 2**23).floor() / 2**23


@pytest.mark.gpu
@pytest.mark.parametrize("width, is_jagged", [(128_256, False), (50_257, False), (262_208, True), (3_000, False)])
def test_whole_vocabularies_match_the_references_exactly(width, is_jagged):
    probs = torch.cat([exact_probabilities(16, width, spread) for spread in (0, 0.1, 1, 3, 8)])
    probs[::7] = probs[::7].sort().values
    if is_jagged:
        probs = jagged.from_dense(probs, [width - row**3 // 2 for row in range(79)] + [0])
    uniforms = torch.rand(32, 80, device=DEVICE)
    k, p = (2 ** (18 * torch.rand(80, device=DEVICE))).long(), torch.rand(80, device=DEVICE)

    def results():
        logits = probs.log().bfloat16()
        return [
            serving.sampling_from_probs(probs, uniforms[0]),
            *serving.min_p_sampling_from_probs(probs, uniforms, p),
            *serving.top_k_top_p_sampling_from_probs(probs, uniforms, k, p, "joint"),
            *serving.top_k_top_p_sampling_from_probs(probs, uniforms, k, p),
            serving.top_p_renorm_prob(probs, p),
            serving.top_k_renorm_prob(probs, k),
            serving.top_k_mask_logits(logits, k),
            serving.sample(logits, temperature=0),
        ]

    found = results()
    with jagged.backend("torch"):
        expected = results()
    for ours, theirs, again in zip(found, expected, results(), strict=True):
        assert torch.equal(ours, again)
        if ours.dim() == 1:
            # The point, a product, is rounded; a fused subtraction then sees it unrounded.
            assert (ours != theirs).sum() <= 1
        else:
            assert torch.equal(ours, theirs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sample_follows_the_softmax_on_a_whole_vocabulary(dtype):
    logits, draws = (3 * torch.randn(128_256, device=DEVICE)).to(dtype), 20_000
    probs = (logits.double() / 0.8).softmax(0)
    for settings, kept in (({}, probs), ({"top_p": 0.9}, serving.top_p_renorm_prob(probs[None], 0.9)[0].double())):
        tokens = serving.sample(logits.expand(draws, -1), temperature=0.8, **settings)
        assert (kept[tokens] > 0).all()
        # Kolmogorov and Smirnov's distance at the level 1e-4, in the order of the tokens and in that of their rank.
        for order in (torch.arange(128_256, device=DEVICE), probs.argsort()):
            gaps = (tokens.bincount(minlength=128_256) / draws - kept)[order].cumsum(0)
            assert gaps.abs().max() < math.sqrt(math.log(2e4) / 2 / draws)


@pytest.mark.gpu
def test_past_two_to_the_31_entries_and_the_longest_row():
    logits = torch.zeros(33, 2**26, dtype=torch.bfloat16, device=DEVICE)
    peaks = torch.randint(2**26, (33, 1), device=DEVICE)
    logits.scatter_(1, peaks, 50)
    assert torch.equal(serving.sample(logits, top_k=3), peaks[:, 0])
    assert torch.equal(serving.top_k_mask_logits(logits, 1).isfinite().nonzero()[:, 1], peaks[:, 0])
