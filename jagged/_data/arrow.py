"""Arrow's list arrays, as Parquet files and Hugging Face datasets hold them.

Arrow's arrays are immutable, and torch has no read-only memory. So a buffer is shared only if writing to it could not
crash the process, and the JaggedTensor refuses edits.
"""

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from jagged._api.row_shapes import require_depth
from jagged._base import dynamo_private, torch_private
from jagged._base.checks import MAX_DEPTH, require_size
from jagged._data import arrow_columns as columns
from jagged._data.arrow_columns import is_list, pyarrow, storage
from jagged._data.fields import ByField, Path, in_lists
from jagged._structure import nesting, offsets_cache
from jagged._structure.layout import Layout
from jagged._structure.validation import layout_from_host
from jagged._tensor.copied_views import ReadOnly
from jagged._tensor.tensor import JaggedTensor, build

Shape = tuple[int, ...] | None  # the sizes that the caller stated, if any


class _ReadOnly(ReadOnly):
    """The origin of a tensor from Arrow. Copied values have it too, so that no program works by luck of chunking."""

    values: torch.Tensor

    def require_editable(self, x: Any, recorded: bool) -> NoReturn:
        raise RuntimeError(f"this JaggedTensor refuses in-place edits, as {self.reason}; clone() it first")

    def refresh(self) -> None:
        """Nothing can stop an edit of a plain alias, so report it at the next reading."""
        if torch_private.version_of(self.values):
            raise RuntimeError(
                f"this JaggedTensor was edited in place through values() or a row, though {self.reason}; "
                "load the data again, and clone() before editing"
            )


@dynamo_private.disable
def from_arrow(
    array: Any,
    *,
    depth: int | Mapping[str, int] = 1,
    features: int | Sequence[int] | Mapping[str, int | Sequence[int]] | None = None,
    fill_null: float | Mapping[str, float] | None = None,
    time_unit: str | None = None,
) -> Any:
    """An Arrow array or chunked array of lists as a CPU tensor `[B, j, *F]`; lists of structs as a dict of those.

    The outer `depth` levels of lists are ragged, and so is any that holds structs. Other lists need one size, and are
    features. `features` states their sizes, which are checked; it is needed only if there is no such list to go by.

    Nulls raise a ValueError. With `fill_null`, null rows are empty and null items have that value. These three options
    may also map the names of fields to values. Times become int64 counts of `time_unit`, by default of their own.

    The values are shared if they are one run of writable memory, and otherwise copied. Either way the result is
    read-only, as the array is: `clone()` it before an in-place edit.

    >>> import pyarrow as pa
    >>> from_arrow(pa.array([[5, None], None, [7]]), fill_null=0).tolist()
    [[5, 0], [], [7]]
    >>> from_arrow(pa.array([[{"item": 5, "price": 0.5}], []]))["item"].tolist()
    [[5], []]
    """
    column, reader = _as_column(array), _Reader(depth, features, fill_null, time_unit)
    with offsets_cache.counting_edits():
        result = reader.read(_Part(column, column, (), lambda row: row), _Levels(()))
    for option in (option for option in (reader.depths, reader.features, reader.fills) if option.unused):
        raise ValueError(
            f"from_arrow: `{option.option}` names {sorted(option.unused)}, but the numeric fields are {reader.fields}"
        )
    return result


def _feature_shape(features: Any) -> Shape:
    return tuple(
        require_size(size, "features") for size in (features if isinstance(features, Sequence) else [features])
    )


def _require_fill(fill: Any) -> Any:
    if not isinstance(fill, numbers.Real):
        raise TypeError(f"from_arrow: fill_null must be a number, not {fill!r}; with any, null rows become empty")
    return fill


