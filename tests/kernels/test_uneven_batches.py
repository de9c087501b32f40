"""The kernels that divide their work differently for some batches: mostly empty rows, many rows, or very long ones."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import JaggedTensor, serving
from tests.oracle import DEVICE, TINY_TILES, assert_near, exact, gradients, kernels_under, randn, split, tensor

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)

# Rows on either side of the distance between marks, which is 16 or 32, and rows that several programs share.
SPARSE = [0, 0, 33, 0, 1, 16, 17, *[0] * 30, 32, 150, 0, 3, 0]
ALONG_ROWS = {
    "mean": lambda x: x.mean(-2),
    "amax": lambda x: x.clamp(max=1).amax(-2),
    "softmax": lambda x: x.softmax(-2),
    "cumsum": lambda x: x.cumsum(-2),
}


@pytest.fixture
def launches(backend, monkeypatch):
    """The constants of each launch, by the kernel's name."""
    from jagged_kernels.runtime.launch import Kernel

    found, launch = {}, Kernel.launch

    def record(self, programs, pointers, numbers, constants, *rest):
        names = self.function.arg_names[-len(constants) :]
        found[self.function.__name__] = dict(zip(names, constants, strict=True))
        launch(self, programs, pointers, numbers, constants, *rest)

    monkeypatch.setattr(Kernel, "launch", record)
    return found


@pytest.mark.parametrize("name", ALONG_ROWS)
@pytest.mark.parametrize(
    ("width", "settings", "has_marks"),
    [
        (24, {}, True),
        (3, {"min_segment_chunk": 1, "fan_in": 2}, True),
        (2, {"min_segment_chunk": 4, "short_row": 0}, False),
    ],
)
def test_mostly_empty_rows(launches, name, width, settings, has_marks):
    run, leaf = ALONG_ROWS[name], exact(randn(sum(SPARSE), width))
    x, filled = jagged.from_lengths(leaf, SPARSE), [row for row, length in enumerate(SPARSE) if length]
    expected = [run(split(leaf, x)[row]) for row in filled]
    weights = [randn(*row.shape) for row in expected]
    with kernels_under(settings):
        result = run(x)
        (found,) = gradients([result[row] for row in filled], weights, [leaf])
    assert any(constants.get("SHORT") for constants in launches.values()) == has_marks
    assert_near(torch.cat([result[row] for row in filled]), torch.cat(expected), size=20)
    assert_near(found, *gradients(expected, weights, [leaf]), size=20)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [3, 6, 24])
@pytest.mark.parametrize("lengths", [[4, 0, 8, 2, 1], [64, 0, 32]], ids=["short", "long"])
def test_threads_past_the_last_feature_store_no_gradient(backend, dtype, width, lengths):
    """They would overwrite the first features of the next token."""
    leaf = torch.zeros(sum(lengths), width, dtype=dtype, device=DEVICE, requires_grad=True)
    x, grad = jagged.from_lengths(leaf, lengths), torch.randint(1, 99, (len(lengths), width)).to(leaf)
    expected = (grad / x.lengths()[:, None]).repeat_interleave(x.lengths(), 0)
    for result in (x.mean(1), x.amax(1)):  # every value ties
        assert torch.equal(*torch.autograd.grad(result, leaf, grad), expected)


def test_every_empty_row_among_many_gets_the_identity(launches):
    x = jagged.from_lengths(torch.ones(sum(SPARSE), 40, device=DEVICE), SPARSE)
    c = torch.ones(len(x), 1, 40, device=DEVICE, requires_grad=True)
    with kernels_under({}):
        sums, (grad,) = x.sum(1), torch.autograd.grad((x * c).values(), c, x.values())
    assert launches["_reduce_kernel"]["SHORT"]
    assert sums.T.tolist() == grad[:, 0].T.tolist() == [SPARSE] * 40


@pytest.mark.parametrize("width", [1, 3, 20])
@pytest.mark.parametrize(
    ("lengths", "settings", "kernels"),
    [
        ([5, 0, 70, 1] * 2, {}, {"_table_sum_bwd_kernel"}),
        ([2, 0, 23, 1, 9] * 15, {}, {"_table_sum_bwd_kernel", "_add_tables_kernel"}),
        ([2, 0, 1] * 30, {"table_rows": 1}, {"_table_sum_bwd_kernel", "_add_tables_kernel"}),
        ([2, 0, 70, 1, 9] * 2, {**TINY_TILES, "table_padding": 0}, {"_reduce_kernel"}),
    ],
    ids=["one group", "two groups", "many groups", "sorted"],
)
def test_gradient_of_a_table(launches, width, lengths, settings, kernels):
    values, grad = (torch.randint(1, 9, (sum(lengths), 2 * width), device=DEVICE).float()[:, :width] for _ in range(2))
    table = torch.randint(1, 9, (max(lengths) + 40, width), device=DEVICE).float().requires_grad_()
    x = jagged.from_lengths(values.requires_grad_(), lengths)
    result = (x * table).values()
    launches.clear()
    with kernels_under(settings):
        found = torch.autograd.grad(result, [values, table], grad)
    assert set(launches) - {"_inverse_offsets_fwd_kernel"} == kernels
    expected = torch.cat([row * table[: len(row)] for row in split(values, x)])
    torch.testing.assert_close(found, torch.autograd.grad(expected, [values, table], grad), rtol=0, atol=0)


