"""Operators on a batch that is merged with features or split into groups, against dense tensors."""

import math
import re
import zlib

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import JaggedTensor
from tests.oracle import DEVICE, gradients, randn, random_rows, tensor
from tests.rules.cases import TABLE, each
from tests.rules.cases._check import check


@pytest.fixture(autouse=True)
def references():
    with jagged.backend("torch"):
        yield


def one_of(choices, key):
    """The same for a case whatever other cases there are."""
    return list(choices)[zlib.crc32(str(key).encode()) % len(choices)]


def heads_inside(x):
    return torch.stack([x[0::2], x[1::2]], 1).flatten(0, 1)


def heads_outside(x):
    return torch.stack(x.chunk(2)).flatten(0, 1)


def crossed(x):
    return x[tensor([0, 2, 4, 1, 3, 5])].unflatten(0, (2, 3)).transpose(0, 1).flatten(0, 1)


# Each gives its operand back in another structure, if it has these lengths. Six rows are as many as the features.
MERGES = {heads_inside: [3, 3, 0, 0, 5, 5], heads_outside: [3, 1, 5, 3, 1, 5], crossed: [3, 1, 5, 0, 2, 4]}
_ONLY_FOR_SEQUENCES = re.compile(r"jagged\.(segment_matmul|keep_where|slice_rows|split_rows)")


@pytest.mark.parametrize(
    "case", [case for case in TABLE if one_of([0, 1], case) and not _ONLY_FOR_SEQUENCES.search(str(case))], ids=str
)
def test_the_table_of_operators_on_a_merged_batch(case):
    merge = one_of([heads_inside, heads_outside] if case.joined else MERGES, (case,))

    def evaluate(names):
        names = names | {name: merge(names[name]) for name in ("x", "y", "ids") if name in names}
        assert not any(names[name]._layout.is_sequences for name in ("x", "y", "ids") if name in names)
        return case.evaluate(case.expression, names | {f"{n}t": names[n].mT for n in "xy" if f"{n}t" in names})

    check(case, MERGES[merge], evaluate=evaluate)


# The rows and leading features from which each makes `[2, 4, j, 2]`.
FORMS = {
    "K, B": (8, (), lambda x: x.unflatten(0, (2, 4))),
    "B, K": (8, (), lambda x: x.unflatten(0, (4, 2)).transpose(0, 1)),
    "K, B * H": (4, (2,), lambda x: x.unflatten(0, (2, 2)).transpose(2, 3).flatten(1, 2)),
    "K, H * B": (4, (2,), lambda x: x.unflatten(0, (2, 2)).movedim(3, 1).flatten(1, 2)),
}


def assigned(t, index, value):
    t = t.clone()
    t[index] = value
    return t


def operands(form, lengths):
    """`t` as a JaggedTensor and padded with NaN, the dense operands, and the leaves."""
    rows, features, arrange = FORMS[form]
    x = random_rows(lengths[:rows], *features, 2, requires_grad=True)
    shapes = {"c": (2, 4, 1, 2), "d": (2, 4, 5, 2), "w": (2, 4, 2, 2), "m": (2, 2), "v": (2,)}
    dense = {name: randn(*shape, requires_grad=True) for name, shape in shapes.items()}
    return arrange(x), arrange(x.to_dense(math.nan)).contiguous(), dense, [x, *dense.values()]


def evaluate(case, **names):
    return case.evaluate(case.expression, {"assigned": assigned, "S": slice(None), "i": tensor([1, 0]), **names})


def assert_same(found, expected, leaves):
    torch.testing.assert_close(found, expected)
    weights = [randn(*part.shape) for part in expected]
    for pair in zip(*(gradients(parts, weights, leaves) for parts in (found, expected)), strict=True):
        jagged.testing.assert_close(*pair)


