"""Apple's GPUs have no float64. The CPU stands in for one here, under a mode that refuses that dtype."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import jagged
from jagged import serving
from jagged_kernels.common import precision
from jagged_kernels.common.serving import Frequencies
from jagged_kernels.reference.serving.rope import rope_fwd
from tests.rules.cases import TABLE
from tests.rules.cases._check import run
from tests.rules.cases._operands import Operands

ASKS_FOR_IT = re.compile("double|float64|complex128|float_power")


class RefusingFloat64(TorchDispatchMode):
    """Sees what a JaggedTensor's rules do to plain tensors."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result = func(*args, **kwargs or {})
        if any(getattr(leaf, "dtype", None) in (torch.float64, torch.complex128) for leaf in tree_leaves(result)):
            raise AssertionError(f"{func} made a tensor of double precision")
        return result


@pytest.fixture(autouse=True)
def _lacking_float64(monkeypatch):
    monkeypatch.setattr(precision, "has_float64", lambda device: False)
    with jagged.backend("torch"):
        yield


def run_in_float32(case):
    operands = Operands(case, case.fit([3, 0, 5, 2]), device="cpu")
    for group in (operands.ragged, operands.dense):
        group.update({name: x.detach().float().requires_grad_() for name, x in group.items() if x.requires_grad})
    operands.net.float()
    names = operands.as_jagged()
    with RefusingFloat64():
        run(case, names, operands.leaves(operands.net))


@pytest.mark.parametrize("family", sorted({case.family for case in TABLE}))
def test_no_operator_makes_float64(family):
    failures = {}
    for case in TABLE:
        if case.family == family and not ASKS_FOR_IT.search(str(case)):
            try:
                run_in_float32(case)
            except AssertionError as error:
                failures[str(case)] = str(error)
    assert failures == {}


def test_the_mode_sees_inside_a_rule(monkeypatch):
    x = jagged.from_rows([[1.0, 2.0], [3.0]])
    monkeypatch.setattr(precision, "has_float64", lambda device: True)
    with RefusingFloat64(), pytest.raises(AssertionError, match="double precision"):
        x.repeat_interleave(torch.tensor([2, 1]), 0)


def test_only_apple_lacks_it_of_the_usual_devices(monkeypatch):
    monkeypatch.undo()
    found = [precision.widest_float(torch.device(kind)) for kind in ("cpu", "cuda", "mps")]
    assert found == [torch.float64, torch.float64, torch.float32]


def test_serving_makes_no_float64():
    x, weight = torch.randn(5, 2, 8, requires_grad=True), torch.ones(8)
    probs = jagged.from_lengths(torch.rand(7), [3, 4])
    chain, uniforms = torch.rand(2, 2, 9), torch.rand(2, 2)
    with RefusingFloat64():
        results = serving.rmsnorm(x, weight), serving.silu_and_mul(x), serving.merge_states(x[None], x[None, ..., 0])[0]
        sum(result.sum() for result in results).backward()
        for rows in (probs, chain[:, 0]):
            serving.sample(rows, temperature=0.5, top_k=2, top_p=0.5)
            serving.top_p_sampling_from_probs(rows, uniforms, 0.5)
            serving.top_p_renorm_prob(rows, 0.5)
            serving.top_k_renorm_prob(rows, 2)
        serving.chain_speculative_sampling(chain[:, :1], torch.ones(2, 1, dtype=torch.int64), uniforms, chain)


def test_rope_keeps_float64_on_the_host():
    """The meta device stands for the GPU, since the frequencies do come from the CPU in float64."""

    class OnTheDevice(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            dtypes.update(leaf.dtype for leaf in tree_leaves(result) if getattr(leaf, "is_meta", False))
            return result

    dtypes, q = set(), torch.empty(3, 2, 8, device="meta")
    indptr, starts = torch.tensor([0, 3], device="meta"), torch.tensor([5], device="meta")
    with OnTheDevice():
        rope_fwd(q, q, indptr, starts, q, q, False, Frequencies(1e4, 0.5, 0.1, 0.125, 1.0), 0)
    assert torch.float32 in dtypes and torch.float64 not in dtypes


@pytest.mark.parametrize("rope", [serving.apply_rope, serving.apply_llama31_rope])
@pytest.mark.parametrize("scale", [1.0, 0.01])
def test_rope_stays_accurate_far_into_a_sequence(monkeypatch, rope, scale):
    q, upstream = torch.randn(6, 2, 64, requires_grad=True), torch.randn(6, 2, 64)
    indptr, starts = torch.tensor([0, 2, 4, 6]), torch.tensor([0, 1 << 17, 1 << 24])

    def rotated():
        out = rope(q, q.detach(), indptr, starts, rope_scale=scale)[0]
        return out, *torch.autograd.grad(out, q, upstream)

    found = rotated()
    monkeypatch.setattr(precision, "has_float64", lambda device: True)
    torch.testing.assert_close(found, rotated(), rtol=0, atol=4e-6)


def test_counts_that_would_wrap_are_still_refused():
    with pytest.raises(ValueError, match="too many to count"):
        jagged.from_rows([[1.0, 2.0], [3.0, 4.0]]).repeat_interleave(torch.full((2, 2), 2**62), 1)


def test_a_quantile_of_more_ranks_than_float32_counts_is_refused():
    x = jagged.from_lengths(torch.arange(3.0), [3], (1 << 24) + 1)
    with pytest.raises(NotImplementedError, match=r"need float64.*x\.cpu\(\)"):
        x.quantile(0.5, 1)
