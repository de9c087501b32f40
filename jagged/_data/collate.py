"""Join a DataLoader's samples into a batch, with a JaggedTensor for each field of sequences."""

import contextlib
import io
import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate, get_worker_info

from jagged._api.row_lists import TOO_DEEP, Name, as_sequence, is_number
from jagged._api.row_shapes import Joined, Layouts, join_any_rows, require_depth, require_dims, within
from jagged._base.checks import MAX_DEPTH, is_missing, is_numpy
from jagged._data.fields import ByField, Path, in_lists
from jagged._data.joining import end_to_end, lengths_of

_NOTHING = object()  # the first entry of sequences that are all empty


def collate(
    samples: Sequence[Any],
    *,
    ragged: bool | Iterable[str | int] | Mapping[str | int, torch.dtype | None] | None = None,
    ragged_dims: int | Sequence[int] | Mapping[str | int, int | Sequence[int]] | None = None,
    depth: int | Mapping[str | int, int] | None = None,
) -> Any:
    """Join samples field by field, as a DataLoader's `collate_fn`. Mappings and tuples keep their structure.

    A field of sequences `[L_i, *F]`, which are lists, tensors, arrays or Series, becomes a jagged `[B, j, *F]` or a
    dense `[B, L, *F]`. A field of lists of dicts becomes a dict of JaggedTensors on shared offsets. Numbers become
    `[B]`, and anything else, such as strings, a list of the samples' values.

    By default a field is jagged if its lengths differ, so its type can change from batch to batch. `ragged` settles
    that: `True` makes all sequences jagged, and a list makes exactly those that it names, by key, by position, or by a
    path such as `"user.clicks"`. A mapping from names also gives their dtypes.

    `ragged_dims` and `depth` are those of `from_rows`, for all sequences or by name. Such a field is always jagged.

    >>> batch = collate([{"ids": [1, 2], "label": 0}, {"ids": [3], "label": 1}])
    >>> batch["ids"].tolist(), batch["label"]
    ([[1, 2], [3]], tensor([0, 1]))
    >>> collate([([1, 2], [0.5]), ([3, 4], [1.5])], ragged=[0])[0].offsets()
    tensor([0, 2, 4])
    >>> collate([{"audio": torch.ones(2, 5)}, {"audio": torch.ones(2, 3)}], ragged_dims={"audio": -1})["audio"].shape
    torch.Size([2, 2, 5])
    """
    if hasattr(samples, "columns"):  # iterating would give the names
        raise TypeError(
            'collate: expected a list of samples, not a table; pass to_dict("records") of a DataFrame, or to_pylist() '
            "of an Arrow table"
        )
    if isinstance(samples, Mapping):
        raise TypeError(
            f"collate: expected a list of samples, not {type(samples).__name__}; wrap a lone one in a list. If it has "
            "a column for each field, as a tokenizer gives for several texts, pass each to jagged.from_rows"
        )
    if isinstance(samples, str) or not isinstance(samples, Iterable):
        raise TypeError(f"collate: expected a list of samples, not {type(samples).__name__}; wrap a lone one in a list")
    samples = list(samples)
    if not samples:
        raise ValueError("collate: expected at least one sample, as an empty list does not tell what the fields are")
    if hasattr(samples[0], "iloc") and samples[0].index.inferred_type == "string":
        raise ValueError(
            "collate: a sample is a Series with named entries, which could be fields or one sequence; return its "
            "to_dict() or its to_numpy()"
        )
    collation = _Collation(ragged, ragged_dims, depth)
    batch = collation.join(samples, _Field())
    collation.require_every_name_used()
    return batch


class _Field(NamedTuple):
    """Where the items that are being joined come from."""

    path: Path = ()
    outer: tuple[Sequence[int], ...] = ()  # the lengths of the lists of records that hold them, outermost first
    name: Name = str  # of an item: its sample, and its position in each of those lists

    def at(self, key: object) -> "_Field":
        return self._replace(path=(*self.path, str(key)))

    def in_lists(self, lengths: Sequence[int]) -> "_Field":
        return _Field(self.path, (*self.outer, lengths), within(lengths, self.name))

    def mismatch(self, need: str, first: object, index: int, other: object, advice: str = "") -> ValueError:
        return ValueError(
            f"collate: {_describe(self.path)} must have {need} throughout, but sample {self.name(0)} has {first} and "
            f"sample {self.name(index)} has {other}{advice}"
        )


