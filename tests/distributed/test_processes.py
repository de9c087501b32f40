"""Report each check that processes under torchrun make as a test of its own."""

import os
import re

import pytest

from tests.distributed.launch import ROOT, checks_in, failures, torchrun

# The number of ranks, the backend, the device and the modules of checks. Ranks on CUDA share one GPU.
RUNS = {
    "two": (2, "gloo", "cpu", ["collectives", "mismatches", "training"]),
    "three": (3, "gloo", "cpu", ["collectives", "mismatches"]),
    "two-on-cuda": (2, "gloo", "cuda", ["collectives", "mismatches", "training", "on_gpu"]),
    "nccl": (1, "nccl", "cuda", ["collectives", "training", "on_gpu"]),
    "nccl-with-gloo": (1, "cpu:gloo,cuda:nccl", "cuda", ["collectives", "on_gpu"]),
}
CHECKS = [
    pytest.param(run, check, marks=[pytest.mark.gpu] if device == "cuda" else [])
    for run, (_, _, device, modules) in RUNS.items()
    for module in modules
    for check in checks_in(module)
]


@pytest.mark.parametrize(("run", "check"), CHECKS)
def test_on_every_rank(run, check, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    if found := failures(check, shared / f"torchrun-{run}", *RUNS[run]):
        pytest.fail("\n".join(found), pytrace=False)


def test_the_script_in_the_docs(tmp_path):
    page, script = (ROOT / "docs" / "distributed.md").read_text(encoding="utf-8"), tmp_path / "train.py"
    script.write_text(re.search(r"^```python train\.py\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)[1])
    status, output = torchrun(2, script)
    assert status == 0, output
