"""The table of cases, exported with dynamic rows and totals, against the eager result on other batches."""

import pytest
import torch

from jagged._ops.export import table
from tests.export.cases import Exportable
from tests.export.models import in_onnx_runtime
from tests.export.sampling import thorough
from tests.rules.cases import Case, each

BATCHES = [[4, 11, 0, 3, 3, 2, 8, 1], [20], [1]]
SDPA = "F.scaled_dot_product_attention"

# Between them these reach each decomposition, and each of its branches.
CASES = each(
    f"""
    x.softmax(1) * c, xt.argmax(-1), x.to_dense(-1, 7, padding_side='left'); torch.cat([x[:, 1:], z], 1)
    x.sum(1), x.mean(1), x.prod(1), x.amin(1), x.var(1), x.logsumexp(1), x.log_softmax(1), ids.max(1), (x > 0).any(1)
    x.cumsum(1), x.logcumsumexp(1), x.cummax(1), ids.cummin(1)
    jagged.linear_scan(x.tanh(), y, initial=c[:, 0])
    F.group_norm(xt, 2, v, v), F.conv1d(xt, m[:, None, :3], v, padding=2, groups=6)
    x.flip(1), x.roll(-3, 1), x.inverse_offsets(), x.positions()
    x + d, x * table, jagged.from_dense(d, like=x, padding_side='left')
    xt @ y, x @ (c.mT * v)
    (x @ z.mT).softmax(-1) @ z; (x @ z.mT).mT @ y; (x @ y.mT) * square; (x @ z.mT)[..., 1:]
    {SDPA}(x, z, z), {SDPA}(x, y, y, is_causal=True); {SDPA}(x, y, y, square > 0), {SDPA}(x, y, y, grid[:, 0])
    F.conv1d(xt, m[..., None].expand(6, 6, 3), stride=2, padding=1), F.conv_transpose1d(xt, m[..., None], stride=2)
    F.max_pool1d(xt, 3, 2, 1), F.avg_pool1d(xt, 3, 1, 1), F.avg_pool1d(xt, 3, 2, 1, count_include_pad=False)
    F.embedding_bag(ids, m), F.embedding_bag(ids, m, mode='max', padding_idx=2), F.embedding_bag(ids, m, padding_idx=-1)
    F.embedding_bag(ids, m, mode='sum', per_sample_weights=x[..., 0])
    F.linear(x.flatten(0, 1), m).unflatten(0, x.shape[:2]), x.view(-1, 6).relu()
    jagged.functional.unpack_sequence([x.values()], x.offsets(), c.size(0), 20)[0]
    """
)


def assert_same(run, module):
    for inputs in map(module.inputs, BATCHES):
        torch.testing.assert_close(run(inputs), module(inputs), equal_nan=True, atol=1e-4, rtol=1e-4)


def program_of(module):
    example = module.inputs([3, 0, 17, 9])
    return torch.export.export(module, (example,), dynamic_shapes=module.dynamic_shapes(example))


@thorough
# ONNX cannot view floats as integers, and has no stable sort.
@pytest.mark.parametrize("case", [*CASES, Case("x.median(1), x.sort(1), x.argsort(1, True)")], ids=str)
def test_a_program_and_its_decomposition(case):
    module = Exportable(case)
    program = program_of(module)
    assert_same(program.module(), module)
    decomposed = program.run_decompositions()
    assert {getattr(node.target, "namespace", "aten") for node in decomposed.graph.nodes} == {"aten"}
    divisions = decomposed.graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor_mode)
    assert all(node.meta["val"].is_floating_point() for node in divisions)  # ONNX would divide integers in float32
    assert_same(decomposed.module(), module)


@thorough
@pytest.mark.parametrize("case", CASES, ids=str)
def test_onnx_runtime(case):
    module = Exportable(case, torch.float32)
    run = in_onnx_runtime(program_of(module))
    assert_same(lambda inputs: run(*inputs.values()), module)


def test_every_registered_op_has_a_decomposition_or_a_reason():
    names = {name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if name.startswith("jagged::")}
    assert "attention" in names
    assert names - {*table.DECOMPOSITIONS, *table.TRACEABLE, *table.REASONS} == set()


def test_an_op_without_a_decomposition_runs_in_the_program_but_says_why_it_stays():
    module = Exportable(Case("jagged.serving.packbits(ids.values() > 2)"))
    program = program_of(module)
    inputs = module.inputs(BATCHES[0])
    torch.testing.assert_close(program.module()(inputs), module(inputs))
    with pytest.raises(NotImplementedError, match="packbits has no decomposition into core ATen, as it is a step"):
        program.run_decompositions()


def test_a_call_that_the_host_plans_is_refused():
    with pytest.raises(NotImplementedError, match=r"cannot be exported.*x\.to_dense\(\)"):
        program_of(Exportable(Case("x[ids > 2, 1:]")))
