"""Rows, lengths and position ids in the forms in which people have them."""

import collections
import functools
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given

import jagged
from jagged import from_position_ids, from_rows, testing

BIG = 2**24 + 1  # float32 cannot hold it
ROWS = [[BIG, 2], [], [3]]
MATRICES = [[[1, 2], [3, 4]], [], [[5, 6]]]


def objects(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def series(items, **options):
    return pd.Series(items, index=range(len(items), 0, -1), **options)


@pytest.mark.parametrize("join", [from_rows, jagged.collate])
@pytest.mark.parametrize("ids", [list, np.array, torch.tensor, series])
@pytest.mark.parametrize(
    "empty",
    [[], torch.tensor([]), np.array([]), np.array([], object), pd.Series([]), pd.Series([], dtype=float), pa.array([])],
    ids=lambda empty: type(empty).__name__,
)
def test_an_empty_row_rounds_no_ids(join, ids, empty):
    x = join([empty, ids([BIG, 5]), empty])
    assert (x.tolist(), x.dtype) == ([[], [BIG, 5], []], torch.int64)


def test_an_empty_row_with_features_rounds_no_ids_when_compiled_either():
    rows = [torch.tensor([[BIG, 5]]), torch.empty(0, 2)]
    for join in (from_rows, torch.compile(lambda rows: from_rows(rows), backend="aot_eager", fullgraph=True)):
        assert join(rows).tolist() == [[[BIG, 5]], []]


def test_promotion_takes_no_detour_and_keeps_gradients():
    assert from_rows([[0.1], np.array([0.2])]).tolist() == [[0.1], [0.2]]
    leaves = [torch.ones(size, requires_grad=True) for size in (0, 2, ())]
    from_rows([leaves[0], [leaves[1].double()], [[leaves[2], 1.0]]]).sum().backward()
    assert [leaf.grad.tolist() for leaf in leaves] == [[], [1, 1], 1]


@pytest.mark.parametrize("outer", [list, objects, series, iter])
@pytest.mark.parametrize("rows", [ROWS, MATRICES], ids=["ids", "matrices"])
@pytest.mark.parametrize(
    "inner",
    [np.array, objects, series, collections.deque, lambda row: objects([np.array(item)[()] for item in row])],
    ids=["array", "objects", "series", "deque", "nested objects"],
)
def test_each_form_gives_what_lists_give(outer, rows, inner):
    testing.assert_close(from_rows(outer([inner(row) for row in rows])), from_rows(rows))


@pytest.mark.parametrize(
    "rows",
    [
        pa.array(ROWS),
        pa.chunked_array([ROWS]),
        pd.Series(ROWS, dtype=pd.ArrowDtype(pa.list_(pa.int64()))),
        [series(row, dtype="Int64") for row in ROWS],
        [series(row, dtype="category") for row in ROWS],
        [np.ma.array(row) for row in ROWS],
    ],
)
def test_other_columns(rows):
    assert from_rows(rows).tolist() == ROWS


def test_nan_among_floats_is_a_number():
    for row in ([np.nan, 1.0], series([np.nan, 1.0]), pa.array([np.nan, 1.0]), objects([np.nan, 1.0])):
        assert from_rows([row]).isnan().tolist() == [[True, False]]


def test_a_frame_in_long_form():
    frame = pd.DataFrame({"user": [30, 10, 30, 20, 30], "item": [1, 2, 3, 4, 5]}).sort_values("user", kind="stable")
    groups, items, expected = frame.groupby("user"), torch.tensor(frame["item"].to_numpy()), [[2], [4], [1, 3, 5]]
    assert jagged.from_lengths(items, groups.size()).tolist() == expected
    assert jagged.from_row_ids(items, groups.ngroup()).tolist() == expected
    assert from_position_ids(items, groups.cumcount()).tolist() == expected
    assert (
        from_rows(groups["item"].agg(list)).tolist() == from_rows(row for _, row in groups["item"]).tolist() == expected
    )
    assert from_rows(part for _, part in groups).tolist()[2] == [[30, 1], [30, 3], [30, 5]]
    with pytest.raises(TypeError, match=r"not a DataFrame; pass one column, as in rows\[name\]"):
        from_rows(frame)


@pytest.mark.parametrize(
    "form",
    [
        series,
        objects,
        pa.array,
        functools.partial(series, dtype="Int64"),
        lambda items: np.array(items[::-1], ">i2")[::-1],
    ],
)
def test_forms_of_lengths(form):
    dense = torch.tensor([[1, 2], [3, 4], [5, 6]])
    assert jagged.from_lengths(dense[:, 0], form([2, 0, 1])).tolist() == [[1, 3], [], [5]]
    assert jagged.from_dense(dense, form([2, 0, 1])).tolist() == [[1, 2], [], [5]]
    assert list(jagged.TokenBudgetSampler(form([2, 0, 1]), 2, shuffle=False)) == [[0, 1], [2]]


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 1)


