"""Copies of a tensor with two ragged axes, conversions, and tensors made in its likeness."""

import copy as copying
import functools
from collections.abc import Callable
from typing import Any

import torch

from jagged._rules.shape import copies as one_axis
from jagged._serialization import reduce
from jagged._serialization.copies import copy_leaf
from jagged._structure import offsets_cache
from jagged._structure.pairs_layout import Axis
from jagged._tensor import rule_table
from jagged._tensor.pairs import PairLayout, PairTensor, build_pairs, implements_on_pairs
from jagged._tensor.rule_table import Builtin

dispatch_rule = functools.partial(implements_on_pairs, front=False, derivative=Builtin.SOUND_WITHIN_ROWS)
front_rule = functools.partial(implements_on_pairs, dispatch=False)


def _copied(layout: PairLayout, copy: Callable[[torch.Tensor], torch.Tensor]) -> PairLayout:
    lines = offsets_cache.copied(layout.lines.offsets, copy)
    columns = (
        lines if layout.columns.offsets is layout.lines.offsets else offsets_cache.copied(layout.columns.offsets, copy)
    )
    return layout._replace(
        pair_offsets=offsets_cache.copied(layout.pair_offsets, copy),
        lines=Axis.of(lines, layout.lines.total, layout.lines.max_len),
        columns=Axis.of(columns, layout.columns.total, layout.columns.max_len),
    )


@dispatch_rule("clone", "_to_copy")
def copy(func: Any, x: PairTensor, *args: Any, **kwargs: Any) -> PairTensor:
    values, strides = one_axis.copied_values(func, x, *args, **kwargs)
    layout, device = x._layout, values.device
    if device != layout.pair_offsets.device:
        # The host reads CPU offsets without waiting for a stream, so a copy to it must have finished.
        non_blocking = kwargs.get("non_blocking", False) and device.type != "cpu"
        layout = _copied(layout, functools.partial(torch.Tensor.to, device=device, non_blocking=non_blocking))
    return build_pairs(values, layout, strides)


dispatch_rule(
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    derivative=Builtin.ABSENT,
)(copy)


front_rule("contiguous")(one_axis.contiguous)
dispatch_rule("_conj", "_neg_view")(one_axis.resolve_lazy_view)
for _name in (
    *"new_empty new_zeros new_ones new_full new_empty_strided detach_".split(),
    *"_local_scalar_dense _is_any_true _is_all_true".split(),
):
    dispatch_rule(_name, derivative=Builtin.ABSENT)(rule_table.dispatch_rules[_name].rule)


@front_rule("__deepcopy__")
def deepcopy(func: Any, x: PairTensor, memo: dict[int, Any]) -> torch.Tensor:
    return copy_leaf(x, memo, lambda x: _copied(x._layout, lambda offsets: copying.deepcopy(offsets, memo)))


front_rule("__reduce_ex__")(reduce)
