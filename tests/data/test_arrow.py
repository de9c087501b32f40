"""`jagged.from_arrow` and `to_arrow`. Arrow's own `to_pylist` is the judge."""

import functools
import gc
import itertools
import re
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import jagged
from jagged import JaggedTensor, from_arrow, testing
from tests.oracle import DEVICE, assert_same_bits, random_rows

pa = pytest.importorskip("pyarrow")
compute, parquet = pytest.importorskip("pyarrow.compute"), pytest.importorskip("pyarrow.parquet")

LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]
DTYPES = [torch.bool, torch.float16, torch.float32, torch.float64]
DTYPES += [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
ROWS = [[1, 2], [], [3], [4, 5, 6]]


def address(array):
    return array.buffers()[-1].address


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_round_trip_of_each_dtype(dtype):
    values = torch.tensor([1, 0, 100, 1, 1, 0, 0, 1, 0, 7, -1]).to(dtype)
    x = jagged.from_lengths(values, [3, 0, 8])
    array = x.to_arrow()
    assert array.to_pylist() == x.tolist()
    assert_same_bits(from_arrow(array).values(), values)
    assert_same_bits(from_arrow(array[2:]).values(), values[3:])


@given(testing.jagged_tensors(dtype=torch.float32, device=DEVICE, slack=2))
def test_round_trip_of_any_shape(x):
    array = x.requires_grad_().to_arrow()
    array.validate(full=True)
    assert array.to_pylist() == x.tolist()
    back = from_arrow(array)
    testing.assert_close(back, x.cpu(), rtol=0, atol=0)
    assert back.offsets().dtype is x.offsets().dtype and back.shape[2:] == x.shape[2:]


def test_features_of_size_0():
    array = random_rows([2, 1], 3, 0).to_arrow()
    assert array.to_pylist() == [[[[]] * 3] * 2, [[[]] * 3]] and from_arrow(array).shape == (2, 2, 3, 0)


@pytest.mark.parametrize("outer", LISTS)
@pytest.mark.parametrize("inner", [None, pa.list_(pa.int16(), 2), pa.list_(pa.int16())], ids=str)
@given(testing.lengths(max_total=30), st.lists(st.integers(0, 9), max_size=4))
def test_any_chunks_of_any_slice(outer, inner, lengths, cuts):
    rows = [[[row, p] if inner else row * 100 + p for p in range(length)] for row, length in enumerate(lengths)]
    whole, cuts = pa.array(rows, outer(inner or pa.int16())), sorted(min(cut, len(rows)) for cut in cuts)
    column = pa.chunked_array([whole[start:stop] for start, stop in itertools.pairwise(cuts)], whole.type)
    x = from_arrow(column, features=2 if inner else ())
    assert x.tolist() == column.to_pylist() and x.dtype is torch.int16


def test_list_views_in_any_order():
    views = pa.ListViewArray.from_arrays([2, 0, 1], [1, 3, 0], [1, 2, 3, None])
    assert from_arrow(views).tolist() == [[3], [1, 2, 3], []]


def test_fixed_size_lists_outside():
    array = pa.array([[[1, 2]] * 3, [[3, 4]] * 3], pa.list_(pa.list_(pa.int8(), 2), 3))[1:]
    x = from_arrow(array)
    assert type(x) is JaggedTensor and x.tolist() == array.to_pylist()
    assert x.values().data_ptr() == address(array) + 6


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_fixed_shape_tensors(order):
    stored = np.arange(3 * 24).reshape(3, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=order)
    tensors = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    dense = stored.transpose(0, *(axis + 1 for axis in order)).tolist()
    assert from_arrow(tensors[1:]).tolist() == dense[1:]
    assert from_arrow(pa.ListArray.from_arrays([0, 1, 3], tensors)).tolist() == [dense[:1], dense[1:]]


class Matrices(pa.ExtensionType):
    """Stored as Hugging Face's Array2D is."""

    shape = (None, 2)

    def __init__(self):
        super().__init__(pa.list_(pa.list_(pa.int32())), "tests.matrices")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def test_an_extension_type_keeps_its_features_without_values():
    rows = [[[1, 2], [3, 4]], []]
    array = pa.ExtensionArray.from_storage(Matrices(), pa.array(rows, Matrices().storage_type))
    assert from_arrow(array).tolist() == rows and from_arrow(array[1:]).shape == (1, 0, 2)


@pytest.mark.parametrize("protocol", ["__arrow_c_array__", "__arrow_c_stream__"])
def test_columns_of_other_libraries(protocol):
    source = pa.array(ROWS) if "array" in protocol else pa.chunked_array([ROWS[:1], ROWS[1:]])
    column = type("Column", (), {protocol: staticmethod(getattr(source, protocol))})()
    assert from_arrow(column).tolist() == ROWS


def test_parquet(tmp_path):
    x = random_rows([3, 0, 2, 1, 4], 2)
    parquet.write_table(pa.table({"x": x.to_arrow()}), tmp_path / "x.parquet", row_group_size=2)
    testing.assert_close(from_arrow(parquet.read_table(tmp_path / "x.parquet")["x"]), x.cpu(), rtol=0, atol=0)


@pytest.mark.parametrize("outer", LISTS)
def test_values_are_shared_and_kept_alive(outer):
    array = pa.array(ROWS, outer(pa.int32()))
    x = from_arrow(pa.chunked_array([array[:0], array[2:]]))
    assert x.values().data_ptr() == address(array) + 8
    del array
    gc.collect()
    assert pa.array([[0] * 6], outer(pa.int32())) and x.tolist() == ROWS[2:]


def test_the_array_does_not_follow_edited_or_moved_values():
    x = jagged.from_rows(ROWS)
    array = x.to_arrow()
    x.zero_().share_memory_()
    assert array.to_pylist() == ROWS


def test_a_memory_mapped_file_is_copied(tmp_path):
    table = pa.table({"x": ROWS})
    with pa.ipc.new_file(tmp_path / "x.arrow", table.schema) as writer:
        writer.write(table)
    column = pa.ipc.open_file(pa.memory_map(str(tmp_path / "x.arrow"))).read_all()["x"]
    values = from_arrow(column[2:]).values()
    assert values.tolist() == [3, 4, 5, 6] and values.untyped_storage().nbytes() == 4 * 8
    assert values.data_ptr() != address(column.chunk(0)) + 2 * 8
    values.zero_()
    assert column.to_pylist() == ROWS


def test_misaligned_values_are_copied():
    memory = pa.py_buffer(bytearray(b"\0" + np.arange(2).tobytes()))[1:]
    x = from_arrow(pa.ListArray.from_arrays([0, 2], pa.Array.from_buffers(pa.int64(), 2, [None, memory])))
    assert x.tolist() == [[0, 1]] and x.values().data_ptr() % 8 == 0


EDITS = [
    "x += 1",
    "x[0] = 0",
    "x[:, 1:] *= 2",
    "x[2:].zero_()",
    "x[x > 2] = 0",
    "x.detach().transpose(0, 1).neg_()",
    "x.data.copy_(x * 2)",
    "x.split(2)[0].fill_(0)",
    "torch.neg(x, out=x)",
    "x.masked_fill_(x > 1, 0)",
    "x.clamp_(max=0)",
    "x.cumsum_(1)",
    "x.index_fill_(0, torch.tensor([0]), 0)",
    "x.normal_()",
    "torch.nn.functional.dropout(x, 1.0, inplace=True)",
    "torch.ops.aten.mul_.Scalar(x, 2)",
]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_edits_are_refused(edit, inference):
    array = pa.array(ROWS, pa.list_(pa.float32()))
    with torch.inference_mode(inference):
        x = from_arrow(array)
        with pytest.raises(RuntimeError, match=r"immutable Arrow array; clone\(\) it first"):
            exec(edit, {"x": x, "torch": torch})
        exec(edit, {"x": x.clone(), "torch": torch})
    assert array.to_pylist() == x.tolist() == ROWS


@pytest.mark.parametrize("edit", ["x.values().zero_()", "x[0].zero_()", "x.view(-1).zero_()"])
def test_an_edit_of_a_plain_alias_is_reported(edit):
    x = from_arrow(pa.array(ROWS))
    exec(edit, {"x": x})
    with pytest.raises(RuntimeError, match=r"edited in place through values\(\) or a row"):
        x + 1


def test_a_read_only_tensor_trains_and_compiles():
    ids, table = from_arrow(pa.array(ROWS)), torch.ones(7, 1, requires_grad=True)
    torch.compile(lambda ids: table[ids].sum(), fullgraph=True, backend="aot_eager")(ids).backward()
    assert table.grad.flatten().tolist() == [0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("rows", "kind"),
    [
        ([[1], [], None, [2]], pa.list_(pa.int8())),
        ([[1], [], [None, 3], [2]], pa.large_list(pa.int8())),
        ([[True], [], [True, None], [False]], pa.list_view(pa.bool_())),
        ([[1, 2], [1, 2], [3, None], [1, 2]], pa.list_(pa.int8(), 2)),
        ([[[1, 2]], [], [[3, 4], None], [[5, 6]]], pa.list_(pa.list_(pa.int8(), 2))),
        ([[[1, 2]] * 3, [], [[3, None]], [[5, 6]]], pa.list_(pa.list_(pa.int8()))),
    ],
)
def test_only_nulls_inside_the_slice_are_refused(rows, kind):
    array = pa.array(rows, kind)
    for column, row in ((array, 2), (array[1:], 1), (pa.chunked_array([array[3:], array]), 3)):
        with pytest.raises(ValueError, match=f"cannot hold nulls, but row {row} is or has one"):
            from_arrow(column)
    assert from_arrow(pa.chunked_array([array[:2], array[3:]])).tolist() == rows[:2] + rows[3:]


@pytest.mark.parametrize(
    ("array", "error", "message"),
    [
        (ROWS, TypeError, "an Arrow array, not list"),
        (pa.table({"ids": ROWS}), TypeError, r"not a table; pass table\[name\] for one of \['ids'\]"),
        (pa.array([1]), ValueError, "lists, not of int64"),
        (pa.array([["a"]]), ValueError, "times or structs, not string"),
        (pa.array([[], [None]]), ValueError, "row 1 is or has one"),
        (pa.array([functools.reduce(lambda inner, _: [inner], range(20), 1)]), ValueError, "more than 16 levels"),
        (pa.array([[], [[1]], [[2], [3, 4]]]), ValueError, "row 1 has an inner list of 1 and row 2 one of 2"),
    ],
)
def test_what_from_arrow_refuses(array, error, message):
    with pytest.raises(error, match=message):
        from_arrow(array)


@pytest.mark.parametrize(("dtype", "way_out"), [(torch.bfloat16, "x.float"), (torch.complex64, "view_as_real")])
def test_dtypes_that_arrow_lacks(dtype, way_out):
    with pytest.raises(ValueError, match=f"no type for {dtype}; .*{way_out}"):
        (x := jagged.from_rows(ROWS, dtype=dtype)).to_arrow()
    if x.is_complex():
        assert torch.view_as_real(x).to_arrow().to_pylist() == [[[item, 0] for item in row] for row in ROWS]
    else:
        assert x.float().to_arrow().to_pylist() == ROWS


def test_the_array_does_not_follow_edited_offsets():
    x = jagged.from_rows(ROWS)
    array = x.to_arrow()
    x.offsets()[1] = 1
    assert array.to_pylist() == ROWS


def test_without_pyarrow(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ModuleNotFoundError, match="from_arrow needs pyarrow"):
        from_arrow(None)
    with pytest.raises(ModuleNotFoundError, match="to_arrow needs pyarrow"):
        jagged.from_rows(ROWS).to_arrow()


@pytest.mark.parametrize("outer", LISTS)
@pytest.mark.parametrize("inner", [pa.list_, pa.large_list_view])
def test_a_slice_without_inner_lists_takes_their_size_from_the_rest(outer, inner):
    array = pa.array([[[[1, 2]] * 3, None], [], []], outer(inner(inner(pa.int8()))))
    for column in (array[1:], pa.chunked_array([array[1:2], array[2:]])):
        x = from_arrow(column)
        assert (x.shape, x.dtype) == ((2, 0, 3, 2), torch.int8)


@pytest.mark.parametrize(
    "array",
    [
        pa.array([[], []], pa.list_(pa.list_(pa.int8()))),
        pa.array([[[1], [2, 3]], [], []])[1:],
        pa.chunked_array([], pa.list_(pa.list_(pa.int8()))),
    ],
    ids=["none", "uneven", "no chunks"],
)
def test_features_are_required_where_the_data_does_not_tell(array):
    with pytest.raises(ValueError, match=r"no inner list .* pass features="):
        from_arrow(array)
    assert from_arrow(array, features=5).shape == from_arrow(array, features=[5]).shape == (len(array), 0, 5)


@pytest.mark.parametrize("features", [3, (), (2, 1)])
@pytest.mark.parametrize("outer", [pa.list_, functools.partial(pa.list_, list_size=1)], ids=["list", "fixed"])
def test_features_are_checked(outer, features):
    array = pa.array([[[1, 2]]], outer(pa.list_(pa.int8())))
    assert from_arrow(array, features=2).tolist() == [[[1, 2]]]
    with pytest.raises(ValueError, match=r"features is \[.*\], but the array's are \[2\]"):
        from_arrow(array, features=features)


def test_lists_that_are_all_empty():
    x = from_arrow(pa.array([[], []]))
    assert x.tolist() == [[], []] and torch.cat([x, jagged.from_rows([[2**24 + 1]])]).values().tolist() == [2**24 + 1]
    assert from_arrow(pa.array([[], []]), features=(3, 2)).shape == (2, 0, 3, 2)
    assert from_arrow(pa.array([[[], []], []])).shape == (2, 2, 0)


def encoded(rows):
    lists = pa.array(rows)
    return pa.ListArray.from_arrays(lists.offsets, lists.values.dictionary_encode(null_encoding="encode"))


def test_dictionaries_give_their_values():
    column = pa.chunked_array([encoded([[7, 9], [7]]), encoded([[5], [], [9, 7]])[1:]])
    assert from_arrow(column).tolist() == [[7, 9], [7], [], [9, 7]]
    assert from_arrow(pa.DictionaryArray.from_arrays([3, 0, 3], pa.array(ROWS))).tolist() == [ROWS[3], ROWS[0], ROWS[3]]
    with pytest.raises(ValueError, match="row 1 is or has one"):
        from_arrow(encoded([[7], [None]]))


def replaced(rows, replace):
    return jagged.from_rows([[replace(item) for item in row or []] for row in rows])


@pytest.mark.parametrize("form", [pa.array, lambda rows: pa.chunked_array([rows])], ids=["array", "chunked"])
@pytest.mark.parametrize(
    ("rows", "advice", "follow", "expected"),
    [
        ([[1], None], "array.drop_null()", lambda array: from_arrow(array.drop_null()), [[1]]),
        ([[1, None], None], "fill_null=0", lambda array: from_arrow(array, fill_null=0), [[1, 0], []]),
        (
            [[[1], [2, 3]], [[]]],
            "pyarrow.compute.list_flatten(array)",
            lambda array: from_arrow(compute.list_flatten(array)),
            [[1], [2, 3], []],
        ),
        ([["a", "b"], []], "each item of array.to_pylist()", lambda a: replaced(a.to_pylist(), ord), [[97, 98], []]),
        (
            [4, 5, 6],
            "jagged.from_lengths(torch.tensor(array.to_pylist()), lengths)",
            lambda array: jagged.from_lengths(torch.tensor(array.to_pylist()), [2, 1]),
            [[4, 5], [6]],
        ),
        (
            [{"a": [1]}],
            "pyarrow.compute.struct_field(array, name)",
            lambda array: from_arrow(compute.struct_field(array, "a")),
            [[1]],
        ),
    ],
)
def test_advice_can_be_followed(form, rows, advice, follow, expected):
    with pytest.raises(ValueError, match=re.escape(advice)):
        from_arrow(form(rows))
    assert follow(form(rows)).tolist() == expected
