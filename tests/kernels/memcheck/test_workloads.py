"""The workloads without the sanitizer. The interpreter checks each access in its place, and a GPU the streams."""

import pytest
import torch
from hypothesis import settings

pytest.importorskip("triton")

from tests.kernels.memcheck import checks
from tests.kernels.memcheck.workloads import FORMS, WORKLOADS
from tests.oracle import DEVICE

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, `make memcheck` does this")


@interpreted
def test_every_kernel_stays_inside_its_tensors_on_garbage(backend):
    seeds = range(settings.default.max_examples // 30)
    assert checks.gaps([checks.survey(workload, FORMS["tiny tiles"], seeds) for workload in WORKLOADS.values()]) == {}


@interpreted
def test_gaps_and_overruns_are_seen(backend):
    gaps = checks.gaps([checks.survey(WORKLOADS["large_products"], FORMS["tiny tiles"], [])])
    assert set(gaps.values()) == {"never launched", "never given garbage"}
    with pytest.raises(Exception, match="a kernel reached outside its tensors"):
        checks.overrun()


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_on_a_side_stream(backend, name):
    checks.check_side_stream(WORKLOADS[name], FORMS["tiny tiles"])


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_seen(backend, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0)
    with pytest.raises(AssertionError, match="the streams differ"):
        checks.check_side_stream(WORKLOADS["layers"], FORMS["tiny tiles"])


@pytest.mark.gpu
def test_an_index_from_the_default_stream_is_seen(backend, monkeypatch):
    monkeypatch.setattr("jagged._base.torch_private.stream_of", lambda tensor: 0)
    with pytest.raises(AssertionError, match="belong to another stream"):
        checks.check_side_stream(WORKLOADS["products"], FORMS["tiny tiles"])