@pytest.mark.parametrize("width", [1, 3, 8])
@pytest.mark.parametrize(("lengths", "height"), [([2, 1500, 0, 700], 1), ([9, 7, 8] * 15, 16)], ids=["long", "deep"])
def test_gradient_of_a_table_with_few_or_many_rows_at_a_position(launches, monkeypatch, width, lengths, height):
    monkeypatch.setattr("jagged_kernels.padding.table_sum._ENOUGH_PROGRAMS", 1)
    values, grad = torch.randint(1, 9, (2, sum(lengths), width), device=DEVICE).float()
    table = torch.randint(1, 9, (max(lengths) + 3, width), device=DEVICE).float().requires_grad_()
    x = jagged.from_lengths(values.requires_grad_(), lengths)
    with kernels_under({}):
        found = torch.autograd.grad((x * table).values(), [values, table], grad)
    assert launches["_table_sum_bwd_kernel"]["BLOCK_ROWS"] == min(height, 16 if width == 8 else 8)
    expected = torch.cat([row * table[: len(row)] for row in split(values, x)])
    torch.testing.assert_close(found, torch.autograd.grad(expected, [values, table], grad), rtol=0, atol=0)


@pytest.mark.parametrize("has_inverse", [False, True])
def test_a_copy_of_runs_uses_an_inverse_but_builds_none(launches, has_inverse):
    from jagged_kernels.copy.copy_rows import _copy_rows_fwd_kernel as kernel

    lengths, order = [*SPARSE] * 30, torch.randperm(30 * len(SPARSE), device=DEVICE)
    leaf = randn(sum(lengths), 2, requires_grad=True)
    x = jagged.from_lengths(leaf, lengths)
    if has_inverse:
        x.inverse_offsets()
    launches.clear()
    # monkeypatch would leave the bound method on the instance, where it hides later patches of the class.
    with mock.patch.object(kernel, "launch", wraps=kernel.launch) as launch:
        picked = x[order].values()
        assert torch.equal(*torch.autograd.grad(picked, leaf, picked), leaf)
    assert torch.equal(picked, torch.cat([*map(leaf.split(lengths).__getitem__, order.tolist())]))
    assert "_inverse_offsets_fwd_kernel" not in launches
    assert [call.args[1][4] is not None for call in launch.call_args_list] == [False, has_inverse]


@pytest.mark.parametrize(("columns", "prefetches"), [(2**24, True), (2**24 + 1, False), (2**27, False)])
def test_no_prefetch_for_a_table_whose_steps_would_overflow(backend, monkeypatch, columns, prefetches):
    """At 2**27 columns the step would wrap around to 0, and the kernel would never end."""
    from jagged_kernels.padding import dense_grad, table_sum
    from jagged_kernels.runtime import launch

    found = []
    monkeypatch.setattr(table_sum, "can_start_early", lambda device: True)
    monkeypatch.setattr(launch.Kernel, "launch", lambda self, *arguments: found.append((self, arguments[3])))
    grad, offsets = torch.empty(2 * columns, 1, dtype=torch.bfloat16, device="meta"), torch.empty(101, device="meta")
    dense_grad.combine_bwd(grad, None, None, offsets.long(), "add", "column", columns, columns, False, None)
    kernel, constants = found[0]
    assert dict(zip(kernel.function.arg_names[::-1], constants[::-1], strict=False))["PREFETCH"] == prefetches


@pytest.mark.parametrize("offsets", [[0, 0, 3, 700, 701, 800], [5, -3, 2**40, 9, 400, 20]], ids=["valid", "bad"])
def test_long_rows_take_turns_at_a_table(launches, offsets):
    values, table = torch.ones(800, 4, device=DEVICE), torch.arange(1.0, 801, device=DEVICE)[:, None].repeat(1, 4)
    x = JaggedTensor(values, tensor(offsets), 800, check=False)
    with kernels_under({"tile_packets": 32, "tile_bytes": 256}):
        expected = (x * table).values()
    with kernels_under({"tile_packets": 32, "tile_bytes": 256, "interleaved_row_bytes": 1}):
        found = (x * table).values()
    assert launches["_from_dense_fwd_kernel"]["INTERLEAVED"]
    assert torch.equal(found, expected) and (offsets[0] or found[699, 0] == 697)


@pytest.mark.parametrize("lengths", [[0, 70, 3, 17, 40], [1, 0, 2] * 7 + [30]])
@pytest.mark.parametrize("chunk", [8, 512])
def test_sums_of_narrow_outer_products(launches, lengths, chunk):
    x, y = (jagged.from_lengths(values, lengths) for values in (randn(3, sum(lengths)).T, randn(sum(lengths), 2)))
    with kernels_under({"min_chunk_tokens": chunk}):
        found = x.mT @ y
    assert "_narrow_outer_fwd_kernel" in launches
    assert_near(
        found, torch.stack([left.T @ right for left, right in zip(x.unbind(), y.unbind(), strict=True)]), size=9
    )


def test_heads_that_are_merged_in_parts(launches):
    v, s = randn(3, 5, 7, 20).float(), randn(3, 5, 7).float()
    with kernels_under({}):
        merged, total = serving.merge_states(v, s)
    assert launches["_merge_fwd_kernel"]["BLOCK"].parts == 5
    weights = s.double().exp2()
    assert_near(merged, (v * F.normalize(weights, 1, 1)[..., None]).sum(1), size=3)
    assert_near(total, weights.sum(1).log2(), size=3)


@pytest.mark.parametrize("has_extremes", [False, True])
def test_reduce_bwd_matches_its_schema_and_fake(backend, has_extremes):
    extremes = [randn(5, 4), randn(3, 4), randn(3, 4)] if has_extremes else []
    arguments = randn(4, 3).T, extremes, tensor([0, 2, 2, 5]), 3, 5, torch.float64
    report = torch.library.opcheck(
        torch.ops.jagged.reduce_bwd, arguments, test_utils=("test_schema", "test_faketensor")
    )
    assert set(report.values()) == {"SUCCESS"}
