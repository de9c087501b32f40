"""The interpreter accepts much that the compiler does not, so every kernel is also built for a real target."""

import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent


def test_every_kernel_compiles_and_wide_copies_are_vectorised():
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    run = subprocess.run([sys.executable, "-m", "tests.compile_sm90"], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    launches = [json.loads(line) for line in run.stdout.splitlines()]

    source = "".join(path.read_text() for path in (ROOT / "kernels").rglob("*.py"))
    assert {launch["kernel"] for launch in launches} == set(re.findall(r"def (_\w+_kernel)\(", source))
    copies = "dense|cat|padded|spread|scan|attention|_product_|rmsnorm_.wd|gated|rope|append|merge|truncate"
    for launch in launches:
        assert not launch["idle"], f"ptxas can miscompile the branch to a loop that does nothing: {launch}"
        if launch["workload"] == "wide" and re.search(copies, launch["kernel"]):
            assert "v4.b32" in launch["stores"] or "large" in launch["kernel"], launch
        if launch["workload"] == "wide" and re.search("attention|product", launch["kernel"]):
            assert launch["asynchronous"], launch
