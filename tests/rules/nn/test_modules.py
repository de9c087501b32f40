"""Stock modules: every geometry of window, rows that torch would refuse, running statistics, scale and errors."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import jagged
from jagged import JaggedTensor, testing
from jagged._ops import rnn
from jagged._rules.nn import recurrent
from tests.oracle import DEVICE, assert_near, gradients, randn, random_rows, tensor

LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=5)
SMALL = st.integers(1, 4)


def assert_same_with_gradients(found, expected, leaves):
    """For lists of dense tensors."""
    torch.testing.assert_close(list(found), list(expected), equal_nan=True)
    weights = [torch.randn(part.shape, device=DEVICE) for part in expected]
    torch.testing.assert_close(*(list(gradients(parts, weights, leaves)) for parts in (found, expected)))


def assert_windows(layer, lengths, shortest, values=None, parameters=()):
    """`layer` on `[B, 4, j]` against each row alone. Torch refuses a row below `shortest`, and so must we."""
    if short := [row for row, length in enumerate(lengths) if 0 < length < shortest]:
        with pytest.raises(ValueError, match=f"row {short[0]} has length {lengths[short[0]]}, .* least {shortest};"):
            layer(random_rows(lengths, 4).mT)
        keep = torch.tensor([length >= shortest for length in lengths for _ in range(length)], device=DEVICE)
        lengths, values = (
            [length * (length >= shortest) for length in lengths],
            values if values is None else values[keep],
        )
    values = (randn(sum(lengths), 4) if values is None else values).requires_grad_()
    results = layer(jagged.from_lengths(values, lengths).mT)
    found, expected = [], []
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        assert result.lengths().max() <= result.max_len
        for row, alone in zip(result.unbind(), values.split(lengths), strict=True):
            if len(alone) < shortest:
                assert row.size(1) == 0
            else:
                wanted = layer(alone.T[None].clone(memory_format=torch.contiguous_format))  # see pytorch#188344
                found.append(row)
                expected.append((wanted[number] if isinstance(wanted, tuple) else wanted)[0])
    assert_same_with_gradients(found, expected, [values, *parameters])


def exact(module):
    return module.to(DEVICE, torch.float64)


@settings(max_examples=100)
@given(LENGTHS, SMALL, SMALL, st.integers(0, 5), SMALL, st.sampled_from([1, 2, 4]))
def test_convolution(lengths, size, stride, padding, dilation, groups):
    conv = exact(nn.Conv1d(4, 4, size, stride, padding, dilation, groups))
    shortest = dilation * (size - 1) + 1 - 2 * padding
    lengths = lengths if shortest > 0 else [max(length, 1) for length in lengths]
    assert_windows(conv, lengths, shortest, parameters=conv.parameters())


def test_an_empty_row_is_convolved_as_its_padding():
    conv = exact(nn.Conv1d(4, 2, 3, padding=2))
    assert_near(conv(random_rows([0, 3], 4).mT)[0], conv.bias[:, None].expand(2, 2))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("options", [{"padding": "same"}, {"padding": 2, "stride": 2}])
def test_padding_modes(mode, options):
    conv = exact(nn.Conv1d(4, 3, 4, padding_mode=mode, **options))
    assert_windows(conv, [3, 9, 4], 1, parameters=conv.parameters())


@settings(max_examples=100)
@given(LENGTHS, SMALL, SMALL, st.integers(0, 4), st.integers(0, 3), SMALL, st.sampled_from([1, 2]))
def test_transposed_convolution(lengths, size, stride, padding, extra, dilation, groups):
    extra %= max(stride, dilation)
    conv = exact(nn.ConvTranspose1d(4, 2, size, stride, padding, extra, groups, dilation=dilation))
    shortest = max(math.ceil((2 * padding - dilation * (size - 1) - extra) / stride) + 1, 1)
    assert_windows(conv, lengths, shortest, parameters=conv.parameters())


def shortest_pooled(span, stride, padding, ceil_mode):
    return max(span - 2 * padding - (stride - 1) * ceil_mode, 1)


@settings(max_examples=100)
@given(LENGTHS, st.integers(1, 6), SMALL, st.integers(0, 3), st.booleans(), st.booleans())
def test_average_pooling(lengths, size, stride, padding, ceil_mode, count_include_pad):
    padding = min(padding, size // 2)
    pool = nn.AvgPool1d(size, stride, padding, ceil_mode, count_include_pad)
    assert_windows(pool, lengths, shortest_pooled(size, stride, padding, ceil_mode))


@settings(max_examples=100)
@given(LENGTHS, st.integers(1, 5), SMALL, st.integers(0, 2), st.integers(1, 3), st.booleans())
def test_max_pooling(lengths, size, stride, padding, dilation, ceil_mode):
    padding = min(padding, size // 2)
    if padding:  # or a window could step over a whole row, where torch's index lies outside it
        lengths = [length and max(length, dilation) for length in lengths]
    pool = nn.MaxPool1d(size, stride, padding, dilation, return_indices=True, ceil_mode=ceil_mode)
    values = randn(sum(lengths), 4).round()
    values[:, 0] = -math.inf  # ties with the padding
    shortest = shortest_pooled(dilation * (size - 1) + 1, stride, padding, ceil_mode)
    assert_windows(pool, lengths, shortest, values)


@pytest.mark.parametrize(("power", "expected"), [(math.inf, [3, 2]), (-math.inf, [1, 0]), (1, [-2, 2])])
def test_lp_pooling_at_its_limits(power, expected):
    x = jagged.from_rows([[1.0, -3.0, 9.0], [], [0.0, 2.0]], device=DEVICE)
    assert F.lp_pool1d(x, power, 2).values().tolist() == expected


def test_lp_pooling_of_zeros_has_a_finite_gradient():
    assert_windows(nn.LPPool1d(2, 2), [4, 1, 3], 2, randn(8, 4) * (torch.arange(8, device=DEVICE) > 1)[:, None])


WINDOWED = [
    nn.Conv1d(4, 4, 3, padding=2),
    nn.Conv1d(4, 4, 2, stride=2, groups=4),
    nn.ConvTranspose1d(4, 2, 5, stride=2),
    nn.AvgPool1d(3, 2, 1, ceil_mode=True),
    nn.MaxPool1d(3, 1, 1),
    nn.LPPool1d(2, 2, 1),
    nn.AdaptiveAvgPool1d(3),
    nn.AdaptiveMaxPool1d(3),
    nn.GroupNorm(2, 4),
    nn.InstanceNorm1d(4),
]


def values_of(result):
    return result.values() if isinstance(result, JaggedTensor) else result


@pytest.mark.parametrize("layer", WINDOWED, ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_poisoned_row_leaves_its_neighbours_alone(layer, poison):
    layer, clean, outcomes = copy.deepcopy(layer).to(DEVICE), random_rows([4, 3, 5], 4).float(), []
    poisoned = clean.clone()
    poisoned[1] = poison
    for x in (clean.requires_grad_(), poisoned.requires_grad_()):
        result = layer(x.mT)
        (grad,) = torch.autograd.grad(result.square().sum(), x)
        outcomes.append([result[0], result[2], grad[0], grad[2]])
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("dilation", [1, 2, 3])
def test_a_nan_that_no_window_covers_stays_out_of_the_weights_gradient(stride, dilation):
    for size, padding in ((1, 0), (2, 0), (2, 1), (3, 0), (3, 2)):
        weight, rows = randn(1, 1, size).requires_grad_(), [randn(length, 1) for length in range(12)]
        rows = [row for row in rows if len(row) + 2 * padding > dilation * (size - 1)]
        expected = torch.zeros_like(weight)
        for row in rows:
            padded = F.pad(row.requires_grad_().T, (padding, padding))
            total = F.conv1d(padded, weight, None, stride, 0, dilation).sum()
            of_weight, of_row = torch.autograd.grad(total, [weight, row])
            expected += of_weight
            row.detach()[of_row == 0] = math.nan
        x = jagged.from_rows([row.detach() for row in rows]).mT
        (found,) = torch.autograd.grad(F.conv1d(x, weight, None, stride, padding, dilation).sum(), weight)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("layer", [*WINDOWED, nn.BatchNorm1d(4)], ids=str)
def test_half_precision_and_no_rows(layer):
    layer, x = exact(copy.deepcopy(layer)), random_rows([40, 3, 5], 4).bfloat16().mT
    expected = layer(x.double())
    found = layer.bfloat16()(x)
    assert found.dtype is torch.bfloat16
    assert_near(values_of(found), values_of(expected), size=2)
    assert layer(random_rows([], 4).bfloat16().mT).shape[:2] == (0, found.size(1))


@pytest.mark.parametrize("layer", WINDOWED, ids=str)
@pytest.mark.parametrize("offsets", [[0, 9, 2, 6], [2, 4, 6, 8], [0, 2, 4, 40]])
def test_unchecked_offsets_stay_inside_the_tensors(backend, layer, offsets):
    x = JaggedTensor(randn(6, 4), tensor(offsets), 6, check=False).requires_grad_()
    values_of(exact(copy.deepcopy(layer))(x.mT)).sum().backward()
    assert x.grad.values().shape == (6, 4)


def test_windows_that_keep_the_lengths_share_the_offsets():
    x = random_rows([3, 0, 5], 4).mT
    for layer in (exact(nn.Conv1d(4, 4, 4, padding="same")), nn.MaxPool1d(3, 1, 1)):
        assert layer(x).offsets() is x.offsets()


def test_integer_pooling():
    x = jagged.from_rows([[-7, -2, -9], [], [2**40 + 1]])
    assert F.max_pool1d(x, 3, 1, 1).tolist() == [[-2, -2, -2], [], [2**40 + 1]]
    assert F.avg_pool1d(x, 2, ceil_mode=True).tolist() == [[-4, -9], [], [2**40 + 1]]


def test_batch_norm_is_accurate_on_many_values():
    x, norm = random_rows([300_000, 0, 7], 4) + 3, nn.BatchNorm1d(4, momentum=1.0, device=DEVICE)
    assert_near(norm(x.float().mT).values(), F.batch_norm(x.values(), None, None, training=True), size=4)
    assert_near(norm.running_var, x.values().var(0), size=4)


def test_instance_norm_keeps_statistics_of_the_rows_that_have_a_variance():
    x, norm = random_rows([3, 0, 1, 6], 4), exact(nn.InstanceNorm1d(4, track_running_stats=True))
    assert norm(x.mT)[2].eq(0).all()
    norm(jagged.from_lengths(randn(1, 4), [1, 0], 2).mT)
    assert_near(norm.running_mean, 0.1 * (x[0].mean(0) + x[3].mean(0)) / 2)
    assert_near(norm.running_var, 0.9 + 0.1 * (x[0].var(0) + x[3].var(0)) / 2)


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout1d_drops_whole_channels(inplace):
    x = torch.ones_like(random_rows([3, 2] * 20, 10)).requires_grad_()
    by_row, by_value = (F.dropout1d(view, 0.5, inplace=inplace) for view in ((x * 1).mT, x * 1))
    for kept, size in ((by_row.sum(2) / x.lengths()[:, None], 400), (by_value.values().mean(1), 100)):
        assert kept.unique().tolist() == [0, 2] and 0.3 < kept.count_nonzero() / size < 0.7
    testing.assert_close(torch.autograd.grad(by_row.sum() + by_value.sum(), x)[0], by_row.mT + by_value)


@pytest.mark.parametrize("options", [{"sparse": True}, {"max_norm": 0.5}, {"mode": "max"}])
def test_embedding_bag_options(options):
    ids, bag = jagged.from_rows([[], [1, 1, 4], [], [0], []], device=DEVICE), exact(nn.EmbeddingBag(5, 3, **options))
    twin = copy.deepcopy(bag)
    found, expected = bag(ids), twin(ids.values(), ids.offsets()[:-1])
    torch.autograd.backward([found.square().sum(), expected.square().sum()])
    torch.testing.assert_close([found, bag.weight, bag.weight.grad], [expected, twin.weight, twin.weight.grad])
    unchecked = JaggedTensor(ids.values(), tensor([-5, 900, 2, 77]), 4, check=False)
    assert bag(unchecked).isfinite().all()


@pytest.fixture(params=["stretches", "recomputed", "packed", "packed in groups"])
def route(request, monkeypatch):
    """Every way to run a network, on any device and on small data."""
    packed = request.param.startswith("packed")
    monkeypatch.setattr(recurrent, "_has_packed_kernel", lambda values: packed)
    if request.param == "recomputed":
        monkeypatch.setattr(rnn, "_MOST_RECORDED_STEPS", 2)
    if request.param == "packed in groups":
        monkeypatch.setattr(recurrent, "_FEW_PLACES", 0)
        monkeypatch.setattr(recurrent, "_PLACES_PER_VALUE", 1)
    with torch.backends.cudnn.flags(enabled=packed):
        yield request.param


def flat(result):
    output, states = result
    return [output, *(states if isinstance(states, tuple) else [states])]


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM", "projected"])
@settings(max_examples=6)
@given(LENGTHS, st.integers(1, 2), st.booleans(), st.booleans(), st.booleans())
@example([2, 0, 7, 2, 1], 2, True, True, True)
@example([0, 0], 1, True, True, True)
def test_recurrent_layers(route, kind, lengths, layers, bidirectional, batch_first, bias):
    options = {"bias": bias, "batch_first": batch_first, "bidirectional": bidirectional}
    widths = {"LSTM": [3, 3], "projected": [2, 3]}.get(kind, [3])
    options |= {"proj_size": 2} if kind == "projected" else {}
    net = exact(getattr(nn, kind, nn.LSTM)(4, 3, layers, **options))
    values = randn(sum(lengths), 4, requires_grad=True)
    states = [randn(layers * (1 + bidirectional), len(lengths), width, requires_grad=True) for width in widths]

    def run(inputs, initial):
        return flat(net(inputs, tuple(initial) if len(initial) > 1 else initial[0]))

    x = jagged.from_lengths(values, lengths)
    output, *finals = run(x if batch_first else x.transpose(0, 1), states)
    found, expected = [], []
    for row, alone in enumerate(values.split(lengths)):
        initial = [state[:, row].contiguous() for state in states]
        found += [output.select(int(not batch_first), row), *(final[:, row] for final in finals)]
        expected += run(alone, initial) if len(alone) else [alone.new_zeros(0, output.size(2)), *initial]
    assert_same_with_gradients(found, expected, [values, *states, *net.parameters()])


@pytest.mark.parametrize("route", ["recomputed"], indirect=True)
def test_a_recomputed_stretch_has_second_derivatives(route):
    net, values = exact(nn.GRU(2, 2, batch_first=True)), randn(6, 2, requires_grad=True)

    def run(values, weight):
        return torch.func.functional_call(net, {"weight_hh_l0": weight}, jagged.from_lengths(values, [5, 1]))[1]

    assert torch.autograd.gradgradcheck(run, (values, randn(6, 2, requires_grad=True)))


def test_dropout_between_recurrent_layers(route):
    net, x = exact(nn.GRU(4, 3, 2, batch_first=True, dropout=1.0)), random_rows([3, 1], 4)
    testing.assert_close(net(x)[0], net(x * 2)[0])
    assert not torch.allclose(net.eval()(x)[0], net(x * 2)[0])


def test_a_model_that_packs_its_own_input():
    x, lengths = random_rows([2, 6, 3], 4, requires_grad=True), [2, 4, 3]
    found, expected = (pack_padded_sequence(batch, lengths, True, enforce_sorted=False) for batch in (x, x.to_dense()))
    torch.testing.assert_close(tuple(found), tuple(expected))
    testing.assert_close(*(torch.autograd.grad(packed.data.square().sum(), x)[0] for packed in (found, expected)))


def test_groups_of_rows_are_few_and_hardly_padded():
    lengths = torch.tensor([1_000_000, 90_000, *range(3000, 0, -1), *[1] * 10_000])
    groups = [lengths[group] for group in recurrent._similar_rows(lengths)]
    assert torch.equal(torch.cat(groups), lengths) and len(groups) <= 4
    assert all(len(group) * group[0] <= max(4 * group.sum(), 2**18) for group in groups)


def test_a_row_of_a_million_among_ten_thousand():
    lengths = [*[2] * 5000, 1_000_000, *[3] * 5000]
    x = jagged.from_lengths(torch.randn(sum(lengths), 4), lengths).requires_grad_()
    lstm, bag = nn.LSTM(4, 2, batch_first=True), nn.EmbeddingBag(2, 2, mode="max")
    layers = [nn.Conv1d(4, 4, 3, 2, 1), nn.MaxPool1d(2), nn.AdaptiveMaxPool1d(3), nn.GroupNorm(2, 4)]
    for layer in (*layers, lambda t: lstm(t.mT)[0], lambda t: bag((t[:, 0] > 0).long())):
        result = layer(x.mT)
        result.sum().backward()
        for row in (5000, 5001):
            torch.testing.assert_close(result[row], layer(x[row].T[None])[0], rtol=1e-4, atol=1e-4)


def test_compiled_layers():
    torch.compiler.reset()
    net = exact(
        nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.MaxPool1d(3, 1, 1))
    )

    def loss(x, labels):
        return F.cross_entropy(net(x.mT), labels) + F.l1_loss(x, -x, weight=x.exp())

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for lengths in ([3, 0, 4], [2, 4, 1, 4]):
        x = random_rows(lengths, 4, requires_grad=True)
        found, expected = compiled(x, x.positions()), loss(x, x.positions())
        assert_near(found, expected)
        testing.assert_close(*(torch.autograd.grad(result, x)[0] for result in (found, expected)))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_pooling_that_changes_the_lengths(fullgraph):
    torch.compiler.reset()
    x = JaggedTensor(randn(7, 4), tensor([0, 3, 3, 7], dtype=torch.int32)).mT
    compiled = torch.compile(lambda x: F.avg_pool1d(x * 2, 2), fullgraph=fullgraph, backend="aot_eager")
    testing.assert_close(compiled(x), F.avg_pool1d(x * 2, 2))


def test_a_recurrent_layer_runs_between_two_compiled_graphs():
    torch.compiler.reset()
    net, x = exact(nn.GRU(4, 2, batch_first=True)), random_rows([3, 0, 4], 4)
    testing.assert_close(torch.compile(lambda x: net(x * 2)[0] + 1, backend="aot_eager")(x), net(x * 2)[0] + 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("F.conv1d(x, randn(2, 4, 3))", ValueError, r"conv1d: expected \[B, C, j\].*transpose\(1, 2\)"),
        ("F.conv1d(x.mT, randn(2, 3, 3))", ValueError, "conv1d: the weight .* does not fit"),
        ("F.conv1d(x.mT, randn(2, 4, 3), stride=2, padding='same')", ValueError, "needs a stride of 1"),
        ("F.conv1d(x.mT, randn(2, 4, 3), padding='full')", ValueError, "padding must be one integer"),
        ("F.conv1d(randn(1, 4, 9), x.mT)", NotImplementedError, "^conv1d .* as the weight"),
        ("F.conv2d(x.mT[..., None], randn(2, 3, 1, 1))", ValueError, "conv2d: the weight .* does not fit"),
        ("F.max_pool1d(x.mT, 3, padding=2)", ValueError, "max_pool1d: padding must be at most half"),
        ("F.avg_pool1d(x.mT, (2, 2))", ValueError, "avg_pool1d: kernel_size must be one integer"),
        ("F.avg_pool1d(x.permute(1, 2, 0), 2)", NotImplementedError, "^avg_pool1d .* along the batch axis"),
        ("F.batch_norm(x, None, None, training=True)", ValueError, r"batch_norm: the channels .*transpose\(1, 2\)"),
        ("F.group_norm(x.mT, 3)", ValueError, "group_norm: the 4 channels .* 3 groups"),
        ("F.group_norm(x.mT, 2, randn(1))", ValueError, r"weight must have the shape \[4\]"),
        ("F.group_norm(x.permute(1, 2, 0), 2)", NotImplementedError, "^group_norm .* batch axis comes first"),
        ("F.layer_norm(x.mT, [9])", ValueError, "layer_norm: normalized_shape.* must match"),
        ("F.layer_norm(x, x.shape)", NotImplementedError, "^layer_norm"),
        ("F.embedding_bag(ids, randn(4, 2), tensor([0]))", ValueError, "offsets must be None"),
        ("F.embedding_bag(ids.t(), randn(4, 2))", NotImplementedError, "^embedding_bag"),
        ("torch.embedding_bag(randn(4, 2), ids, tensor([0]))", NotImplementedError, "^embedding_bag"),
        ("exact(nn.GRU(4, 2))(x)", ValueError, "gru: with batch_first=False .* change batch_first"),
        ("pack_padded_sequence(x, [4, 2, 2], True)", ValueError, "a length of 2 was given for a row of 1"),
        ("pack_padded_sequence(x, [4, 1, 2], True)", ValueError, "enforce_sorted=False"),
    ],
)
def test_errors(call, error, message):
    x = random_rows([4, 1, 2], 4)
    with pytest.raises(error, match=message):
        eval(call, globals(), {"x": x, "ids": x.positions()})
