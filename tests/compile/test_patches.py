"""When the patches to torch are applied, and what happens if torch lacks a name. Most need a fresh interpreter."""

import os
import pathlib
import subprocess
import sys
import types

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import jagged

ROOT = pathlib.Path(__file__).parents[2]

EAGER_STEP = """
import torch.nn.functional as F
ids = jagged.from_rows([[1, 2, 3], [4], [5, 6]])
embed, conv = torch.nn.Embedding(8, 4), torch.nn.Conv1d(4, 8, 3, padding=1)
heads = embed(ids).unflatten(2, (2, 2)).transpose(1, 2)
hidden = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)
logits = conv(F.layer_norm(hidden, [4]).transpose(1, 2)).transpose(1, 2)
(F.cross_entropy(logits.reshape(-1, 8), ids.view(-1)) + logits[:, 1:].sum()).backward()
assert embed.weight.grad[1:7].any(1).all()
"""

FIRST_COMPILATION = """
from torch.nn.attention.bias import causal_lower_right

def attend(q, k, bias):
    q, k = jagged.JaggedTensor(q, offsets, 2), jagged.from_lengths(k, [2, 1])
    result = torch.nn.functional.scaled_dot_product_attention(q, k, k, bias)
    return result, result.values()

offsets, arguments = torch.tensor([0, 1, 2]), (torch.zeros(2, 1), torch.tensor([[1.], [3.], [5.]]))
for run in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
    result, values = run(*arguments, causal_lower_right(2, 2))
    assert result.tolist() == [[[2]], [[5]]], result  # the upper left would give 1 in the first row
    result.zero_()
    assert not values.any()
"""

ONLY_DENSE_COMPILES = """
assert torch.compile(lambda x: x + 1, fullgraph=True, backend="eager")(torch.ones(1)) == 2
for function, x in ((lambda x: x * 2, ids), (lambda x: jagged.from_lengths(x, [1, 2]) * 2, torch.ones(3))):
    try:
        torch.compile(function, backend="eager")(x)
    except Exception as error:
        assert "jagged cannot be compiled with torch" in str(error) and name in str(error), error
    else:
        raise AssertionError("it compiled")
"""


def run(*parts):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    script = "\n".join(["import sys, torch", *parts])
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_dynamo_loads_only_for_the_first_compilation():
    """Torch itself loads sympy at the first `__torch_dispatch__` of any subclass."""
    imported = "import jagged; assert 'sympy' not in sys.modules"
    run(imported, EAGER_STEP, "assert 'torch._dynamo' not in sys.modules", FIRST_COMPILATION)


def test_dynamo_may_have_run_before_the_import():
    run("torch.compile(lambda x: x + 1, backend='eager')(torch.ones(1))", "import jagged", FIRST_COMPILATION)


def test_without_a_name_of_dynamo_only_compiling_raises():
    remove = "import torch._dynamo.backends.distributed as module; name = 'DDPOptimizer'; delattr(module, name)"
    run(remove, "import jagged", EAGER_STEP, ONLY_DENSE_COMPILES)


def test_without_the_names_that_eager_code_uses_only_compiling_raises():
    """They come back after the import, since torch itself needs them."""
    remove = """
places = {
    "FakeTensor": torch._subclasses.fake_tensor,
    "FunctionalTensor": torch._subclasses.functional_tensor,
    "CompileContext": torch._guards,
    "TracingContext": torch._guards,
    "_FrameExecStrategy": torch._C._dynamo.eval_frame,
}
removed = {name: vars(module).pop(name) for name, module in places.items()}
"""
    restore = "for name, module in places.items(): setattr(module, name, removed[name])"
    run(remove, "import jagged", restore, EAGER_STEP, ONLY_DENSE_COMPILES)


@pytest.mark.parametrize(("rows", "graphs"), [(torch.clone, 2), (lambda x: jagged.from_lengths(x, [1, 2]), 1)])
def test_only_dense_graphs_are_split_at_the_buckets_of_ddp(rows, graphs, monkeypatch):
    monkeypatch.setattr(DistributedDataParallel, "_active_ddp_module", types.SimpleNamespace(bucket_bytes_cap=64))
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 64)
    compiled, layers = [], torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    torch.compiler.reset()
    torch.compile(layers, backend=lambda graph, _: compiled.append(graph) or graph)(rows(torch.ones(3, 4)))
    assert len(compiled) == graphs
