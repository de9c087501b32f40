"""Filler, which here is NaN or a wild index, reaches no result and no gradient; or the call is refused by name."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jagged
from tests.oracle import DEVICE
from tests.replay.batches import STREAM, WIDTH, assert_replays, floats, ids, programs, with_grads


def check(expression, stream=STREAM[:2]):
    layer, table = nn.Linear(WIDTH, WIDTH).to(DEVICE), torch.randn(15, WIDTH, device=DEVICE, requires_grad=True)

    def fn(x, labels):
        h = layer(x)
        names = {"h": h, "p": h.mean(1), "labels": labels, "B": x.size(0), "T": x.size(1), "table": table}
        return eval(expression, {"torch": torch, "F": F, "DEVICE": DEVICE, **names})

    def make(lengths):
        return floats(lengths), torch.randint(WIDTH, (len(lengths),), device=DEVICE)

    return assert_replays(fn, make, [*layer.parameters(), table], stream)


@pytest.mark.parametrize(
    "expression",
    [
        "h.mean(), h.values().sum(0), h.view(-1, 8).amax(0), h.values().logsumexp(0), h.values().softmax(0)",
        "h.sum() / h.numel(), h.sum() / (B * T), h.sum() / len(h.values()), h.sum() / len(labels), p.sum() / B",
        "F.cross_entropy(p, labels, label_smoothing=0.1), p.mean(0), p.amin(0), F.mse_loss(p, p.detach() * 2)",
        "F.cross_entropy(p @ p.T, torch.arange(B, device=DEVICE)), p.cumsum(0), p[labels % B]",
        "F.batch_norm(p, None, None, training=True), F.batch_norm(h.values(), None, None, training=True)",
        "h / h.norm(dim=-1, keepdim=True), h.std(1), h.sum(1) / h.lengths()[:, None], h.abs().log()",
        "h + table[:T], h.to_dense().mean(1), h.mask(), h.sum(0), h.sum(1) / h.max_len, B * T",
        "h[:, 1:] * h[:, :-1], h[:, :4].mean(), h[:, -1], torch.cat([p[:, None], h], 1)",
        "h.values().roll(1, 0), h.values().flip(0), h.values()[-1].detach(), h.values()[:, 0].topk(3)",
        "h.to_dense().gather(2, h.to_dense()[:, 1:, :1].long() * 0)",
        "torch.full_like(p, -torch.inf).topk(2, 0).indices < B",
    ],
)
def test_one_program_leaves_the_filler_out(expression):
    assert programs(check(expression)) == 1


@pytest.mark.parametrize(
    "expression",
    [
        "p * B**-0.5",
        "p * torch.randperm(B, device=DEVICE).sum(), F.interpolate(table.T[None], h.max_len)",
        "h.to_dense(B)",
        "p.sum() * table.new_ones(20 - B)",
        "F.pad(h.mT, (0, -1))",
        "p.median(0).values",
        "p.T.reshape(-1)",
        "torch.stack([p[i] for i in range(B)])",
        "h.to_dense(padding_side='left')",
    ],
)
def test_rows_and_bounds_get_no_filler_where_it_would_count(expression):
    assert programs(check(expression)) == 2


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("h.values().median(0).values", "median at <string>:1"),
        ("h.values().T.reshape(-1)", "view at <string>:1"),
        ("h * len(h.values()) ** -0.5", "mul at <string>:1"),
        ("torch.tensor(len(h.values()), device=DEVICE) * p", "torch.tensor at <string>:1"),
        ("h.values()[h.values()[:, 0] > 0]", "index at <string>:1"),
        ("h * h.sum().item()", r"item\(\).* at <string>:1"),
    ],
)
def test_the_rest_is_refused_by_name(expression, name):
    with pytest.raises(NotImplementedError, match=f"graphed cannot replay .*{name}"):
        check(expression)


@pytest.mark.parametrize("expression", ["h * 2 if T > 9 else h", "h * 2 if T % 4 else h", "h * (2 if B > 4 else 3)"])
def test_a_branch_holds_for_its_whole_bucket(expression):
    check(expression, [[9, 2, 2, 3, 4], [10, 2, 3, 4], [12, 3, 2], [5, 5, 5, 5, 2, 2], [8, 2, 2]])


def test_a_table_may_end_at_the_longest_row():
    check("h + table[:T]", [[9, 2, 3], [15, 2, 3], [14, 2, 3]])


def test_a_condition_on_the_arguments_is_asked_at_each_call():
    masks = iter([1, 0, 1])

    def make(lengths):
        return floats(lengths), ids(lengths, 1) + next(masks)

    assert programs(assert_replays(lambda x, mask: x.sin() if mask.all() else x.cos(), make, stream=STREAM[:3])) == 2


def test_running_statistics_move_once_for_each_call():
    norm, oracle = (nn.BatchNorm1d(WIDTH).to(DEVICE) for _ in range(2))
    fast = jagged.graphed(norm)
    for x in map(floats, STREAM):
        fast(x.mT), oracle(x.mT)
    torch.testing.assert_close(norm.state_dict(), oracle.state_dict())


@pytest.mark.parametrize("expression", ["h * 2 if T == 13 else h", "h if T + 1 != 7 else -h"])
def test_a_branch_on_one_size_is_found(expression):
    check(expression, [[9, 2, 2, 3], [13, 2, 2, 2], [6, 6, 2, 3], [14, 2, 2, 2]])


@pytest.mark.parametrize(
    ("condition", "first", "last"),
    [
        ("len(labels) * 3 == 39", [3, 2, 2] * 3, [2] * 12 + [3]),
        ("h.max_len == 13", [9, 2, 2, 3], [13, 2, 2, 2]),
        ("B == h.max_len", [9, 2, 2, 3], [4, 4, 4, 4]),
        ("len(h.values()) > 9 * B", [5, 3, 9, 4, 2], [14, 15, 14, 12]),
    ],
)
def test_a_branch_on_plain_integers_is_found(condition, first, last):
    check(f"h * 2 if {condition} else h", [first, last, first])


def test_a_branch_on_one_total_is_refused():
    with pytest.raises(NotImplementedError, match="with the number of values"):
        check("h * 2 if len(h.values()) == 37 else h", [[5, 3, 9, 4, 2], [10, 9, 8, 7, 3]])


def test_a_branch_between_two_bounds_is_found():
    def make(lengths):
        return floats(lengths), floats([13, 2])

    assert_replays(lambda x, y: x * (2 if x.size(1) == y.size(1) else 3), make, stream=[[9, 7], [13, 3], [14, 2]])


@pytest.mark.parametrize("expression", ["p * min(B, T)", "p * (2 if B * T > 80 else 3)"])
def test_a_choice_that_takes_two_sizes_to_change_is_found(expression):
    check(expression, [[5, 3, 9, 4, 2], [6, 2, 1, 3, 6, 4, 5], [12, 2, 1, 3, 1, 4, 5]])


@pytest.mark.parametrize("size", [lambda x: x.max_len, lambda x: len(x.values())], ids=["bound", "total"])
def test_the_shorter_of_two_batches(size):
    others = iter([[20, 13], [10, 13]])
    assert_replays(
        lambda x, y: x * int(min(size(x), size(y))),
        lambda lengths: (floats(lengths), floats(next(others))),
        stream=[[9, 7], [15, 14]],
    )


def test_two_views_pass_through_a_batch_norm_before_the_backward_pass():
    norm, x, y = nn.BatchNorm1d(WIDTH).to(DEVICE), floats(STREAM[0]), floats(STREAM[1])
    found, expected = (with_grads([fn(x.mT), fn(y.mT)], [*norm.parameters()]) for fn in (jagged.graphed(norm), norm))
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-4)
