"""The summary of a dense mask, against one that is made block by block."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jagged_kernels.common.operands import Attention
from tests.kernels.test_matmul import ragged
from tests.oracle import DEVICE, kernels_under

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)
LOWEST = -1e30
near_an_edge = st.builds(lambda block, step: max(64 * block + step, 0), st.integers(0, 7), st.integers(-17, 16))


def summary_of(mask, query_lengths, key_lengths, of_keys=False, sees_itself=False, lines=64):
    """`runs [planes, tiles, blocks + 1, 5]` in blocks, and the bits as `[planes, held, streamed]`."""
    from jagged_kernels.attention.summary import summarise

    call, planes = Attention(None, None, None, ragged(query_lengths), ragged(key_lengths), None), len(mask)
    with kernels_under({}):
        runs, bits = summarise(call, mask[:, None], sees_itself, of_keys, lines)
    bits = bits.view(planes, runs.size(1) - 1, -1, 1) >> torch.arange(64, device=DEVICE) & 1
    return runs.unflatten(0, (planes, -1))[..., :5].cpu() // 64, bits.transpose(1, 2).flatten(2).bool().cpu()


def run_from(block, marks):
    start = next((place for place in range(block, len(marks)) if marks[place]), len(marks))
    return [start, next((place for place in range(start, len(marks)) if not marks[place]), len(marks))]


def assert_summary(mask, of_keys, sees_itself, lines=64):
    runs, bits = summary_of(mask[None], [len(mask)], [mask.size(1)], of_keys, sees_itself, lines)
    mask = mask.cpu()
    shown, adds = mask != 0, torch.zeros_like(mask, dtype=torch.bool)
    if mask.is_floating_point():
        own = F.pad(mask.diagonal(), (0, max(len(mask) - mask.size(1), 0))).double()[:, None]
        shown = (mask != -math.inf) & ~((own - mask.double() > 2**29) & sees_itself)
        adds = shown & (mask != 0)
    shown, adds = (x.T if of_keys else x for x in (shown, adds))
    for tile, parts in enumerate(zip(shown.split(lines), adds.split(lines), bits[0].split(lines), strict=True)):
        marks = []
        for block, (seen, added, found) in enumerate(zip(*(x.split(64, 1) for x in parts), strict=True)):
            if runs[0, tile, block, 4] == block:  # attention then reads the mask, which is always right
                assert adds.any()
                marks.append((True, False, True))
            else:
                assert not added.any()
                assert not seen.any() or torch.equal(found[: len(seen), : seen.size(1)], seen)
                marks.append((seen.any(), seen.all(), False))
        for block in range(len(marks) + 1):
            expected = itertools.chain(*(run_from(block, kind) for kind in zip(*marks, strict=True)))
            assert runs[0, tile, block].tolist() == list(expected)[:5]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.float64], ids=str)
@settings(max_examples=settings.default.max_examples // (1 if DEVICE == "cuda" else 4))
@given(
    shape=st.tuples(st.sampled_from([65, 150, 192]), st.sampled_from([130, 403, 448])),
    margin=st.sampled_from([0, 1, 16]),
    values=st.tuples(*[st.sampled_from([0, -math.inf, LOWEST, -LOWEST, 1.5])] * 2),
    speck=st.tuples(near_an_edge, near_an_edge),
    of_keys=st.booleans(),
    sees_itself=st.booleans(),
    lines=st.sampled_from([64, 128]),
)
@example((150, 403), 0, (-math.inf, 0), (70, 255), False, False, 64)  # in the packet that a line ends in
@example((150, 403), 0, (0, -math.inf), (71, 256), True, False, 64)  # and that it starts in
@example((150, 448), 0, (0, -LOWEST), (70, 70), False, True, 64)  # equal entries hide from one query only
@example((192, 448), 0, (-math.inf, 0), (70, 200), False, False, 128)  # a hidden strip shares its tile with this one
def test_one_entry_that_differs_is_found(backend, dtype, shape, margin, values, speck, of_keys, sees_itself, lines):
    table = torch.full((shape[0], shape[1] + margin), values[0], dtype=torch.float64, device=DEVICE)
    table[speck[0] % shape[0], margin + speck[1] % shape[1]] = values[1]
    assert_summary((table == 0 if dtype is torch.bool else table.to(dtype))[:, margin:], of_keys, sees_itself, lines)


@pytest.mark.parametrize("of_keys", [False, True])
@pytest.mark.parametrize("form", ["aligned", "unaligned", "transposed"])
def test_every_bit_has_its_place(backend, form, of_keys):
    mask = torch.rand(144, 144 + (form == "unaligned"), device=DEVICE) < 0.5
    assert_summary(mask.T if form == "transposed" else mask, of_keys, False)


def test_any_byte_but_0_is_true(backend):
    assert_summary(torch.full((150, 600), 2, dtype=torch.uint8, device=DEVICE).tril(300), False, False)


def test_a_mask_for_each_row_is_summed_up_only_as_far_as_the_row(backend):
    runs, _ = summary_of(torch.ones(3, 128, 512, dtype=torch.bool, device=DEVICE), [128, 64, 0], [256, 512, 9])
    assert runs[:, :, 0, :2].tolist() == [[[0, 4], [0, 4]], [[0, 8], [8, 8]], [[8, 8], [8, 8]]]
