"""Checks of `jagged.distributed` on any number of ranks. Each builds every rank's data, to know what to expect."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import jagged
from jagged import JaggedTensor, testing
from jagged.distributed import all_gather, all_to_all
from tests.oracle import ALL_DTYPES, assert_same_bits

# The lengths of the rows on each of up to three ranks.
UNEVEN = [[3, 0, 5, 2], [1, 7], [4, 4, 0]]
BATCHES = [UNEVEN, [[2, 1, 4], [0, 0], [1]], [[], [0, 3, 1], []], [[0], [0, 0], []], [[], [], []], [[1], [1], [1]]]


def rows_of_all(lengths, device, features=(3,), group=None):
    """For each rank, its rows as float64 leaves."""
    return [
        [torch.randn(length, *features, dtype=torch.float64).to(device).requires_grad_() for length in own]
        for own in lengths[: dist.get_world_size(group)]
    ]


def joined(rows, device, features=(3,), max_len=None):
    values = torch.cat([torch.empty(0, *features, dtype=torch.float64, device=device, requires_grad=True), *rows])
    return jagged.from_lengths(values, [len(row) for row in rows], max_len)


def own_rows(device):
    return joined(rows_of_all(UNEVEN, device)[dist.get_rank()], device)


def all_to_last(x):
    return [0] * (dist.get_world_size() - 1) + [len(x)]


def assert_routed(received, everyones, expected, rank):
    """`expected` lists what each rank should get. Every rank's loss weighs its rows differently."""
    weights = [[torch.randn(row.shape).to(row) for row in rows] for rows in expected]
    own, weight = everyones[rank], joined(weights[rank], received.device).detach()
    (received * weight).sum().backward()
    testing.assert_close(received, expected[rank])
    if own:
        pairs = zip(itertools.chain(*expected), itertools.chain(*weights), strict=True)
        wanted = torch.autograd.grad(sum((row * weight).sum() for row, weight in pairs), own)
        torch.testing.assert_close([row.grad for row in own], list(wanted))


def gather_and_judge(lengths, device, group=None):
    rank, everyones = dist.get_rank(group), rows_of_all(lengths, device, group=group)
    gathered = all_gather(joined(everyones[rank], device), group)
    assert_routed(gathered, everyones, [[*itertools.chain(*everyones)]] * len(everyones), rank)


def scatter_and_judge(lengths, device, group=None):
    rank, everyones = dist.get_rank(group), rows_of_all(lengths, device, group=group)
    ranks = range(len(everyones))
    targets = [sorted(torch.randint(len(ranks), (len(rows),)).tolist()) for rows in everyones]
    routes = [*zip(itertools.chain(*everyones), itertools.chain(*targets), strict=True)]
    received, counts = all_to_all(joined(everyones[rank], device), [targets[rank].count(to) for to in ranks], group)
    assert_routed(received, everyones, [[row for row, target in routes if target == to] for to in ranks], rank)
    assert counts == [sent.count(rank) for sent in targets]


def check_all_gather_and_its_gradient(device):
    for lengths in BATCHES:
        gather_and_judge(lengths, device)


def check_all_to_all_and_its_gradient(device):
    for lengths in BATCHES * 3:
        scatter_and_judge(lengths, device)


def check_the_returned_counts_send_rows_back(device):
    x = own_rows(device).detach().requires_grad_()
    there, counts = all_to_all(x, torch.tensor(all_to_last(x), device=device))
    back, counts_back = all_to_all(there.square(), counts)
    (back * x).sum().backward()
    assert counts_back == all_to_last(x)
    testing.assert_close(back, x.square())
    testing.assert_close(x.grad, 3 * x.square())


def check_sending_each_row_to_a_chosen_rank_as_the_docs_say(device):
    rank, ranks, x = dist.get_rank(), dist.get_world_size(), own_rows(device)
    to = x.lengths() % ranks
    received, _ = all_to_all(x[to.argsort()], to.bincount(minlength=ranks))
    assert sorted(received.lengths().tolist()) == sorted(n for own in UNEVEN[:ranks] for n in own if n % ranks == rank)


def check_a_subgroup(device):
    members = list(range(dist.get_world_size()))[-2:] if dist.get_world_size() > 2 else [dist.get_world_size() - 1]
    group = dist.new_group(members)
    if dist.get_rank() in members:
        gather_and_judge(UNEVEN, device, group)
        scatter_and_judge(UNEVEN, device, group)
    else:
        with pytest.raises(ValueError, match="all_gather: rank 0 is not in this group"):
            all_gather(own_rows(device), group)


def check_every_dtype_keeps_its_bits(device):
    ranks = dist.get_world_size()
    for dtype, lengths in itertools.product(ALL_DTYPES, ([2, 0, 3], [1, 1, 1])):
        highest = 2 if dtype is torch.bool else 256
        values = torch.randint(highest, (sum(lengths[:ranks]), dtype.itemsize), dtype=torch.uint8).to(device)
        own = values.view(dtype)[:, 0].split(lengths[:ranks])[dist.get_rank()]
        assert_same_bits(all_gather(jagged.from_lengths(own, [len(own)])).values(), values.view(dtype)[:, 0])


