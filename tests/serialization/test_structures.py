"""Every structure survives every route, and a file cannot describe one that is not."""

import pytest
import torch
from torch.utils.data import DataLoader

from jagged import _serialization
from tests.serialization.test_serialization import ALL_COPIERS, altered_state, axes, ragged, with_checksum
from tests.structure.structures import STRUCTURES


def assert_same(copy, x):
    assert (copy.shape, copy.requires_grad, repr(copy)) == (x.shape, x.requires_grad, repr(x))
    assert torch.equal(copy.to_dense(7), x.to_dense(7)) and torch.equal(copy, x)
    assert torch.equal((copy + x).to_dense(), 2 * x.to_dense())


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("copier", ALL_COPIERS)
def test_round_trip(copier, structure):
    x = STRUCTURES[structure]().cpu().detach().requires_grad_()
    copy = ALL_COPIERS[copier](x)
    assert_same(copy, x)
    copy.square().sum().backward()
    assert torch.equal(copy.grad.to_dense(), 2 * x.to_dense())


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_module_converts_its_parameter(structure):
    x = STRUCTURES[structure]()
    (converted,) = torch.nn.ParameterList([x.clone()]).to("cpu", torch.float32).share_memory()
    assert converted.is_shared() and torch.equal(converted.to_dense(7), x.to_dense(7).float().cpu())


def test_a_worker_returns_every_structure():
    sent = [make().cpu() for make in STRUCTURES.values()]
    for copy, x in zip(DataLoader(sent, None, num_workers=1, timeout=60), sent, strict=True):
        assert_same(copy, x)


def rebuilt(**fields):
    return _serialization.rebuild(2, with_checksum(altered_state(**fields)))


def test_factors_in_any_order():
    values = torch.randn(3, 2, 4)
    dense = rebuilt(values=values, axes=axes("b0 r0 f0 f1")).to_dense()
    for spelling, expected in {
        "b0 r0 f1 f0": dense.mT,
        "b0 r0 f1*f0": dense.mT.flatten(2),
        "f1*b0*f0 r0": dense.permute(3, 0, 2, 1).flatten(0, 2),
    }.items():
        assert torch.equal(rebuilt(values=values, axes=axes(spelling)).to_dense(), expected)


NESTED = {"axes": axes("b0 r0 r1 f0")}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"batch": (), "ragged": (ragged(0, 3, bound=3),), "axes": axes("r0 f0")}, "needs a batch and a ragged axis"),
        ({"ragged": (), "axes": axes("b0 f0")}, "needs a batch and a ragged axis"),
        ({"axes": (*axes("b0 r0 f0"), ())}, "axes must name each of"),
        ({"batch": (2, 2), "axes": axes("b0 b1 r0 f0")}, "4 rows need 5 offsets, not 4"),
        (
            {"batch": (2**62, 2**62, 0), "ragged": (ragged(0),), "values": torch.ones(0), "axes": axes("b0 b1 b2 r0")},
            "too large",
        ),
        (NESTED | {"ragged": (ragged(), ragged(0, 1, 3, parent=0))}, "3 rows need 4 offsets, not 3"),
        (NESTED | {"ragged": (ragged(), ragged(0, 1, 1, 2, parent=0))}, "the rows hold 2 values, but there are 3"),
        (NESTED | {"ragged": (ragged(), ragged(0, 0, 0, 3, parent=0))}, "a row of length 3"),
        (NESTED | {"ragged": (ragged(0, 2, 1, 3), ragged(0, 1, 1, 3, parent=0))}, "must never decrease"),
    ],
)
def test_a_structure_that_contradicts_itself(fields, message):
    with pytest.raises(ValueError, match=f"damaged: .*{message}"):
        rebuilt(**fields)
