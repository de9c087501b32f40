"""Each use of a ragged size gives each row its own result."""

import math

import numpy as np
import pytest
import torch

import jagged
from jagged._structure import offsets_cache
from jagged._tensor import watch
from jagged.testing import assert_close, assert_rowwise
from tests.oracle import DEVICE, randn, random_rows
from tests.sizes import cases
from tests.sizes.cases import function_of, lines, operands

EVERYWHERE = lines(cases.PREFIXES, cases.ARITHMETIC, cases.SLICES, cases.TABLES, cases.SHAPES)


@pytest.mark.parametrize("expression", [*EVERYWHERE, *lines(cases.NOT_FOR_EMPTY_ROWS)])
def test_agrees_with_each_row_alone(expression):
    run = function_of(expression)
    for lengths in cases.LENGTHS + cases.WITH_EMPTY_ROWS * (expression in EVERYWHERE):
        given = operands(lengths)
        assert_rowwise(run, *given, per_row=[given[4]], tolerance=1e-6)
        assert not watch.leases  # as a cycle would keep a size alive


@pytest.mark.parametrize("expression", [*lines(cases.PREFIXES), "x.sum(1) / T", "x * (T + 1) ** -0.5", "x / x.numel()"])
def test_prefixes_and_arithmetic_read_no_lengths(expression, monkeypatch):
    x, _, *others = operands([3, 5, 2])
    y = x * 2
    monkeypatch.setattr(offsets_cache, "host_copy", None)
    assert function_of(expression)(x, y, *others).numel()


@pytest.mark.parametrize("expression", [*lines(cases.SHAPES), "x @ table[:T].T", "x.roll(T, 1)"])
def test_equal_lengths_change_no_type(expression):
    results = [function_of(expression)(*operands(lengths)) for lengths in ([3, 5, 2], [4, 4, 4])]
    assert len({(type(x), x.dim(), getattr(x, "_layout", None) and x._layout.axes) for x in results}) == 1


def test_counts_are_those_of_real_values():
    x = random_rows([3, 0, 2], 4)
    B, T, C = x.shape
    assert (B * T, T * B * C, x.numel(), math.prod(x.shape), B * (T + 1)) == (5, 20, 20, 20, 8)
    assert (x @ x.mT).numel() == 13 and x.unflatten(0, (1, 3)).numel() == 20
    torch.testing.assert_close(x.sum() / x.numel(), x.values().mean())
    assert (T, int(T), x.max_len, len(range(T)), T > 2) == (3, 3, 3, 3, True)
    assert type(int(T)) is type(x.max_len) is int


@pytest.mark.parametrize("use", [float, math.sqrt, lambda T: int(T * 0.5), lambda T: float(1 / T), hash, np.sqrt])
def test_no_one_number_stands_for_all_rows(use):
    with pytest.raises(TypeError, match="max_len"):
        use(random_rows([3, 2]).size(1))


def test_a_python_value_needs_rows_that_agree():
    T = random_rows([3, 2]).size(1)
    assert torch.arange(T).min().item() == 0 and (torch.arange(2) + T > 1).tolist() == [True, True]
    for read in torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, int, lambda t: bool(t == 2):
        with pytest.raises(ValueError, match="differs from row to row"):
            read(torch.arange(T).max())
    assert torch.arange(T).max().expand(random_rows([3, 2]).size(0)).tolist() == [2, 1]  # as the message advises


@pytest.mark.parametrize("rows", [2, 3])
def test_the_batch_axis_goes_by_origin(rows):
    x, unknown = random_rows([4, 1, 2][:rows], rows), torch.arange(rows, device=DEVICE)
    lengths, weights = x.lengths(), unknown + 1.0
    B, T = x.shape[:2]
    shared = torch.arange(rows, device=DEVICE) + T
    assert shared.expand(B, rows).tolist() == (unknown + lengths[:, None]).tolist()
    assert (torch.zeros(B, rows, device=DEVICE) + T).tolist() == lengths[:, None].expand(-1, rows).tolist()
    torch.testing.assert_close(weights / T, weights / lengths)
    for doubtful in lambda: unknown * T, lambda: weights + T, lambda: weights < T:
        with pytest.raises(ValueError, match="could be the batch"):
            doubtful()
    with pytest.raises(NotImplementedError, match="numbers of rows"):
        torch.arange(B)[:, None] * T