def _as_column(array: Any) -> Any:
    """`array` as a chunked array of lists. Other libraries' columns come through Arrow's PyCapsule interface."""
    pa = pyarrow()
    if isinstance(array, (pa.Table, pa.RecordBatch)):
        raise TypeError(
            f"from_arrow: expected one column, not a table; pass table[name] for one of {array.column_names}"
        )
    if isinstance(array, pa.ChunkedArray):
        column = array
    elif isinstance(array, pa.Array):
        column = pa.chunked_array([array])
    elif hasattr(array, "__arrow_c_stream__"):
        column = pa.chunked_array(array)
    elif hasattr(array, "__arrow_c_array__"):
        column = pa.chunked_array([pa.array(array)])
    else:
        raise TypeError(
            f"from_arrow: expected an Arrow array, not {type(array).__name__}; use jagged.from_rows for lists, "
            'and dataset.with_format("arrow")[name] for a Hugging Face dataset'
        )
    stored = storage(column)
    if pa.types.is_struct(stored.type):
        names = [field.name for field in stored.type]
        raise ValueError(
            f"from_arrow: expected one column, not a table or struct; pass one of {names}, "
            "as array[name] of a table or pyarrow.compute.struct_field(array, name) of a struct"
        )
    if not (is_list(stored.type) or pa.types.is_null(stored.type)):
        raise ValueError(
            f"from_arrow: expected an array of lists, not of {column.type}; cut flat numbers into rows with "
            "jagged.from_lengths(torch.tensor(array.to_pylist()), lengths)"
        )
    kind = stored.type
    for _ in range(MAX_DEPTH):
        kind = getattr(getattr(kind, "storage_type", kind), "value_type", None)
    if hasattr(kind, "value_type"):
        raise ValueError(f"from_arrow: the lists are nested more than {MAX_DEPTH} levels deep")
    return column


class _Part(NamedTuple):
    """The items at some level of one field, end to end."""

    column: Any
    whole: Any  # what `column` was sliced from
    path: Path
    row_of: Callable[[int], int]  # the outermost row that holds an item, for error messages

    def items(self, parent_of: Callable[[int], int]) -> "_Part":
        lists, whole = storage(self.column), storage(self.whole)
        return _Part(
            columns.items(lists), columns.all_items(whole), self.path, lambda item: self.row_of(parent_of(item))
        )

    def error(self, problem: str) -> ValueError:
        where = f"in field {'.'.join(self.path)!r}, " if self.path else ""
        return ValueError(f"from_arrow: {where}{problem}")

    def null_error(self) -> ValueError:
        row = self.row_of(storage(self.column).is_null().index(True).as_py())
        return self.error(
            f"a JaggedTensor cannot hold nulls, but row {row} is or has one; with fill_null=0, or another number, null "
            "rows are empty and null items have that value. array.drop_null() drops rows that are null"
        )


class _Levels:
    """The lists around some items, outermost first. All fields at that level share the layout."""

    def __init__(self, each: tuple[Layout, ...]) -> None:
        self.each = each

    def below(self, lengths: torch.Tensor, is_narrow: bool) -> "_Levels":
        host = offsets_cache.running_sums(lengths)
        dtype = torch.int32 if is_narrow and host[-1] < 2**31 else torch.int64
        return _Levels((*self.each, layout_from_host(host, int(host[-1]), host.device, None, "Arrow offsets", dtype)))

    @functools.cached_property
    def layout(self) -> Layout:
        *outer, layout = self.each
        count = int(layout.offsets[-1])
        for own in reversed(outer):
            layout = nesting.nested(own, layout.inserting(0), count)
        return layout

    def parent_of(self, item: int) -> int:
        return int(torch.searchsorted(self.each[-1].offsets, item, right=True)) - 1


