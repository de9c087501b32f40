"""Join a DataLoader's samples into a batch, with a JaggedTensor for each field of sequences."""

import array
import contextlib
import io
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

from jagged._api.constructors import from_lengths
from jagged._api.row_lists import TOO_DEEP, as_sequence, is_number, join_rows
from jagged._base import torch_private
from jagged._base.checks import MAX_DEPTH, is_missing, is_numpy
from jagged._tensor.tensor import JaggedTensor

Path = tuple[str, ...]  # the keys and positions that lead from a sample to one of its fields


def collate(
    samples: Sequence[Any],
    *,
    ragged: bool | Iterable[str | int] | Mapping[str | int, torch.dtype | None] | None = None,
) -> Any:
    """Join samples field by field, as a DataLoader's `collate_fn`. Mappings and tuples keep their structure.

    A field of sequences `[L_i, *F]`, which are lists, tensors, arrays or Series, becomes a jagged `[B, j, *F]` or a
    dense `[B, L, *F]`. Numbers become `[B]`, and anything else, such as strings, a list of the samples' values.

    By default a field is jagged if its lengths differ, so its type can change from batch to batch. `ragged` settles
    that: `True` makes all sequences jagged, and a list makes exactly those that it names, by key, by position, or by a
    path such as `"user.clicks"`. A mapping from names also gives their dtypes.

    >>> batch = collate([{"ids": [1, 2], "label": 0}, {"ids": [3], "label": 1}])
    >>> batch["ids"].tolist(), batch["label"]
    ([[1, 2], [3]], tensor([0, 1]))
    >>> collate([([1, 2], [0.5]), ([3, 4], [1.5])], ragged=[0])[0].offsets()
    tensor([0, 2, 4])
    """
    if hasattr(samples, "columns"):  # iterating would give the names
        raise TypeError(
            'collate: expected a list of samples, not a table; pass to_dict("records") of a DataFrame, or to_pylist() '
            "of an Arrow table"
        )
    if isinstance(samples, (Mapping, str)) or not isinstance(samples, Iterable):
        raise TypeError(f"collate: expected a list of samples, not {type(samples).__name__}; wrap a lone one in a list")
    samples = list(samples)
    if not samples:
        raise ValueError("collate: expected at least one sample, as an empty list does not tell what the fields are")
    if hasattr(samples[0], "iloc") and samples[0].index.inferred_type == "string":
        raise ValueError(
            "collate: a sample is a Series with named entries, which could be fields or one sequence; return its "
            "to_dict() or its to_numpy()"
        )
    collation = _Collation(ragged)
    batch = collation.join(samples, ())
    collation.require_every_name_used()
    return batch