def test_a_buffer_is_never_the_batch():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", randn(3))
            self.scales = randn(3)

        def forward(self, x):
            T = x.size(1)
            return x * (self.rates.exp() / T) + self.rates * T + self.scales / T

    assert_rowwise(Scaled(), random_rows([3, 1, 2], 3))


REFUSED = {
    "x.view(-1, D) / T": "flattened",
    "x.view(-1, D)[:T]": "flattened",
    "torch.zeros(len(x) * T, D) + x.view(-1, D)": "flattened",
    "assigned(square, slice(None, T), 0.0)": "all rows share",
    "square.detach()[:T].zero_()": "all rows share",
    "torch.ones(T)[:-1].zero_()": "all rows share",
    "torch.zeros(len(x), T, D).add_(x)": "target of an edit",
    "torch.tensor([*range(T)][::-1]).view(1, T, 1) * x": "does not follow the rows",
    "x[torch.arange(B).flip(0), T // 2]": "picked",
    "x[torch.tensor([2, 0, 1]), T // 2]": "unknown origin",
    "ids + torch.arange(len(x))[:, None] * T": "numbers of rows",
    "torch.arange(0, len(x) * T, T)": "as its step",
    "x.view(B, T // (T % 2 + 1), T % 2 + 1, D)": "parts of another size",
    "x[:2].sum(1) / T": "batches of 2 and 3 rows",
    "torch.zeros(B, T - 3)": "row 2 it is -1",
    "x[:, : T / 2]": "an integer",
    "torch.zeros(T).detach().flip(0)[:1].add_(1)": "has views",
    "[t := torch.zeros(T), t.data.add_(T)]": "has views",
    "[t := torch.arange(T).flip(0), t[:1], t.add_(1)]": "has views",
    "x.as_strided((B, T), (1, 1))": "strides",
    "heads(x).flatten(0, 1)[:, T // 2]": "Split the batch",
    "heads(x).transpose(0, 1).flatten(0, 1) * table[-T:, :2]": "Split the batch",
    "assigned(torch.ones(T, T).expand(B, T, T), 0, 0.0)": "target of an edit",
    "(x.sum() / T).item()": "differs from row to row",
}


@pytest.mark.parametrize(("expression", "message"), REFUSED.items())
def test_refusals(expression, message):
    with pytest.raises((NotImplementedError, ValueError, TypeError), match=message):
        function_of(expression)(*operands([3, 5, 2]))


