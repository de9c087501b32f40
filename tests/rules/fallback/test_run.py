"""How a declared operator is run. tests/rules/test_survey.py checks the declarations against PyTorch's samples."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn

import jagged
from jagged._rules.fallback import run
from tests.oracle import DEVICE, randn, random_rows, tensor
from tests.rules.rowwise import assert_row_by_row, assert_same_rows, axes_of, rows_of

# Equal lengths are also equal to the number of rows and of features, so no size can tell an axis.
BATCHES = [[3, 5, 2, 5], [3, 3, 3], [4]]


def images(heights, widths, channels=3):
    pixels = random_rows(heights, channels)[:, :, None] * random_rows(widths, channels)[:, None]
    return pixels.with_values(torch.randn_like(pixels.values())).permute(0, 3, 1, 2).detach().requires_grad_()


@pytest.fixture
def groups():
    with mock.patch.object(run, "RowGroups", wraps=run.RowGroups) as spy:
        yield spy


ALONG_ROWS = {
    "fft": (lambda x: torch.fft.rfft(x, dim=1).real, (0, 1)),
    "fft of a given size": (lambda x: torch.fft.rfft(x, 4, dim=1).real, None),
    "fft of two axes": (lambda x: torch.fft.fftn(x, s=(-1, 2)).imag, (0, 1)),
    "time first": (lambda x: torch.gradient(x.transpose(0, 1), dim=0)[0], (1, 0)),
    "by keyword": (lambda x: linalg.pinv(input=x), (0, 2)),
    "the smaller size": (linalg.svdvals, (0, 1)),
    "a named tuple": (lambda x: linalg.qr(x).Q, (0, 1, 2)),
    "a result that is not asked for": (lambda x: linalg.qr(x.detach(), "r").R, (0, 1)),
    "one number": (lambda x: linalg.matrix_norm(x, "nuc"), None),
    "two operands": (lambda x: linalg.solve(x @ x.mT + 1e3 * (x @ x.mT).tril(), x[..., 0]), (0, 1)),
    "pivots": (lambda x: torch.lu_unpack(*linalg.lu_factor(x))[1], (0, 1, 2)),
    "a diagonal matrix": (lambda x: x[..., 0].diag_embed(1), (0, 1, 2)),
    "windows": (lambda x: F.unfold(x[:, None], 2), (0, 2)),
    "a volume": (lambda x: F.avg_pool3d(x[:, None, :, :, None], (2, 2, 1)), (0, 2)),
}


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_values_gradients_and_a_type_that_ignores_the_lengths(name):
    fn, axes = ALONG_ROWS[name]
    for lengths in BATCHES:
        assert axes_of(assert_row_by_row(fn, random_rows(lengths, 3, requires_grad=True))) == axes


@pytest.mark.parametrize(("heights", "widths"), [([4, 7, 4, 5], [6, 4, 6, 9]), ([4, 4, 4], [4, 4, 4])])
def test_a_network_on_images_of_different_sizes(heights, widths):
    net = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.PReLU(4), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(4, 8, 2, 2), nn.PixelShuffle(2), nn.Upsample(scale_factor=1.5, mode="bilinear")),
        *(nn.AdaptiveAvgPool2d((None, 2)), nn.InstanceNorm2d(2), nn.AdaptiveMaxPool2d(2), nn.Flatten()),
    ).to(DEVICE, torch.float64)
    x = images(heights, widths)
    assert assert_same_rows(net(x), net, [x], [x, *net.parameters()]).shape == (len(heights), 8)


def test_batch_norm_on_images_counts_every_pixel():
    x, norm = images([3, 4], [4, 2]), nn.BatchNorm2d(3).to(DEVICE, torch.float64)
    pixels = x.movedim(1, 3).values()
    torch.testing.assert_close(norm(x).movedim(1, 3).values(), F.batch_norm(pixels, None, None, training=True))
    torch.testing.assert_close(norm.running_mean, 0.1 * pixels.mean(0))
    dropped = F.dropout2d(torch.ones_like(x))
    assert torch.equal(dropped.amax((2, 3)), dropped.amin((2, 3)))


def test_a_gradient_reaches_the_dense_call_contiguous():
    x = images([3, 4], [4, 2])
    assert_row_by_row(F.instance_norm, x)


def test_features_alone_take_one_call(groups):
    x, c = random_rows([3, 0, 2], 2, 2, requires_grad=True), randn(3, 1, 2, 2, requires_grad=True)
    assert assert_row_by_row(linalg.inv, x).offsets() is x.offsets()
    assert_row_by_row(linalg.slogdet, x.detach().transpose(0, 1))
    assert_row_by_row(linalg.solve, c, x)
    assert_row_by_row(lambda x: linalg.solve(x, x[..., 0]), x)
    assert_row_by_row(lambda x: F.max_pool2d(x, 2, return_indices=True), random_rows([3, 1], 4, 4))
    pixels = images([2, 3], [3, 1], 4).permute(0, 2, 3, 1).unflatten(3, (2, 2))
    assert axes_of(assert_row_by_row(linalg.det, pixels.detach().requires_grad_())) == (0, 1, 2)
    assert not groups.called


def test_dense_operands_have_rows_or_are_shared():
    x, grid = images([4, 3, 4], [2, 5, 2]), randn(3, 2, 2, 2, requires_grad=True)
    sample = lambda x, grid: F.grid_sample(x, grid, align_corners=False)  # noqa: E731
    assert axes_of(assert_row_by_row(sample, x, grid)) is None
    assert_row_by_row(lambda x: sample(x, grid[:1]), x)
    assert axes_of(assert_row_by_row(sample, randn(3, 2, 4, 4), random_rows([2, 0, 5], 1, 2))) == (0, 2)
    with pytest.raises(ValueError, match=r"grid \[2, 2, 2, 2\] has size 2 along the batch axis"):
        sample(x, grid[:2])


def test_a_row_meets_the_first_entries_of_a_dense_axis():
    x, lower = random_rows([3, 1, 2], 2), randn(4, 4).tril() + 9 * torch.eye(4, device=DEVICE)
    expected = [linalg.solve(lower[: len(row), : len(row)], row) for row in x.unbind()]
    jagged.testing.assert_close(linalg.solve_triangular(lower, x, upper=False), expected)
    with pytest.raises(ValueError, match="too short"):
        linalg.solve_triangular(lower[:2, :2], x, upper=False)
    with pytest.raises(ValueError, match="could have an entry for each of the 3 rows"):
        linalg.solve(randn(3, 2, 2), random_rows([2, 1, 2], 2, 1))


def test_heads_that_are_merged_into_the_batch():
    x = random_rows([3, 2], 2, 3).transpose(1, 2)
    assert linalg.svdvals(x.flatten(0, 1)).tolist() == [head for row in linalg.svdvals(x).tolist() for head in row]


def test_no_rows():
    net = nn.Conv3d(1, 2, 3).to(DEVICE, torch.float64)
    result = net(random_rows([], 4, 4)[:, None])
    assert (result.shape, axes_of(result)) == ((0, 2, 0, 2, 2), (0, 2))
    result.sum().backward()
    assert not net.weight.grad.any()
    assert linalg.matrix_norm(random_rows([], 3), "nuc").shape == (0,)


def test_dense_pivots_do_not_meet_matrices_of_several_sizes():
    x = random_rows([3, 1], 3)
    with pytest.raises(NotImplementedError, match="lu_unpack is not supported"):
        torch.lu_unpack(x, torch.ones(2, 3, dtype=torch.int32, device=DEVICE))


def test_an_error_names_the_row():
    with pytest.raises(RuntimeError, match=r"conv3d failed on row 2, which alone is \[1, 1, 1, 4, 4\]: .*Kernel size"):
        F.conv3d(random_rows([3, 4, 1], 4, 4)[:, None], randn(1, 1, 3, 3, 3))
    x = random_rows([2, 3, 2, 2], 3) * tensor([1, 1, 0, 1])[:, None, None]
    with pytest.raises(linalg.LinAlgError, match="linalg_inv failed on row 2,"):
        linalg.inv(x @ x.mT)
    with pytest.raises(linalg.LinAlgError, match="linalg_inv failed on row 2,"):
        linalg.inv(x[..., None, None])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: linalg.inv(x[..., 0]),
        lambda x: torch.fft.fftn(x),
        lambda x: torch.gradient(x),
        lambda x: F.conv2d(x, randn(1, 2, 1, 1)),
        lambda x: linalg.solve(x, x.transpose(0, 1)),
        lambda x: F.conv2d(randn(1, 1, 4, 4), x[:, None]),
        lambda x: F.instance_norm(x[:, :, None].mT.mT.mul(x[:, None]).movedim(3, 1), randn(2), randn(2)),
    ],
)
def test_a_call_that_mixes_the_batch_never_falls_back(fn, groups):
    with pytest.raises(NotImplementedError, match="not supported"):
        fn(random_rows([2, 2], 2))
    assert not groups.called


def test_an_operator_that_is_not_declared_never_falls_back():
    with pytest.raises(NotImplementedError, match="not supported"):
        torch.corrcoef(random_rows([2, 2]))
    with pytest.raises(RuntimeError, match="tril is already declared"):
        run.declare("tril", "... m n -> ... m n")


def test_out_inference_mode_and_autocast():
    x = random_rows([3, 1, 2], 3)
    assert torch.equal(torch.tril(x, out=torch.empty_like(x)), x.tril())
    with torch.inference_mode():
        assert_row_by_row(torch.tril, x)
    volumes, weight = x.float()[:, None, :, :, None], randn(2, 1, 1, 1, 1).float()
    with torch.autocast(DEVICE, torch.bfloat16):
        assert F.conv3d(volumes, weight).dtype is F.conv3d(rows_of(volumes)[0], weight).dtype is torch.bfloat16


def test_a_refusal_keeps_no_operand_alive():
    x = random_rows([3, 1], 3)
    alive = weakref.ref(x)
    gc.disable()
    try:
        torch.fft.fft(x, dim=1)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_groups_break_a_compiled_graph_and_features_stay_in_it():
    x = random_rows([3, 1, 2], 2, 2, requires_grad=True)
    along_rows = lambda x: torch.fft.rfft(x, dim=1).real * 2  # noqa: E731
    assert_same_rows(torch.compile(along_rows, backend="aot_eager")(x), along_rows, [x], [x])
    per_value = lambda x: linalg.inv(x) * 2  # noqa: E731
    assert_same_rows(torch.compile(per_value, backend="aot_eager", fullgraph=True)(x), per_value, [x], [x])
