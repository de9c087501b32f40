"""PyTorch's own samples for pointwise operators, reductions and scans, against the row-by-row oracle.

A sample becomes a batch by cutting it to several lengths along one axis, which is then the ragged one.
"""

import contextlib

import pytest
import torch

import jagged
from tests.oracle import gradients
from tests.rules.cases._check import as_real
from tests.rules.survey.samples import drawing_samples, keeping_our_settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch remarks on its own samples


with keeping_our_settings():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo

# Operators of these kinds that PyTorch describes with its general class.
OTHER_POINTWISE = """
    addcmul addcdiv clamp lerp logaddexp2 masked_fill where nn.functional.gelu nn.functional.hardswish
    nn.functional.leaky_relu
""".split()
OTHER_ALONG_AXES = """
    max min aminmax median nanmedian var_mean std_mean logsumexp kthvalue quantile nanquantile norm linalg.norm
    softmax log_softmax nn.functional.softmin nn.functional.normalize cumsum cumprod cummax cummin logcumsumexp
""".split()
DIM_COMES_SECOND = "kthvalue quantile nanquantile norm linalg.norm".split()
# Torch leaves open which of several equal values these point to.
ANY_OF_THE_TIES = "kthvalue median nanmedian".split()
# Behind a result that is NaN, torch's gradient is NaN for some inputs and 0 for others.
NAN_OR_ZERO = "var var_mean nanmean".split()
DEFAULT_DIM = {"kthvalue": -1, "nn.functional.normalize": 1}

LEFT_OUT = {
    "masked.": "torch.masked is a prototype with a tensor subclass of its own",
    "jiterator_": "compiles CUDA source",
    "hash_tensor": "has no rule",
    "norm.nuc": "takes the fallback, which test_survey.py checks",
    "nn.functional.rrelu": "random: a batch and its rows draw different numbers",
    "nn.functional.prelu": "its weight runs along axis 1, which a batch axis displaces; tests/rules/cases has it",
}


def is_pointwise(op):
    return isinstance(op, (UnaryUfuncInfo, BinaryUfuncInfo)) or op.name in OTHER_POINTWISE


def with_dtypes(ops, dtypes):
    """Less the softmax of complex numbers, which torch takes only by discarding their imaginary parts."""
    kept = [op for op in ops if not op.full_name.startswith(tuple(LEFT_OUT))]
    pairs = [(op, dtype) for op in kept for dtype in dtypes if dtype in op.supported_dtypes("cpu")]
    pairs = [(op, dtype) for op, dtype in pairs if not (dtype.is_complex and op.variant_test_name == "with_dtype")]
    return pytest.mark.parametrize(("op", "dtype"), pairs, ids=[f"{op.full_name}-{dtype}" for op, dtype in pairs])


POINTWISE = list(filter(is_pointwise, op_db))
ALONG_AXES = [
    op for op in op_db if isinstance(op, ReductionOpInfo) or (op.name in OTHER_ALONG_AXES and not is_pointwise(op))
]


@pytest.fixture(autouse=True)
def _on_the_twins():
    with jagged.backend("torch"):
        yield


@pytest.fixture(autouse=True)
def _without_a_search_for_the_test():
    with drawing_samples():
        yield


def is_refused(op, sample):
    """A batch has one axis too many for a sample's memory format, and no matrix norm across the ragged axis."""
    if op.name in ("norm", "linalg.norm"):
        order = sample.args[0] if sample.args else sample.kwargs.get("ord")
        dim = sample.args[1] if len(sample.args) > 1 else sample.kwargs.get("dim")
        two_axes = len(dim) == 2 if isinstance(dim, tuple) else dim is None
        return order == "nuc" or (op.name == "linalg.norm" and order is not None and two_axes)
    return sample.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d)


def samples(op, dtype):
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    drawn = op.sample_inputs("cpu", dtype, requires_grad=differentiable)
    kept = [sample for sample in drawn if not is_refused(op, sample)]
    assert kept
    return kept


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def batch_of(tensor, axis, lengths):
    """`[B, *tensor.shape]`, whose rows are `tensor` cut to each length along `axis`."""
    return jagged.from_rows([tensor.movedim(axis, 0)[:length] for length in lengths]).movedim(1, axis + 1)


