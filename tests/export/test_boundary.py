"""What an exported module may take and return."""

import pytest
import torch

import jagged
from tests.export.models import Calling, exported, ids_of, in_onnx_runtime
from tests.oracle import DEVICE


def test_a_jagged_result_is_refused():
    with pytest.raises(NotImplementedError, match=r"cannot return a JaggedTensor; return its values\(\)"):
        exported(Calling(lambda x: {"doubled": x * 2}), ids_of([3, 5, 9]))


def test_the_bound_must_be_given():
    with pytest.raises(ValueError, match="pass max_len"):
        exported(Calling(lambda x: jagged.JaggedTensor(x.values(), x.offsets()).sum(1)), ids_of([3, 5, 9]))


def test_a_later_export_of_dense_code_is_as_it_would_be():
    exported(Calling(lambda x: x.mT.sum(0)), ids_of([3, 5, 9]))
    program = exported(torch.nn.ReLU(), [torch.ones(3)])
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [torch.ops.aten.relu.default]


def test_rows_from_lengths():
    class Sum(torch.nn.Module):
        def forward(self, values, lengths):
            return jagged.from_lengths(values, lengths, max_len=values.size(0)).sum(1)

    (ids, offsets), (others, ends) = ids_of([3, 5, 9]), ids_of([70])
    assert exported(Sum(), (ids, offsets.diff())).module()(others, ends.diff()).tolist() == [others.sum().item()]


def test_integers_divide_exactly_in_onnx_from_a_decomposed_program():
    def divide(x):
        edited = x.clone()
        edited //= -7
        results = x // 1, x // 3600, 2**62 // x, x.div(x % 5 + 1, rounding_mode="trunc"), edited
        return [*(result.values() for result in results), x.amax(1) // x.size(0)]

    program = exported(model := Calling(divide), ids_of([3, 5, 9]))
    values = torch.tensor([2**24 + 1, -(2**53) - 3, 2**63 - 1, -(2**63), -3, 7199], device=DEVICE)
    batch = values, ids_of([1, 2, 3])[1]
    for run in program.module(), (decomposed := program.run_decompositions()).module(), in_onnx_runtime(decomposed):
        torch.testing.assert_close(run(*batch), model(*batch), rtol=0, atol=0)


class Sized(torch.nn.Module):
    def __init__(self, expression, bound):
        super().__init__()
        self.expression, self.bound = expression, bound
        self.register_buffer("table", torch.randn(4096, device=DEVICE))

    def forward(self, values, offsets):
        x = jagged.JaggedTensor(values, offsets, self.bound or values.size(0)).float()
        (B, T), positions = x.shape, torch.arange(x.size(1), device=DEVICE)
        return eval(self.expression, {"torch": torch, "table": self.table, "x": x, "B": B, "T": T, "p": positions})


@pytest.mark.parametrize("bound", [20, None])
def test_tables_and_views_export(bound):
    mask = "p[:, None] >= p"
    attended = f"torch.nn.functional.scaled_dot_product_attention(*[x.view(B, T, 1) / 50] * 3, {mask})"
    model = Sized(f"({attended}[..., 0] * p.sin() + table[p][: p.size(0)] + x.reshape(B * T).view(B, T)).sum(1)", bound)
    program = exported(model, ids_of([3, 5, 9])).module()
    torch.testing.assert_close(program(*(batch := ids_of([11, 1, 0, 4]))), model(*batch))


@pytest.mark.parametrize("bound", [20, None])
@pytest.mark.parametrize(
    "expression",
    [
        "x.sum(1) / T",
        "x.sum() / (B * T)",
        "x.sum() / x.numel()",
        "(x * p.flip(0)).sum(1)",
        "x[:, : T // 2].sum(1)",
        "x.sum(1) * (1.0 / T)",
        "x.sum(1) / p.size(0)",
        "(x * table[-T:]).sum(1)",
    ],
)
def test_a_size_for_each_row_is_refused(expression, bound):
    with pytest.raises(NotImplementedError, match=r"cannot record .* size of a ragged axis"):
        exported(Sized(expression, bound), ids_of([3, 5, 9]))
