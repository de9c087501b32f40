"""Read Arrow's chunked arrays, whatever their chunks, slices and encodings."""

from typing import Any

import torch

from jagged._base import optional
from jagged._tensor.exports import ARROW_DTYPES


def pyarrow() -> Any:
    return optional.require("pyarrow", "arrow", "from_arrow")


def storage(column: Any) -> Any:
    """`column` without its extension type or dictionary encoding, if it has one. A map is a list of structs."""
    pa = pyarrow()
    if isinstance(column.type, pa.MapType):
        return column.cast(pa.list_(_entries(column.type)))
    if isinstance(column.type, pa.DictionaryType) and column.type.value_type == pa.string_view():
        column = column.cast(pa.dictionary(column.type.index_type, pa.large_string()))  # Arrow cannot decode views
    if isinstance(column.type, pa.DictionaryType):  # not its indices, which mean something else in each chunk
        return storage(pa.chunked_array([chunk.dictionary_decode() for chunk in column.chunks], column.type.value_type))
    if isinstance(column.type, pa.BaseExtensionType):
        return storage(pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type))
    return column


def _entries(kind: Any) -> Any:
    return pyarrow().struct([kind.key_field.with_name("key"), kind.item_field.with_name("value")])


def is_list(kind: Any) -> bool:
    pa = pyarrow()
    return type(kind) in (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType, pa.FixedSizeListType)


def innermost(kind: Any) -> Any:
    """The type within all lists, extension types and dictionaries."""
    while hasattr(kind, "storage_type") or is_list(kind) or pyarrow().types.is_dictionary(kind):
        kind = kind.storage_type if hasattr(kind, "storage_type") else kind.value_type
    return _entries(kind) if isinstance(kind, pyarrow().MapType) else kind


def is_time(kind: Any) -> bool:
    types = pyarrow().types
    return any(test(kind) for test in (types.is_timestamp, types.is_duration, types.is_date, types.is_time))


def is_number(kind: Any) -> bool:
    types = pyarrow().types
    return str(kind) in ARROW_DTYPES or is_time(kind) or types.is_decimal(kind) or types.is_null(kind)


def items(lists: Any) -> Any:
    """What the lists hold, end to end. Of a slice, only its own part."""
    return pyarrow().chunked_array([chunk.flatten() for chunk in lists.chunks], lists.type.value_type)


def all_items(lists: Any) -> Any:
    """Like `items`, but of a slice also the parts that were cut away."""
    return pyarrow().chunked_array([chunk.values for chunk in lists.chunks], lists.type.value_type)


def lengths(lists: Any) -> torch.Tensor:
    """A null list has length 0."""
    pa = pyarrow()
    chunks = [chunk.value_lengths().cast(pa.int64()).fill_null(0) for chunk in lists.chunks]
    return numbers(pa.chunked_array(chunks, pa.int64()))


def counts_of_time(column: Any, unit: str | None) -> Any:
    """Times as int64 counts of `unit`, by default of their own. Dates count days."""
    pa, compute = pyarrow(), optional.require("pyarrow.compute", "arrow", "from_arrow")
    if pa.types.is_date(column.type):  # Parquet keeps only one of Arrow's two kinds
        column = column.cast(pa.date32() if unit is None else pa.timestamp("s"), safe=False)
    own = getattr(column.type, "unit", None)
    column = (column.cast(pa.int32()) if column.type.bit_width == 32 else column).cast(pa.int64())
    if unit in (None, own):
        return column
    rounding = compute.CastOptions(pa.duration(unit), allow_time_truncate=True)  # an overflow is still an error
    return column.cast(pa.duration(own)).cast(options=rounding).cast(pa.int64())


def numbers(column: Any) -> torch.Tensor:
    """Integers, floats or bools without nulls as `[len(column)]`, in Arrow's memory."""
    pa, dtype = pyarrow(), ARROW_DTYPES[str(column.type)]
    if dtype is torch.bool:  # Arrow packs eight into a byte
        return numbers(column.cast(pa.uint8())).view(torch.bool)
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    if not chunks:
        return torch.empty(0, dtype=dtype, device="cpu")
    memory = chunks[0].buffers()[1]
    # A memory-mapped file is not mutable: an edit that slipped through would kill the process.
    is_usable = len(chunks) == 1 and memory.is_mutable and memory.address % dtype.itemsize == 0
    whole = chunks[0] if is_usable else pa.concat_arrays(chunks)
    return torch.frombuffer(whole.buffers()[1], dtype=dtype, count=len(whole), offset=whole.offset * dtype.itemsize)
