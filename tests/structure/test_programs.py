"""Random programs on rows of rows, audio and images give what they give on nested lists of dense rows.

A step changes a tensor and its lists alike, or returns None if it does not apply. No step may be refused.
"""

import collections
import copy
import io
import itertools
import pickle
import random

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, testing
from tests.oracle import DEVICE, as_lists, at_level, depth_of, gradients, innermost, randn

STRUCTURES = st.sampled_from([((2,), 0), ((), 0), ((2,), 1), ((2,), (1, 2)), ((), (0, 1))]).flatmap(
    lambda form: testing.jagged_tensors(
        st.lists(st.sampled_from([2, 0, 1, 3]), min_size=2, max_size=4) | st.sampled_from([[], [2]]),
        form[0],
        torch.float64,
        device=DEVICE,
        strided=False,
        slack=st.integers(0, 1),
        depth=st.sampled_from([2, 3, 2, 1]),
        ragged_dims=form[1],
    )
)
SLICES = [slice(1, None), slice(-1), slice(-2, None), slice(None, None, 2), slice(2)]
STEPS = []


def step(function):
    STEPS.append(function)
    return function


def at(dim, entry):
    return (*[slice(None)] * dim, entry)


def inner_ragged(x):
    return sorted(x._layout.ragged_dims)[depth_of(x) - 1 :]


def on_each_row(x, rows, function):
    """`function` counts axes from the right, so it serves the batch and a dense innermost row."""
    return function(x), at_level(depth_of(x), function, rows)


@step
def pointwise(rng, x, rows):
    return on_each_row(x, rows, rng.choice([torch.sin, lambda t: t * t.cos(), lambda t: torch.where(t > 0, t, t * 2)]))


@step
def along_an_inner_axis(rng, x, rows):
    d, where = rng.randrange(depth_of(x), x.dim()) - x.dim(), rng.choice(SLICES)
    functions = [
        lambda t: t.softmax(d),
        lambda t: t.cumsum(d).tanh(),
        lambda t: t.flip(d),
        lambda t: t - t.sum(d, True).tanh(),
        lambda t: t[at(t.dim() + d, where)],
        lambda t: torch.cat([t, t.sum(d, True).tanh()], d),
        lambda t: F.pad(t, [0, 0] * (-d - 1) + [1, 0], value=0.5),
        lambda t: t.transpose(d, -1),
    ]
    return on_each_row(x, rows, rng.choice(functions))


@step
def with_a_dense_operand(rng, x, rows):
    if x.numel() > 5000:
        return None
    dense = randn(*[int(size) if rng.random() < 0.5 else 1 for size in x.shape])

    def met(item, part):
        if isinstance(item, list):
            return [met(own, part[index]) for index, own in enumerate(item)]
        return item * part[tuple(map(slice, item.shape))]

    return x * dense, met(rows, dense.expand(*map(int, x.shape)))


@step
def reduce_the_innermost_rows(rng, x, rows):
    depth, dims = depth_of(x), [dim - x.dim() for dim in inner_ragged(x)]
    if depth == 1:
        return None
    result, sums = on_each_row(x, rows, lambda t: t.sum(dims).tanh())
    empty = x.values().new_empty(0, *x.values().shape[1:]).detach()
    return result, at_level(depth - 1, lambda own: torch.stack(own) if own else empty, sums)


@step
def with_a_total_for_each_level(rng, x, rows):
    level = rng.randint(1, depth_of(x))

    def centred(item):
        total = sum((row.sum() for row in innermost(item)), torch.zeros((), dtype=torch.float64, device=DEVICE))
        return at_level(depth_of(x) - level, lambda row: row - total.tanh(), item)

    return x - x.sum(list(range(level, x.dim())), keepdim=True).tanh(), at_level(level, centred, rows)


@step
def scores(rng, x, rows):
    if inner_ragged(x) != [x.dim() - 2] or x.values().size(0) > 60:
        return None
    return on_each_row(x, rows, rng.choice([lambda t: (t @ t.mT).tanh(), lambda t: (t @ t.mT).softmax(-1) @ t]))


@step
def move_rows(rng, x, rows):
    level, where = rng.randrange(depth_of(x)), rng.choice(SLICES)
    moves = [
        (lambda: x[at(level, where)], lambda own: own[where]),
        (lambda: x.flip(level), lambda own: own[::-1]),
        (lambda: x.roll(1, level), lambda own: own[-1:] + own[:-1]),
        (lambda: torch.cat([x[at(level, where)], x], level), lambda own: own[where] + own),
        (lambda: x.repeat_interleave(2, level), lambda own: [item for item in own for _ in "ab"]),
    ]
    on_tensor, on_lists = rng.choice(moves[: 5 if x.values().size(0) < 200 else 3])
    return on_tensor(), at_level(level, on_lists, rows)


