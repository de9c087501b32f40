"""What works along one ragged axis works along each of several, in any order of storage."""

import functools
import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import JaggedTensor
from tests.oracle import gradients, randn, tensor
from tests.rules.cases._case import each
from tests.rules.cases._check import results_of
from tests.rules.cases.pairs import assigned
from tests.structure.structures import STRUCTURES, from_blocks, rows_of_rows

# `t` and `u` are the operands, and `d` is the axis. `at(e)` is the index that has `e` there.
ON_ANY_LENGTHS = each("""
    t.softmax(d); F.normalize(t, dim=d); t.cumsum(d); (t * 1).cumprod_(d); t.sum(d); t.logsumexp(d, True); t.sort(d)
    F.cosine_similarity(t, u, d); t.flip(d); t.roll(1, d); t.diff(dim=d, prepend=u); torch.stack([t, u], d)
    torch.cat([t, u.sum(d, True), u[at(slice(1, None))]], d); F.pad(t, pads(1, 2), value=3.0); t.tensor_split(2, d)
    t[at(slice(-2, None))]; t[at(slice(None, None, 2))]; assigned(t, at(slice(1, None)), u[at(slice(-1))])
    t.gather(d, u.argsort(d)); t.scatter_add(d, u.argsort(d) // 2, u); t.repeat_interleave(2, d)
""")
ON_TWO_OR_MORE = each("""
    t.max(d); torch.var_mean(t, d); t.median(d); t.quantile(0.3, d, True); t.topk(2, d); t - t.mean(d, True)
    t[at(-1)]; t[at(tensor([1, 0, 1]))]; t.narrow(d, 1, 1); t.unfold(d, 2, 1); F.pad(t, pads(-1, 2)); t.chunk(2, d)
    assigned(t, at(0), u[at(-1)]); t.index_fill(d, tensor([1]), 2.0); t.index_add(d, tensor([1]), u.sum(d, True))
    t.scatter(d, u.argmax(d, True), 2.0); torch.trapezoid(t, u, dim=d)
""")
ON_TWO_AXES = each("""
    t.sum((d, e)); t.norm(dim=(e, d), keepdim=True); t.flip(d, e); t.roll((1, 2), (d, e))
    t.sum(d, True) * u.sum(e, True); (t * 1).add_(u.sum(d, True))
    t.take_along_dim(u.sum(e, True).argsort(d), d); t.transpose(d, e).contiguous()
""")

# The axes after the batch: a digit is a size, and the letters are ragged and stored in alphabetical order.
SHAPES = ["ab", "2ba", "a3b", "cab"]
WITH_EMPTY_ROWS = {"a": [3, 0, 2, 1, 0], "b": [2, 3, 0, 1, 0], "c": [1, 2, 2, 0, 3]}
LONG_ENOUGH = {"a": [2, 4, 3], "b": [3, 2, 5], "c": [2, 3, 2]}


def evaluate(case, t, u, d, e=None):
    helpers = {
        "at": lambda entry: (*[slice(None)] * d, entry),
        "pads": lambda *pair: [0, 0] * (t.dim() - 1 - d) + [*pair],
        "assigned": assigned,
        "tensor": tensor,
    }
    return results_of(case.evaluate(case.expression, helpers | {"t": t, "u": u, "d": d, "e": e}))


