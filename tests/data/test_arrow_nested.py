"""`from_arrow` on nested lists, structs, times and nulls. Arrow's own `to_pylist` is the judge."""

import datetime
import decimal
import io
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged import from_arrow, testing
from tests.data.test_shapes import USERS, assert_users
from tests.oracle import DEVICE

pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]


def saved(array, **options):
    parquet.write_table(pa.table({"a": array}), file := io.BytesIO(), row_group_size=2, **options)
    return parquet.read_table(file)["a"]


@given(testing.jagged_tensors(dtype=torch.float32, device=DEVICE, depth=st.integers(2, 3)))
def test_round_trip(x):
    array, depth = x.to_arrow(), len(x._layout.ragged)
    array.validate(full=True)
    assert array.to_pylist() == x.tolist()
    back = from_arrow(array, depth=depth)
    assert torch.equal(back, x.cpu()) and from_arrow(array[1:], depth=depth).tolist() == x.tolist()[1:]


def maybe(strategy):
    return st.none() | strategy


@given(
    st.lists(maybe(st.lists(maybe(st.lists(maybe(st.integers(0, 9)), max_size=3)), max_size=3)), max_size=5),
    st.sampled_from(LISTS),
    st.sampled_from(LISTS),
    st.integers(0, 5),
)
def test_nulls_at_every_level_of_any_chunks(rows, outer, inner, cut):
    array = pa.array(rows, outer(inner(pa.uint16())))
    column = pa.chunked_array([array[cut:], array[:cut]])
    expected = [[[7 if v is None else v for v in own or []] for own in row or []] for row in column.to_pylist()]
    assert from_arrow(column, depth=2, fill_null=7).tolist() == expected


def test_values_are_shared_and_read_only():
    array = pa.array([[[{"a": 1}], []], [[{"a": 2}]]])
    x = from_arrow(array)["a"]
    assert x.values().data_ptr() == array.buffers()[-1].address
    for view in x, x[1], x.flatten(0, 1), x[:, 1:], jagged.from_lengths(x, [2]):
        with pytest.raises(RuntimeError, match="immutable Arrow array"):
            view.zero_()


@pytest.mark.parametrize("form", [pa.array, lambda rows: saved(pa.array(rows))], ids=["array", "parquet"])
def test_structs_give_what_collate_gives(form):
    column = form([user["visits"] for user in USERS])
    assert_users({"age": torch.tensor([30, 41, 52]), "visits": from_arrow(column)})
    empty = from_arrow(column[1:2], features={"events.at": 2})
    assert empty["events"]["at"].shape == (1, 0, 0, 2) and empty["shop"] == [[]]


def test_depth_within_structs():
    kind = pa.struct({"id": pa.int8(), "tags": pa.list_(pa.int8()), "xy": pa.list_(pa.int8(), 2)})
    array = pa.array([[{"id": 1, "tags": [2], "xy": [3, 4]}, {"id": 5, "tags": [], "xy": [6, 7]}]], pa.list_(kind))
    with pytest.raises(ValueError, match=r"in field 'tags', .* depth=2"):
        from_arrow(array)
    for depth in 2, {"tags": 2}:
        batch = from_arrow(array, depth=depth)
        assert [len(x._layout.ragged) for x in batch.values()] == [1, 2, 1] and batch["tags"].tolist() == [[[2], []]]


def test_null_structs_and_fields():
    array = saved(pa.array([[{"a": 1, "b": None, "c": [1.0]}, None], None, [{"a": None, "b": True, "c": None}]]))
    batch = from_arrow(array, fill_null={"a": -1, "b": False, "c": 0.5})
    assert {name: x.tolist() for name, x in batch.items()} == {
        "a": [[1, -1], [], [-1]],
        "b": [[False, False], [], [True]],
        "c": [[[1.0], [0.5]], [], [[0.5]]],
    }
    with pytest.raises(
        ValueError, match=re.escape("cannot hold; give one that it can, by name as in fill_null={'b': 0}")
    ):
        from_arrow(array, fill_null=-1)
    with pytest.raises(ValueError, match="in field 'b', a JaggedTensor cannot hold nulls, but row 0"):
        from_arrow(array, fill_null={"a": 0})