@step
def take_one(rng, x, rows):
    level, index = rng.randrange(depth_of(x)), rng.choice([0, -1])
    if depth_of(x) == 1 or not all(innermost(at_level(level, len, rows))):
        return None
    return x[at(level, index)], at_level(level, lambda own: own[index], rows)


@step
def pick_rows(rng, x, rows):
    index = rng.choices(range(len(rows)), k=3) if rows else []
    return x[index], [rows[row] for row in index]


@step
def assign(rng, x, rows):
    level, where, result = rng.randrange(depth_of(x)), rng.choice(SLICES), x.clone()
    if level and rng.random() < 0.5:  # a slice of the batch is a view that refuses edits with gradients
        result[at(level, where)] *= 2
    else:
        result[at(level, where)] = x[at(level, where)] * 2

    def doubled(own):
        chosen, below = range(len(own))[where], depth_of(x) - level - 1
        return [at_level(below, lambda row: row * 2, item) if k in chosen else item for k, item in enumerate(own)]

    return result, at_level(level, doubled, rows)


@step
def nest(rng, x, rows):
    cuts = [0, *sorted(rng.choices(range(len(rows) + 1), k=2)), len(rows)]
    if depth_of(x) > 3:
        return None
    offsets = torch.tensor(cuts, device=DEVICE)
    result = JaggedTensor(x, offsets) if rng.random() < 0.5 else jagged.from_lengths(x, offsets.diff())
    return result, [rows[start:stop] for start, stop in itertools.pairwise(cuts)]


@step
def merge_two_levels(rng, x, rows):
    level = rng.randrange(depth_of(x))
    if level == depth_of(x) - 1:
        return None
    return x.flatten(level, level + 1), at_level(level, lambda own: [*itertools.chain(*own)], rows)


@step
def pad_and_unpad(rng, x, rows):
    side = rng.choice(["left", "right"])
    if x.numel() > 50_000:
        return None
    return jagged.from_dense(x.to_dense(9, padding_side=side), like=x, padding_side=side), rows


@step
def build_again(rng, x, rows):
    options = {"depth": depth_of(x), "ragged_dims": [dim - depth_of(x) for dim in inner_ragged(x)]}
    if not any(row.numel() for row in innermost(rows)):
        return None
    return rng.choice([jagged.from_rows, jagged.collate])(rng.choice([as_lists(x), x.unbind()]), **options), rows


@step
def save(rng, x, rows):
    torch.save(x.detach(), file := io.BytesIO())
    file.seek(0)
    for loaded in torch.load(file), pickle.loads(pickle.dumps(x.detach())), copy.deepcopy(x.detach()):
        testing.assert_close(loaded, rows)
    return x, rows


def run(start, seed, tally):
    """Hypothesis repeats seeds often, so the shape also has a say in the program."""
    rng, values = random.Random(f"{seed} {start.values().shape}"), start.values().clone().requires_grad_()
    torch.manual_seed(seed)
    x, rows, done = start.requires_grad_(), as_lists(start, values), []
    try:
        for change in rng.sample(STEPS * 2, k=12):
            done.append(f"{change.__name__} of {list(x.shape)}")
            if (changed := change(rng, x, rows)) is not None:
                (x, rows), tally[change] = changed, tally[change] + 1
                torch.testing.assert_close(as_lists(x), rows)
        assert x.tolist() == at_level(depth_of(x), torch.Tensor.tolist, as_lists(x))
        weights = [randn(*row.shape) for row in innermost(rows)]
        (found,) = gradients(innermost(as_lists(x)), weights, [start])
        torch.testing.assert_close(found.values(), gradients(innermost(rows), weights, [values])[0])
    except Exception as error:
        raise AssertionError(f"after {done}") from error


def test_programs():
    tally = collections.Counter()

    @settings(max_examples=settings().max_examples * 3)
    @given(STRUCTURES, st.integers(0, 2**16))
    def check(x, seed):
        run(x, seed, tally)

    with jagged.backend(None if DEVICE == "cuda" else "torch"):
        check()
    assert [change.__name__ for change in STEPS if tally[change] < 3] == []
