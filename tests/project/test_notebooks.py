import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.huggingface.hub import require_model

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def outputs_of(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", ())]


def printed(notebook):
    """Standard output and the values of cells. Pictures and warnings vary with the libraries' versions."""
    return "".join(
        "".join(output["text"] if output.get("name") == "stdout" else output["data"]["text/plain"])
        for output in outputs_of(notebook)
        if output.get("name") == "stdout" or output["output_type"] == "execute_result"
    )


def test_it_is_stored_with_clean_outputs(path):
    notebook = json.loads(path.read_bytes())
    counts = [cell["execution_count"] for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert any("image/png" in output.get("data", ()) for output in outputs_of(notebook))
    assert not any(output.get("name") == "stderr" for output in outputs_of(notebook))
    assert not re.search(r"(^|\s)/\w+/", printed(notebook))


def test_it_runs_and_prints_what_is_stored(path, tmp_path, monkeypatch):
    nbclient, nbformat, *_ = map(pytest.importorskip, ("nbclient", "nbformat", "ipykernel", "matplotlib"))
    # A kernel of our own, since the user's "python3" may be another interpreter.
    spec = tmp_path / "kernels" / "this-python" / "kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "this Python", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "kernels")]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other workers, more threads only wait for each other
    monkeypatch.delenv("JAGGED_BACKEND", raising=False)
    monkeypatch.delenv("MPLBACKEND", raising=False)

    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        for name in re.findall(r'^MODEL = "(.+)"$', cell.source, re.MULTILINE):
            require_model(name)
        if re.search(r"^import peft$", cell.source, re.MULTILINE):
            pytest.importorskip("peft")
    stored = printed(notebook)
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="this-python", timeout=300)
    assert printed(notebook) == stored
    assert any("image/png" in output.get("data", ()) for output in outputs_of(notebook))
