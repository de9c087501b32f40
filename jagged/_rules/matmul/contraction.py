"""Multiply labelled operands, and sum over the labels that the result lacks. Every matrix product comes here.

Two terms at a time become one. If their values line up, that is a dense product of the values. Otherwise their
labels are sorted into the groups, lines, inner axis and columns of one ragged product.
"""

import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import torch

from jagged._base import advice, torch_private
from jagged._base.checks import require_same_device
from jagged._ops.library import wide_dtype
from jagged._ops.product import Matrix, multiply
from jagged._rules.generic.dtypes import autocast, is_inexact
from jagged._rules.lowering.nested import OuterLevel, is_nested
from jagged._rules.matmul.labels import Axes, Term, among, without
from jagged._tensor.rule_table import name_of, unsupported
from jagged_kernels.common.operands import Pairs


def in_one_dtype(op: str, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The operands of a matrix product, which does not promote."""
    require_same_device(op, tensors)
    tensors = autocast(*tensors)
    for tensor in tensors[1:]:
        if tensor.dtype is not tensors[0].dtype:
            raise ValueError(f"{op}: the operands are {tensors[0].dtype} and {tensor.dtype}; convert one with .to()")
    return tensors


def contract(
    func: Any,
    operands: Sequence[torch.Tensor],
    labels: Sequence[str],
    output: str,
    exact: str = "",
    contiguous: bool = False,
) -> torch.Tensor:
    """The einsum of `operands`. Axes whose label is `exact` do not broadcast."""
    if any(len(set(own)) < len(own) for own in labels):
        operands, labels = zip(*map(_diagonal, operands, labels), strict=True)
    if len(operands) == 1 and len(output) == len(labels[0]):
        return operands[0].permute([labels[0].index(label) for label in output])
    if not all(labels):  # a number may be on the CPU
        device = next(operand.device for operand in operands if operand.dim())
        operands = [operand if operand.dim() else operand.to(device) for operand in operands]
    require_same_device(name_of(func), operands)
    if any(map(is_nested, operands)):
        return _within_inner_rows(func, operands, labels, output, exact, contiguous)
    axes = Axes(func, operands, labels, exact)
    terms = _in_common_dtype(axes, list(map(axes.term, operands, labels)), "".join(labels), output)

    while len(terms) > 1:
        first, second = (0, 1) if len(terms) == 2 else _cheapest_pair(axes, terms, output)
        others = [term for place, term in enumerate(terms) if place not in (first, second)]
        kept = output + "".join(term.labels for term in others)
        terms = [_product(axes, terms[first], terms[second], kept), *others]
    term = axes.summed(terms[0], output)
    if not term.structure or axes.batch in output:
        return axes.tensor(term, output, contiguous)
    if len(term.ragged) == 2:
        raise unsupported(func, "when it sums over the batch and keeps two ragged axes", advice.PADDED)
    by_row = axes.tensor(term, axes.batch + output, False)
    with torch_private.torch_function_on():
        return by_row.sum(0, dtype=by_row.dtype)


def _within_inner_rows(
    func: Any, operands: Sequence[torch.Tensor], labels: Sequence[str], output: str, exact: str, contiguous: bool
) -> torch.Tensor:
    """For rows of rows: the product of each inner row, and then any sum over the outer level and the batch."""
    x, own = next(pair for pair in zip(operands, labels, strict=True) if is_nested(pair[0]))
    if x._layout.groups or x._layout.merged:  # type: ignore[attr-defined]
        raise x._layout.refusal(name_of(func))  # type: ignore[attr-defined]
    front = "".join(own[dim] for dim in x._layout.axes[:2])  # type: ignore[attr-defined]
    names, kept = [front + without(own, front) for own in labels], front + without(output, front)

    def arranged(operand: torch.Tensor, own: str, wanted: str) -> torch.Tensor:
        lacking = without(wanted, own)
        return operand[(None,) * len(lacking)].permute([(lacking + own).index(label) for label in wanted])

    with torch_private.torch_function_on():
        operands = list(map(arranged, operands, labels, names))
    level = OuterLevel(name_of(func), operands)
    lowered = [level.lowered(func, operand, operand.dim(), broadcasts=True) for operand in operands]
    result = level.raised(
        level.naming_rows(lambda: contract(func, lowered, names, kept, without(exact, front), contiguous))
    )
    with torch_private.torch_function_on():
        if summed := without(front, output):
            result = result.sum([front.index(label) for label in summed], dtype=result.dtype)
        return arranged(result, without(kept, summed), output)


def _diagonal(operand: torch.Tensor, labels: str) -> tuple[torch.Tensor, str]:
    """An operand in which no label appears twice."""
    for label in labels:
        while (first := labels.index(label)) != (last := labels.rindex(label)):
            if operand.size(first) != operand.size(last):
                raise ValueError(f"einsum: {label!r} names axes of different sizes in {list(operand.shape)}")
            with torch_private.torch_function_on():
                operand = operand.diagonal(0, first, last)
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return operand, labels


def _in_common_dtype(axes: Axes, terms: list[Term], labels: str, output: str) -> list[Term]:
    """Torch computes an einsum that contracts nothing by `mul` and `sum`, which promote."""
    summed, values = without(labels, output), [term.values for term in terms]
    if len(set(summed)) < len(summed):
        found = in_one_dtype(axes.name, values)
    else:
        dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in values])
        found = [tensor.to(dtype if is_inexact(dtype) or not summed else torch.int64) for tensor in values]
    return [Term(tensor, term.structure, term.features) for tensor, term in zip(found, terms, strict=True)]


def _cheapest_pair(axes: Axes, terms: Sequence[Term], output: str) -> tuple[int, int]:
    """The pair whose product has the fewest ragged axes, so that `q @ k.mT @ v` never holds the scores."""

    def cost(pair: tuple[int, int]) -> tuple[int, bool, int]:
        kept = output + "".join(term.labels for place, term in enumerate(terms) if place not in pair)
        a, b = (terms[place] for place in pair)
        is_outer = not without(among(a.labels, b.labels), axes.batch)
        left = set(among(a.labels + b.labels, kept)) - {axes.batch}
        # Up to one ragged axis, it matters more that the two have an axis in common.
        return max(len(left & axes.layouts.keys()), 1), is_outer, len(left)

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


def _product(axes: Axes, a: Term, b: Term, kept: str) -> Term:
    """The product, summed over at least those labels that both have and that are not `kept`."""
    a, b = axes.summed(a, kept + b.labels), axes.summed(b, kept + a.labels)
    if len(among(a.ragged + without(b.ragged, a.ragged), kept)) > 2:
        raise axes.too_ragged()
    if not (a.structure and b.structure):
        return _of_values(a, b, kept)
    wider, other = (a, b) if len(a.structure) >= len(b.structure) else (b, a)
    if without(other.ragged, wider.ragged):
        return _of_matrices(axes, a, b, kept)
    structure, is_alike = wider.structure, len(a.structure) == len(b.structure)
    if is_alike:  # two ragged axes may lie in either order
        b = axes.spread(b, structure)
    if not wider.ragged or among(other.ragged, kept) or (is_alike and not among(structure, kept)):
        return _of_values(axes.spread(a, structure), axes.spread(b, structure), kept)
    # In the next two cases each matrix would be a single number, and the kernel's tiles all but empty.
    if not other.ragged and not without(among(a.features, b.features), kept):
        return _of_values(axes.spread(a, structure), axes.spread(b, structure), kept)
    if is_alike and set(a.features) == set(b.features):
        dtype = a.values.dtype
        products = a.values.to(wide_dtype(dtype) if is_inexact(dtype) else dtype) * b.arranged(a.features)
        sums = axes.summed(Term(products, structure, a.features), kept)
        return sums._replace(values=sums.values.to(dtype))
    return _of_matrices(axes, a, b, kept)


def _of_values(a: Term, b: Term, kept: str) -> Term:
    """For terms with one structure, or of which one has none."""
    structure, labels = a.structure or b.structure, a.features + without(b.features, a.features)
    features, batch = among(labels, kept), structure[:1]
    stays = batch if among(structure, kept) or a.structure != b.structure else ""
    if (features, stays) == (labels, batch):
        return Term(a.arranged(labels) * b.arranged(labels), structure, labels)
    letters = str.maketrans(dict(zip(batch + labels, string.ascii_letters, strict=False)))
    equation = f"{a.structure[:1]}{a.features},{b.structure[:1]}{b.features}->{stays}{features}".translate(letters)
    return Term(torch.einsum(equation, a.values, b.values), structure if stays else "", features)


def _of_matrices(axes: Axes, a: Term, b: Term, kept: str) -> Term:
    """A ragged axis cannot merge with feature axes, so those that would go with it become groups."""
    k = among(a.ragged, b.ragged)
    m, n = without(a.ragged, k), without(b.ragged, k)
    common = among(a.features, b.features)
    lines = "" if m else without(a.features, common)
    inner = "" if k else without(common, kept)
    columns = "" if n else without(b.features, common)
    groups = without(a.features + without(b.features, common), lines + inner + columns)
    m_axis, k_axis, n_axis = (axes.axis(labels) if labels else None for labels in (m, k, n))

    def data(term: Term, *sides: tuple[str, str]) -> torch.Tensor:
        """`[any, G, ...]`, with one axis for each side that is not ragged."""
        parts = [groups, *(features for along, features in sides if not along)]
        values = term.arranged(order := "".join(parts))
        if order != term.features:
            values = values.expand(-1, *(axes.sizes[label] for label in order))
        if all(len(part) == 1 for part in parts):
            return values
        return values.reshape(values.size(0), *(math.prod([axes.sizes[label] for label in part]) for part in parts))

    def pairs(first: str, second: str, stored: str) -> Pairs | None:
        if not (first and second):
            return None
        layout = axes.pairs(stored)
        return Pairs(layout.starts, layout.count, stored != first + second)

    left = Matrix(data(a, (m, lines), (k, inner)), m_axis, k_axis, pairs(m, k, a.ragged))
    right = Matrix(data(b, (k, inner), (n, columns)), k_axis, n_axis, pairs(k, n, b.ragged))
    out, features = multiply(left, right, pairs(m, n, m + n)), groups + lines + columns
    if len(groups) != 1 or len(lines) != (not m) or len(columns) != (not n):
        out = out.view(out.size(0), *(axes.sizes[label] for label in features))
    return Term(out, axes.batch + m + n, features)
