"""The steps that programs are made of. Each picks live tensors, and adds a line or a few."""

import contextlib
import itertools
import math

import torch

from jagged import JaggedTensor
from tests.programs.model import ALL, Rows, carriers, gradient, without
from tests.programs.prelude import bend, numbers, weigh
from tests.programs.program import Skipped
from tests.programs.variable import Trait

STEPS = []
MAX_RANK, MAX_SIZE = 5, 2000


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def require(condition):
    if not condition:
        raise Skipped


def can_grow(x):
    return x.is_jagged and x.rank < MAX_RANK and math.prod(x.shape) < MAX_SIZE


def has_features(x):
    return x.is_jagged and bool(x.features)


def spelled(p, axis, rank):
    return axis - rank if p.chance(0.3) else axis


def shifted(axes, place, count=1):
    return [axis + count * (axis >= place) for axis in axes]


def if_shared(x):
    """For an operator that gives a view or a copy as the strides allow."""

    def memory(tensor):
        return JaggedTensor._plain(tensor).untyped_storage()._cdata

    return lambda result: x if result is not None and memory(result) == memory(x.real) else None


# New tensors and operands


def new_numbers(p, shape):
    return f"numbers({', '.join(map(str, [p.random.randrange(100), *shape]))}{', strided=True' * p.chance(0.25)})"


def new_dense(p, shape):
    return p.leaf(new_numbers(p, shape), torch.clone)


def new_rows(p, lengths, features, axes=(0, 1), slack=None):
    slack = p.random.choice([0, 0, 0, 2]) if slack is None else slack
    values = new_numbers(p, [sum(lengths), *features])
    rest = f"{lengths}{f', {max(lengths, default=0) + slack}' * bool(slack)}"
    if p.chance(0.5):
        x = p.leaf(f"jagged.from_lengths({values}, {rest})", lambda real: Rows.of(real.values(), lengths))
    else:
        flat = p.leaf(values, lambda real: Rows.of(real, lengths).flat().copy())
        source = f"jagged.from_lengths({flat}, {rest})"
        x = p.let(source, lambda: flat.model.unflat((0, 1)), view_of=flat, traits=Trait.BORROWED)
    return x if axes == (0, 1) else p.let(f"{x}.movedim((0, 1), {axes})", view_of=x, axes=axes)


def has_rows_of(model, other):
    return other.is_jagged and other.axes == model.axes and all(
        other.model.lengths(which) == model.lengths(which) for which in range(1, len(model.axes))
    )  # fmt: skip


def operand_for(p, model, shape):
    """A live or a new tensor that broadcasts to `shape`, with the rows of `model` if it is jagged."""
    axes = model.axes if isinstance(model, Rows) else ()
    features = [axis for axis in range(len(shape)) if axis not in axes]

    def fits(x):
        if x.is_jagged:
            same = len(axes) > 1 and x.rank == len(shape) and has_rows_of(model, x)
            return same and all(x.shape[axis] in (1, shape[axis]) for axis in features)
        sizes = zip(x.shape[::-1], shape[::-1], strict=False)
        return x.is_dense and x.rank <= len(shape) and all(own in (1, size) for own, size in sizes)

    if p.chance(0.6):
        with contextlib.suppress(Skipped):
            return p.pick(fits)
    sizes = [1 if p.chance(0.3) else size for size in shape]
    if len(axes) == 2 and p.chance(0.5):
        return new_rows(p, model.lengths(), [sizes[axis] for axis in features], axes)
    for axis in axes[1:]:
        sizes[axis] += p.chance(0.3) and sizes[axis] != 1 and shape[axis] > 0
    return new_dense(p, sizes[p.random.choice([0, 0, p.random.randint(0, len(sizes))]) :])


def source_for(p, target, model, shape):
    """The operand of an edit. Torch leaves the result undefined if it overlaps the target."""
    other = operand_for(p, model, shape)
    return p.let(f"{other}.clone()") if other.memory is target.memory else other


# Views


