"""Join a DataLoader's samples into a batch, with a JaggedTensor for each field of sequences."""

import array
import contextlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

from jagged import _torch
from jagged._constructors import from_lengths, join_rows
from jagged._tensor import JaggedTensor

Path = tuple[str, ...]  # the keys and positions that lead from a sample to one of its fields

_NUMBER_KINDS = "biufc"  # NumPy's codes for bool, signed, unsigned, float and complex


def collate(
    samples: Sequence[Any],
    *,
    ragged: bool | Iterable[str | int] | Mapping[str | int, torch.dtype | None] | None = None,
) -> Any:
    """Join samples field by field, as a DataLoader's `collate_fn`. Mappings and tuples keep their structure.

    A field of sequences `[L_i, *F]`, which are lists, tensors or arrays, becomes a jagged `[B, j, *F]` or a dense
    `[B, L, *F]`. Numbers become `[B]`, and anything else, such as strings, a list of the samples' values.

    By default a field is jagged if its lengths differ, so its type can change from batch to batch. `ragged` settles
    that: `True` makes all sequences jagged, and a list makes exactly those that it names, by key, by position, or by a
    path such as `"user.clicks"`. A mapping from names also gives their dtypes.

    >>> batch = collate([{"ids": [1, 2], "label": 0}, {"ids": [3], "label": 1}])
    >>> batch["ids"].tolist(), batch["label"]
    ([[1, 2], [3]], tensor([0, 1]))
    >>> collate([([1, 2], [0.5]), ([3, 4], [1.5])], ragged=[0])[0].offsets()
    tensor([0, 2, 4])
    """
    if isinstance(samples, (Mapping, str)) or not isinstance(samples, Iterable):
        raise TypeError(f"collate: expected a list of samples, not {type(samples).__name__}; wrap a lone one in a list")
    samples = list(samples)
    if not samples:
        raise ValueError("collate: expected at least one sample, as an empty list does not tell what the fields are")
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

    def join(self, items: Sequence[Any], path: Path) -> Any:
        kind = _common_kind(items, path)
        if kind == "mapping":
            return self._join_mappings(items, path)
        if kind == "tuple":
            return self._join_tuples(items, path)
        if kind == "sequence" and not _holds_objects(items):
            return self._join_sequences(items, path)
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
            advice = ". A list is one sequence, so give several fields as a tuple" if isinstance(rows[0], list) else ""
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


def _is_numpy(item: Any) -> bool:
    numpy = sys.modules.get("numpy")  # if nobody imported it, this is no array
    return numpy is not None and isinstance(item, (numpy.ndarray, numpy.generic))


def _kind(item: Any) -> str:
    if isinstance(item, (list, range)):
        return "sequence"
    if isinstance(item, torch.Tensor):
        return "sequence" if item.dim() else "number"
    if _is_numpy(item):
        return "sequence" if item.ndim else "number" if item.dtype.kind in _NUMBER_KINDS else "object"
    if isinstance(item, (int, float, complex)):
        return "number"
    return "tuple" if isinstance(item, tuple) else "mapping" if isinstance(item, Mapping) else "object"


def _common_kind(items: Sequence[Any], path: Path) -> str:
    kind = _kind(items[0])
    for index, item in enumerate(items):
        if _kind(item) != kind:
            other = f"a {type(item).__name__}, which is no {kind}" if item is not None else "None"
            advice = "; convert it, or drop that sample"
            raise _mismatch(path, "one kind of value", f"a {type(items[0]).__name__}", index, other, advice)
    return kind


def _holds_objects(rows: Sequence[Any]) -> bool:
    """Whether the first innermost item is no number, as in a list of words or of chat messages."""
    row = next((row for row in rows if len(row)), rows[0])
    if _is_numpy(row):
        return row.dtype.kind not in _NUMBER_KINDS
    if isinstance(row, torch.Tensor) or not row:
        return False
    kind = _kind(row[0])
    return _holds_objects([row[0]]) if kind in ("sequence", "tuple") else kind != "number"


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
    return join_rows([row if len(row) or not filled else [] for row in rows], dtype).to(dtype=dtype)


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
    if not (are_tensors or all(map(_is_numpy, rows))) or len({(row.dtype, row.shape[1:]) for row in rows}) > 1:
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
        return _torch.empty_shared(shape, dtype)
    return torch.empty(shape, dtype=dtype, device="cpu")
