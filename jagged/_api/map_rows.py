"""`map_rows`: run a user's function on groups of rows, and find out from its results how to join them."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from jagged._base import dynamo_private, torch_private
from jagged._base.checks import positive_dim
from jagged._rules.fallback.row_groups import RowGroups
from jagged._rules.shape.inner_rows import remembered
from jagged._structure import offsets_cache
from jagged._tensor.tensor import JaggedTensor

Batch = Sequence[torch.Tensor]  # a dense tensor for each operand that has rows
Dims = Sequence[int]

# A batch of shorter rows is also tried at this length, since a stride may give all of them results of one size.
# It is small because a longer row may run past a table of positions, which on a GPU is a device-side assert.
_SHORT = 8
# A function with a generator of its own may seem to mix rows by chance, but hardly so many times running.
_CONFIRMATIONS = 12


@dynamo_private.disable
def map_rows(
    fn: Callable[..., Any],
    /,
    *args: Any,
    per_row: Sequence[torch.Tensor] = (),
    out_ragged_dims: Dims | Sequence[Dims] | None = None,
    **kwargs: Any,
) -> Any:
    """What `fn(*args, **kwargs)` gives on each row alone, as a dense batch of one. Gradients flow; nothing is padded.

    Rows of equal shape go to `fn` together, as dense tensors with the axes of the JaggedTensors, so it must treat the
    entries of a batch independently and keep the batch axis. A dense argument goes whole to every call, unless it is
    listed in `per_row`; then its axis 0 is the batch. Arguments and results may be nested in tuples, lists and dicts.

    An axis of a result is ragged if its size follows the lengths. A few more calls of `fn` find that out, on rows of
    other lengths, unless `out_ragged_dims` names those axes: for all results, or in a list with an entry for each.

    >>> x = jagged.from_rows([[1.0, 2.0, 3.0, 4.0], [5.0, 7.0]])
    >>> map_rows(lambda rows: torch.fft.rfft(rows).real, x).tolist()
    [[10.0, -2.0, -2.0], [12.0, -2.0]]
    >>> scale = torch.tensor([1.0, 10.0])
    >>> map_rows(lambda rows, s: rows.sum(1) / rows.size(1) * s, x, scale, per_row=[scale])
    tensor([ 2.5000, 60.0000])
    """
    function = _BoundFunction(fn, args, kwargs, per_row)
    groups = RowGroups("map_rows", [x for x in function.operands if isinstance(x, JaggedTensor)])
    with _copies_counting_edits():
        batches: list[Batch] = list(zip(*map(groups.split, function.operands), strict=True))
    results = [_run_group(function, batch, groups.first_row(group)) for group, batch in enumerate(batches)]
    if batches:
        _require_one_form(results, groups)
        longest = max(range(len(batches)), key=lambda group: min(function.lengths(batches[group])))
        sample, result = batches[longest], results[longest]
    else:
        sample, result = _made_up_row(function)

    batch_dims = _find_batch_dims(function, sample, result)
    filled = [batch for batch in batches if function.rows(batch) > 1 and any(function.lengths(batch))]
    if filled:
        _require_independent_rows(function, max(filled, key=function.rows), batch_dims)
    if out_ragged_dims is None:
        ragged_dims = _find_ragged_dims(function, sample, [result, *results], batch_dims)
    else:
        ragged_dims = _declared_ragged_dims(out_ragged_dims, [result, *results], batch_dims)

    results = results or [_result_of_no_rows(function, sample, result, batch_dims)]
    columns = zip(*(each.tensors for each in results), strict=True)
    joined = [groups.join(*column) for column in zip(columns, batch_dims, ragged_dims, strict=True)]
    return result.with_tensors([remembered(function.operands[0], *own) for own in zip(joined, batch_dims, strict=True)])


class _Result(NamedTuple):
    """What one call returned, as a flattened pytree."""

    leaves: list[Any]
    structure: Any

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def form(self) -> Any:
        """All but the tensors' sizes and values, which must be the same in every call."""
        return self.structure, [_form_of(leaf) for leaf in self.leaves]

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return torch_private.tree_unflatten(leaves, self.structure)