class _Reader:
    def __init__(self, depth: Any, features: Any, fill_null: Any, time_unit: str | None) -> None:
        if time_unit not in (None, "s", "ms", "us", "ns"):
            raise ValueError(f"from_arrow: time_unit must be 's', 'ms', 'us' or 'ns', not {time_unit!r}")
        self.depths, self.features = (
            ByField("depth", depth, require_depth),
            ByField("features", features, _feature_shape),
        )
        self.fills, self.empties_nulls = ByField("fill_null", fill_null, _require_fill), fill_null is not None
        self.time_unit = time_unit
        self.fields: list[str] = []

    def read(self, part: _Part, levels: _Levels) -> Any:
        pa, stored, found = pyarrow(), storage(part.column), len(levels.each)
        kind, inside = stored.type, columns.innermost(stored.type)
        if part.path and not (columns.is_number(inside) or pa.types.is_struct(inside)):
            return in_lists(stored.to_pylist(), [own.offsets.diff().tolist() for own in levels.each])
        if pa.types.is_struct(kind):  # the fields of a null struct are null
            fields = zip(kind, stored.flatten(), storage(part.whole).flatten(), strict=True)
            return {
                field.name: self.read(_Part(own, whole, (*part.path, field.name), part.row_of), levels)
                for field, own, whole in fields
            }
        if not found and hasattr(part.column.type, "shape"):
            return self._read_arrays(part)
        wanted = self.depths.take(part.path) or 1
        # One depth for all the fields of a struct is the most that any has.
        is_exact = not part.path or ".".join(part.path) in self.depths.named
        varies = is_list(kind) and not hasattr(part.column.type, "shape") and (is_exact or not _is_fixed(kind))
        if (varies and found < wanted) or pa.types.is_struct(inside):
            return self.read(*self._open(part, levels))
        if found < wanted and is_exact:
            if not pa.types.is_null(kind):
                raise part.error(
                    f"depth is {wanted}, but there are only {found} levels of lists around {part.column.type}"
                )
            lists = pa.chunked_array([pa.nulls(len(stored), pa.list_(kind))])
            return self.read(part._replace(column=lists, whole=lists), levels)
        return self._leaf(part, levels, None)

    def _open(self, part: _Part, levels: _Levels) -> tuple[_Part, _Levels]:
        """Take lists as a ragged level."""
        lists = storage(part.column)
        if lists.null_count and not self.empties_nulls:
            raise part.null_error()
        levels = levels.below(columns.lengths(lists), pyarrow().types.is_list(lists.type))
        return part.items(levels.parent_of), levels

    def _read_arrays(self, part: _Part) -> JaggedTensor:
        """A column of arrays whose type has their shape. Their first axis is the ragged one."""
        if (depth := self.depths.take(())) not in (None, 1):
            raise part.error(f"depth is {depth}, but all axes of {part.column.type} after the first are features")
        if not isinstance(part.column.type, pyarrow().FixedShapeTensorType):  # Hugging Face's Array2D and its kin
            return self._leaf(*self._open(part, _Levels(())), tuple(part.column.type.shape[1:]))
        is_valid = columns.numbers(part.column.is_valid())
        valid = part._replace(column=part.column.drop_null()) if self.empties_nulls else part
        dense = self._tensor(valid, None, self.fills.take(()))
        return self._wrapped(part, dense.flatten(0, 1), _Levels(()).below(is_valid * dense.size(1), False))

    def _leaf(self, part: _Part, levels: _Levels, features: Shape) -> JaggedTensor:
        features = self.features.take(part.path) if features is None else features
        return self._wrapped(part, self._tensor(part, features, self.fills.take(part.path)), levels)

    def _wrapped(self, part: _Part, values: torch.Tensor, levels: _Levels) -> JaggedTensor:
        self.fields += [".".join(part.path)] * bool(part.path)
        if (shape := self.features.take(part.path)) is not None and values.shape[1:] != shape:
            raise part.error(f"features is {list(shape)}, but the array's are {list(values.shape[1:])}")
        x = build(values, levels.layout)
        x._origin = origin = _ReadOnly("it may share the memory of an immutable Arrow array")
        origin.values = values
        return x

    def _tensor(self, part: _Part, features: Shape, fill: float | None) -> torch.Tensor:
        """Numbers, or lists that all have one shape `F`, as `[len(column), *F]`."""
        pa, column, stored = pyarrow(), part.column, storage(part.column)
        if stored.null_count:
            if fill is None:
                raise part.null_error()
            places = columns.numbers(is_valid := stored.is_valid()).nonzero().squeeze(1)
            valid = part._replace(column=column.filter(is_valid), row_of=lambda item: part.row_of(int(places[item])))
            return _filled(part, self._tensor(valid, features, fill), places, fill)
        if pa.types.is_null(stored.type):  # the type of `[]`; as in `collate`, integers change no later promotion
            return torch.empty(0, *features or (), dtype=torch.int64, device="cpu")
        if not is_list(stored.type):
            return self._numbers(part, stored)
        if _is_fixed(stored.type):
            size = stored.type.list_size
        elif len(stored):
            size = _common_length(part)
        else:
            size = features[0] if features else _length_outside_the_slice(part)
        items = self._tensor(part.items(lambda item: item // size), features and features[1:], fill)
        if not isinstance(column.type, pa.FixedShapeTensorType):
            return items.unflatten(0, (len(column), size))
        order = column.type.permutation or range(len(column.type.shape))
        return items.view(len(column), *column.type.shape).permute(0, *(axis + 1 for axis in order))

    def _numbers(self, part: _Part, column: Any) -> torch.Tensor:
        if not columns.is_number(column.type):
            raise part.error(
                f"the lists must hold integers, floats, bools, times or structs, not {column.type}; turn each item of "
                "array.to_pylist() into a number, such as an id, and pass that to jagged.from_rows"
            )
        if columns.is_time(column.type):
            return columns.numbers(columns.counts_of_time(column, self.time_unit))
        return columns.numbers(column.cast(pyarrow().float64()) if pyarrow().types.is_decimal(column.type) else column)


def _is_fixed(kind: Any) -> bool:
    return isinstance(kind, pyarrow().FixedSizeListType)


def _filled(part: _Part, valid: torch.Tensor, places: torch.Tensor, fill: float) -> torch.Tensor:
    """`valid` at `places`, and `fill` at the column's nulls."""
    is_untyped = pyarrow().types.is_null(columns.innermost(part.column.type))
    dtype = torch.float64 if is_untyped and not isinstance(fill, numbers.Integral) else valid.dtype
    if not dtype.is_floating_point:
        least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if not (least <= fill <= most and fill == int(fill)):
            by_name = f", by name as in fill_null={ {'.'.join(part.path): 0} }" if part.path else ""
            raise part.error(f"fill_null is {fill}, which {dtype} cannot hold; give one that it can{by_name}")
    values = torch.empty(len(part.column), *valid.shape[1:], dtype=dtype, device="cpu")
    entries = values.numpy()  # torch cannot index every unsigned dtype
    entries[...] = fill
    entries[places.numpy()] = valid.numpy()
    return values


def _common_length(part: _Part) -> int:
    lengths = columns.lengths(storage(part.column))
    if (others := (lengths != lengths[:1]).nonzero()).numel():
        other = int(others[0])
        raise part.error(
            f"lists below the first `depth` levels are features and need one size, but row {part.row_of(0)} has an "
            f"inner list of {int(lengths[0])} and row {part.row_of(other)} one of {int(lengths[other])}; pass a larger "
            "depth for rows of rows, as in depth=2, or make each inner list a row with "
            "pyarrow.compute.list_flatten(array)"
        )
    return int(lengths[0])


def _length_outside_the_slice(part: _Part) -> int:
    chunks = storage(part.whole).chunks
    sizes = {size for chunk in chunks for size in chunk.value_lengths().drop_null().unique().to_pylist()}
    if len(sizes) != 1:
        raise part.error(
            "these rows have no inner list to take the size of a feature axis from; pass features=, with a size for "
            "each level of inner lists, or a larger depth if their sizes vary"
        )
    return sizes.pop()
