"""What an exported module may take and return."""

import pytest
import torch

import jagged
from tests.export.models import Calling, exported, ids_of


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