def _form_of(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return f"a {leaf.dim()}-D tensor of {leaf.dtype}"
    if leaf is None or isinstance(leaf, (int, float, str)):
        return leaf
    raise ValueError(f"map_rows: fn returned a {type(leaf).__name__}, which cannot be joined; return its tensors")


class _BoundFunction:
    """`fn` with its arguments, to be called with dense tensors in place of the operands that have rows."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any, per_row: Sequence[torch.Tensor]) -> None:
        self._fn, (self._leaves, self._structure) = fn, torch_private.tree_flatten((args, kwargs))
        tensors = {id(leaf): leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)}
        jagged = [x for x in tensors.values() if isinstance(x, JaggedTensor)]
        if not jagged:
            raise ValueError("map_rows: no argument is a JaggedTensor, or a tuple, list or dict that holds one")
        if isinstance(per_row, torch.Tensor) or any(id(x) not in tensors for x in per_row):
            raise ValueError(
                "map_rows: per_row must list tensors that are also arguments, as in (fn, x, c, per_row=[c])"
            )
        dense = list({id(x): x for x in per_row if not isinstance(x, JaggedTensor)}.values())
        for x in dense:
            if x.shape[:1] != (jagged[0]._layout.rows,):
                raise ValueError(
                    f"map_rows: a tensor in per_row needs an entry for each of the {jagged[0]._layout.rows} rows "
                    f"along axis 0, but its shape is {list(x.shape)}"
                )
        self.operands: list[torch.Tensor] = [*jagged, *dense]
        # For each operand, its batch axis and then its ragged ones.
        self.axes: list[Dims] = [*(x._layout.axes for x in jagged), *[(0,)] * len(dense)]

    def __call__(self, batch: Batch) -> _Result:
        given = {id(operand): part for operand, part in zip(self.operands, batch, strict=True)}
        leaves = [given.get(id(leaf), leaf) for leaf in self._leaves]
        watched = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_inference()]
        versions = list(map(torch_private.version_of, watched))
        args, kwargs = torch_private.tree_unflatten(leaves, self._structure)
        result = _Result(*torch_private.tree_flatten(self._fn(*args, **kwargs)))
        if versions != list(map(torch_private.version_of, watched)):
            raise ValueError(
                "map_rows: fn edited an argument in place, but it runs several times and on copies of the rows; "
                "have it edit a clone() and return that"
            )
        if any(isinstance(tensor, JaggedTensor) for tensor in result.tensors):
            raise ValueError("map_rows: fn returned a JaggedTensor; pass each one that it uses as an argument")
        return result

    def trial(self, batch: Batch) -> _Result:
        with _as_trial(batch[0].device):
            return self(batch)

    def attempt(self, batch: Batch) -> _Result | None:
        """A trial on made-up rows, which `fn` is free to refuse."""
        try:
            return self.trial(batch)
        except Exception:
            return None

    def rows(self, batch: Batch) -> int:
        return batch[0].size(self.axes[0][0])

    def lengths(self, batch: Batch) -> list[int]:
        return [part.size(dim) for part, axes in zip(batch, self.axes, strict=True) for dim in axes[1:]]

    def picked(self, batch: Batch, rows: Sequence[int]) -> Batch:
        index = torch.tensor(rows, dtype=torch.int64, device="cpu")
        pairs = zip(batch, self.axes, strict=True)
        return [part.index_select(axes[0], index.to(part.device)) for part, axes in pairs]

    def resized(self, batch: Batch, resize: Callable[[int], int]) -> Batch:
        """The first row, cut or repeated to other lengths."""
        return [_resized(part, axes, resize) for part, axes in zip(batch, self.axes, strict=True)]


def _resized(part: torch.Tensor, axes: Dims, resize: Callable[[int], int]) -> torch.Tensor:
    shape = [1 if dim == axes[0] else resize(size) if dim in axes else size for dim, size in enumerate(part.shape)]
    is_index = not (part.is_floating_point() or part.is_complex() or part.dtype is torch.bool)
    if is_index or not part.numel():  # 0 is a valid index into a row of any length
        return torch.full(shape, int(not is_index), dtype=part.dtype, device=part.device)
    for dim in axes:
        part = part.index_select(dim, torch.arange(shape[dim], device=part.device) % part.size(dim))
    return part


@contextlib.contextmanager
def _as_trial(device: torch.device) -> Iterator[None]:
    """Leave torch's random generators as they were, so that trials draw the same numbers and use none up."""
    is_cpu = device.type == "cpu"
    forked = torch.random.fork_rng([]) if is_cpu else torch.random.fork_rng([device], device_type=device.type)
    with forked, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _copies_counting_edits() -> Iterator[None]:
    """Leaving inference mode turns gradients on, which is undone here."""
    is_recording = torch.is_grad_enabled()
    with offsets_cache.counting_edits(), torch.set_grad_enabled(is_recording):
        yield


def _run_group(function: _BoundFunction, batch: Batch, row: int) -> _Result:
    try:
        return function(batch)
    except Exception as error:
        if hasattr(error, "add_note"):  # Python 3.11
            shapes = " and ".join(str(list(part.shape)) for part in batch)
            error.add_note(f"map_rows called fn on row {row} and the rows of its shape, as {shapes}")
        raise


def _require_one_form(results: Sequence[_Result], groups: RowGroups) -> None:
    first = results[0].form()
    for group, result in enumerate(results):
        if (form := result.form()) != first:
            raise ValueError(
                f"map_rows: fn returned {first[1]} for row {groups.first_row(0)} but {form[1]} for row "
                f"{groups.first_row(group)}; only the sizes and values of tensors may differ, and each needs a batch "
                "axis. For other results, loop over x.unbind()"
            )


def _made_up_row(function: _BoundFunction) -> tuple[Batch, _Result]:
    """For a batch with no rows: one that `fn` accepts, and its result."""
    empty = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in function.operands]
    for resize in (lambda bound: max(bound, 1), lambda _: _SHORT, lambda _: _SHORT**3):
        sample = function.resized(empty, resize)
        if (result := function.attempt(sample)) is not None:
            return sample, result
    return sample, function.trial(sample)  # with the error of `fn`