@step(4)
def transpose(p):
    x = p.pick()
    if p.chance(0.5):
        order = p.random.sample(range(x.rank), x.rank)
        source = f"{x}.permute({[spelled(p, axis, x.rank) for axis in order]})"
    else:
        order, (first, second) = list(range(x.rank)), p.random.choices(range(x.rank), k=2)
        order[first], order[second] = second, first
        source = f"{x}.transpose({first}, {spelled(p, second, x.rank)})"
    p.let(source, view_of=x, axes=map(order.index, x.axes))


@step(1)
def unsqueeze(p):
    x = p.pick(can_grow)
    place = p.random.randint(0, x.rank)
    source = p.random.choice([f"{x}.unsqueeze({spelled(p, place, x.rank + 1)})", f"{x}[{':, ' * place}None]"])
    p.let(source, view_of=x, axes=shifted(x.axes, place))


def unit_features(x):
    return [axis for axis in x.features if x.shape[axis] == 1] if x.is_jagged else []


@step(1)
def squeeze(p):
    x = p.pick(unit_features)
    axis = p.random.choice(unit_features(x))
    p.let(f"{x}.squeeze({spelled(p, axis, x.rank)})", view_of=x, axes=without(x.axes, [axis]))


@step(1)
def expand(p):
    x = p.pick(can_grow)
    sizes = [p.random.choice([2, -1]) if axis in unit_features(x) else -1 for axis in range(x.rank)]
    leading = [2] * (2 not in sizes and p.chance(0.7))
    traits = Trait.EXPANDED if 2 in (*leading, *sizes) else Trait.NONE
    p.let(f"{x}.expand({leading + sizes})", view_of=x, traits=traits, axes=shifted(x.axes, 0, len(leading)))


def factors(p, size):
    first = p.random.choice([factor for factor in range(1, size + 1) if size % factor == 0])
    return [first, size // first]


@step(1)
def unflatten(p):
    x = p.pick(lambda x: can_grow(x) and has_features(x))
    axis = p.random.choice(x.features)
    source = f"{x}.unflatten({spelled(p, axis, x.rank)}, {factors(p, x.shape[axis])})"
    p.let(source, view_of=x, axes=shifted(x.axes, axis))


def neighbours(x):
    return [axis for axis in x.features if axis + 1 in x.features] if x.is_jagged else []


def _reshape(p, x, source, shape, axes):
    def reshaped(row):
        sizes = list(shape)
        for old, new in zip(x.axes, axes, strict=True):
            sizes[new] = row.size(old)
        return row.view(sizes) if shares(p.names.get(name)) else row.reshape(sizes)

    name, shares = f"x{len(p.lines)}", if_shared(x)
    p.let(source, lambda: x.model.map(reshaped, axes=axes), view_of=shares)


@step(1)
def flatten(p):
    x = p.pick(neighbours)
    axis = p.random.choice(neighbours(x))
    shape = [*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]]
    _reshape(p, x, f"{x}.flatten({axis}, {axis + 1})", shape, without(x.axes, [axis]))


@step(3)
def view(p):
    """Regroup the features between the batch and ragged axes. Beside one of size 1, none of size 1 comes or goes."""
    x = p.pick(can_grow)
    shape, places = [], {}
    is_doubtful = any(x.shape[axis] == 1 for axis in x.axes)
    for start, stop in itertools.pairwise([-1, *sorted(x.axes), x.rank]):
        group = x.shape[start + 1 : stop]
        regrouped = p.random.choice([[math.prod(group)], factors(p, math.prod(group))])
        is_clear = not is_doubtful or 1 not in group + regrouped
        shape += regrouped if group and is_clear else group
        places[stop] = len(shape)
        shape += x.shape[stop : stop + 1]
    require(len(shape) <= MAX_RANK)
    source = f"{x}.{p.random.choice(['view', 'reshape'])}({shape})"
    _reshape(p, x, source, shape, [places[axis] for axis in x.axes])


