"""The behaviour of the private PyTorch APIs in use, so that a new release that changes one fails here."""

import weakref
from typing import ClassVar

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from jagged._base import torch_private


def test_a_probe_counts_edits_without_holding_memory():
    tensor = torch.zeros(4)
    probe, storage = torch_private.version_probe(tensor), weakref.ref(tensor.untyped_storage())
    tensor[1:].add_(1)
    del tensor
    assert torch_private.version_of(probe) == 1 and storage() is None


def test_a_tensor_starts_in_shared_memory():
    tensor = torch_private.empty_shared([2, 3], torch.int16)
    assert tensor.is_shared() and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == 12
    assert (tensor.shape, tensor.dtype) == ((2, 3), torch.int16)


def test_views_that_refuse_edits():
    base = torch.ones(4, requires_grad=True) * 1
    assert [torch_private.refuses_edits(t) for t in (base, base[1:], base.chunk(2)[0])] == [False, False, True]
    assert torch_private.view_base(base[1:][1:]) is torch_private.view_base(base) is base


def test_states_of_autograd():
    leaf, seen = torch.ones(1, requires_grad=True), []

    def note(*_):
        seen.append(
            (
                torch_private.in_backward(),
                torch_private.is_accumulating(),
                torch_private.in_functional_grad(),
                torch_private.in_forward_ad(),
            )
        )

    hidden = leaf * 2
    hidden.register_hook(note)
    leaf.register_post_accumulate_grad_hook(note)
    hidden.backward()
    torch.func.grad(lambda x: note() or x.sum())(leaf)
    with torch.autograd.forward_ad.dual_level():
        note()
    assert seen == [(1, 0, 0, 0), (1, 1, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1)]


def test_func_transforms_are_seen():
    seen = []

    def note(x):
        seen.append((torch_private.in_func_transform(), torch_private.in_functional_grad(), torch_private.in_vmap()))
        return x * 2

    x = torch.ones(1)
    note(x), torch.vmap(note)(x), torch.func.jvp(note, (x,), (x,)), torch.func.functionalize(note)(x)
    assert seen == [(0, 0, 0), (1, 0, 1), (1, 1, 0), (1, 0, 0)]


def test_tracers_and_modes_are_seen():
    assert not torch_private.active_dispatch_modes() and not torch_private.is_traced(torch.nn.Parameter(torch.ones(1)))
    with FlopCounterMode(display=False):
        assert torch_private.active_dispatch_modes()
    with FakeTensorMode():
        assert torch_private.is_traced(torch.ones(1))


def test_the_weight_that_l1_loss_does_not_pass_on_is_found():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return torch_private.l1_loss_weight()

    spy, weight = torch.ones(1).as_subclass(Spy), torch.ones(1)
    assert torch.nn.functional.l1_loss(spy, spy) is None
    with torch.device("cpu"):  # a mode
        assert torch.nn.functional.l1_loss(spy, spy, weight=weight) is weight


def test_operator_schemas():
    assert torch_private.parameter_defaults(torch.ops.aten.l1_loss.default) == {
        "self": None,
        "target": None,
        "reduction": 1,
    }
    assert (
        torch_private.op_name(torch.ops.aten.add.Tensor) == torch_private.op_name(torch.ops.aten.add) == ("aten", "add")
    )
    assert torch_private.tensor_parameters(torch.ops.aten.clamp.Tensor) == [(0, "self"), (1, "min"), (2, "max")]


def test_overloads_tell_integers_from_dtypes():
    assert [("self", "Tensor", True), ("size", "List[int]", True)] in torch_private.overload_parameters("view")
    assert [("self", "Tensor", True), ("dtype", "ScalarType", True)] in torch_private.overload_parameters("view")
    assert all(parameters[0][1] == "Tensor" for parameters in torch_private.overload_parameters("add"))


def test_what_attention_relies_on():
    with torch.autocast("cpu"):
        assert torch_private.any_autocast()
    assert not torch_private.any_autocast()
    assert torch_private.safe_softmax(torch.full((2,), -torch.inf), 0).tolist() == [0, 0]


def test_the_dispatcher_knows_what_autocast_covers():
    names = "matmul", "sum", "replication_pad1d", "mean"
    assert [torch_private.autocast_covers(name, "cpu") for name in names] == [True, False, True, False]
    assert [torch_private.autocast_covers(name, "cuda") for name in names] == [True, True, False, False]


class Opaque(torch.Tensor):
    """A wrapper that notes each operator that reaches it."""

    seen: ClassVar[list] = []
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func)


def test_a_view_without_dispatch_is_a_view_to_autograd():
    base = torch_private.make_wrapper(Opaque, (2, 3), requires_grad=True)
    view = torch_private.view_without_dispatch(base, torch.Tensor.permute, (1, 0))
    assert (type(view), view.shape, view.stride(), Opaque.seen) == (Opaque, (3, 2), (1, 3), [])
    assert torch_private.view_base(view) is base and not torch._C._is_view_replay_enabled()
    assert torch_private.first_input_edge(torch_private.view_without_dispatch(base).grad_fn).node.variable is base


def test_a_ban_on_edits_is_laid_and_lifted():
    base = torch.ones(4, requires_grad=True) * 1
    view = torch_private.ban_edits(base[1:])
    torch_private.allow_edits_like(view, base.chunk(2)[0])
    with pytest.raises(RuntimeError, match="inplace"):
        view.mul_(2)
    torch_private.allow_edits_like(view, base)
    view.mul_(2)


@pytest.mark.filterwarnings("error")
def test_what_the_shortcut_reads_from_autograd():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.form = "kept"
            return x * 2

    chunk = torch.ones(4, requires_grad=True).chunk(2)[1]
    result = torch_private.direct_apply(Double)(chunk)
    edge = torch_private.first_input_edge(result.grad_fn)
    assert edge.node is chunk.grad_fn and edge.output_nr == 1 and result.grad_fn.form == "kept"
    assert torch_private.stored_grad(result) is None