UNEVEN = [5, 3, 1, 4, 2, 5, 1, 3]
WITHIN_ROWS = each("""
    t * c - d; t.sum(2); t.sum((2, 3)); t.max(2)[1]; t.softmax(2); t.cumsum(2); t.sort(2)[0]; t.flip(2, 3)
    F.normalize(t, dim=2); F.layer_norm(t, (2,), v, v); F.pad(t, (1, 0, 1, 2)); F.mse_loss(t, d, reduction="none")
    t @ m; t @ v; v @ t.mT; m @ t.mT; t @ w; t.mT @ t; c @ t.mT; (t @ t.mT).tril().softmax(-1) @ t; F.linear(t, m, v)
    torch.einsum("abjd,abkd->abjk", t, t); torch.einsum("bajd,abde->abje", t.transpose(0, 1), w)
    torch.einsum("...jd,de->...e", t, m); (t.permute(2, 0, 1, 3) @ m).permute(1, 2, 0, 3)
    F.scaled_dot_product_attention(t, t, t, is_causal=True); F.scaled_dot_product_attention(c, t, t)
    torch.cat([c, t], 2); torch.cat([t, d], -1); torch.stack([t, t], 2); t.chunk(2, -1)[1]; t.repeat(1, 1, 2, 1)
    t[:, :, -1]; t[:, :, 1:]; t[:, :, ::2, 1]; t[..., i]; t.gather(2, t.argsort(2)); m[(t[..., 0] > 0).long()]
    t.flatten(2); t.mT.flatten(2); c.expand_as(t) * 1; t.clone().mul_(c); t.clone().cumsum_(2)
    assigned(t, (S, S, 0), c[:, :, 0]); assigned(t, t > 0, 0.0)
""")


@pytest.mark.parametrize("case", WITHIN_ROWS, ids=str)
def test_within_the_rows_of_groups(case):
    t, padded, dense, leaves = operands(one_of(FORMS, case), UNEVEN)
    result, found, expected = evaluate(case, t=t, **dense), [], []
    for group, lengths in enumerate(t.lengths().tolist()):
        for row, length in enumerate(lengths):
            own = slice(group, group + 1), slice(row, row + 1), slice(length)
            alone = {"t": padded[own], "c": dense["c"][own[:2]], "d": dense["d"][own], "w": dense["w"][own[:2]]}
            expected.append(evaluate(case, **dense | alone)[0, 0])
            found.append(result[group, row])
    assert_same(found, expected, leaves)


MOVING_ROWS = each("""
    t[1]; t[:, 1]; t[-1, 2:]; t[:, ::2]; t[i]; t[:, i]; t[i, i]; t[i[:, None], i]; t[1, i]; t[:, [3, 0], 1:, 1]
    t[:, None, 1]; t[:, :0]; t[c[:, :, 0, 0] > 0]; t[:, c[0, :, 0, 0] > 0]; t.permute(2, 1, 3, 0)[:, i]
    t.flip(0, 1); t.roll(1, 1); t.index_select(1, i); t.narrow(1, 1, 2); t.chunk(2, 1)[1]; t.unbind(1)[2]
    torch.cat([t, t[:, :2]], 1); torch.stack([t, t * 2], 1); t.repeat(2, 1, 1, 1); t.repeat_interleave(2, 1)
    t.transpose(0, 1).flatten(0, 1); t.reshape(-1, *t.shape[2:]); t.unflatten(1, (2, 2)).transpose(0, 2)
    t.permute(2, 0, 1, 3).flatten(1); t[:1].squeeze(0); assigned(t, i, t[i] * 2); assigned(t, (S, 1), t[:, 1] * 2)
""")


@pytest.mark.parametrize("case", MOVING_ROWS, ids=str)
def test_moving_the_rows_of_groups(case):
    t, padded, dense, leaves = operands(one_of(FORMS, case), UNEVEN)
    found, expected = evaluate(case, t=t, **dense).to_dense(math.nan), evaluate(case, t=padded, **dense)
    assert torch.equal(found.isnan(), expected.isnan())
    assert_same([found.nan_to_num()], [expected.nan_to_num()], leaves)


ACROSS_ROWS = each("""
    t.mean(); t.sum(0); t.sum((1, 2)); t.var((0, 2)); t.softmax(1); t.cumsum(0); t.topk(2, 1)[0]; t - t[0]
    t - t.mean(1, keepdim=True); t.flip(1).flip(1) + t; t[t > 0]; t.flatten(); t.reshape(-1, 2)
    F.cross_entropy(t.permute(0, 3, 1, 2), t.argmax(3)); F.linear(t.transpose(1, 3), c[:, :, 0, 0])
    torch.einsum("abjd,abje->bde", t, t); t.gather(1, t.argsort(3))
""")