@step(2)
def piece(p):
    x = p.pick(has_features)
    axis = p.random.choice(x.features)
    how = p.random.choice(["chunk(2, ", "split(1, ", "split(2, ", "unbind("])
    source = f"{x}.{how}{spelled(p, axis, x.rank)})[{p.random.choice([0, -1])}]"
    p.let(source, view_of=x, traits=Trait.BORROWED, axes=without(x.axes, [axis] * (how == "unbind(")))


@step(1)
def split_rows(p):
    x = p.pick(lambda x: x.has_one_ragged_axis and x.model.rows)
    size, place = p.random.randint(1, 2), p.random.choice([0, -1])
    start = range(0, len(x.model.rows), size)[place]
    entries = [slice(start, start + size) if axis == x.axes[0] else ALL for axis in range(x.rank)]
    p.let(f"{x}.split({size}, {x.axes[0]})[{place}]", lambda: x.model.index(entries), view_of=x, traits=Trait.BORROWED)


@step(2)
def values(p):
    x = p.pick(lambda x: x.has_one_ragged_axis)
    features = [x.shape[axis] for axis in x.features]
    folds = [f"view({[-1, *features]})", f"reshape({[-1, *features]})", "flatten(0, 1)"] * (sorted(x.axes) == [0, 1])
    p.let(f"{x}.{p.random.choice(['values()', *folds])}", x.model.flat, view_of=x, traits=Trait.BORROWED)


@step(2)
def with_values(p):
    flat = p.pick(lambda x: x.is_flat)
    x = p.pick(lambda x: x.has_one_ragged_axis and x.model.lengths() == flat.model.lengths())
    axes = x.axes if x.rank == flat.rank + 1 else (0, 1)
    source = f"{x}.with_values({flat})"
    p.let(source, lambda: flat.model.unflat(axes), view_of=flat, traits=Trait.BORROWED)


@step(2)
def detach(p):
    x = p.pick(lambda x: True)
    p.let(f"{x}.detach()", x.model.detach, view_of=x)


# Indices


def _slice(p, size):
    bounds = [None, None, 1, -1, 2, -2, size]
    return slice(p.random.choice(bounds), p.random.choice(bounds), p.random.choice([None, None, None, 2]))


def _index(p, x, repeats):
    """An entry for each axis."""
    entries = [ALL] * x.rank
    for axis in p.random.sample(range(x.rank), p.random.choice([1, 1, 2])):
        size = x.shape[axis]
        if axis in x.axes[1:]:
            size = min(x.model.lengths(x.axes.index(axis)), default=0)
        if size and p.chance(0.3):
            entries[axis] = p.random.randrange(-size, size)
        elif axis == x.axes[0] and size and p.chance(0.3):
            entries[axis] = (p.random.choices if repeats else p.random.sample)(range(size), k=p.random.randint(1, size))
        else:
            entries[axis] = _slice(p, x.shape[axis])
            require(axis in x.axes or range(size)[entries[axis]])
    return entries


def _indexed(x, entries):
    def text(entry):
        if not isinstance(entry, slice):
            return str(entry)
        return ":".join("" if bound is None else str(bound) for bound in (entry.start, entry.stop, entry.step))

    return f"{x}[{', '.join(text(entry).removesuffix(':') for entry in entries)}]"


def _traits_of_rows(p, x, rows):
    """One row is a view through the values. So are consecutive ones, unless autograd could follow their edits."""
    if not isinstance(rows, slice):
        return Trait.BORROWED if isinstance(rows, int) else Trait.NONE
    size = x.shape[x.axes[0]]
    is_whole = all(range(count)[rows] == range(count) for count in (size, size or 1))
    is_linked = x.real.requires_grad and not (p.mode or x.memory.is_leaf)
    return Trait.NONE if is_whole or rows.step or is_linked else Trait.BORROWED