def circle():
    first, second = [], []
    first += [second] * 50
    second += [first] * 50
    return first


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (lambda: None, r"is missing: it is None; drop it, or put \[\] there"),
        (lambda: np.nan, "is missing: it is nan"),
        (lambda: pd.NA, "is missing: it is <NA>"),
        (lambda: [1, None], "has a missing value, None"),
        (lambda: [[1], None], "has a missing value, None"),
        (lambda: series([BIG, None], dtype="Int64"), "has a missing value, <NA>"),
        (lambda: pa.chunked_array([[BIG, None]]), "has a missing value, None"),
        (lambda: pa.array([[BIG, None]]), "has a missing value, None"),
        (lambda: np.ma.array([1, 2], mask=[False, True]), "has a missing value, None"),
        (lambda: [[], [1, 2]], "has inner lists of 0 and of 2 items"),
        (lambda: [[[], []], [[], [1]]], "has inner lists of 0 and of 1 items"),
        (lambda: objects([np.ones(1), np.ones(2)]), "has inner lists of 1 and of 2 items"),
        (lambda: [torch.ones(2, 1), torch.ones(2, 3)], "has inner lists of 1 and of 3 items"),
        (lambda: [[], 1], "has numbers beside lists"),
        (lambda: [1, circle()], "has numbers beside lists"),
        (lambda: [{"a": 1}], "holds a dict"),
        (lambda: ["a"], "holds a str"),
        (lambda: np.array(["2020"], "datetime64[ns]"), "holds a datetime64"),
        (lambda: "[1, 2]", "is a str"),
        (lambda: {1, 2}, "is a set"),
        (lambda: 3, "is a number; wrap it in a list"),
        (lambda: [2**70], "has a number that torch cannot hold"),
        (lambda: [from_rows([[1]])], "holds a JaggedTensor; pass a larger depth"),
        (lambda: nested(5000), "is nested more than 16 levels deep"),
        (circle, "is nested more than 16 levels deep, or contains itself"),
    ],
)
def test_the_row_at_fault_is_named(row, message):
    with pytest.raises(ValueError, match=f"row 1 {message}"):
        from_rows([[], row()])


def test_the_deepest_row():
    assert from_rows([nested(16)]).dim() == 17
    with pytest.raises(ValueError, match="more than 16 levels"):
        from_rows([nested(17)])


def test_inner_lists_that_are_empty_in_one_row_only():
    assert from_rows([[[], []], [[]]]).shape == (2, 2, 0)
    with pytest.raises(ValueError, match=r"row 0 has shape \[1, 0\] and row 1 has \[1, 2\]"):
        from_rows([[[]], [[1, 2]]])


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        (lambda: [1, None], "entry 1 is missing: it is None"),
        (lambda: series([1, None], dtype="Int64"), "entry 1 is missing: it is <NA>"),
        (lambda: series([1.0, 2.0]), "not torch.float64; convert each with int()"),
        (lambda: series(["a"]), "entry 0 is a str"),
        (lambda: [1, circle()], "entry 1 is a list"),
        (lambda: pd.DataFrame({"user": [1], "size": [3]}), "must be 1-D"),
    ],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jagged.from_lengths(torch.ones(3), lengths())


@given(testing.jagged_tensors())
def test_positions_give_back_the_rows_that_have_values(x):
    expected = [row for row in x.unbind() if len(row)]
    testing.assert_close(from_position_ids(x.values(), x.positions().values()), expected)
    testing.assert_close(from_position_ids(x, x.positions() + 2), expected)


def test_position_ids_of_a_batch():
    values = torch.arange(8.0).view(2, 4).requires_grad_()
    x = from_position_ids(values, torch.tensor([[0, 1, 0, 1], [2, 3, 7, 8]]))  # row 1 seems to go on from row 0
    assert x.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]] and x.values().data_ptr() == values.data_ptr()
    x[:, 0].sum().backward()
    assert values.grad.tolist() == [[1, 0, 1, 0]] * 2
    assert from_position_ids(values, np.array([[0, 0, 1, 2]])).lengths().tolist() == [1, 3, 1, 3]


@pytest.mark.parametrize(
    ("values", "positions", "message"),
    [
        (torch.ones(1, 3), torch.arange(3), "need 1 position ids, but there are 3"),
        (torch.ones(1, 3), torch.arange(2)[None], "it has 2 columns, but a row has length 3"),
        (torch.ones(2), torch.ones(2), "position_ids must be integers"),
        (from_rows([[1], [2, 3]]).t(), from_rows([[0], [0, 1]]), r"values must be like \[B, j, \*F\]"),
    ],
)
def test_bad_position_ids(values, positions, message):
    with pytest.raises(ValueError, match=message):
        from_position_ids(values, positions)


def test_dispatch_alone_selects_a_row_as_a_view():
    x = jagged.from_lengths(torch.arange(5.0), [2, 3])
    with torch._C.DisableTorchFunctionSubclass():
        row = torch.ops.aten.select.int(x, 0, 1)
    assert row.tolist() == [2, 3, 4]
    row.neg_()
    assert x.tolist() == [[0, 1], [-2, -3, -4]]