@pytest.mark.parametrize("case", ACROSS_ROWS, ids=str)
def test_across_groups_of_equal_lengths(case):
    t, padded, dense, leaves = operands(one_of(FORMS, case), [5] * 8)
    found = evaluate(case, t=t, **dense)
    found = found.to_dense() if isinstance(found, JaggedTensor) else found
    assert_same([found], [evaluate(case, t=padded, **dense)], leaves)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("t.softmax(1)", r"row \(0, 1\) has length 3, but the first of its group has 5"),
        ("t - t[:, :1]", "an axis that holds rows never broadcasts"),
        ("t + t.flip(0)", "row 0 has length 5 on the left and 2 on the right"),
        ("t.diag_embed()", r"in which the lengths differ\. Take one group at a time"),
        ("t.repeat_interleave(2)", "along the batch and ragged axes"),
        ("t.flatten(1)", "which mixes the batch or ragged axis with others"),
        ("t[c[:, :3, 0, 0] > 0]", r"the mask \[2, 3\] does not match"),
    ],
)
def test_what_would_mix_uneven_rows_raises(expression, message):
    t, _, dense, _ = operands("K, B", UNEVEN)
    with pytest.raises((NotImplementedError, ValueError, IndexError), match=message):
        evaluate(each(expression)[0], t=t, **dense)


VIEWS = each("t[1]; t[:, 1]; t[1, 2]; t[:, ::2]; t[:, :, 1:]; t[:, :, 0]; t.transpose(0, 1); t.chunk(2, 1)[1]")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", VIEWS, ids=str)
@pytest.mark.parametrize("is_through_view", [True, False])
def test_an_edit_is_never_lost(case, form, is_through_view):
    """It shows in the base and in the view, or raises."""

    def edited(t):
        view = evaluate(case, t=t)
        (view if is_through_view else t).mul_(2)
        parts = t * 1, view * 1
        return [(part.to_dense() if isinstance(part, JaggedTensor) else part.nan_to_num()).sum() for part in parts]

    with torch.no_grad():
        t, padded, _, _ = operands(form, UNEVEN)
        try:
            found = edited(t.clone())
        except RuntimeError as error:
            assert "copy" in str(error) and (form, case.expression) != ("K, B", "t[1]")
        else:
            torch.testing.assert_close(found, edited(padded))


@pytest.mark.parametrize("form", FORMS)
def test_reading_groups(form):
    t, padded, _, _ = operands(form, UNEVEN)
    real = ~padded[..., 0].isnan()
    assert torch.equal(t.mask(), real) and torch.equal(t.lengths(), real.sum(2))
    assert torch.equal(t.values(), padded[real]) and torch.equal(t.with_values(t.values()), t)
    assert t.offsets().diff().tolist() == real.sum(2).flatten().tolist()
    assert t.tolist() == [[row[~row[:, 0].isnan()].tolist() for row in group] for group in padded]
    assert "shape=(2, 4, 5, 2)" in repr(t)


@pytest.mark.parametrize("lengths", [[3], [3, 1]], ids=str)
def test_beams_meet_their_prompts(lengths):
    x = random_rows(lengths, 2)
    beams = x.repeat_interleave(3, 0).view(len(x), 3, -1, 2)
    jagged.testing.assert_close((beams + x[:, None]).mean(1), 2 * x)


def attend(x):
    B, T, _ = x.shape
    q = x.view(B // 2, 2, T, 2, 2).transpose(2, 3).reshape(B * 2, T, 2)
    return ((q @ q.mT).softmax(-1) @ q).view(B, 2, T, 2).sum(1)


def test_second_derivatives():
    lengths = [2, 0, 3, 1]
    values = randn(6, 4, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda values: attend(jagged.from_lengths(values, lengths)).values(), values, fast_mode=True, nondet_tol=1e-9
    )


def test_inference_mode():
    x = random_rows([2, 0, 3, 1], 4)
    expected = attend(x)
    with torch.inference_mode():
        jagged.testing.assert_close(attend(x), expected)
        jagged.testing.assert_close(attend(x.clone()), expected)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_takes_a_jagged_mask_for_each_head(need_weights):
    net = torch.nn.MultiheadAttention(4, 2, batch_first=True, device=DEVICE, dtype=torch.float64)

    def model(x):
        heads = x.unflatten(2, (2, 2)).transpose(1, 2).flatten(0, 1)
        return net(x, x, x, attn_mask=heads @ heads.mT, need_weights=need_weights)[0]

    x = random_rows([3, 1, 2], 4, requires_grad=True)
    assert_same(list(model(x).unbind()), [model(row[None])[0] for row in x.unbind()], [x])


def test_a_vector_as_long_as_the_merged_batch_is_ambiguous():
    heads = random_rows([3, 1], 2).transpose(1, 2).flatten(0, 1)
    with pytest.raises(ValueError, match="could have an entry for each of the 4 rows"):
        heads - F.relu(heads).sum(1)