@pytest.mark.parametrize(
    ("array", "fill", "expected"),
    [
        (pa.array([None, None]), 0, [[], []]),
        (pa.array([[None], []]), 0.5, [[0.5], []]),
        (pa.array([[1, None], None], pa.list_(pa.int8(), 2)), 3, [[1, 3], []]),
        (pa.array([[[1, None], None]], pa.list_(pa.list_(pa.int8(), 2))), 3.0, [[[1, 3], [3, 3]]]),
        (pa.array([[2**63, None]], pa.list_(pa.uint64())), 2**64 - 1, [[2**63, 2**64 - 1]]),
        (pa.ListArray.from_arrays([0, 1, 2], [5, 6], mask=pa.array([True, False])), 0, [[], [6]]),
        (pa.ListArray.from_arrays([0, 2], pa.array([7, None]).dictionary_encode(null_encoding="encode")), 0, [[7, 0]]),
        (pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.int8(), (2, 1)), pa.array([None, [1, None]], pa.list_(pa.int8(), 2))
        ), 4, [[], [[1], [4]]]),
        (pa.array([[decimal.Decimal("1.25"), None]]), 0, [[1.25, 0]]),
    ],
)  # fmt: skip
def test_fill_null(array, fill, expected):
    assert from_arrow(array, fill_null=fill).tolist() == expected


def test_lists_that_are_all_empty_have_any_depth():
    assert from_arrow(pa.array([[], []]), depth=3).shape == (2, 0, 0, 0)
    assert from_arrow(pa.array([[[]], []]), depth=2, features=3).shape == (2, 1, 0, 3)


DAY = datetime.datetime(1970, 1, 3, tzinfo=datetime.timezone.utc)


@pytest.mark.parametrize(
    ("item", "kind", "count"),
    [
        (DAY, pa.timestamp("s"), 172_800),
        (DAY, pa.timestamp("ns", "Asia/Tokyo"), 172_800 * 10**9),
        (DAY.date(), pa.date32(), 2),
        (DAY.date(), pa.date64(), 2),
        (datetime.timedelta(2), pa.duration("ms"), 172_800_000),
    ],
    ids=str,
)
def test_times(item, kind, count):
    array = pa.array([[item, None], []], pa.list_(kind))
    x = from_arrow(array, fill_null=-1)
    assert x.dtype is torch.int64 and x.tolist() == [[count, -1], []]
    for column in array, saved(array), saved(array, use_deprecated_int96_timestamps=True):
        assert from_arrow(column, fill_null=0, time_unit="s").tolist() == [[172_800, 0], []]


def test_a_time_too_late_for_its_unit():
    with pytest.raises(ValueError, match="out of bounds"):
        from_arrow(pa.array([[datetime.datetime(9999, 1, 1)]]), time_unit="ns")


@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        ([[1]], {"depth": 2}, ValueError, "depth is 2, but there are only 1 levels"),
        ([[{"a": 1}]], {"depth": {"a": 2}}, ValueError, "in field 'a', depth is 2"),
        (
            [[{"a": 1}]],
            {"fill_null": {"b": 2}},
            ValueError,
            "`fill_null` names ['b'], but the numeric fields are ['a']",
        ),
        ([[[1]], [[2], None]], {"depth": 2}, ValueError, "row 1 is or has one; with fill_null=0"),
        ([[], [{"a": 1}, None]], {}, ValueError, "row 1 is or has one"),
        ([[1, None]], {"fill_null": float("nan")}, ValueError, "fill_null is nan, which torch.int64 cannot hold"),
        ([[1, None]], {"fill_null": 0.5}, ValueError, "which torch.int64 cannot hold"),
        ([[1], None], {"fill_null": []}, TypeError, "must be a number"),
        ([[1]], {"time_unit": "h"}, ValueError, "time_unit must be"),
    ],
)
def test_errors(rows, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        from_arrow(pa.array(rows), **options)


def test_a_map_is_a_list_of_keys_and_values():
    kind = pa.map_(pa.int64(), pa.float32())
    found = from_arrow(pa.array([[(9, 9.0)], [(1, 0.5), (2, 1.0)], []], kind)[1:])
    assert (found["key"].tolist(), found["value"].tolist()) == ([[1, 2], []], [[0.5, 1.0], []])
    found = from_arrow(pa.array([[{"counts": [(1, 0.5)]}, {"counts": []}]], pa.list_(pa.struct({"counts": kind}))))
    assert found["counts"]["key"].tolist() == [[[1], []]]


def test_categories_as_polars_gives_them():
    shops = pa.DictionaryArray.from_arrays(pa.array([1, 0], pa.uint32()), pa.array(["a", "b"], pa.string_view()))
    visits = pa.StructArray.from_arrays([shops, pa.array([5, 6])], ["shop", "item"])
    found = from_arrow(pa.ListArray.from_arrays([0, 0, 2], visits))
    assert (found["shop"], found["item"].tolist()) == ([[], ["b", "a"]], [[], [5, 6]])
