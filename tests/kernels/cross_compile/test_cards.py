"""The interpreter accepts much that the compiler does not, so kernels are also built for real cards."""

import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from tests.kernels.cross_compile.__main__ import faults_of
from tests.kernels.cross_compile.samples import EVERY_KERNEL

ROOT = pathlib.Path(__file__).parents[3]


def cross_compile(*jobs, **variables):
    """The facts of each kernel, from a process that does not interpret them."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    command = [sys.executable, "-m", "tests.kernels.cross_compile", "--json", *jobs]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    reports = [json.loads(line) for line in run.stdout.splitlines()]
    assert run.returncode == 0, ([report["faults"] for report in reports], run.stderr)
    return [report | facts for report in reports for facts in report.pop("kernels")]


def test_every_kernel_compiles_for_sm90_and_wide_copies_are_vectorised():
    kernels = cross_compile(f"sm_90:{','.join(EVERY_KERNEL)}")
    source = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    assert {facts["kernel"] for facts in kernels} == set(re.findall(r"def (_\w+_kernel)\(", source))
    copies = (
        "dense|cat|padded|row_map|scan|attention|_product_|rmsnorm_.wd|gated|rope|append|merge_.wd|decode_fwd|truncate"
    )
    copies += "|reorder|windows|group_norm"
    for facts in kernels:
        if facts["sample"] == "wide" and re.search(copies, facts["kernel"]):
            assert "v4.b32" in facts["stores"] or "large" in facts["kernel"], facts
        if facts["sample"] == "wide" and re.search("attention|hopper|product", facts["kernel"]):
            assert facts["asynchronous"], facts


def test_cards_without_tf32x3_or_with_wide_warps():
    kernels = cross_compile("gfx942:float32,longest-norm", "sm_75:float32", TRITON_DEFAULT_FP_FUSION="0")
    precisions = {(facts["card"], precision) for facts in kernels for precision in facts["precisions"]}
    assert precisions == {("gfx942", "tf32")}  # full precision goes unnamed
    assert [facts["threads"] for facts in kernels if "rmsnorm" in facts["kernel"]] == [1024]
    assert all(facts["fuses"] for facts in kernels)


@pytest.mark.parametrize("excess", [{"shared": 65537}, {"threads": 2048}, {"idle": True}])
def test_each_fault_is_seen(excess):
    facts = {"kernel": "_kernel", "shared": 65536, "threads": 1024, "idle": False}
    assert not list(faults_of("gfx942", "wide", [facts], None))
    assert len(list(faults_of("gfx942", "wide", [facts | excess], "too large"))) == 2
