"""2-D layers, resampling, the STFT and CTC: every option against each row alone, short rows, and the count of calls."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import jagged
from jagged import JaggedTensor
from jagged._rules.nn import ctc
from tests.oracle import DEVICE, assert_near, randn, random_rows, tensor
from tests.rules.cases._check import as_real
from tests.rules.nn.test_modules import assert_same_with_gradients, exact

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=4)
AXES = st.sampled_from([2, 3])


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def assert_rows(layer, values, lengths, dim, parameters=()):
    """The rows lie along `dim`. If torch refuses one alone, the error must name it."""
    x, expected = jagged.from_lengths(values.requires_grad_(), lengths).movedim(1, dim), []
    for number, row in enumerate(values.split(lengths)):
        try:
            expected.append(layer(row[None].movedim(1, dim).clone(memory_format=torch.contiguous_format))[0])
        except RuntimeError:
            with pytest.raises(ValueError, match=f"row {number} has length {len(row)}"):
                layer(x)
            return
    result = layer(x)
    if isinstance(result, JaggedTensor):
        assert result.lengths().max() <= result.max_len
    assert_same_with_gradients([*map(as_real, result.unbind())], [*map(as_real, expected)], [values, *parameters])


@given(LENGTHS, AXES, pairs(1, 3), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.sampled_from([1, 2]))
def test_convolution(lengths, dim, size, stride, padding, dilation, groups):
    conv = exact(nn.Conv2d(2, 4, size, stride, padding, dilation, groups))
    assert_rows(conv, randn(sum(lengths), 2, 5), lengths, dim, conv.parameters())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_same_padding(dim, mode):
    conv = exact(nn.Conv2d(2, 3, (2, 4), padding="same", padding_mode=mode, bias=False))
    assert_rows(conv, randn(16, 2, 5), [3, 9, 4], dim, conv.parameters())


def test_channels_and_frequencies_merge_after_a_convolution():
    conv = exact(nn.Conv2d(1, 3, 3, 2))
    assert_rows(lambda x: conv(x).view(len(x), 6, -1), randn(16, 1, 5), [3, 9, 4], 3, conv.parameters())


@given(LENGTHS, AXES, pairs(1, 4), pairs(1, 3), pairs(0, 2), st.booleans(), st.booleans())
def test_pooling(lengths, dim, size, stride, padding, ceil_mode, count_include_pad):
    padding = [min(width, own // 2) for width, own in zip(padding, size, strict=True)]
    for pool in (
        nn.AvgPool2d(size, stride, padding, ceil_mode, count_include_pad),
        nn.MaxPool2d(size, stride, padding, ceil_mode=ceil_mode),
        nn.LPPool2d(2, size, stride, ceil_mode),
    ):
        assert_rows(pool, randn(sum(lengths), 2, 5).round(), lengths, dim)  # with ties


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize(
    "pool",
    [nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d((None, 2)), nn.AdaptiveMaxPool2d((3, 2)), nn.MaxPool2d(2, 1, 0, 2)],
    ids=str,
)
def test_pooling_along_any_axis(pool, dim):
    assert_rows(pool, randn(16, 4, 5).round(), [3, 9, 4], dim)


@given(
    LENGTHS,
    st.sampled_from(["nearest", "nearest-exact", "linear", "corners"]),
    st.sampled_from([{"size": 1}, {"size": 7}])
    | st.fixed_dictionaries(
        {"scale_factor": st.sampled_from([0.3, 0.5, 1, 1.1, 1.5, 2, 3]), "recompute_scale_factor": st.booleans()}
    ),
)
def test_interpolation(lengths, mode, options):
    options = options | ({"mode": "linear", "align_corners": True} if mode == "corners" else {"mode": mode})
    # Where a position rounds, torch's backward kernels for the nearest value may pick another than its forward ones.
    with torch.set_grad_enabled("nearest" not in mode or options.get("scale_factor") in (0.5, 1, 2)):
        assert_rows(nn.Upsample(**options), randn(sum(lengths), 2), lengths, 2)


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("options", [{"size": (4, 3)}, {"scale_factor": (2, 0.5)}], ids=str)
def test_interpolation_of_images(dim, mode, options):
    assert_rows(nn.Upsample(mode=mode, **options), randn(16, 2, 5), [3, 9, 4], dim)


@pytest.mark.filterwarnings("ignore:stft with return_complex=False")
@given(
    LENGTHS,
    st.integers(4, 7),
    st.sampled_from([None, 2, 4]),
    st.sampled_from(["reflect", "constant", "replicate", "circular"]),
    st.fixed_dictionaries({name: st.booleans() for name in ("center", "normalized", "onesided", "return_complex")}),
)
def test_stft(lengths, size, hop, mode, options):
    window = randn(4, requires_grad=True)

    def transform(x):
        return torch.stft(x, size, hop, 4, window, pad_mode=mode, **options)

    assert_rows(transform, randn(sum(lengths)), lengths, 1, [window])


def test_stft_as_a_method():
    assert_rows(lambda x: x.stft(4, window=x.new_ones(4), return_complex=True), randn(16), [3, 9, 4], 1)


def test_a_pool_that_keeps_both_axes_gives_a_copy():
    x = images([3, 2])
    F.adaptive_avg_pool2d(x, (None, None)).zero_()
    assert x.all()


def spectrum(x):
    return torch.stft(x[:, 0, :, 0], 4, 2, window=torch.ones(4, device=DEVICE), return_complex=True).abs()


def alignment(x):
    scores, ones = x[:, 0].log_softmax(2).transpose(0, 1), torch.ones(len(x), dtype=torch.int64, device=DEVICE)
    return F.ctc_loss(scores, ones[:, None], x.lengths(), ones, reduction="none")


LAYERS = {
    "conv2d": lambda x: F.conv2d(x, x.new_ones(2, 2, 3, 3), stride=2),
    "avg_pool2d": nn.AvgPool2d(3, 2, 1),
    "max_pool2d": nn.MaxPool2d(2),
    "interpolate": nn.Upsample(scale_factor=0.5, mode="bilinear"),
    "stft": spectrum,
    "ctc_loss": alignment,
}


def images(lengths):
    return random_rows(lengths, 2, 5).float().transpose(1, 2)


@pytest.mark.parametrize("name", LAYERS)
def test_a_poisoned_row_leaves_its_neighbours_alone(name):
    clean, outcomes = images([4, 3, 5]), []
    poisoned = clean.clone()
    poisoned[1] = math.nan
    for x in (clean.requires_grad_(), poisoned.requires_grad_()):
        result = LAYERS[name](x)
        (grad,) = torch.autograd.grad(result.square().sum(), x)
        outcomes.append([result[0], result[2], grad[0], grad[2]])
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_row_is_named(name):
    with pytest.raises(ValueError, match=f"^{name}: row 1 has length 0"):
        LAYERS[name](images([4, 0, 5]))


@pytest.mark.parametrize("name", ["conv2d", "avg_pool2d", "max_pool2d", "interpolate"])
def test_half_precision_and_no_rows(name):
    x = images([40, 3, 5]).bfloat16()
    found = LAYERS[name](x)
    assert found.dtype is torch.bfloat16
    assert_near(found.values(), LAYERS[name](x.double()).values())
    assert LAYERS[name](images([])).shape[:2] == (0, 2)


class Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", LAYERS)
def test_the_calls_do_not_grow_with_the_lengths(name):
    counts = []
    for lengths in ([5, 36] * 16, range(5, 37)):
        x = images(list(lengths)).requires_grad_()
        with Counter() as counter:
            LAYERS[name](x).sum().backward()
        counts.append(counter.calls)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("form", ["jagged", "padded", "concatenated", "dense scores"])
def test_ctc(form, reduction):
    lengths, steps, counts = [2, 40, 3, 4, 1, 3], [2, 38, 3, 1, 1, 3], [1, 9, 0, 2, 1, 2]
    x = random_rows(lengths, 5, requires_grad=True)
    scores, padded = (x.log_softmax(2).transpose(0, 1) for _ in range(2))
    labels = jagged.from_lengths(torch.randint(4, (sum(counts),), device=DEVICE), counts)
    loss = nn.CTCLoss(4, reduction, zero_infinity=True)
    targets = {"padded": labels.to_dense(-1), "concatenated": labels.values().cpu().int()}.get(form, labels)
    found = loss(scores.to_dense() if form == "dense scores" else scores, targets, tensor(steps), counts)
    expected = loss(padded.to_dense(), labels.to_dense(), steps, counts)
    assert_same_with_gradients([found], [expected], [x])


@given(st.lists(st.integers(0, 16).map(lambda bits: int(1.9**bits)), min_size=1, max_size=50))
def test_ctc_pads_within_a_multiple_in_few_calls(lengths):
    lengths = torch.tensor(lengths)
    groups = list(ctc._groups(lengths))
    assert sorted(torch.cat(groups).tolist()) == list(range(len(lengths)))
    assert sum(len(group) * lengths[group].max() for group in groups) <= 3 * lengths.sum()
    assert len(groups) <= 1 + math.log(lengths.max(), 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("F.ctc_loss(x, ones[:, None], [4, 3], ones)", r"must be \[j, B, C\]"),
        ("F.ctc_loss(x.transpose(0, 1), ones[:, None], [4, 4], ones)", "input_lengths gives row 1 a length of 4"),
        ("F.ctc_loss(x.transpose(0, 1), ones[:, None], [4, 3], [2, 1])", "target_lengths gives row 0 a length of 2"),
        ("F.ctc_loss(x.transpose(0, 1), ones, [4, 3], [2, 1])", "add up to, 3"),
        ("F.ctc_loss(x.transpose(0, 1), ones, [4], ones)", "an entry for each of the 2 rows"),
        ("F.conv2d(x[:, None], randn(1, 1, 2, 2), stride=(1, 1, 1))", "stride must be one or two integers"),
        ("F.interpolate(x.mT, 3, 2.0)", "either size"),
        ("F.interpolate(x.mT, (3, 3))", "size must be positive, for all 1 axes"),
        ("F.interpolate(x.mT, 3, align_corners=True)", "only for the linear modes"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        eval(call, globals(), {"x": random_rows([4, 3], 4), "ones": tensor([1, 1])})
