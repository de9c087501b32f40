"""`from_rows` and `collate` on rows of rows, audio, images and lists of dicts."""

import functools
import io
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import jagged
from jagged import JaggedTensor, collate, from_rows, testing
from tests.oracle import as_lists, gradients, randn

SHAPES = {
    "audio": (-1, [(2, 5), (2, 0), (2, 3)]),
    "images": ((2, 1), [(3, 2, 4), (3, 1, 1), (3, 5, 0)]),
    "channels last": ([0, 1], [(2, 4, 3), (1, 1, 3)]),
    "matrices": ((0, -1), [(2, 2), (0, 0), (3, 3)]),
    "volumes": ((0, 2, 3), [(1, 2, 3, 4), (4, 2, 1, 2)]),
    "one shape": ((1, 2), [(3, 2, 2)] * 2),
}
USERS = [
    {"age": 30, "visits": [{"day": 1, "shop": "a", "events": [{"item": 5, "at": [0.5, 1.0]}] * 2}]},
    {"age": 41, "visits": []},
    {
        "age": 52,
        "visits": [
            {"day": 2, "shop": "b", "events": []},
            {"day": 4, "shop": "c", "events": [{"at": [2.0, 3.0], "item": 2**40}]},
        ],
    },
]


@pytest.mark.parametrize("join", [from_rows, collate])
@pytest.mark.parametrize(("dims", "shapes"), SHAPES.values(), ids=SHAPES)
def test_rows_that_vary_along_any_axes(join, dims, shapes):
    rows = [randn(*shape, requires_grad=True) for shape in shapes]
    x = join(rows, ragged_dims=dims)
    assert type(x) is JaggedTensor and x.shape == (len(rows), *map(max, zip(*shapes, strict=True)))
    assert x.values().numel() == sum(row.numel() for row in rows)
    testing.assert_close(x, rows)
    weights = [randn(*shape) for shape in shapes]
    torch.testing.assert_close(gradients(x.unbind(), weights, rows), weights)
    testing.assert_close(join([row.detach().cpu().numpy() for row in rows], ragged_dims=dims), x.cpu())
    testing.assert_close(join([rows, [], rows[:1]], ragged_dims=dims, depth=2), [rows, [], rows[:1]])


def test_lists_and_empty_rows():
    x = from_rows([[[1, 2, 3], [4, 5, 6]], [], [[], []], np.array([]), [[7], [8]]], ragged_dims=1)
    assert x.dtype is torch.int64 and x.shape == (5, 2, 3) and x.lengths().tolist() == [3, 0, 0, 0, 1]
    assert from_rows([], ragged_dims=(0, 1)).shape == (0, 0, 0)
    images = from_rows([torch.ones(3, 2, 5), torch.ones(3, 4, 1)], ragged_dims=(1, 2))
    assert (images.lengths(2).tolist(), images.lengths(3).tolist()) == ([2, 4], [5, 1])


@pytest.mark.parametrize("join", [from_rows, collate])
def test_equal_lengths_change_nothing(join):
    for rows in [[[1, 2], [3, 4]]] * 2, np.ones((2, 2, 2)), [torch.ones(2, 2)] * 2, [[], []], [[[]]]:
        x = join(list(rows), depth=2)
        assert x.dim() == 3 and type(x.sum(2)) is type(x.lengths(2)) is JaggedTensor


@pytest.mark.parametrize("join", [from_rows, collate])
def test_empty_rows_keep_their_features(join):
    x = from_rows([[torch.ones(3, 2, dtype=torch.int8)], []], depth=2)
    for empty in x[1], np.ones((0, 4, 2), np.int8):
        joined = join([[], empty], depth=2)
        assert (joined.shape, joined.dtype) == ((2, 0, 0, 2), torch.int8)


