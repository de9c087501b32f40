"""Flattened values become rows again only if each entry is still its token's, and keep their shape and memory."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import jagged
from jagged import testing
from tests.oracle import DEVICE, randn, random_rows

LENGTHS = [3, 0, 2]


def test_an_out_that_fits_reaches_the_rows():
    x, dense = random_rows(LENGTHS, 2), randn(5, 2)
    flattened = x.view(-1, 2)
    assert torch.add(dense, 1, out=flattened) is flattened
    assert torch.equal(x.values(), dense + 1)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("shape", [(7, 3), (2, 5), (3,)])
@pytest.mark.parametrize(
    "write",
    [
        lambda dense, out, other: torch.add(dense, 1, out=out),
        lambda dense, out, other: torch.cat([dense], out=out),
        lambda dense, out, other: torch.sort(dense, out=(out, other)),
    ],
    ids=["add", "cat", "sort"],
)
def test_an_out_that_does_not_fit_is_refused_and_keeps_its_shape(write, shape):
    x = random_rows(LENGTHS, 2)
    outs = x.view(-1, 2), x.long().view(-1, 2)
    with pytest.raises(ValueError, match=r"does not fit `out`, \[5, 2\]"):
        write(randn(*shape), *outs)
    for out in outs:
        assert out.fill_(1).tolist() == [[1, 1]] * 5
    assert x.sum() == 10


@pytest.mark.parametrize("source", ["flattened.data = dense", "flattened.set_(dense)", "flattened.resize_(7)"])
def test_replacing_the_memory_is_refused(source):
    x = random_rows(LENGTHS, 2)
    flattened = x.view(-1, 2)
    with pytest.raises(NotImplementedError, match="flattened values"):
        exec(source, {"flattened": flattened, "dense": randn(5, 2)})
    assert flattened.tolist() == x.values().tolist()


def test_a_dense_tensor_takes_flattened_values_as_its_data():
    x, dense = random_rows(LENGTHS, 2), randn(3)
    dense.data = x.view(-1, 2)
    assert torch.equal(dense + 1, x.values() + 1)


def test_a_gradient_with_respect_to_flattened_values_from_a_jagged_output():
    flattened = random_rows(LENGTHS, 2, requires_grad=True).view(-1, 2) * 2
    output = flattened.sin().view(3, 3, 2)
    torch.testing.assert_close(torch.autograd.grad(output, flattened, torch.ones_like(output))[0], flattened.cos())


# The total is 4 or 6, so that it equals other sizes and divides by the number of rows; the last has no padding.
each_batch = pytest.mark.parametrize("lengths", [[1, 3], [4, 2], [2, 0], [0, 1], [4], [2, 2]], ids=str)
each_mode = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
W, ORDER = randn(4, 4), [3, 0, 2, 1]


def evaluate(source, x):
    flat = x.view(-1, 4)
    order = torch.arange(len(flat), device=x.device).roll(1)
    names = {"x": x, "flat": flat, "B": x.size(0), "T": x.size(1), "N": len(flat), "order": order}
    return eval(source, {"torch": torch, "F": F, "W": W, "ORDER": ORDER, **names})


@each_batch
@each_mode
@pytest.mark.parametrize(
    "source",
    [
        "F.gelu(F.linear(flat, W, W[0])) * flat.sum(1, keepdim=True)",
        "(W @ flat.T).T.contiguous()",
        "F.layer_norm(flat, (4,)).softmax(-1).flip(1)[:, ORDER]",
        "x.view(-1).exp()",
        "x.view(-1, 2).cumsum(1)",
        "torch.stack([flat, -2 * flat]).matmul(W).sum(0)",
        "flat[None].expand(3, -1, -1).mean(0)",
        "torch.cat(flat.sort(1).values.chunk(2, 1)[::-1], 1)",
        "flat.repeat_interleave(2, 0)",
        "F.max_pool1d(F.conv1d(flat[:, None], W[:2, None, :3], padding=1), 2)",
        "F.pad(flat, (1, -1))",
        "W[flat.argmax(1)] + F.embedding(flat.argmin(1), W) + F.one_hot(flat.argmax(1), 4)",
        "flat[torch.arange(N), flat.argmax(1)]",
        "F.cross_entropy(flat, flat.argmin(1), reduction='none')",
        "flat.new_zeros(N, 4).index_add_(0, order, flat[order])",
        "torch.zeros_like(flat).index_put_((order,), flat[order] @ W)",
        "flat[order].sin()[order.argsort()]",
        "x.reshape(1, -1, 4).matmul(W).sum(0)",
        "torch.empty_like(moved := flat[(by := flat[:, 0].argsort())].exp()).index_copy_(0, by, moved)",
        "flat.repeat(2, 1).view(2, -1, 4).bmm(W.expand(2, -1, -1)).view(-1, 4).reshape(2, -1, 4).sum(0)",
        "(flat * flat.new_ones(4)).flip(0).flip(0)",
    ],
)
def test_what_keeps_each_token_in_place_becomes_rows(source, lengths, mode):
    with mode():
        x = random_rows(lengths, 4)
        found = evaluate(f"({source}).reshape(B, T, -1)", x)
        rows = [evaluate(f"({source}).reshape(T, -1)", row[None]) if len(row) else None for row in x]
    testing.assert_close(found, [own if row is None else row for own, row in zip(found, rows, strict=True)])
    assert found.lengths().tolist() == lengths


@pytest.mark.parametrize("lengths", [[1, 3], [2, 2]], ids=str)
@each_mode
@pytest.mark.parametrize("back", ["reshape(B, T, -1)", "reshape(B, -1)", "reshape(B, -1, 2)", "reshape_as(x)"])
@pytest.mark.parametrize(
    "source",
    [
        "flat.flip(0)",
        "flat.roll(1, 0) + flat",
        "flat[order]",
        "flat.index_select(0, order).exp()",
        "flat.sort(0).values",
        "flat.cumsum(0)",
        "flat.clone().cumsum_(0)",
        "torch.empty_like(flat).copy_(flat.flip(0))",
        "flat.softmax(0)",
        "torch.cat([flat[1:], flat[:1]]) + flat.flip(0)",
        "F.pad(flat, (0, 0, 1, -1))",
        "W @ flat",
        "flat @ flat.T",
        "flat.tril()",
        "x.view(-1).flip(0)",
    ],
)
def test_what_moves_or_mixes_tokens_is_refused_as_rows(source, back, lengths, mode):
    with mode(), pytest.raises(NotImplementedError, match="JaggedTensor"):
        evaluate(f"({source}).{back}", random_rows(lengths, 4))


@pytest.mark.parametrize("back", ["reshape(B, -1)", "reshape(B, -1, 2)", "reshape_as(x)"])
def test_transposed_values_are_refused_as_rows(back):
    with pytest.raises(NotImplementedError, match="JaggedTensor"):
        evaluate(f"flat.T.{back}", random_rows([1, 3], 4))


def test_the_advice_for_mixed_values_works():
    x = random_rows([1, 3], 4)
    restored = x.view(-1, 4).cumsum(0).diff(dim=0, prepend=W[:1] * 0)
    with pytest.raises(NotImplementedError, match=r"x\.with_values\(values\)"):
        x.view(-1, 4).cumsum(0).view(2, 3, 4)
    testing.assert_close(x.with_values(restored), x)


@pytest.mark.parametrize("source", ["flat.view(B, -1)", "x.view(-1).view(B, -1)", "flat.view(-1, 2).view(B, -1)"])
def test_rows_that_take_in_their_features_keep_their_values(source):
    x = random_rows([4, 2], 4)
    testing.assert_close(evaluate(source, x), [row.flatten() for row in x])


@pytest.mark.parametrize("source", ["flat.view(-1, 8)", "flat.view(3, 2, 4)", "x.view(-1).unflatten(0, (3, 8))"])
def test_groups_across_rows_are_refused(source):
    with pytest.raises(NotImplementedError, match="across its rows"):
        evaluate(source, random_rows([4, 2], 4))


def test_a_size_that_could_count_rows_or_values_is_refused():
    x = random_rows([1, 0, 1], 4)
    with pytest.raises(ValueError, match=r"flatten\(1\) to keep the rows, or flatten\(0, 1\)"):
        x.view(3, -1)
    assert x.flatten(1).lengths().tolist() == [4, 0, 4] and x.flatten(0, 1).shape == (2, 4)
    with pytest.raises(ValueError, match="put -1 in front"):
        random_rows([2, 0], 4).view(-1, 4).view(2, -1)


@pytest.mark.parametrize("meet", [torch.add, F.mse_loss, lambda a, b: torch.cat([a, b], 1)])
def test_values_of_other_rows_with_the_same_total_do_not_meet(meet):
    with pytest.raises(ValueError, match="row 0 has length 1 on the left and 3"):
        meet(random_rows([1, 3], 4).view(-1, 4), random_rows([3, 1], 4).view(-1, 4))


def test_values_flattened_time_first_do_not_meet_dense_ones():
    x, targets = random_rows([2, 2], 4), torch.tensor([[0, 1], [2, 3]], device=W.device)
    flat, expected = x.transpose(0, 1).reshape(-1, 4), F.cross_entropy(x.values(), targets.flatten())
    for meet in (F.cross_entropy, lambda flat, dense: flat * dense[:, None]):
        with pytest.raises(ValueError, match=r"jagged\.from_dense\(dense, like=x\)"):
            meet(flat, targets.T.flatten())
    torch.testing.assert_close(F.cross_entropy(flat, jagged.from_dense(targets, like=x).T.flatten()), expected)
    testing.assert_close((flat @ W + W[0]).view(2, 2, 4).transpose(0, 1), x @ W + W[0])


def test_the_token_axis_is_followed_in_and_between_compiled_graphs():
    first = torch.compile(lambda x: (W @ x.view(-1, 4).T).sin(), backend="aot_eager", fullgraph=True)
    second = torch.compile(lambda flat, x: flat.T.reshape(x.shape), backend="aot_eager", fullgraph=True)
    for lengths in ([1, 3], [5, 2], [4, 4]):
        x = random_rows(lengths, 4)
        testing.assert_close(second(first(x), x), (x @ W.T).sin())
    with pytest.raises(RuntimeError, match="moved or mixed"):
        second(first(x).cumsum(1), x)


def test_a_bag_for_each_token_becomes_rows_again():
    ids, bags = jagged.from_rows([[[0, 1], [2, 2], [1, 0]], [[2, 0]]], device=DEVICE), randn(3, 4, requires_grad=True)

    def pooled(ids, bags):
        weights = ids.reshape(-1, 2).double()
        return F.embedding_bag(ids.view(-1, 2), bags, mode="sum", per_sample_weights=weights).view(len(ids), -1, 4)

    testing.assert_rowwise(pooled, ids, bags)
    with pytest.raises(NotImplementedError, match="cannot become the rows"):
        F.embedding_bag(ids.view(-1), bags, torch.arange(0, 8, 2, device=DEVICE)).view(2, -1, 4)