def check_complex_gradients(device):
    x = torch.view_as_complex(torch.randn(3, 2)).to(device).requires_grad_()
    gathered = all_gather(jagged.from_lengths(x, [1, 2]))
    (gathered.values().conj() * 1j).real.sum().backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, 1j * dist.get_world_size()))


def check_moved_axes_and_strided_values(device):
    everyones = rows_of_all(UNEVEN, device, (2, 6))
    x = joined(everyones[dist.get_rank()], device, (2, 6))
    for view in (lambda t: t.permute(3, 1, 2, 0), lambda t: t[..., ::2].mT, lambda t: t[..., :0], lambda t: t[:, 1:]):
        expected = view(joined([*itertools.chain(*everyones)], device, (2, 6)))
        gathered = all_gather(view(x))
        assert gathered.shape == expected.shape
        assert torch.equal(gathered.to_dense(), expected.to_dense())


def check_bounds_and_offset_dtypes_may_differ(device):
    rank, ranks, x = dist.get_rank(), dist.get_world_size(), own_rows(device)
    offsets = x.offsets().to(torch.int64 if rank else torch.int32)
    gathered = all_gather(JaggedTensor(x.values(), offsets, 10 + rank, check=False))
    assert (gathered.max_len, gathered.offsets().dtype) == (9 + ranks, offsets.dtype)
    assert gathered.lengths().tolist() == [*itertools.chain(*UNEVEN[:ranks])]


def check_the_result_is_new_and_can_be_edited(device):
    x = own_rows(device).detach().requires_grad_()
    before = x.detach().clone()
    all_gather(x).mul_(2).sum().backward()
    testing.assert_close(x, before)
    testing.assert_close(x.grad, torch.full_like(x, 2 * dist.get_world_size()))


def check_a_second_derivative(device):
    x, ranks = own_rows(device).detach().requires_grad_(), dist.get_world_size()
    (first,) = torch.autograd.grad(all_gather(x).pow(3).sum(), x, create_graph=True)
    testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * ranks * x)


def check_inference_checkpoints_and_compilation(device):
    def doubled(x):
        return all_gather(x.sin()) * 2

    x = own_rows(device).detach().requires_grad_()
    expected = doubled(x)
    with torch.inference_mode():
        testing.assert_close(doubled(x), expected)
    for found in (checkpoint(doubled, x, use_reentrant=False), torch.compile(doubled, backend="eager")(x)):
        testing.assert_close(torch.autograd.grad(found.sum(), x)[0], 2 * dist.get_world_size() * x.cos())
        testing.assert_close(found, expected)


def check_only_real_values_travel_in_three_collectives_and_one_back(device):
    x, ranks = own_rows(device), dist.get_world_size()
    x = JaggedTensor(x.values(), x.offsets(), 10**6)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
        all_gather(x).sum().backward()
    _, lengths, values, gradient = (call.args[0].nbytes for call in collective.call_args_list)
    assert lengths == 8 * sum(map(len, UNEVEN[:ranks]))
    assert (values, gradient) == (3 * 8 * sum(map(sum, UNEVEN[:ranks])), ranks * x.values().nbytes)


def assert_all_raise(message, right, wrong, device):
    """The last rank alone makes the wrong call, and the group works afterwards."""
    x = own_rows(device)
    with pytest.raises(ValueError, match=message):
        (wrong if dist.get_rank() == dist.get_world_size() - 1 else right)(x)
    gather_and_judge(UNEVEN, device)


def check_every_rank_reports_the_bad_arguments_of_one(device):
    def send(x, counts=None):
        return all_to_all(x, all_to_last(x) if counts is None else counts)

    def unchecked(x):
        return JaggedTensor(x.values(), x.offsets() * 2, 100, check=False)

    others = [0] * (dist.get_world_size() - 1)
    for message, wrong in [
        ("rows_per_rank must divide the . rows", lambda x: send(x, [*others, len(x) + 1])),
        ("rows_per_rank must divide", lambda x: send(x, [*others, len(x), 0])),
        ("rows_per_rank must divide", lambda x: send(x, [-1, *others[1:], len(x) + 1])),
        ("rows_per_rank must be integers", lambda x: send(x, [*others, float(len(x))])),
        (".*NoneType", lambda x: all_to_all(x, None)),
        ("x must be a JaggedTensor, not Tensor", lambda x: send(x.to_dense())),
        ("x must have one ragged axis", lambda x: send(x @ x.mT)),
        ("x is on meta, but the group serves", lambda x: send(x.to("meta"))),
        ("offsets must end at the number of values", lambda x: send(unchecked(x))),
    ]:
        assert_all_raise(f"^all_to_all: on rank {len(others)}, {message}", send, wrong, device)