@step(8)
def index(p):
    x = p.pick()
    entries = _index(p, x, repeats=True)
    rows, *positions = (entries[axis] for axis in x.axes)
    is_copy = isinstance(rows, list) or (not isinstance(rows, int) and int in map(type, positions))
    traits = _traits_of_rows(p, x, rows)
    if len(positions) == 2 and not isinstance(rows, int) and any(entries[axis] is not ALL for axis in x.axes):
        traits = Trait.SNAPSHOT
    y = p.let(_indexed(x, entries), lambda: x.model.index(entries), view_of=None if is_copy else x, traits=traits)
    if is_copy and (len(positions) == 2 or not isinstance(rows, list)):
        y.traits |= Trait.SNAPSHOT


@step(3)
def shorten(p):
    """The commonest linked copy."""
    x = p.pick(lambda x: x.has_one_ragged_axis)
    entry = p.random.choice([slice(1, None), slice(-1), slice(2), slice(None, None, 2)])
    entries = [entry if axis == x.axes[1] else ALL for axis in range(x.rank)]
    p.let(_indexed(x, entries), lambda: x.model.index(entries), view_of=x)


@step(4)
def assign(p):
    x = p.pick(lambda x: x.is_jagged and x.is_editable)
    entries = _index(p, x, repeats=False)
    require(x.has_one_ragged_axis or all(entries[axis] is ALL for axis in x.axes))
    with torch.no_grad():
        part = x.model.detach().index(entries)
    shape = [
        len(range(size)[entry]) if isinstance(entry, slice) else len(entry)
        for size, entry in zip(x.shape, entries, strict=True)
        if not isinstance(entry, int)
    ]
    if isinstance(part, Rows):
        for axis in part.axes[1:]:
            shape[axis] = max(x.shape)
    else:
        shape = list(part.shape)
    value = 0.5 if p.chance(0.3) else source_for(p, x, part, shape)
    operator, method = p.random.choice([("=", "copy_"), ("=", "copy_"), ("+=", "add_"), ("*=", "mul_")])

    def model():
        x.model.map(lambda row: row.mul_(1))  # an edit of no rows is an edit too
        target, edit = x.model.index(entries), getattr(torch.Tensor, method)
        other = torch.tensor(value) if isinstance(value, float) else value.model
        return target.map(edit, other) if isinstance(target, Rows) else edit(target, other)

    through = Trait.NONE if operator == "=" else _traits_of_rows(p, x, entries[x.axes[0]])
    p.edit(x, f"{_indexed(x, entries)} {operator} {value}", model, through)


# Edits


@step(3)
def edit_alone(p):
    x = p.pick(lambda x: x.is_editable)
    calls = ["add_(1)", "mul_(2)", "neg_()", "fill_(0.25)", "zero_()", "sin_()", "tanh_()"]
    calls += [f"cumsum_({axis})" for axis in range(x.rank) if x.has_one_ragged_axis and axis != x.axes[0]]
    p.edit(x, f"{x}.{p.random.choice(calls)}")


@step(4)
def edit_with_operand(p):
    x = p.pick(lambda x: x.is_editable and not x.is_flat)
    other = source_for(p, x, x.model, x.shape)
    calls = ["{}.add_({})", "{}.sub_({}, alpha=2)", "{}.mul_({})", "{}.copy_({})"]
    p.edit(x, p.random.choice(calls).format(x, other))


# Results


@step(5)
def pointwise(p):
    x = p.pick(lambda x: True)
    calls = ["{} + 1", "{} * 2", "-{}", "{}.sin()", "{}.tanh()", "{}.clone()", "Doubled.apply({})"]
    p.let(p.random.choice(calls).format(x))


@step(1)
def contiguous(p):
    x = p.pick()
    p.let(f"{x}.contiguous()")


@step(3)
def arithmetic(p):
    x = p.pick()
    operands = p.random.sample([x, operand_for(p, x.model, x.shape)], 2)
    p.let(p.random.choice(["{} + {}", "{} - {}", "{} * {}", "torch.add({}, {}, alpha=2)"]).format(*operands))


