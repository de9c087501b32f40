"""Follow the labelled axes of a call's operands into its result.

A rule holds only if each entry of the result is the same whatever the sizes of those axes are. So a table stays a
prefix of itself, and a batch axis keeps its rows apart. An operator that is not known here counts as one that mixes.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jagged._base.checks import one_list
from jagged._sizes import follow_sizes
from jagged._sizes.follow_sizes import Labels, Mixed, Rule, only_labelled, require
from jagged._sizes.forms import (
    EXPANSIONS,
    FACTORIES,
    NUMBERS,
    RESHAPES,
    Step,
    subscripts_of,
)
from jagged._structure.ambiguity import Batch
from jagged._tensor import watch
from jagged._tensor.signatures import dim_parameter
from jagged._tensor.sizes import RaggedSize, same_size
from jagged._tensor.tables import Axes


def follow(step: Step, shape: Sequence[int], forgets: bool = True) -> Axes | None:
    """The labelled axes of a result of this shape; None if they are mixed.

    With `forgets`, an axis loses its label where it meets a plain tensor of the bound's size, such as `x.to_dense()`.
    """
    axes: Axes = {}
    try:
        require(can_follow(step))
        labels = list(_rule_for(step.name)[0](step, len(shape)))
    except Mixed:
        return None
    plain = [dim for dim, label in labels if label is None and forgets]
    for dim, label in labels:
        if type(label) is Batch:
            if shape[dim] in (1, label.size):
                axes[dim] = label if label.holds_row_numbers else axes.get(dim, label)
        elif label is not None and dim not in plain:
            known: Any = axes.setdefault(dim, label)
            if type(label) is not RaggedSize or type(known) is Batch or shape[dim] != label.value:
                return None
            if known is not label and not same_size(known, label):
                if not (watch.later_pass(known.made_in) or watch.later_pass(label.made_in)):
                    return None
                axes[dim] = label if watch.later_pass(known.made_in) else known  # a cached table meets a new one
    return axes


def can_follow(step: Step) -> bool:
    """False if `follow` would give None whatever the result is."""
    rule, takes_sizes = _rule_for(step.name)
    if not takes_sizes and any(type(leaf) in NUMBERS for leaf in step.leaves):
        return False
    return rule is not _by_subscripts or subscripts_of(step) is not None


def _by_subscripts(step: Step, rank: int) -> Labels:
    subscripts = subscripts_of(step)
    if subscripts is None or subscripts.result is None or len(subscripts.result) != rank:
        raise Mixed
    for form, keys in subscripts.operands:
        for dim, key in enumerate(keys):
            if (label := form.axes.get(dim)) is not None:
                require(key in subscripts.result)
            if key in subscripts.result and (label is not None or form.shape[dim] != 1):
                yield subscripts.result.index(key), label


def _cat(step: Step, rank: int) -> Labels:
    """A table may come last."""
    *others, last = step.forms
    dim = step.argument(1, "dim", "axis", default=0) % rank
    if type(size := last.axes.get(dim)) is not RaggedSize or len(last.axes) > 1 or any(form.axes for form in others):
        return _by_subscripts(step, rank)
    return iter([(dim, size + sum(form.shape[dim] for form in others if form.ndim == rank))])


def _same_axes(step: Step, rank: int) -> Labels:
    yield from step.forms[0].axes.items()


def _before(count: int | Callable[[Step], int]) -> Rule:
    """For an operator that acts on this many last axes, or that appends one."""

    def rule(step: Step, rank: int) -> Labels:
        source = only_labelled(step)
        require(all(dim < source.ndim - (count if isinstance(count, int) else count(step)) for dim in source.axes))
        return iter(source.axes.items())

    return rule


def _on_batch(step: Step, rank: int) -> Labels:
    require(list(only_labelled(step).axes) == [0] and type(step.forms[0].axes[0]) is Batch)
    return _same_axes(step, rank)


def _gathered(step: Step, rank: int) -> Labels:
    """From a plain tensor, at a table of positions; or within the rows of a batch."""
    source, index = step.argument(0, "input"), step.argument(2, "index")
    is_lookup = not source.axes and len(index.table_dims) == len(index.axes) > 0
    return iter(index.axes.items()) if is_lookup else _on_batch(step, rank)


def _embedding(step: Step, rank: int) -> Labels:
    """It takes no negative index, so a table may hold the weights."""
    indices, weight = step.forms[:: 1 if step.func is not torch.embedding else -1]
    require(list(weight.axes) == weight.table_dims == [0] or not weight.axes)
    return iter(indices.axes.items())


def _one_hot(step: Step, rank: int) -> Labels:
    require(step.argument(1, "num_classes", default=-1) > 0)
    return _same_axes(step, rank)


def _padded(step: Step, rank: int) -> Labels:
    source, sizes = only_labelled(step), step.argument(1, "pad")
    require(not any(any(sizes[2 * (rank - 1 - dim) :][:2]) for dim in source.axes))
    return _same_axes(step, rank)


def _scanned(step: Step, rank: int) -> Labels:
    return _same_axes(step, rank) if Batch not in map(type, only_labelled(step).axes.values()) else _along(step, rank)


def _along(step: Step, rank: int) -> Labels:
    """The operator leaves alone all axes that it does not name."""
    if step.name in ("max", "min") and len(step.forms) > 1:
        yield from _by_subscripts(step, rank)
        return
    source, parameter = only_labelled(step), dim_parameter(step.func)
    is_listed = step.name == "flip" and len(step.args) > 2
    dims = step.args[1:] if is_listed else parameter.given(step.args, step.kwargs)
    dims = step.kwargs.get("axis", 0 if step.name in ("split", "chunk") and dims is None else dims)
    require(dims is not None and type(dims) is not bool and one_list(dims) and source.ndim)
    dims = [dim % source.ndim for dim in one_list(dims)]
    for dim, label in source.axes.items():
        require(dim not in dims)
        yield dim if rank == source.ndim else dim - sum(other < dim for other in dims), label


def _selected(step: Step, rank: int) -> Labels:
    source, dim, index = step.argument(0, "input"), step.argument(1, "dim") % rank, step.argument(2, "index")
    require(type(source.axes.get(dim)) is not Batch)
    yield from ((own, label) for own, label in source.axes.items() if own != dim)
    yield from ((dim, label) for label in index.axes.values())


def _moved(step: Step, rank: int) -> Labels:
    """Ask torch, on a stand-in whose sizes tell its axes apart."""
    source = only_labelled(step)
    stand_in = torch.empty((), device="cpu").expand(*range(2, source.ndim + 2), *[] if source.ndim else [()])
    moved = step.func(stand_in, *step.args[1:], **step.kwargs).shape
    yield from ((moved.index(dim + 2), label) for dim, label in source.axes.items())


def _squeezed(step: Step, rank: int) -> Labels:
    source = only_labelled(step)
    named = one_list(*step.args[1:], *step.kwargs.values()) or range(source.ndim)
    gone = {dim % source.ndim for dim in named if source.shape[dim] == 1}
    require(gone.isdisjoint(source.axes))
    yield from ((dim - sum(other < dim for other in gone), label) for dim, label in source.axes.items())


_CASTS = """
    to type type_as float double half bfloat16 long int short char byte bool cfloat cdouble cpu cuda clone contiguous
    detach .*_like tri[lu] fill_diagonal requires_grad (data|real|imag).__get__ conj resolve_(conj|neg) pin_memory