class _Collation:
    """The state of one call: which names have met a field, and which rows have been built."""

    def __init__(self, ragged: Any, ragged_dims: Any, depth: Any) -> None:
        self.dtypes = ByField("ragged", _named_fields(ragged))
        self.dims, self.depths = (
            ByField("ragged_dims", ragged_dims, require_dims),
            ByField("depth", depth, require_depth),
        )
        self.options = self.dtypes, self.dims, self.depths
        self.others_ragged = ragged if ragged is None else ragged is True  # None leaves it to the lengths
        self.sequences: list[str] = []
        self.layouts = Layouts()
        self.trial = None if get_worker_info() is None else _TrialPickler(io.BytesIO())

    def join(self, items: Sequence[Any], field: _Field) -> Any:
        if len(field.path) + len(field.outer) > MAX_DEPTH:
            raise ValueError(f"collate: {_describe(field.path[:1])} {TOO_DEEP}")
        joined = self._join_by_kind(items, field)
        if self.trial is not None:
            self.trial.require_sendable(joined, field.path)
        return joined

    def _is_named(self, field: _Field) -> bool:
        return any(option.names(field.path) for option in self.options)

    def _named_keys(self, field: _Field) -> list[str]:
        return [key for option in self.options for key in option.keys_below(field.path)]

    def _join_by_kind(self, items: Sequence[Any], field: _Field) -> Any:
        if not items:  # every list of records is empty, so only names tell their fields
            keys = dict.fromkeys(self._named_keys(field))
            return {key: self.join([], field.at(key)) for key in keys} or self._join_sequences([], field)
        kind = _common_kind(items, field)
        if kind == "mapping":
            return self._join_mappings(items, field)
        if kind == "tuple":
            return self._join_tuples(items, field)
        if kind == "number":
            return self._join_sequences(items, field, True) if field.outer else _join_numbers(items, field.path)
        if kind == "sequence":
            rows, first = list(map(as_sequence, items)), _first_entry(items)
            if self._are_records(rows, first, field):
                return self.join(list(itertools.chain.from_iterable(rows)), field.in_lists(list(map(len, rows))))
            if first is _NOTHING or _kind(first) == "number":
                return self._join_sequences(rows, field)
        return in_lists(items, field.outer)

    def _are_records(self, rows: Sequence[Any], first: Any, field: _Field) -> bool:
        """Whether these are lists of dicts to take apart. Those without a number, such as chat messages, stay whole."""
        if first is _NOTHING or self._named_keys(field):
            return bool(self._named_keys(field)) and (first is _NOTHING or isinstance(first, Mapping))
        is_wanted = bool(field.outer) or self.others_ragged is not False or self._is_named(field)
        return is_wanted and isinstance(first, Mapping) and _has_numbers(rows)

    def _join_mappings(self, items: Sequence[Mapping[Any, Any]], field: _Field) -> Mapping[Any, Any]:
        first = items[0]
        for index, item in enumerate(items):
            if item.keys() != first.keys():
                advice = "; to leave such lists whole, name the other fields in `ragged`" if field.outer else ""
                raise field.mismatch("the same keys", list(first), index, list(item), advice)
        return _mapping_like(first, {key: self.join([item[key] for item in items], field.at(key)) for key in first})

    def _join_tuples(self, items: Sequence[tuple[Any, ...]], field: _Field) -> tuple[Any, ...]:
        first = items[0]
        for index, item in enumerate(items):
            if len(item) != len(first):
                advice = "; a tuple holds fields, so give a sequence as a list"
                raise field.mismatch("the same number of fields", len(first), index, len(item), advice)
        keys = getattr(first, "_fields", range(len(first)))
        fields = [self.join([item[place] for item in items], field.at(key)) for place, key in enumerate(keys)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)

    def _join_sequences(self, rows: Sequence[Any], field: _Field, are_numbers: bool = False) -> torch.Tensor:
        """Within lists of records, the `rows` are features unless an option makes them a level of their own."""
        path, outer, _ = field
        self.sequences.append(".".join(path))
        is_ragged = self._is_named(field) or self.others_ragged
        dtype, dims, depth = (option.take(path) for option in self.options)
        if is_ragged is False and not outer:  # options for all fields leave out those that `ragged` makes dense
            dims = depth = None
        depth = 0 if are_numbers else max((depth or 1) - len(outer), dims is not None)
        lengths = [] if are_numbers else lengths_of(rows)
        uneven = next((index for index, length in enumerate(lengths) if length != lengths[0]), None)
        if uneven is not None and (not depth or (is_ragged is False and not outer)):
            advice = (
                f"pass depth={ {'.'.join(path): len(outer) + 1} }"
                if outer
                else "name it in `ragged`, or pass ragged=True"
            )
            raise field.mismatch("the same length", lengths[0], uneven, lengths[uneven], f"; {advice}")
        try:
            joined = join_any_rows(
                [list(rows)] if are_numbers else rows,
                dims if depth else None,
                depth or 1,
                dtype,
                field.name,
                end_to_end,
            )
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            is_record = not (path or outer) and isinstance(rows[0], list) and len(set(map(_kind, rows[0]))) > 1
            advice = ". A list is one sequence, so give several fields as a tuple" if is_record else ""
            raise ValueError(f"collate: cannot join {_describe(path)} as rows: {error}{advice}") from error
        if depth and (outer or is_ragged or uneven is not None or dims is not None or joined.outer):
            return self.layouts.wrap(joined._replace(outer=(*outer, *joined.outer)))
        values = joined.values.unflatten(0, (len(rows), lengths[0])) if lengths else joined.values
        return self.layouts.wrap(Joined(values, outer[-1:], outer=outer[:-1])) if outer else values

    def require_every_name_used(self) -> None:
        for option in (option for option in self.options if option.unused):
            whole = "ragged=True" if option is self.dtypes else f"one {option.option} for all"
            advice = (
                f"they are bare sequences, so pass {whole}"
                if self.sequences == [""]
                else f"choose from {self.sequences}"
            )
            raise ValueError(
                f"collate: `{option.option}` names {sorted(option.unused)}, but no sequence of numbers is there; "
                f"{advice}"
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


def _common_kind(items: Sequence[Any], field: _Field) -> str:
    if type(items[0]) in (list, dict, int, float) and len(set(map(type, items))) == 1:
        return _kind(items[0])
    kinds = list(map(_kind, items))
    if len(set(kinds)) == 1:
        return kinds[0]
    for index, item in enumerate(items):
        if is_missing(item):
            advice = "put [] there for an empty row" if "sequence" in kinds else "fill it in"
            raise ValueError(
                f"collate: {_describe(field.path)} must have one kind of value throughout, but sample "
                f"{field.name(index)} has {item}; {advice}, or drop that sample"
            )
    index = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
    first, other = (f"a {type(item).__name__}" for item in (items[0], items[index]))
    raise field.mismatch("one kind of value", first, index, other, "; convert it, or drop that sample")


def _entries(items: Sequence[Any], opens_records: bool) -> Iterator[Any]:
    """The innermost items of nested sequences, in order. An array gives one that stands for all of its own."""
    pending, seen = list(reversed(items)), {}
    while pending:
        item = pending.pop()
        inner = list(item.values()) if opens_records and isinstance(item, Mapping) else as_sequence(item)
        if is_numpy(item) and item.dtype.kind not in "biufcO":  # strings or dates, even if there are none
            yield ""
        elif inner is None:
            yield item
        elif not isinstance(inner, (list, tuple)):
            yield from [0] * bool(len(inner))
        elif id(item) not in seen:  # a list may contain itself, which joining the rows reports
            seen[id(item)] = item
            pending += reversed(inner)


def _first_entry(rows: Sequence[Any]) -> Any:
    """A missing one gives way to a dict after it, so that it is reported wherever it stands among records."""
    entries = _entries(rows, False)
    if (first := next(entries, _NOTHING)) is None:
        later = next((entry for entry in entries if entry is not None), None)
        return later if isinstance(later, Mapping) else None
    return first


def _has_numbers(rows: Sequence[Any]) -> bool:
    return any(_kind(entry) == "number" for entry in _entries(rows, True))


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