def test_padded_tensors_stay_padded():
    x = random_rows([3, 1], 4)
    (B, T, _), table, dense = x.shape, randn(5, 4), x.to_dense()
    for found, expected in [(dense + table[:T], dense + table[:3]), (dense.view(B, T, 2, 2), dense.view(2, 3, 2, 2))]:
        assert type(found) is torch.Tensor and torch.equal(found, expected)
    assert torch.equal(x.to_dense(length=T), dense) and torch.equal(table[:T], table[:3])
    assert_close(jagged.from_dense(dense[:, :T], like=x), x)
    assert_close(jagged.slice_rows(x, T // 2), [x[0][1:], x[1]])


def test_nothing_takes_rows_times_bound():
    lengths = [200_000] + [1] * 200_000  # which would be 320 GB
    x, c = random_rows(lengths, 1, requires_grad=True), randn(len(lengths), 1, 1, requires_grad=True)
    B, T, _ = x.shape
    joined = torch.cat(
        [x, c.expand(-1, T, -1), x.new_ones(B, T, 1), x.sum(1)[:, None] * torch.arange(T).to(x)[:, None]], 2
    )
    joined[..., 1].sum().backward()
    assert c.grad.flatten().tolist() == lengths


def test_a_mask_is_not_written_out_for_each_row():
    x = random_rows([3, 5, 2], 4)
    B, T, _ = x.shape
    mask = (1 - torch.ones(T, T).tril()[None, None].expand(B, 1, T, T)).masked_fill(torch.eye(T) > 0, 2.0)
    assert mask.shape == (3, 1, 5, 5) and mask.untyped_storage().nbytes() == 25 * 4


def test_einops_turns_flattened_values_into_rows_again():
    rearrange = pytest.importorskip("einops").rearrange
    for lengths in [3, 5, 2], [4, 1, 4], [2, 6, 1]:  # the last two would share an entry of its cache
        x = random_rows(lengths, 4)
        flat = rearrange(x, "b t d -> (b t) d")
        assert_close(rearrange(flat, "(b t) d -> b t d", b=x.size(0)), x)
        assert_close(rearrange(flat, "(b t) d -> b t d", t=x.size(1)), x)
    assert not watch.leases


@pytest.mark.parametrize("view", [lambda x, S: x.view(x.size(0), -1, S), lambda x, S: x.unflatten(1, (S, -1))])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_open_size_is_found_for_each_row(view, is_compiled):
    def run(x, z):
        scores = (x @ z.mT).flatten(1)
        return view(scores, z.size(1))

    torch.compiler.reset()
    compiled = torch.compile(run, backend="eager") if is_compiled else run
    x, z = random_rows([3, 2], 4), random_rows([2, 3], 4)  # whose products divide by the bounds
    assert_close(compiled(x, z), [run(a[None], b[None])[0] for a, b in zip(x.unbind(), z.unbind(), strict=True)])


@pytest.mark.parametrize("index", [lambda T: slice(T, 2 * T), lambda T: torch.arange(T, device=DEVICE) + T])
def test_a_kept_table_is_read_at_positions(index):
    class Cached(torch.nn.Module):
        table = None

        def forward(self, x):
            T = x.size(1)
            if self.table is None or len(self.table) < 2 * T:
                self.table = torch.arange(2 * T, device=DEVICE)
            return x * self.table[index(T)]

    model = Cached()
    for lengths in [3, 5, 2], [4, 1]:
        x = random_rows(lengths)
        assert_close(model(x), [Cached()(row[None])[0] for row in x.unbind()])


def test_a_column_at_a_size_follows_its_base_and_loses_no_edit():
    x = jagged.from_rows([[1, 2, 3], [4]], device=DEVICE)
    middle = x[:, x.size(1) // 2]
    x[:, x.size(1) // 2] += 10
    assert x.tolist() == [[1, 12, 3], [14]] and middle.tolist() == [12, 14]
    middle.add_(1)
    with pytest.raises(RuntimeError, match="did not reach this JaggedTensor"):
        x.sum()


@pytest.mark.parametrize("line", ["x - x[:, :1]", "torch.where(x[:, -1:] > 0, x, y[:, :1])", "(x * 2).mul_(y[:, :1])"])
def test_one_position_of_each_row_broadcasts(line):
    for lengths in cases.LENGTHS:
        assert_rowwise(function_of(line), *(given := operands(lengths)), per_row=[given[4]])
    with pytest.raises(ValueError, match="same lengths"):
        function_of(line)(*operands([3, 0, 2]))


@pytest.mark.parametrize(
    "line", ["x.topk(min(3, T), 1)", "(x @ x.mT).topk(k=min(T, 3), largest=False)", "torch.topk(x, min(9, T), 1)"]
)
def test_the_top_of_a_minimum_is_each_row_s_own(line):
    for lengths in cases.LENGTHS:
        assert_rowwise(function_of(line), *(given := operands(lengths)), per_row=[given[4]])


def test_a_branch_is_not_taken_for_a_minimum():
    with pytest.raises(IndexError, match="k = 3 is out of range"):
        function_of("x.topk(min(3, 4), 1) if T > 3 else x")(*operands([3, 5, 2]))


@pytest.mark.parametrize("size", ["min(5, T)", "min(T, 5)", "max(5, T)", "max(T, 5)"])
def test_a_tie_with_the_bound_is_decided_for_all_rows(size):
    assert_rowwise(function_of(f"x / {size}"), *(given := operands([3, 5, 2])), per_row=[given[4]])