"""
_ALONG = """
    sum nansum mean nanmean prod a?max a?min aminmax argm(ax|in) all any std var (std|var)_mean logsumexp norm
    linalg_(vector_)?norm count_nonzero median (log_)?softmax softmin gumbel_softmax normalize glu sort argsort topk
    flip roll chunk split split_with_sizes tensor_split unbind select narrow repeat_interleave diff
"""
_RULES: dict[str, tuple[Rule, bool]] = {  # and whether each reads ragged sizes among the arguments
    "|".join(_CASTS.split()): (_same_axes, False),
    "|".join(_ALONG.split()): (_along, False),
    "cum(sum|prod|max|min)|logcumsumexp": (_scanned, False),
    "permute|transpose|t|swapaxes|swapdims|move(dim|axis)|unsqueeze|m?T.__get__": (_moved, False),
    "squeeze": (_squeezed, False),
    "flatten|ravel": (follow_sizes.flattened, False),
    "cat|concat|concatenate": (_cat, False),
    "index_select": (_selected, False),
    "embedding": (_embedding, False),
    "one_hot": (_one_hot, False),
    "pad": (_padded, False),
    "view_as_real|bucketize": (_before(0), False),
    "view_as_complex": (_before(1), False),
    "(layer|rms)_norm": (_before(lambda step: len(one_list(step.argument(1, "normalized_shape")))), False),
    "conv(_transpose)?[123]d|.*pool[123]d|(batch|group|instance)_norm|interpolate": (_on_batch, False),
    "gather": (_gathered, False),
    "|".join(FACTORIES): (follow_sizes.made, True),
    "|".join(EXPANSIONS): (follow_sizes.expanded, True),
    "|".join(RESHAPES): (follow_sizes.reshaped, True),
    "arange": (follow_sizes.arange, True),
    "eye": (follow_sizes.eye, True),
    "__getitem__": (follow_sizes.indexed, True),
    "__setitem__": (follow_sizes.assigned, True),
}


@functools.cache
def _rule_for(name: str) -> tuple[Rule, bool]:
    name = name if name.endswith("__") else name.removesuffix("_")
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), (_by_subscripts, False))