def check(case, shape, lengths, dims, nested=False):
    sizes = [
        [lengths[axis][row] if axis.isalpha() else int(axis) for axis in shape] for row in range(len(lengths["a"]))
    ]
    rows = [[randn(*size, requires_grad=True) for size in sizes] for _ in "tu"]
    positions = [1 + shape.index(axis) for axis in sorted(filter(str.isalpha, shape))]
    build = functools.partial(from_blocks, positions=positions, nested=nested)
    t, u = build(rows[0], slack=1), build(rows[1], slack=1)
    alone = [evaluate(case, a[None], b[None], *dims) for a, b in zip(*rows, strict=True)]
    found, expected = [], []
    for result, parts in zip(evaluate(case, t, u, *dims), zip(*alone, strict=True), strict=True):
        dense = result.to_dense() if isinstance(result, JaggedTensor) else result
        counts = torch.ones_like(result).to_dense()
        assert counts.reshape(len(parts), -1).sum(1).tolist() == [part.numel() for part in parts]
        found += [row[tuple(map(slice, part.shape[1:]))] for row, part in zip(dense, parts, strict=True)]
        expected += [part[0] for part in parts]
    torch.testing.assert_close(found, expected)
    weights = [randn(*part.shape) for part in expected]
    wanted = gradients(expected, weights, rows[0] + rows[1])
    for grad, own in zip(gradients(found, weights, [t, u]), (wanted[: len(sizes)], wanted[len(sizes) :]), strict=True):
        torch.testing.assert_close(grad.to_dense(), build(own, slack=1).to_dense())


@pytest.mark.parametrize("case", ON_ANY_LENGTHS + ON_TWO_OR_MORE, ids=str)
def test_along_each_axis(case):
    lengths = WITH_EMPTY_ROWS if case in ON_ANY_LENGTHS else LONG_ENOUGH
    for shape in SHAPES:
        for dim in range(1, len(shape) + 1):
            check(case, shape, lengths, [dim])
    for dim in (2, 3):
        check(case, "ab2", lengths, [dim], nested=True)


@pytest.mark.parametrize("case", ON_TWO_AXES, ids=str)
def test_along_each_two_axes(case):
    for shape in SHAPES:
        for dims in itertools.combinations(range(1, len(shape) + 1), 2):
            check(case, shape, WITH_EMPTY_ROWS, dims)


@pytest.mark.parametrize("case", ON_ANY_LENGTHS, ids=str)
def test_the_inner_rows_of_rows_are_sequences(case):
    t, u = (rows_of_rows(2).detach() for _ in "tu")
    inner = (jagged.from_lengths(x.values(), [2, 3, 0, 1, 4]) for x in (t, u))
    for found, expected in zip(evaluate(case, t, u, 2), evaluate(case, *inner, 1), strict=True):
        real = torch.arange(3, device=t.device) < tensor([[2], [0], [3]])
        torch.testing.assert_close(found.to_dense()[real], expected.to_dense())


@pytest.mark.parametrize("expression", ["x.cummax(1)", "x.median(1)", "jagged.map_rows(torch.sin, x)"])
def test_a_refusal_of_rows_of_rows_names_the_inner_rows(expression):
    with pytest.raises(NotImplementedError, match=r"whose rows hold rows.*x.flatten\(0, 1\)"):
        eval(expression, globals() | {"x": rows_of_rows(2)})


@pytest.mark.parametrize(
    "structure", ["three ragged axes", "three ragged axes, permuted", "rows of rows", "rows of scores"]
)
def test_a_dense_operand_of_each_shape(structure):
    x = STRUCTURES[structure]()
    for sizes in itertools.product(*((1, int(size)) for size in x.shape)):
        dense = randn(*sizes, requires_grad=True)
        results = (x * dense).to_dense(), x.to_dense() * dense
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result.sin().sum(), dense) for result in results))


def test_map_rows_takes_and_gives_three_ragged_axes():
    x = STRUCTURES["three ragged axes, permuted"]()
    assert torch.equal(jagged.map_rows(torch.flip, x, [2]), x.flip(2))


def test_lowering_frees_its_operands_without_a_collection():
    gc.disable()
    try:
        s = STRUCTURES["scores"]()
        memory = weakref.ref(s._values.untyped_storage())
        s.softmax(2), s.softmax(3), torch.cat([s, s], 3), s.sum((2, 3)), F.pad(s, (1, 1))
        del s
        assert memory() is None
    finally:
        gc.enable()
