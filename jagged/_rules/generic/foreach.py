"""The `_foreach` and fused operators of optimisers and gradient clipping, which work on lists of tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from jagged._rules.generic.pointwise import pointwise, pointwise_in_place
from jagged._rules.lowering import Declaration, lowered_call
from jagged._rules.registry import ANY, FUNCTION, RAGGED_AXES, implements
from jagged._tensor.autograd import unwrap
from jagged._tensor.rule_table import is_pointwise, name_of
from jagged._tensor.tensor import JaggedTensor

_PREFIX = "_foreach_"
_ELEMENTWISE = Declaration(RAGGED_AXES, acts_on=0, broadcasts=True)
_REDUCING = ("max", "norm", "powsum")
_FUSED = ("_fused_adagrad_", "_fused_adam_", "_fused_adamw_", "_fused_sgd_")
_POINTWISE = [
    name
    for name in dir(torch)
    if name.startswith(_PREFIX)
    and (own := name.removeprefix(_PREFIX)) not in _REDUCING
    and (is_pointwise(own) or own in ("copy_", "zero_"))
]


@implements(*(_PREFIX + name for name in _REDUCING), route=FUNCTION, takes=ANY)
def reduce_each(func: Any, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """Each result covers all of a tensor's real values."""
    return func([unwrap(x) if isinstance(x, JaggedTensor) else x for x in tensors], *args, **kwargs)


@functools.cache
def _on_one_entry(func: Any, listed: frozenset[int | str]) -> Callable[..., Any]:
    """`func` as an operator on single tensors, which go into lists at these positions and keywords."""

    @functools.wraps(func)
    def run(*args: Any, **kwargs: Any) -> Any:
        args = tuple([given] if place in listed else given for place, given in enumerate(args))
        results = func(*args, **{key: [given] if key in listed else given for key, given in kwargs.items()})
        if name_of(func).endswith("_") and type(target := args[0][0]) is torch.Tensor:
            torch.autograd.graph.increment_version(target)  # which some of the CUDA kernels do not
        return results[0] if results else None

    return run


@implements(*_POINTWISE, *_FUSED, "_amp_foreach_non_finite_check_and_unscale_", route=FUNCTION, takes=ANY)
def map_each(func: Any, *args: Any, **kwargs: Any) -> Any:
    """The dense entries share one call. Each other takes one of its own, under the rule for pointwise operators."""
    name, given = name_of(func), dict(enumerate(args)) | kwargs
    if name.startswith(f"{_PREFIX}addc"):  # these also take their scalars packed in a CPU tensor
        given = {key: each.tolist() if torch.is_tensor(each) else each for key, each in given.items()}
    # A fused optimiser passes an empty list for a state that it does not keep.
    lists = {key: each for key, each in given.items() if isinstance(each, (list, tuple)) and each}
    if len(counts := {len(each) for each in lists.values()}) != 1:
        raise ValueError(f"{name}: the lists must have one length, not {sorted(counts)}")

    def call(run: Callable[..., Any], changes: dict[Any, Any]) -> Any:
        arguments = given | changes
        return run(*map(arguments.get, range(len(args))), **{key: arguments[key] for key in kwargs})

    is_edit, results, dense = name.endswith("_"), {}, []
    rule = pointwise_in_place if is_edit else pointwise
    on_entry = functools.partial(lowered_call, _ELEMENTWISE, rule, _on_one_entry(func, frozenset(lists)))
    for place in range(*counts):
        entries = {key: each[place] for key, each in lists.items()}
        if any(isinstance(entry, JaggedTensor) for entry in entries.values()):
            results[place] = call(on_entry, entries)
        else:
            dense.append(place)
    if dense:
        found = call(func, {key: [each[place] for place in dense] for key, each in lists.items()})
        results |= dict(zip(dense, found or (), strict=False))
    return args[0] if is_edit else tuple(results[place] for place in range(*counts))