@step(1)
def outer(p):
    """Make two ragged axes."""
    x = p.pick(lambda x: x.has_one_ragged_axis and can_grow(x))
    ragged = x.axes[1]
    left, right = f"{x}.unsqueeze({ragged + 1})", f"{x}.unsqueeze({ragged})"
    if p.chance(0.5):
        lengths = [p.random.randint(0, 3) for _ in x.model.rows]
        right = f"{new_rows(p, lengths, [x.shape[axis] for axis in x.features], x.axes)}.unsqueeze({ragged})"
    p.let(f"{left} {p.random.choice('-*')} {right}", axes=(*shifted(x.axes[:1], ragged), ragged, ragged + 1))


@step(3)
def cat(p):
    x = p.pick(can_grow)
    axis = p.random.choice(range(x.rank) if x.has_one_ragged_axis else x.features or [None])
    require(axis is not None)
    kept = [other for other in x.features if other != axis]

    def fits(y):
        if not (y.is_jagged and y.axes == x.axes and y.rank == x.rank and can_grow(y)):
            return False
        rows_fit = len(y.model.rows) == len(x.model.rows) if axis in x.axes else has_rows_of(x.model, y)
        return (axis == x.axes[0] or rows_fit) and all(y.shape[other] == x.shape[other] for other in kept)

    parts = [x, *(p.pick(fits) for _ in range(p.random.randint(0, 2)))]
    if axis == x.axes[1] and p.chance(0.3):
        parts.append(new_dense(p, [2 if other == axis else size for other, size in enumerate(x.shape)]))
    p.random.shuffle(parts)
    source = f"torch.cat([{', '.join(map(str, parts))}], {spelled(p, axis, x.rank)})"
    if axis != x.axes[0]:
        p.let(source, cut=False)
    else:
        rows = [row for part in parts for row in part.model.rows]
        p.let(source, lambda: x.model.with_parts([*rows, sum(part.model.parts[-1] for part in parts)]))


@step(1)
def stack(p):
    x = p.pick(can_grow)
    y = p.pick(lambda y: y.shape == x.shape and has_rows_of(x.model, y))
    place = p.random.randint(0, x.rank)
    p.let(f"torch.stack([{x}, {y}], {place})", axes=shifted(x.axes, place))


@step(3)
def reduce(p):
    x = p.pick()
    batch, *ragged = x.axes
    name, keepdim = p.random.choice(["sum", "sum", "mean", "amax", "logsumexp"]), p.chance(0.6)
    dims = p.random.sample([*ragged, *x.features], min(p.random.choice([1, 1, 2]), x.rank - 1))
    if x.has_one_ragged_axis and sum(x.model.lengths()) and p.chance(0.15):
        dims = list({*dims, *x.axes})
    lacks_values = name != "sum" and any(0 in (x.model.lengths(x.axes.index(a)) or [0]) for a in ragged if a in dims)

    def reduced(row):
        return getattr(row, name if all(row.size(dim) for dim in dims) else "sum")(dims, keepdim)

    def model():
        if batch in dims:
            return reduced(torch.cat(x.model.parts, ragged[0]))
        left = [axis for axis in x.axes if axis not in dims]
        return x.model.map(reduced, axes=left if keepdim else without(left, dims))

    p.let(f"{x}.{name}({dims}, {keepdim}){'.nan_to_num(0, 0, 0)' * lacks_values}", model)


@step(3)
def along_an_axis(p):
    x = p.pick()
    axis = spelled(p, p.random.choice([*x.axes[1:], *x.features]), x.rank)
    p.let(f"{x}.{p.random.choice(['softmax', 'log_softmax', 'cumsum', 'cumsum', 'flip', 'logcumsumexp'])}({axis})")


# Gradients and readings


def has_gradient(x):
    """Torch's own views lose their hooks and their place in the graph at an edit, each in its own way."""
    is_watchable = not x.traits & Trait.UNRECORDED and not (x.is_view and x.has_seen_edits)
    return is_watchable and x.real.requires_grad and all(carrier.requires_grad for carrier in carriers(x.model))