def _result_of_no_rows(function: _BoundFunction, sample: Batch, result: _Result, batch_dims: Dims) -> _Result:
    """From `fn` if it takes an empty batch, so that its weights get gradients of 0."""
    empty = function.attempt(function.picked(sample, []))
    if empty is not None and empty.form() == result.form():
        return empty
    tensors = [tensor.detach().narrow(dim, 0, 0) for tensor, dim in zip(result.tensors, batch_dims, strict=True)]
    return _Result(tensors, None)


def _find_batch_dims(function: _BoundFunction, sample: Batch, result: _Result) -> list[int]:
    """The axis of each result that changes with the number of rows alone. A size that equals it proves nothing."""
    rows = function.rows(sample)
    other_rows = 1 if rows > 1 else 2
    other = function.trial(function.picked(sample, [0] * other_rows))
    if other.form() == result.form():
        shapes = [(ours.shape, theirs.shape) for ours, theirs in zip(result.tensors, other.tensors, strict=True)]
        changes = [
            {d: sizes for d, sizes in enumerate(zip(*pair, strict=True)) if sizes[0] != sizes[1]} for pair in shapes
        ]
        if all(list(change.values()) == [(rows, other_rows)] for change in changes):
            return [next(iter(change)) for change in changes]
    ours, theirs = ([list(tensor.shape) for tensor in each.tensors] for each in (result, other))
    raise ValueError(
        f"map_rows: each result of fn needs one batch axis, but their shapes are {ours} for a batch of {rows} and "
        f"{theirs} for a batch of {other_rows}. Keep that axis, as sum(1) does where sum() drops it; list a dense "
        "argument in per_row if it has an entry for each row; or loop over x.unbind()"
    )


def _require_independent_rows(function: _BoundFunction, batch: Batch, batch_dims: Dims) -> None:
    """A row's result must change neither with its neighbour nor with the size of the batch."""

    def entry(call: Callable[[Batch], _Result], rows: Sequence[int], place: int = 0) -> Batch:
        tensors = call(function.picked(batch, rows)).tensors
        return [tensor.detach().select(dim, place) for tensor, dim in zip(tensors, batch_dims, strict=True)]

    def follows_neighbour(row: int, neighbour: int) -> bool:
        twice = entry(function.trial, [row, row])
        differs = not _agree(twice, entry(function.trial, [row, neighbour]))
        return differs and _agree(twice, entry(function.trial, [row, row]))

    def follows_size() -> bool:
        """Another size means other kernels, with other roundings, and other random draws."""
        alone = entry(function, [0])
        return not _agree(alone, entry(function, [0, 0], 1), 0.1) and _agree(alone, entry(function, [0]))

    last = function.rows(batch) - 1  # both rows get a turn, since only one holds their maximum
    with _as_trial(batch[0].device):
        for check in (lambda: follows_neighbour(0, last), lambda: follows_neighbour(last, 0), follows_size):
            if all(check() for _ in range(_CONFIRMATIONS)):
                raise ValueError(
                    "map_rows: fn mixes the entries of its batch, as mean(0), max(), len() or batch_norm in training "
                    "do, so a row's result would depend on which others have its length. Take that step outside "
                    "map_rows, or name the axes that it should cover, as in amax(1)"
                )