class _Collation:
    """The state of one call: which names have met a field, and which rows have been built."""

    def __init__(self, ragged: Any) -> None:
        self.dtypes = _named_fields(ragged)
        self.others_ragged = ragged if ragged is None else ragged is True  # None leaves it to the lengths
        self.unused = set(self.dtypes)
        self.sequences: list[str] = []
        self.rows: dict[tuple[torch.device, tuple[int, ...]], JaggedTensor] = {}
        self.trial = None if get_worker_info() is None else _TrialPickler(io.BytesIO())

    def join(self, items: Sequence[Any], path: Path) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"collate: {_describe(path[:1])} {TOO_DEEP}")
        field = self._join_by_kind(items, path)
        if self.trial is not None:
            self.trial.require_sendable(field, path)
        return field

    def _join_by_kind(self, items: Sequence[Any], path: Path) -> Any:
        kind = _common_kind(items, path)
        if kind == "mapping":
            return self._join_mappings(items, path)
        if kind == "tuple":
            return self._join_tuples(items, path)
        if kind == "sequence" and not _holds_objects(items):
            return self._join_sequences([as_sequence(item) for item in items], path)
        return _join_numbers(items, path) if kind == "number" else list(items)

    def _join_mappings(self, items: Sequence[Mapping[Any, Any]], path: Path) -> Mapping[Any, Any]:
        first = items[0]
        for index, item in enumerate(items):
            if item.keys() != first.keys():
                raise _mismatch(path, "the same keys", list(first), index, list(item))
        return _mapping_like(first, {key: self.join([item[key] for item in items], (*path, str(key))) for key in first})

    def _join_tuples(self, items: Sequence[tuple[Any, ...]], path: Path) -> tuple[Any, ...]:
        first = items[0]
        for index, item in enumerate(items):
            if len(item) != len(first):
                advice = "; a tuple holds fields, so give a sequence as a list"
                raise _mismatch(path, "the same number of fields", len(first), index, len(item), advice)
        keys = getattr(first, "_fields", range(len(first)))
        fields = [self.join([item[place] for item in items], (*path, str(key))) for place, key in enumerate(keys)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)

    def _join_sequences(self, rows: Sequence[Any], path: Path) -> torch.Tensor:
        self.sequences.append(".".join(path))
        prefixes = (".".join(path[:depth]) for depth in range(len(path), 0, -1))
        names = [name for name in prefixes if name in self.dtypes]  # the field's own first, then its containers'
        self.unused.difference_update(names)
        lengths, is_ragged = tuple(map(len, rows)), bool(names) or self.others_ragged
        uneven = next((index for index, length in enumerate(lengths) if length != lengths[0]), None)
        if uneven is not None and is_ragged is False:
            advice = "; name it in `ragged`, or pass ragged=True"
            raise _mismatch(path, "the same length", lengths[0], uneven, lengths[uneven], advice)
        try:
            values = _end_to_end(rows, self.dtypes[names[0]] if names else None)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            is_record = not path and isinstance(rows[0], list) and len(set(map(_kind, rows[0]))) > 1
            advice = ". A list is one sequence, so give several fields as a tuple" if is_record else ""
            raise ValueError(f"collate: cannot join {_describe(path)} as rows: {error}{advice}") from error
        if uneven is None and not is_ragged:
            return values.unflatten(0, (len(rows), lengths[0]))
        # Fields on one offsets tensor combine with no check, and share its indices and its copies on other devices.
        key = values.device, lengths
        if key in self.rows:
            return self.rows[key].with_values(values)
        self.rows[key] = from_lengths(values, lengths)
        return self.rows[key]

    def require_every_name_used(self) -> None:
        if self.unused:
            are_bare = self.sequences == [""]
            advice = "they are bare sequences, so pass ragged=True" if are_bare else f"choose from {self.sequences}"
            raise ValueError(
                f"collate: `ragged` names {sorted(self.unused)}, but no sequence of numbers is there; {advice}"
            )


class _TrialPickler(pickle.Pickler):
    """A worker's queue pickles in a thread that only prints its errors, so the DataLoader would wait for ever.

    One pickler serves a whole batch: it remembers the fields, and passes over them when it meets their container.
    """

    def require_sendable(self, field: Any, path: Path) -> None:
        try:
            self.dump(field)
        except Exception as error:
            raise ValueError(
                f"collate: a worker cannot send {_describe(path)} to the main process: {error}. Convert it in the "
                "dataset, or use num_workers=0"
            ) from error

    def reducer_override(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return NotImplemented
        if item.requires_grad:
            raise ValueError("it requires gradients, which cannot cross processes; detach() it")
        return int, ()  # the data goes through shared memory


def _named_fields(ragged: Any) -> dict[str, torch.dtype | None]:
    if ragged is None or isinstance(ragged, bool):
        return {}
    if isinstance(ragged, str) or not isinstance(ragged, Iterable):
        raise TypeError(f"collate: ragged must be a bool or a list of names, not {ragged!r}; write [{ragged!r}]")
    dtypes = ragged if isinstance(ragged, Mapping) else dict.fromkeys(ragged)
    for name, dtype in dtypes.items():
        if not (dtype is None or isinstance(dtype, torch.dtype)):
            raise TypeError(f"collate: ragged must map {name!r} to a torch.dtype or None, not to {dtype!r}")
    return {str(name): dtype for name, dtype in dtypes.items()}


def _describe(path: Path) -> str:
    return f"field {'.'.join(path)!r}" if path else "the samples"


def _mismatch(path: Path, need: str, first: object, index: int, other: object, advice: str = "") -> ValueError:
    return ValueError(
        f"collate: {_describe(path)} must have {need} throughout, but sample 0 has {first} and sample {index} has "
        f"{other}{advice}"
    )


def _kind(item: Any) -> str:
    if isinstance(item, (list, range)):
        return "sequence"
    if isinstance(item, torch.Tensor) or is_numpy(item):
        return "sequence" if item.ndim else "number" if is_number(item) else "object"
    if isinstance(item, (int, float, complex)):
        return "number"
    if isinstance(item, (tuple, Mapping)):
        return "tuple" if isinstance(item, tuple) else "mapping"
    return "sequence" if hasattr(item, "__array__") and hasattr(item, "__len__") else "object"


def _common_kind(items: Sequence[Any], path: Path) -> str:
    kinds = list(map(_kind, items))
    if len(set(kinds)) == 1:
        return kinds[0]
    for index, item in enumerate(items):
        if is_missing(item):
            advice = "put [] there for an empty row" if "sequence" in kinds else "fill it in"
            raise ValueError(
                f"collate: {_describe(path)} must have one kind of value throughout, but sample {index} has {item}; "
                f"{advice}, or drop that sample"
            )
    index = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
    first, other = (f"a {type(item).__name__}" for item in (items[0], items[index]))
    raise _mismatch(path, "one kind of value", first, index, other, "; convert it, or drop that sample")


def _holds_objects(rows: Sequence[Any]) -> bool:
    """Whether the first innermost item is no number, as in a list of words or of chat messages."""
    pending, seen = list(reversed(rows)), {}
    while pending:
        item = pending.pop()
        if is_numpy(item) and item.dtype.kind not in "biufcO":  # strings or dates, even if there are none
            return True
        if (inner := as_sequence(item)) is None:
            return _kind(item) != "number"
        if not isinstance(inner, (list, tuple)):
            if len(inner):
                return False
        elif id(item) not in seen:  # a list may contain itself, which joining the rows reports
            seen[id(item)] = item
            pending += reversed(inner)
    return False


def _mapping_like(model: Mapping[Any, Any], fields: dict[Any, Any]) -> Mapping[Any, Any]:
    """`fields` in the class of `model`, if that is built from a dict. A copy would bring one sample's attributes."""
    with contextlib.suppress(TypeError, ValueError):
        mapping = type(model)(fields)  # type: ignore[call-arg]
        if all(mapping.get(key) is field for key, field in fields.items()):
            return mapping
    return fields


def _join_numbers(items: Sequence[Any], path: Path) -> torch.Tensor:
    try:
        return default_collate(list(items))  # type: ignore[no-any-return]
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"collate: cannot join the numbers of {_describe(path)}: {error}") from error


