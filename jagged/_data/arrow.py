"""Arrow's list arrays, as Parquet files and Hugging Face datasets hold them.

Arrow's arrays are immutable, and torch has no read-only memory. So a buffer is shared only if writing to it could not
crash the process, and the JaggedTensor refuses edits.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from jagged._base import dynamo_private, optional, torch_private
from jagged._base.checks import MAX_DEPTH, require_size
from jagged._structure import offsets_cache
from jagged._structure.validation import layout_from_host
from jagged._tensor.copied_views import ReadOnly
from jagged._tensor.exports import ARROW_DTYPES
from jagged._tensor.tensor import JaggedTensor, build

Shape = tuple[int, ...] | None  # the sizes that the caller stated, if any
RowOf = Callable[[int], int]  # the outermost row that holds an item, for error messages


def _pyarrow() -> Any:
    return optional.require("pyarrow", "arrow", "from_arrow")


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
def from_arrow(array: Any, *, features: int | Sequence[int] | None = None) -> JaggedTensor:
    """An Arrow array or chunked array of lists as a CPU tensor `[B, j, *F]`. Inner lists of one size are features.

    The values are shared if they are one run of writable memory, and otherwise copied. Either way the result is
    read-only, as the array is: `clone()` it before an in-place edit. Nulls raise a ValueError.

    `features` states the sizes `F`, which are checked. It is needed only if there is no inner list to take them from.

    >>> import pyarrow as pa
    >>> from_arrow(pa.array([[5, 6], [], [7]])).tolist()
    [[5, 6], [], [7]]
    """
    column, shape = _as_column(array), _feature_shape(features)
    stored = _storage(column)
    with offsets_cache.counting_edits():
        if _is_fixed_list(stored):
            dense = _to_tensor(column, column, shape and (stored.type.list_size, *shape), lambda row: row)
            host, values = torch.arange(len(column) + 1, device="cpu") * dense.size(1), dense.flatten(0, 1)
        else:
            host, values = _to_rows(column, shape)
    if shape is not None and values.shape[1:] != shape:
        raise ValueError(f"from_arrow: features is {list(shape)}, but the array's are {list(values.shape[1:])}")
    is_narrow = _pyarrow().types.is_list(stored.type) and values.size(0) < 2**31
    dtype = torch.int32 if is_narrow else torch.int64
    x = build(values, layout_from_host(host, values.size(0), values.device, None, "Arrow offsets", dtype))
    x._origin = origin = _ReadOnly("it may share the memory of an immutable Arrow array")
    origin.values = values
    return x


def _feature_shape(features: Any) -> Shape:
    if features is None:
        return None
    return tuple(
        require_size(size, "features") for size in (features if isinstance(features, Sequence) else [features])
    )


def _as_column(array: Any) -> Any:
    """`array` as a chunked array of lists. Other libraries' columns come through Arrow's PyCapsule interface."""
    pa = _pyarrow()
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
    stored = _storage(column)
    if pa.types.is_struct(stored.type):
        names = [field.name for field in stored.type]
        raise ValueError(
            f"from_arrow: expected one column, not a table or struct; pass one of {names}, "
            "as array[name] of a table or pyarrow.compute.struct_field(array, name) of a struct"
        )
    if not _is_list(stored):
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


def _storage(column: Any) -> Any:
    """`column` without its extension type or dictionary encoding, if it has one."""
    pa = _pyarrow()
    if isinstance(column.type, pa.DictionaryType):  # not its indices, which mean something else in each chunk
        return _storage(
            pa.chunked_array([chunk.dictionary_decode() for chunk in column.chunks], column.type.value_type)
        )
    if isinstance(column.type, pa.BaseExtensionType):
        return _storage(pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type))
    return column


def _is_fixed_list(column: Any) -> bool:
    return isinstance(column.type, _pyarrow().FixedSizeListType)


def _is_list(column: Any) -> bool:
    pa = _pyarrow()
    kinds = pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType
    return type(column.type) in kinds


def _items(lists: Any) -> Any:
    """What the lists hold, end to end. Of a slice, only its own part."""
    return _pyarrow().chunked_array([chunk.flatten() for chunk in lists.chunks], lists.type.value_type)


def _all_items(lists: Any) -> Any:
    """Like `_items`, but of a slice also the parts that were cut away."""
    return _pyarrow().chunked_array([chunk.values for chunk in lists.chunks], lists.type.value_type)


def _lengths(lists: Any) -> torch.Tensor:
    pa = _pyarrow()
    return _numbers(pa.chunked_array([chunk.value_lengths().cast(pa.int64()) for chunk in lists.chunks], pa.int64()))


def _require_no_nulls(column: Any, row_of: RowOf) -> None:
    if column.null_count:
        row = row_of(column.is_null().index(True).as_py())
        raise ValueError(
            f"from_arrow: a JaggedTensor cannot hold nulls, but row {row} is or has one; array.drop_null() drops rows "
            "that are null. To fill them, or nulls inside rows, replace each None in array.to_pylist() and pass that "
            "to jagged.from_rows"
        )


def _to_rows(column: Any, features: Shape) -> tuple[torch.Tensor, torch.Tensor]:
    """The offsets and the values of lists whose lengths vary."""
    lists = _storage(column)
    _require_no_nulls(lists, lambda row: row)
    host = offsets_cache.running_sums(_lengths(lists))
    if hasattr(column.type, "shape"):  # Hugging Face's Array2D and its kin store plain lists, and have the sizes here
        features = tuple(column.type.shape[1:])

    def row_of(item: int) -> int:
        return int(torch.searchsorted(host, item, right=True)) - 1

    return host, _to_tensor(_items(lists), _all_items(lists), features, row_of)


def _to_tensor(column: Any, whole: Any, features: Shape, row_of: RowOf) -> torch.Tensor:
    """Numbers, or lists that all have one shape `F`, as `[len(column), *F]`. `column` was sliced from `whole`."""
    pa, stored = _pyarrow(), _storage(column)
    _require_no_nulls(stored, row_of)
    if pa.types.is_null(stored.type):  # the type of `[]`; as in `collate`, integers change no later promotion
        return torch.empty(0, *features or (), dtype=torch.int64, device="cpu")
    if not _is_list(stored):
        return _numbers(stored)
    whole = _storage(whole)
    if _is_fixed_list(stored):
        size = stored.type.list_size
    elif len(stored):
        size = _common_length(stored, row_of)
    else:
        size = features[0] if features else _length_outside_the_slice(whole)
    items = _to_tensor(_items(stored), _all_items(whole), features and features[1:], lambda item: row_of(item // size))
    if not isinstance(column.type, pa.FixedShapeTensorType):
        return items.unflatten(0, (len(column), size))
    order = column.type.permutation or range(len(column.type.shape))
    return items.view(len(column), *column.type.shape).permute(0, *(axis + 1 for axis in order))


def _common_length(lists: Any, row_of: RowOf) -> int:
    lengths = _lengths(lists)
    if (others := (lengths != lengths[:1]).nonzero()).numel():
        other = int(others[0])
        raise ValueError(
            f"from_arrow: only the outer lists may differ in length, but row {row_of(0)} has an inner list of "
            f"{int(lengths[0])} and row {row_of(other)} one of {int(lengths[other])}, and rows of rows are not "
            "supported; pyarrow.compute.list_flatten(array) makes each inner list a row"
        )
    return int(lengths[0])


def _length_outside_the_slice(whole: Any) -> int:
    sizes = {size for chunk in whole.chunks for size in chunk.value_lengths().drop_null().unique().to_pylist()}
    if len(sizes) != 1:
        raise ValueError(
            "from_arrow: these rows have no inner list to take the size of a feature axis from; pass features=, with a "
            "size for each level of inner lists"
        )
    return sizes.pop()


def _numbers(column: Any) -> torch.Tensor:
    """Numbers without nulls as `[len(column)]`, in Arrow's memory."""
    pa, dtype = _pyarrow(), ARROW_DTYPES.get(str(column.type))
    if dtype is None:
        raise ValueError(
            f"from_arrow: the lists must hold integers, floats or bools, not {column.type}; turn each item of "
            "array.to_pylist() into a number, such as an id or one field of a struct, and pass that to jagged.from_rows"
        )
    if dtype is torch.bool:  # Arrow packs eight into a byte
        return _numbers(column.cast(pa.uint8())).view(torch.bool)
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    if not chunks:
        return torch.empty(0, dtype=dtype, device="cpu")
    memory = chunks[0].buffers()[1]
    # A memory-mapped file is not mutable: an edit that slipped through would kill the process.
    is_usable = len(chunks) == 1 and memory.is_mutable and memory.address % dtype.itemsize == 0
    whole = chunks[0] if is_usable else pa.concat_arrays(chunks)
    return torch.frombuffer(whole.buffers()[1], dtype=dtype, count=len(whole), offset=whole.offset * dtype.itemsize)
