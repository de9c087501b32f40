"""Whole models, exported on one batch and run on others, against the dense model on each row."""

import subprocess
import sys

import pytest
import torch

from tests.export.models import BOUND, Classifier, Decoder, TwoLevels, exported, ids_of, in_onnx_runtime, offsets_of
from tests.export.sampling import thorough
from tests.oracle import DEVICE

# Other rows and totals; one row; as many rows as values; the longest row that is allowed.
BATCHES = [[4, 1, 30, 2, 2], [1], [7], [1, 1], [BOUND, 1]]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}

WITHOUT_THE_LIBRARY = """
import sys
sys.modules["jagged"] = sys.modules["jagged_kernels"] = None  # so importing them fails
import torch
program = torch.export.load("program.pt2").module()
torch.save([program(*inputs) for inputs in torch.load("batches.pt")], "results.pt")
"""


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Classifier().to(DEVICE).eval()


@pytest.fixture(scope="module")
def program(model):
    return exported(model, ids_of([3, 5, 9]))


@pytest.fixture(scope="module")
def decomposed(program):
    return program.run_decompositions()


@pytest.fixture(scope="module")
def onnx(decomposed):
    return in_onnx_runtime(decomposed)


def assert_each_row(run, model, batches=None):
    """An empty row, which the dense layers refuse, is judged by the eager result."""
    for inputs in batches or map(ids_of, BATCHES):
        torch.testing.assert_close(run(*inputs), model.each_row(*inputs), **CLOSE)
    for inputs in () if batches else map(ids_of, [[0, 3, 0], [0]]):
        torch.testing.assert_close(run(*inputs), model(*inputs), equal_nan=True, **CLOSE)


def test_the_program_calls_the_registered_ops(model, program):
    assert torch.ops.jagged_export.attention.default in {node.target for node in program.graph.nodes}
    assert_each_row(program.module(), model)


def test_decomposed_it_holds_core_aten_and_assertions(model, decomposed):
    ops = {node.target for node in decomposed.graph.nodes if hasattr(node.target, "tags")}
    others = {op.name() for op in ops if torch.Tag.core not in op.tags}
    assert {name for name in others if not name.startswith("aten::_assert")} == set()
    assert_each_row(decomposed.module(), model)


def test_decomposed_it_loads_and_runs_without_the_library(model, decomposed, tmp_path):
    batches = list(map(ids_of, BATCHES))
    torch.export.save(decomposed, tmp_path / "program.pt2")
    torch.save(batches, tmp_path / "batches.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_THE_LIBRARY], cwd=tmp_path, check=True)
    expected = [model.each_row(*inputs) for inputs in batches]
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected, atol=3e-3, rtol=3e-3)  # it may use TF32


def test_onnx_runtime_takes_other_lengths(model, onnx):
    assert_each_row(lambda *inputs: onnx(*inputs)[0], model)


@pytest.mark.parametrize("offsets", [[0, 20, 44], [0, 30, 20, 45], [5, 45], [0, 1, 45]], ids=str)
def test_wrong_offsets_are_an_error_in_onnx_runtime(onnx, offsets):
    """They end early, fall, start late, or make a row that exceeds the bound."""
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnx(ids_of([45])[0], torch.tensor(offsets))


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the CUDA context")
def test_wrong_offsets_are_an_error_in_torch(program, decomposed):
    for each in (program, decomposed):
        with pytest.raises(RuntimeError, match="at most max_len"):
            each.module()(*ids_of([1, BOUND + 1]))


def test_only_the_decomposed_program_has_gradients(model, program, decomposed):
    inputs, module = ids_of(BATCHES[0]), decomposed.module()
    with pytest.raises(NotImplementedError, match="run_decompositions"):
        program.module()(*inputs).sum().backward()
    names = [name for name, _ in model.named_parameters()]
    found = torch.autograd.grad(module(*inputs).square().sum(), list(map(module.get_parameter, names)))
    expected = torch.autograd.grad(model.each_row(*inputs).square().sum(), list(model.parameters()))
    torch.testing.assert_close(found, expected, **CLOSE)


def two_levels(users):
    return *ids_of([length for user in users for length in user]), offsets_of(map(len, users))


def test_a_model_that_merges_two_levels_by_their_sizes():
    model = TwoLevels().to(DEVICE).eval()
    program = exported(model, two_levels([[3, 1], [2, 5, 4], [6]]))
    assert_each_row(program.module(), model, [two_levels([[2, 0, 9], [1]]), two_levels([[4]])])


@thorough
@pytest.mark.parametrize("form", ["program", "decomposed", "onnx"])
@pytest.mark.parametrize("kind", [Decoder, TwoLevels])
def test_two_ragged_axes(kind, form):
    model = kind().to(DEVICE).eval()
    if kind is Decoder:
        example, *batches = map(ids_of, [[3, 5, 9], *BATCHES])
    else:
        users = [[[3, 1], [2, 5, 4], [6]], [[2, 0, 9], [], [1], [0, 3]], [[4]], [[1], [1]]]
        example, *batches = map(two_levels, users)
    program = exported(model, example, strict=kind is Decoder)
    if form == "onnx":
        run = in_onnx_runtime(program)
        assert_each_row(lambda *inputs: run(*inputs)[0], model, batches)
    else:
        assert_each_row((program if form == "program" else program.run_decompositions()).module(), model, batches)


@thorough
@pytest.mark.parametrize("route", ["strict", "no_grad", "saved", "compiled", "named", "onnx"])
def test_other_routes(model, program, route, tmp_path):
    example = ids_of([3, 5, 9])
    if route == "strict":
        run = exported(model, example, strict=True).run_decompositions().module()
    elif route == "no_grad":
        run = torch.no_grad()(exported)(model, example).run_decompositions().module()
    elif route == "saved":
        torch.export.save(program, tmp_path / "program.pt2")
        run = torch.export.load(tmp_path / "program.pt2").run_decompositions().module()
    elif route == "compiled":
        run = torch.no_grad()(torch.compile(program.module(), backend="aot_eager"))
    elif route == "named":
        shapes = {0: torch.export.Dim("total")}, {0: torch.export.Dim("rows") + 1}
        run = torch.export.export(model, example, dynamic_shapes=shapes).module()
    else:
        session = in_onnx_runtime(model, example, dynamic_shapes=({0: "total"}, {0: "offsets"}))

        def run(*inputs):
            return session(*inputs)[0]

    assert_each_row(run, model, list(map(ids_of, BATCHES)))