def _end_to_end(rows: Sequence[Any], dtype: torch.dtype | None) -> torch.Tensor:
    """The values `[total, *F]`, in new memory. The usual kinds of rows get there with one copy."""
    # Empty rows have no say in the dtype, as `np.array([])` is float64 even among ids.
    filled = [row for row in rows if len(row)]
    telling = filled or [row for row in rows if hasattr(row, "dtype")]
    if not telling:  # nothing but empty lists; an integer dtype at least changes no later promotion
        return torch.empty(0, dtype=dtype or torch.int64, device="cpu")
    values = _python_integers(telling, dtype) if isinstance(telling[0], list) else _alike_arrays(telling, dtype)
    if values is not None:
        return values
    return join_rows([row if len(row) or not filled else [] for row in rows], dtype)[0]


def _python_integers(rows: Sequence[Any], dtype: torch.dtype | None) -> torch.Tensor | None:
    """Token ids, which `array` reads several times as fast as `torch.tensor` does."""
    if type(rows[0][0]) is not int or dtype not in (None, torch.int64):
        return None
    numbers = array.array("q")
    try:
        for row in rows:
            numbers.fromlist(row)
    except (TypeError, OverflowError):
        return None
    return _new_values([len(numbers)], torch.int64).copy_(torch.frombuffer(numbers, dtype=torch.int64))


def _alike_arrays(rows: Sequence[Any], dtype: torch.dtype | None) -> torch.Tensor | None:
    """Plain CPU tensors, or NumPy arrays, of one dtype and one shape of features."""
    first = rows[0]
    are_tensors = all(type(row) is torch.Tensor and row.is_cpu and not row.requires_grad for row in rows)
    if not (are_tensors or all(map(is_numpy, rows))) or len({(row.dtype, row.shape[1:]) for row in rows}) > 1:
        return None
    own = first.dtype if are_tensors else torch.from_numpy(first[:0].astype(first.dtype.newbyteorder("="))).dtype
    if dtype not in (None, own):
        return None
    values = _new_values([sum(map(len, rows)), *first.shape[1:]], own)
    if are_tensors:
        return torch.cat(list(rows), out=values)
    sys.modules["numpy"].concatenate(rows, out=values.numpy())
    return values


def _new_values(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In a worker this is shared memory, into which the queue would otherwise copy them again."""
    if get_worker_info() is not None and all(shape):
        return torch_private.empty_shared(shape, dtype)
    return torch.empty(shape, dtype=dtype, device="cpu")