def _agree(ours: Batch, theirs: Batch, tolerance: float = 0) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(a.shape == b.shape and (a.is_meta or _is_close(a, b, tolerance)) for a, b in pairs)


def _is_close(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> bool:
    """Relative to the largest entry, and at least up to the roundings by which atomic additions make runs differ."""
    if not (a.numel() and (a.is_floating_point() or a.is_complex())):
        return torch.equal(a, b)
    scale = float(a.abs().nan_to_num(0, 0).max())
    return torch.allclose(a, b, rtol=0, atol=max(tolerance, 4 * torch.finfo(a.dtype).eps) * scale, equal_nan=True)


def _varying_dims(results: Sequence[_Result], batch_dims: Dims) -> list[list[int]]:
    """For each tensor, the axes other than the batch axis whose size differs among these calls."""
    shapes = zip(*([tensor.shape for tensor in result.tensors] for result in results), strict=True)
    return [
        [dim for dim, sizes in enumerate(zip(*column, strict=True)) if dim != batch_dim and len(set(sizes)) > 1]
        for column, batch_dim in zip(shapes, batch_dims, strict=True)
    ]


def _find_ragged_dims(
    function: _BoundFunction, sample: Batch, results: Sequence[_Result], batch_dims: Dims
) -> list[list[int]]:
    """Try other lengths whatever the batch has, or the result's type would depend on whether its rows are equal."""
    lengths, form = function.lengths(sample), results[0].form()

    def first_accepted(*resizes: Callable[[int], int]) -> list[_Result]:
        for resize in resizes:
            if (resized := list(map(resize, lengths))) != lengths and min(resized) > 0:
                result = function.attempt(function.resized(sample, resize))
                if result is not None and result.form() == form:
                    return [result]
        return []

    # Of these, some keep lengths equal, some keep their ratios, and the last keep their differences.
    trials = first_accepted(lambda _: 1, lambda length: length // 2)
    if min(lengths) < _SHORT:
        trials += first_accepted(lambda length: max(length, _SHORT), lambda length: 2 * length)
    trials = trials or first_accepted(lambda length: 2 * length, lambda length: length + 1, lambda length: length - 1)
    if not trials:
        raise ValueError(
            "map_rows: fn failed, or returned something else than tensors of other sizes, on rows of other lengths, "
            "so the ragged axes of its result are unknown; name them, as in out_ragged_dims=(1,), or () for none"
        )
    return _varying_dims([*results, *trials], batch_dims)


def _declared_ragged_dims(given: Any, results: Sequence[_Result], batch_dims: Dims) -> list[list[int]]:
    tensors = results[0].tensors
    given = given if isinstance(given, Sequence) else [given]
    listed = given if any(isinstance(entry, Sequence) for entry in given) else [given] * len(tensors)
    if len(listed) != len(tensors) or not all(isinstance(entry, Sequence) for entry in listed):
        raise ValueError(
            f"map_rows: out_ragged_dims must be a tuple of axes, or one for each of {len(tensors)} results, not {given}"
        )
    declared = [
        sorted({positive_dim(d, x.dim(), "map_rows") for d in dims}) for x, dims in zip(tensors, listed, strict=True)
    ]
    for dims, batch_dim, varying in zip(declared, batch_dims, _varying_dims(results, batch_dims), strict=True):
        if batch_dim in dims or not set(varying) <= set(dims):
            raise ValueError(
                f"map_rows: out_ragged_dims names {dims} for a result whose batch axis is {batch_dim} and whose rows "
                f"differ along {varying}; it must name the latter, and not the former"
            )
    return declared
