"""The behaviour of the private PyTorch APIs in `jagged._torch`, so that a new release that changes one fails here."""

import weakref

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from jagged import _torch


def test_a_probe_counts_edits_without_holding_memory():
    tensor = torch.zeros(4)
    probe, storage = _torch.version_probe(tensor), weakref.ref(tensor.untyped_storage())
    tensor[1:].add_(1)
    del tensor
    assert _torch.version_of(probe) == 1 and storage() is None


def test_views_that_refuse_edits():
    base = torch.ones(4, requires_grad=True) * 1
    assert [_torch.refuses_edits(t) for t in (base, base[1:], base.chunk(2)[0])] == [False, False, True]
    assert _torch.view_base(base[1:][1:]) is _torch.view_base(base) is base


def test_states_of_autograd():
    leaf, seen = torch.ones(1, requires_grad=True), []

    def note(*_):
        seen.append(
            (_torch.in_backward(), _torch.is_accumulating(), _torch.in_functional_grad(), _torch.in_forward_ad())
        )

    hidden = leaf * 2
    hidden.register_hook(note)
    leaf.register_post_accumulate_grad_hook(note)
    hidden.backward()
    torch.func.grad(lambda x: note() or x.sum())(leaf)
    with torch.autograd.forward_ad.dual_level():
        note()
    assert seen == [(1, 0, 0, 0), (1, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)]


def test_tracers_and_modes_are_seen():
    assert not _torch.active_dispatch_modes() and not _torch.is_traced(torch.nn.Parameter(torch.ones(1)))
    with FlopCounterMode(display=False):
        assert _torch.active_dispatch_modes()
    with FakeTensorMode():
        assert _torch.is_traced(torch.ones(1))


def test_the_weight_that_l1_loss_does_not_pass_on_is_found():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return _torch.l1_loss_weight()

    spy, weight = torch.ones(1).as_subclass(Spy), torch.ones(1)
    assert torch.nn.functional.l1_loss(spy, spy) is None
    with torch.device("cpu"):  # a mode
        assert torch.nn.functional.l1_loss(spy, spy, weight=weight) is weight


def test_operator_schemas():
    assert _torch.parameter_defaults(torch.ops.aten.l1_loss.default) == {"self": None, "target": None, "reduction": 1}
    assert _torch.op_name(torch.ops.aten.add.Tensor) == _torch.op_name(torch.ops.aten.add) == ("aten", "add")
    assert _torch.tensor_parameters(torch.ops.aten.clamp.Tensor) == [(0, "self"), (1, "min"), (2, "max")]


def test_what_attention_relies_on():
    with torch.autocast("cpu"):
        assert _torch.any_autocast()
    assert not _torch.any_autocast()
    assert _torch.safe_softmax(torch.full((2,), -torch.inf), 0).tolist() == [0, 0]