def has_defined_gradient(p, x):
    """How much of a second derivative passes an intermediate depends on what each formula happens to save."""
    return has_gradient(x) and not (p.has_second_order and (x.is_view or not x.memory.is_leaf))


@step(2)
def hook(p):
    require(not p.has_second_order)
    x, p.has_hooks = p.pick(has_gradient), True
    p.do(f"{x}.register_hook(bend)", lambda: [carrier.register_hook(bend) for carrier in carriers(x.model)])
    x.memory.has_hooked_view |= x.is_view


@step(2)
def retain_grad(p):
    x = p.pick(has_gradient)
    p.do(f"{x}.retain_grad()", lambda: [carrier.retain_grad() for carrier in carriers(x.model)])
    x.retains_grad = True


def loss_of(p, x):
    seed = p.random.randrange(100)

    def model():
        if x.is_dense:
            return weigh(x.model, seed)
        if x.is_flat:
            return weigh(torch.cat(x.model.parts, 1)[0], seed)
        return sum(part.sum() for part in x.model.map(torch.mul, numbers(seed, *x.shape)).parts)

    loss = p.let(f"weigh({x}, {seed})", model)
    p.pool.remove(loss)
    return loss


def losses(p, share):
    """A loss for about this share of the live tensors that have history."""
    salt, terms = p.random.random(), []
    for x in [x for x in p.pool if x.real.requires_grad or x.model.requires_grad]:
        p.random.seed(f"{salt} {x.key}")
        if p.chance(share):
            with contextlib.suppress(Skipped):
                terms.append(loss_of(p, x))
    p.random.seed(salt)
    return terms


def total(p, terms):
    require(terms)
    zero = "torch.zeros((), requires_grad=True)"  # so that a history which was lost shows as a wrong gradient
    loss = p.let(" + ".join([*map(str, terms), zero]))
    p.pool.remove(loss)
    return loss


@step(2)
def query_gradient(p):
    require(not p.mode)
    x = p.pick(lambda x: has_defined_gradient(p, x))
    again = p.chance(0.4) and not p.has_hooks
    p.has_second_order |= again
    loss = total(p, losses(p, 0.5))
    options = {"retain_graph": True, "create_graph": again, "allow_unused": True}
    source = f"torch.autograd.grad({loss}, {x}, retain_graph=True, create_graph={again}, materialize_grads=True)[0]"
    p.let(f"{source}.clone()", lambda: gradient(x.model, torch.autograd.grad(loss.model, carriers(x.model), **options)))


@step(1)
def read(p):
    x = p.pick(lambda x: True)
    p.check(x.name, x.model)


def read_all(p):
    for x in p.pool:
        with contextlib.suppress(Skipped):
            p.check(x.name, x.model)


def _backward(p, terms):
    loss, watched = total(p, terms), [x for x in p.variables.values() if x.retains_grad and has_defined_gradient(p, x)]
    try:
        p.do(f"{loss}.backward(retain_graph=True)", lambda: loss.model.backward(retain_graph=True))
    except Skipped:
        for x in watched:  # which may hold a part of that pass
            p.do(f"{x}.grad = None", lambda x=x: [setattr(carrier, "grad", None) for carrier in carriers(x.model)])
        raise
    for x in watched:
        p.check_gradient(x)


def backward(p):
    """If the whole loss is refused, try its terms, or one refusal would hide a wrong gradient beside it."""
    require(not p.mode)
    terms = losses(p, 0.8)
    try:
        _backward(p, terms)
    except Skipped:
        for term in terms:
            with contextlib.suppress(Skipped):
                _backward(p, [term])
        raise


def touch_all(p):
    """Add another amount through each tensor, so that the next reading shows which share memory."""
    p.mode = p.mode or "no_grad"
    for x in list(p.pool):
        x.memory.has_hooked_view = False  # no gradient is left to take
        if x.is_editable and x in p.pool:
            with contextlib.suppress(Skipped):
                p.edit(x, f"{x}.add_({x.name[1:]})")
