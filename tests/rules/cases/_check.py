"""Run a case on JaggedTensors, and compare its results and gradients with the oracle's."""

import contextlib

import torch

from jagged import JaggedTensor, testing
from tests.oracle import DEVICE, gradients
from tests.rules.cases._operands import Operands

_ALL = slice(None)
_CLOSE = {"equal_nan": True}


def results_of(value):
    """The results of an expression, with nested tuples such as an LSTM's taken apart."""
    return [leaf for item in value for leaf in results_of(item)] if isinstance(value, tuple) else [value]


def run(case, names, leaves):
    """The results and their gradients, with nothing else that would allocate much, or read the device."""
    results = results_of(case.evaluate(case.expression, names))
    parts = [part for result in results for part in (result if isinstance(result, list) else [result])]
    tracked = [part for part in parts if isinstance(part, torch.Tensor) and part.requires_grad]
    if tracked and torch.is_grad_enabled():
        parts += torch.autograd.grad(tracked, leaves, [torch.ones_like(part) for part in tracked], allow_unused=True)
    return parts


def check(
    case, lengths, slack=0, context=contextlib.nullcontext, differentiate=True, rows=_ALL, device=DEVICE, evaluate=None
):
    """`slack` is how far the bound exceeds the longest row. Only the library runs inside `context`.

    A case that is judged row by row is judged on `rows` alone. `evaluate` gives the library's result from the operands.
    """
    operands = Operands(case, case.fit(lengths), slack, device)
    names = operands.as_jagged()
    with context():
        results = results_of(evaluate(names) if evaluate else case.evaluate(case.expression, names))
    mixes_rows = case.expected or case.joined
    if mixes_rows:
        oracle, rows = (_own_expression(case, operands) if case.expected else _joined(case, operands, results)), _ALL
    else:
        oracle = _row_by_row(case, operands, results, rows)

    found, expected = [], []
    for result, wanted in zip(results, oracle, strict=True):
        if isinstance(result, JaggedTensor):
            _assert_well_formed(result)
        if isinstance(wanted, list) and all(map(torch.is_tensor, wanted)):
            result = (result if isinstance(result, list) else result.unbind(_batch_dim(result)))[rows]
            testing.assert_close(result, wanted, **_CLOSE)
            found += result
            expected += wanted
        elif isinstance(wanted, torch.Tensor):
            testing.assert_close(result, wanted, **_CLOSE)
            found.append(result)
            expected.append(wanted)
        else:
            assert result == wanted
    if mixes_rows:
        torch.testing.assert_close(dict(operands.net.named_buffers()), dict(operands.oracle_net.named_buffers()))
    if differentiate:
        found, expected = ([as_real(part) for part in parts] for parts in (found, expected))
        weights = [torch.randn(part.shape, device=part.device) for part in expected]
        torch.testing.assert_close(
            list(gradients(found, weights, operands.leaves(operands.net))),
            list(gradients(expected, weights, operands.leaves(operands.oracle_net))),
            **_CLOSE,
        )


def as_real(part):
    return torch.view_as_real(part.resolve_conj()) if part.is_complex() else part


def _batch_dim(result):
    return result._layout.axes[0] if isinstance(result, JaggedTensor) else 0


def _assert_well_formed(result):
    if len(result._layout.ragged) > 1:
        sizes = result.mask().sum((1, 2))
        assert result.offsets().tolist() == [0, *sizes.cumsum(0).tolist()] and sizes.sum() == len(result.values())
        return
    offsets, lengths = result.offsets().tolist(), result.lengths().tolist()
    assert (offsets[0], offsets[-1]) == (0, len(result.values()))
    assert all(0 <= length <= result.max_len for length in lengths)


def _own_expression(case, operands):
    return results_of(case.evaluate(case.expected, operands.as_lists()))


def _joined(case, operands, results):
    wholes = results_of(case.evaluate(case.expression, operands.as_one_row()))
    for result, whole in zip(results, wholes, strict=True):
        if isinstance(result, JaggedTensor):
            batch_dim, ragged_dim = result._layout.axes
            yield [row.squeeze(batch_dim) for row in whole.split(operands.lengths, ragged_dim)]
        else:
            yield whole


def _row_by_row(case, operands, results, rows):
    lines = []
    for length, names in zip(operands.lengths[rows], operands.each_row(rows), strict=True):
        if length or case.empty is None:
            alone = results_of(case.evaluate(case.expression, names))
            lines.append([one.squeeze(_batch_dim(result)) for one, result in zip(alone, results, strict=True)])
        else:
            fills = case.empty if isinstance(case.empty, tuple) else [case.empty] * len(results)
            lines.append([torch.full_like(result[0], fill) for result, fill in zip(results, fills, strict=True)])
    return [list(column) for column in zip(*lines, strict=True)]