def test_any_depth():
    rows = functools.reduce(lambda inner, _: [inner, []], range(10), [1, 2])
    x = from_rows(rows, depth=10)
    assert x.tolist() == rows and x.cumsum(-1).values().tolist() == [1, 3]
    torch.save(x, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == rows


def through_parquet(records):
    pd.DataFrame(records).to_parquet(file := io.BytesIO())
    return pd.read_parquet(file)


def test_nested_lists_as_pandas_and_arrow_hold_them():
    pa, rows = pytest.importorskip("pyarrow"), [[[2**40, 2], []], [], [[3]]]
    for form in through_parquet({"a": rows})["a"], pa.array(rows), pa.chunked_array([rows[:1], rows[1:]]):
        assert from_rows(form, depth=2).tolist() == rows
    assert collate(through_parquet({"a": rows}).to_dict("records"), depth={"a": 2})["a"].tolist() == rows


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[[1], [2, 3]]], {}, "as in depth=2"),
        ([torch.ones(2, 3), torch.ones(2, 4)], {}, "Name the axes that vary in ragged_dims"),
        ([[[1]], [[2], None]], {"depth": 2}, "row (1, 1) is missing"),
        ([[], [[[1]], [[2], [None]]]], {"depth": 3}, "row (1, 1, 1) has a missing value"),
        ([[1, 2]], {"depth": 2}, "row (0, 0) is a number; wrap it in a list, or pass a smaller depth"),
        ([[1]], {"depth": 0}, "from 1 to 16, but it is 0"),
        ([torch.ones(2, 3)], {"ragged_dims": 2}, "without the batch axis"),
        ([torch.ones(2, 3)], {"ragged_dims": (1, -1)}, "names an axis twice"),
        ([torch.ones(2, 3)], {"ragged_dims": ()}, "must name an axis"),
        ([torch.ones(2, 3), torch.ones(1, 4)], {"ragged_dims": 1}, "row 0 has shape [2, 3] and row 1 has [1, 4]"),
        ([torch.ones(2, 3), torch.ones(4)], {"ragged_dims": -1}, "row 0 has shape [2, 3] and row 1 has [4]"),
        ([from_rows([[1]]).t()], {}, "needs one batch axis first"),
    ],
)
@pytest.mark.parametrize("join", [from_rows, collate])
def test_errors(join, rows, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        join(rows, **options)


def assert_users(batch):
    visits, events = batch["visits"], batch["visits"]["events"]
    assert batch["age"].tolist() == [30, 41, 52] and visits["shop"] == [["a"], [], ["b", "c"]]
    assert visits["day"].tolist() == [[1], [], [2, 4]] and events["item"].tolist() == [[[5, 5]], [], [[], [2**40]]]
    assert events["at"].shape == (3, 2, 2, 2) and as_lists(events["at"])[2][1].tolist() == [[2, 3]]
    assert visits["day"].offsets() is events["item"].offsets() is events["at"].offsets()
    assert events["item"].offsets(2) is events["at"].offsets(2)


@pytest.mark.parametrize("ragged", [None, True, ["visits"]])
def test_lists_of_dicts(ragged):
    assert_users(collate(USERS, ragged=ragged))
    assert_users(collate(through_parquet(USERS).to_dict("records"), ragged=ragged))


def test_lists_of_dicts_from_a_worker():
    (batch,) = DataLoader(USERS, 3, num_workers=1, collate_fn=collate, timeout=60)
    assert_users(batch)


def test_lists_of_dicts_are_jagged_at_any_lengths():
    batch = collate([[{"a": 1, "b": (0.5, True)}], [{"a": 2, "b": (1, False)}]])
    assert all(type(field) is JaggedTensor for field in (batch["a"], *batch["b"]))
    assert (batch["b"][0].dtype, batch["b"][1].dtype) == (torch.float32, torch.bool)
    assert collate([[[{"a": 1}], []]])["a"].tolist() == [[[1], []]]


def test_lists_of_dicts_that_stay_whole():
    chats = [{"chat": [{"role": "user", "calls": []}, {"text": "hello"}]}]
    assert collate(chats, ragged=True)["chat"] == [chats[0]["chat"]]
    assert collate(USERS, ragged=False)["visits"] == [user["visits"] for user in USERS]


def test_lists_of_dicts_with_other_keys():
    samples = [{"ids": [1], "notes": [{"a": 1}, {"b": 2}]}]
    with pytest.raises(ValueError, match="to leave such lists whole, name the other fields in `ragged`"):
        collate(samples)
    assert collate(samples, ragged=["ids"])["notes"] == [samples[0]["notes"]]


def test_names_tell_the_fields_of_empty_lists():
    ragged = {"visits.day": torch.int16, "visits.events.item": None}
    for samples in USERS[1:2], [{"visits": USERS[2]["visits"][:1]}], USERS:
        visits = collate(samples, ragged=ragged, depth={"visits.events.item": 2})["visits"]
        assert (visits["day"].dtype, visits["day"].dim(), visits["events"]["item"].dim()) == (torch.int16, 2, 3)


def test_a_list_within_each_dict():
    samples = [{"clicks": [{"tags": [1]}, {"tags": [2, 3]}]}]
    with pytest.raises(ValueError, match=re.escape("sample (0, 1) has 2; pass depth={'clicks.tags': 2}")):
        collate(samples)
    assert collate(samples, depth={"clicks.tags": 2})["clicks"]["tags"].tolist() == [[[1], [2, 3]]]


def test_options_by_name_and_for_all():
    samples = [{"audio": torch.ones(2, 3), "size": torch.ones(4)}] * 2
    for options in {"ragged_dims": {"audio": -1}}, {"ragged": ["audio"], "ragged_dims": -1}:
        batch = collate(samples, **options)
        assert batch["audio"].lengths().tolist() == [3, 3] and type(batch["size"]) is torch.Tensor


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([[{"a": 1}], [{"a": 1}, {"b": 1}]], {}, "sample (0, 0) has ['a'] and sample (1, 1) has ['b']"),
        (
            [[{"a": 1}], [{"a": None}]],
            {},
            "field 'a' must have one kind of value throughout, but sample (1, 0) has None",
        ),
        ([[{"a": 1}, None]], {}, "sample (0, 1) has None"),
        ([[None, {"a": 1}]], {}, "sample (0, 0) has None"),
        ([{"a": [1]}], {"depth": {"b": 2}}, "`depth` names ['b']"),
        ([[1]], {"ragged_dims": {"b": 0}}, "bare sequences, so pass one ragged_dims for all"),
    ],
)
def test_errors_of_fields(samples, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        collate(samples, **options)


def test_a_keyed_batch_needs_no_copy():
    """As TorchRec's KeyedJaggedTensor holds it: key after key, with int32 offsets."""
    values, offsets = torch.arange(7), torch.tensor([0, 2, 2, 3, 4, 7, 7], dtype=torch.int32)
    x = JaggedTensor(values, offsets).unflatten(0, (2, 3))
    assert x.tolist() == [[[0, 1], [], [2]], [[3], [4, 5, 6], []]] and x.lengths().shape == (2, 3)
    assert x.values().data_ptr() == values.data_ptr() and x.offsets() is offsets
    assert x[1].values().data_ptr() == values[3:].data_ptr()
    swapped = x.transpose(0, 1).contiguous().transpose(0, 1)
    assert torch.equal(swapped.values(), values) and torch.equal(swapped.offsets(), offsets)
    assert jagged.from_lengths(x.values(), x.lengths().flatten()).tolist() == x.flatten(0, 1).tolist()


def test_a_small_cnn():
    nn, rows = torch.nn, [randn(3, *size, requires_grad=True) for size in [(8, 12), (9, 8), (8, 12), (16, 5)]]
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, 2, 1)
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)).to(rows[0])
    results = net(collate(rows, ragged_dims=(1, 2))), torch.cat([net(row[None]) for row in rows])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(r.square().sum(), [*rows, *net.parameters()]) for r in results))
