"""Read an einsum equation. Torch has already turned the form with sublists into one."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import torch_private
from jagged._base.checks import one_list, require_tensor
from jagged._rules.generic.dtypes import autocast, autocast_off, is_autocast
from jagged._rules.lowering.batch import is_split, with_one_batch_axis
from jagged._rules.matmul.contraction import contract
from jagged._rules.matmul.labels import unnamed
from jagged._rules.registry import ANY, implements

_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _split(subscripts: str, equation: str) -> tuple[str, bool, str]:
    """The letters before an ellipsis, whether there is one, and the letters after it."""
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise ValueError(f"einsum: {subscripts!r} in {equation!r} must be letters, with at most one '...'")
    return match[1], match[2] is not None, match[3]


@functools.lru_cache(maxsize=1024)
def _labels(equation: str, ranks: tuple[int, ...]) -> tuple[Sequence[str], str]:
    """One label for each axis of each operand, and of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    parts = [_split(subscripts, equation) for subscripts in inputs.split(",")]
    if len(parts) != len(ranks):
        raise ValueError(f"einsum: {equation!r} has subscripts for {len(parts)} operands, but {len(ranks)} were given")
    spares = [rank - len(before + after) for rank, (before, _, after) in zip(ranks, parts, strict=True)]
    for place, (spare, (_, has_ellipsis, _)) in enumerate(zip(spares, parts, strict=True)):
        if spare < 0 or (spare and not has_ellipsis):
            raise ValueError(
                f"einsum: {equation!r} names {ranks[place] - spare} axes of operand {place}, which has {ranks[place]}"
            )
    stack = unnamed(max(spares))
    labels = [part[0] + stack[len(stack) - spare :] + part[2] for spare, part in zip(spares, parts, strict=True)]
    if not arrow:
        return labels, stack + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    before, has_ellipsis, after = _split(output, equation)
    for letter in before + after:
        if letter not in inputs or output.count(letter) > 1:
            raise ValueError(f"einsum: {letter!r} in {equation!r} must appear in an operand, and once in the result")
    return labels, before + stack * has_ellipsis + after


@implements("einsum", takes=ANY)
def einsum(func: Any, equation: str, *given: Any, path: Any = None) -> Any:
    """`contract` picks its own order, since a `path` was costed by the padded sizes."""
    operands = [require_tensor(operand, "einsum: each operand", 0) for operand in one_list(*given)]
    labels, output = _labels(equation, tuple(operand.dim() for operand in operands))
    if any(map(is_split, operands)):
        return _on_split_batch(func, operands, labels, output)
    return _product(func, operands, labels, output)


def _product(func: Any, operands: Sequence[torch.Tensor], labels: Sequence[str], output: str) -> Any:
    if not (torch_private.any_autocast() and is_autocast("einsum", device := operands[0].device)):
        return contract(func, operands, labels, output)
    lowered = autocast(*operands)
    with autocast_off(device):  # or a sum would be in float32
        return contract(func, lowered, labels, output)


def _on_split_batch(func: Any, operands: Sequence[Any], labels: Sequence[str], output: str) -> Any:
    """Axes of groups that stay together throughout are one batch axis. Else the rows of a group need one length."""
    x, own = next(pair for pair in zip(operands, labels, strict=True) if is_split(pair[0]))
    sizes = {own[dim]: x.size(dim) for dim in sorted(x._layout.batch_dims)}
    flat, names = list(operands), list(labels)
    is_together = len(sizes) > 1 and set(sizes) <= set(output)
    for operand, own in zip(operands, labels, strict=True):
        met = sorted((label, size) for label, size in zip(own, operand.shape, strict=True) if label in sizes)
        is_together &= met in ([], sorted(sizes.items()))
    if not is_together:
        return _product(func, [with_one_batch_axis(func, x) if is_split(x) else x for x in operands], labels, output)
    first, front, gone = next(iter(sizes)), tuple(range(len(sizes))), dict.fromkeys(map(ord, sizes))
    with torch_private.torch_function_on():
        for place, own in enumerate(labels):
            if first in own:
                flat[place] = flat[place].movedim(tuple(map(own.index, sizes)), front).flatten(0, front[-1])
                names[place] = first + own.translate(gone)
    flat = [with_one_batch_axis(func, x) if is_split(x) else x for x in flat]
    result = _product(func, flat, names, first + output.translate(gone))
    with torch_private.torch_function_on():
        return result.unflatten(0, tuple(sizes.values())).movedim(front, tuple(map(output.index, sizes)))