def compare(op, sample, size, on_batch, on_row):
    """`on_batch(lengths)` against `on_row(length)`, for the whole sample and each cut of it that torch accepts."""
    rows = {size: as_tuple(on_row(size))}
    for length in (0, size // 2, min(size, 1)):
        with contextlib.suppress(RuntimeError, IndexError):
            row = as_tuple(on_row(length))
            if not (op.name in NAN_OR_ZERO and length and row[0].isnan().any()):  # it would spoil the shared gradient
                rows.setdefault(length, row)
    found = [row for result in as_tuple(on_batch(list(rows))) for row in result.unbind()]
    expected = [row for result in zip(*rows.values(), strict=True) for row in result]
    assert_same_results(op, sample, found, expected)


def assert_same_results(op, sample, found, expected):
    options = {"equal_nan": True, "msg": lambda text: f"{text}\n{sample.summary()}"}
    torch.testing.assert_close(found, expected, **options)
    operands = sample.input, *sample.args, *sample.kwargs.values()
    if leaves := [operand for operand in operands if torch.is_tensor(operand) and operand.requires_grad]:
        found, expected = ([as_real(part) for part in parts] for parts in (found, expected))
        weights = [torch.randn(part.shape) for part in expected]
        found, expected = (list(gradients(parts, weights, leaves)) for parts in (found, expected))
        if op.name in NAN_OR_ZERO:
            found, expected = ([part.masked_fill(part.isnan(), 0) for part in parts] for parts in (found, expected))
        torch.testing.assert_close(found, expected, **options)


def compare_pointwise(op, sample, turn, others_are_jagged):
    operands = sample.input, *sample.args, *sample.kwargs.values()
    shape = torch.broadcast_shapes((1,), *(operand.shape for operand in operands if torch.is_tensor(operand)))
    axis = turn % len(shape)

    def call(first, other):
        def convert(operand):
            return other(operand) if torch.is_tensor(operand) and operand.dim() else operand

        options = {key: convert(option) for key, option in sample.kwargs.items()}
        return op(first(sample.input), *map(convert, sample.args), **options)

    def on_batch(lengths):
        def ragged(tensor):
            return batch_of(tensor.expand(shape), axis, lengths)

        return call(ragged, ragged if others_are_jagged else lambda tensor: tensor)

    def on_row(length):
        def cut(tensor):
            return tensor.expand(shape).narrow(axis, 0, length)

        return call(cut, cut)

    compare(op, sample, shape[axis], on_batch, on_row)


@with_dtypes(POINTWISE, [torch.float64, torch.int64, torch.complex128])
def test_pointwise(op, dtype):
    for turn, sample in enumerate(samples(op, dtype)):
        for others_are_jagged in (True, False) if any(map(torch.is_tensor, sample.args)) else (True,):
            compare_pointwise(op, sample, turn, others_are_jagged)


def behind_a_batch_axis(op, sample):
    """The sample's arguments with its axes moved on by one, or None if it names no axis."""
    args, kwargs, place = list(sample.args), dict(sample.kwargs), int(op.name in DIM_COMES_SECOND)
    holder, key = (args, place) if len(args) > place else (kwargs, "dim")
    dim = args[place] if holder is args else kwargs.get("dim", DEFAULT_DIM.get(op.name))
    if type(dim) is int:
        holder[key] = dim + (dim >= 0)
    elif isinstance(dim, (list, tuple)) and (dim or op.name in ("any", "all")):  # for these, no axis means none
        holder[key] = [axis + (axis >= 0) for axis in dim]
    else:
        return None
    return args, kwargs


def compare_along_axes(op, sample, axis, args, kwargs):
    tensor = torch.atleast_1d(sample.input)
    levels_come_first = "quantile" in op.name and torch.as_tensor(args[0]).dim()
    specified = slice(1 if op.name in ANY_OF_THE_TIES and not tensor.is_floating_point() else None)

    def on_batch(lengths):
        result = op(batch_of(tensor, axis, lengths), *args, **kwargs)
        return as_tuple(result.transpose(0, 1) if levels_come_first else result)[specified]

    def on_row(length):
        return as_tuple(op(tensor.narrow(axis, 0, length), *sample.args, **sample.kwargs))[specified]

    compare(op, sample, tensor.size(axis), on_batch, on_row)


def compare_whole(op, sample):
    """With no axis named, the result is that of all the values as one row."""
    values = torch.atleast_1d(sample.input)
    x = jagged.from_lengths(values, [len(values) // 3, 0, len(values) - len(values) // 3])
    found, expected = (as_tuple(op(tensor, *sample.args, **sample.kwargs)) for tensor in (x, values[None]))
    assert_same_results(op, sample, found, expected)


@with_dtypes(ALONG_AXES, [torch.float64, torch.int64, torch.complex128, torch.bool])
def test_along_axes(op, dtype):
    """Each axis of a sample takes a turn as the ragged one."""
    for sample in samples(op, dtype):
        if (arguments := behind_a_batch_axis(op, sample)) is None:
            compare_whole(op, sample)
        else:
            for axis in range(max(sample.input.dim(), 1)):
                compare_along_axes(op, sample, axis, *arguments)


def test_the_lists_name_operators_that_torch_describes():
    names = {op.name for op in op_db}
    assert set(OTHER_POINTWISE + OTHER_ALONG_AXES) <= names
    assert all(any(op.full_name.startswith(prefix) for op in POINTWISE + ALONG_AXES) for prefix in LEFT_OUT)
