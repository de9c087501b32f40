"""`map_rows` against its function on each row alone: values, gradients, the result's type, and what it refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import jagged
from jagged import map_rows
from tests.oracle import DEVICE, randn, random_rows, tensor
from tests.rules.rowwise import assert_same_rows, axes_of

# Equal lengths are also equal to the number of rows and of features, so no size can tell an axis.
BATCHES = [[3, 5, 2, 5, 3, 3], [3, 3, 3], [2, 2], [4], [1, 2, 2], [1, 1], [20, 20]]


def assert_row_by_row(fn, operands, leaves, dense_batch_dim=0, **options):
    return assert_same_rows(map_rows(fn, *operands, **options), fn, operands, leaves, dense_batch_dim)


def over_time(x):
    state, states = 0, []
    for step in range(x.size(1)):
        states.append(state := (state + x[:, step]).tanh())
    return torch.stack(states, 1)


FUNCTIONS = {
    "fft": (lambda x: torch.fft.rfft(x, dim=1).real, (0, 1)),
    "size as a number": (lambda x: x / x.size(1) ** 0.5, (0, 1)),
    "loop": (over_time, (0, 1)),
    "pooled": (lambda x: x.mean(1), None),
    "gram": (lambda x: x.mT @ x, None),
    "one number": (lambda x: x.sum((1, 2)), None),
    "features summed": (lambda x: x.sum(2), (0, 1)),
    "interpolated": (lambda x: F.interpolate(x.mT, scale_factor=1.5, mode="linear"), (0, 2)),
    "fixed size": (lambda x: F.interpolate(x.mT, size=3), None),
    "stride": (lambda x: x[:, ::4], (0, 1)),
    "capped": (lambda x: x[:, :2], (0, 1)),
    "time first": (lambda x: x.transpose(0, 1), (1, 0)),
    "flat": (lambda x: x.view(len(x), -1), (0, 1)),
    "cdist": (lambda x: torch.cdist(x, x + 1), (0, 1, 2)),
    "heads": (lambda x: x.mT[..., None] * x.mT[..., None, :], (0, 2, 3)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_gradients_and_a_type_that_ignores_the_lengths(name):
    fn, axes = FUNCTIONS[name]
    for lengths in BATCHES:
        x = random_rows(lengths, 3, requires_grad=True)
        assert axes_of(assert_row_by_row(fn, [x], [x])) == axes, lengths
    for lengths in ([], [0, 0]) if name not in ("fft", "loop", "interpolated", "fixed size", "flat") else ([],):
        result = map_rows(fn, random_rows(lengths, 3))
        assert axes_of(result) == axes and result.size((axes or [0])[0]) == len(lengths)


@pytest.mark.parametrize("lengths", [[16, 16], [16, 48, 32], [48]])
def test_a_function_that_takes_only_some_lengths(lengths):
    x = random_rows(lengths, 3, requires_grad=True)
    assert axes_of(assert_row_by_row(lambda x: x.view(len(x), x.size(1) // 16, 48), [x], [x])) == (0, 1)


def test_operands_with_other_lengths():
    x, y = random_rows([2, 3, 2, 0, 2], 3, requires_grad=True), random_rows([4, 1, 4, 2, 5], 3, requires_grad=True)
    assert assert_row_by_row(torch.cdist, [x, y], [x, y]).shape == (5, 3, 5)
    shifted = random_rows([3, 4, 3, 1, 3], 3, requires_grad=True)
    assert axes_of(assert_row_by_row(lambda x, y: x * y[:, 1:], [x, shifted], [x, shifted])) == (0, 1)
    with pytest.raises(ValueError, match="5 rows and another 2"):
        map_rows(torch.cdist, x, random_rows([1, 2], 3))


def test_moved_axes():
    x, net = random_rows([2, 3, 2], 3, requires_grad=True), nn.GRU(3, 3).to(DEVICE, torch.float64)
    output, state = assert_row_by_row(net, [x.transpose(0, 1)], [x, *net.parameters()], dense_batch_dim=1)
    assert axes_of(output) == (1, 0) and axes_of(state) is None
    assert_row_by_row(lambda x: x.view(3, x.size(1), -1).cumsum(2), [x.permute(2, 0, 1)], [x])


def test_operands_with_two_ragged_axes():
    x, y = random_rows([2, 3, 2, 1], 4, requires_grad=True), random_rows([3, 1, 3, 2], 4, requires_grad=True)
    for scores in (x @ y.mT, (x @ y.mT).mT):
        leaf = scores.detach().requires_grad_()
        assert axes_of(assert_row_by_row(torch.linalg.svdvals, [leaf], [leaf])) == (0, 1)
        assert axes_of(assert_row_by_row(torch.linalg.pinv, [leaf], [leaf])) == (0, 1, 2)


@pytest.mark.parametrize("lengths", [[2, 2, 2], [1, 3, 1], [1, 2, 3]])
def test_a_dense_argument_is_shared_unless_it_is_listed(lengths):
    x, c = random_rows(lengths, 3, requires_grad=True), randn(3, requires_grad=True)
    jagged.testing.assert_close(map_rows(torch.mul, x, c), x * c)
    assert_row_by_row(lambda x, c: x * c[:, None, None], [x, c], [x, c], per_row=[c])
    with pytest.raises((ValueError, RuntimeError), match=r"per_row|must match the size"):
        map_rows(lambda x, c: x * c[:, None, None], x, c)


def test_per_row_is_checked():
    x, c = random_rows([1, 2], 3), randn(3)
    with pytest.raises(ValueError, match=r"each of the 2 rows along axis 0, but its shape is \[3\]"):
        map_rows(torch.mul, x, c, per_row=[c])
    with pytest.raises(ValueError, match="also arguments"):
        map_rows(torch.mul, x, c, per_row=[randn(2)])
    with pytest.raises(ValueError, match="no argument is a JaggedTensor"):
        map_rows(torch.sin, c)


def test_nested_arguments_and_results():
    def fn(pair, *, options):
        assert pair[0] is pair[1]
        return {"top": (pair[0] * options["by"]).max(1), "rest": [pair[1].flip(1), None, "text"]}

    x = jagged.from_rows([[1, 5, 2], [7], [4, 3, 9]], device=DEVICE)
    out = map_rows(fn, (x, x), options={"by": 2})
    assert (out["top"].values.tolist(), out["top"].indices.tolist()) == ([10, 14, 18], [1, 0, 2])
    assert [out["rest"][0].tolist(), *out["rest"][1:]] == [[[2, 5, 1], [7], [9, 3, 4]], None, "text"]


def test_a_result_on_the_same_lengths_shares_offsets_and_bound():
    x = jagged.from_lengths(randn(5), [3, 0, 2], 7)
    out = map_rows(torch.sin, x)
    assert out.offsets() is x.offsets() and out.max_len == 7


def test_no_rows_give_gradients_of_zero():
    net = nn.Linear(3, 2).to(DEVICE, torch.float64)
    map_rows(net, random_rows([], 3)).sum().backward()
    assert net.weight.grad.tolist() == [[0] * 3] * 2


def test_an_error_of_the_function_names_the_row():
    with pytest.raises(RuntimeError, match="Invalid number of data points") as raised:
        map_rows(torch.fft.fft, random_rows([2, 0, 1]))
    assert not hasattr(raised.value, "add_note") or "on row 1 " in raised.value.__notes__[0]


def test_declared_axes_spare_the_trials_on_other_lengths():
    def fn(x):
        assert x.size(1) == 3
        return x * 2, x.sum(1)

    x = random_rows([3, 3], 2, requires_grad=True)
    with pytest.raises(ValueError, match="out_ragged_dims"):
        map_rows(fn, x)
    assert list(map(axes_of, assert_row_by_row(fn, [x], [x], out_ragged_dims=[(-2,), ()]))) == [(0, 1), None]
    for wrong in ((), (0, 1), [(1,), (1,)]):
        with pytest.raises(ValueError, match="out_ragged_dims"):
            map_rows(torch.sin, random_rows([1, 2], 2), out_ragged_dims=wrong)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x - x.mean(0), "mixes the entries"),
        (lambda x: x / x.max(), "mixes the entries"),
        (lambda x: x / x.min(), "mixes the entries"),
        (lambda x: x.flip(0), "mixes the entries"),
        (lambda x: x / len(x), "mixes the entries"),
        (lambda x: x * torch.arange(1, len(x) + 1, device=DEVICE)[:, None, None], "mixes the entries"),
        (lambda x: F.dropout(F.batch_norm(x.mT, None, None, training=True)), "mixes the entries"),
        (lambda x: x.sum(0), "one batch axis"),
        (lambda x: x.sum(), "one batch axis"),
        (lambda x: x.flatten(0, 1), "one batch axis"),
        (lambda x: x[:, 0] @ x[:, 0].T, "one batch axis"),
        (lambda x: x.squeeze(), "batch axis"),
        (lambda x: (x, x.size(1)), "tensors"),
        (lambda x: x.cpu().numpy(), "ndarray"),
        (lambda x: random_rows([1]), "returned a JaggedTensor"),
    ],
)
@pytest.mark.parametrize("lengths", [[2, 2], [3, 2, 3]])
def test_results_that_are_not_those_of_each_row_are_refused(fn, message, lengths):
    with pytest.raises(ValueError, match=f"map_rows: .*{message}"):
        map_rows(fn, random_rows(lengths, 2))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_edit_of_an_argument_is_refused(mode, requires_grad):
    x, c = random_rows([2, 1], 3, requires_grad=requires_grad), randn(2)
    before = x.tolist(), c.tolist()
    with mode():
        for fn in (lambda x, c: x.relu_(), lambda x, c: x[:, 0].zero_(), lambda x, c: c.zero_()):
            with pytest.raises(ValueError, match="edited an argument in place"):
                map_rows(fn, x, c, per_row=[c])
        jagged.testing.assert_close(map_rows(lambda x: x.clone().relu_(), x), x.relu())
    assert (x.tolist(), c.tolist()) == before


def test_random_functions_draw_only_for_the_real_rows():
    x = jagged.from_lengths(torch.ones(12, device=DEVICE), [4, 4, 4])
    torch.manual_seed(1)
    expected = torch.multinomial(x.to_dense(), 2), torch.rand(1, device=DEVICE)
    torch.manual_seed(1)
    drawn = map_rows(torch.multinomial, x, 2, out_ragged_dims=())
    torch.testing.assert_close((drawn, torch.rand(1, device=DEVICE)), expected)
    generator = torch.Generator(DEVICE)
    assert map_rows(torch.multinomial, x, 2, generator=generator).shape == (3, 2)


def test_trials_keep_indices_in_range():
    x, index = random_rows([9, 9]), jagged.from_lengths(tensor([8, 7, 8, 1]), [2, 2])
    jagged.testing.assert_close(map_rows(torch.gather, x, 1, index), x.gather(1, index))


def test_the_work_follows_the_distinct_lengths():
    def operators(copies):
        x = random_rows([3, 1, 2] * copies, 2, requires_grad=True)
        with torch.autograd.profiler.profile() as profile:
            map_rows(torch.sin, x).sum().backward()
        return len(profile.function_events)

    assert operators(300) <= 1.1 * operators(3)


def test_second_derivatives_checkpoints_and_compilation():
    def fn(values):
        return map_rows(lambda x: torch.fft.fft(x).abs(), jagged.from_lengths(values, [2, 1, 2])).values()

    values = randn(5, requires_grad=True)
    assert torch.autograd.gradgradcheck(fn, [values])
    expected = torch.autograd.grad(fn(values).sum(), values)
    for variant in (lambda v: checkpoint(fn, v, use_reentrant=False), torch.compile(fn, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(variant(values).sum(), values), expected)
