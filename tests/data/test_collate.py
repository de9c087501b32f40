"""`jagged.collate`, alone and in a DataLoader."""

import collections
import functools
import io
import multiprocessing.reduction
import pickle
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

import jagged
from jagged import JaggedTensor, collate, testing
from jagged._structure import offsets_cache

Pair = collections.namedtuple("Pair", "source target")

FORMS = {
    "list": torch.Tensor.tolist,
    "tensor": lambda row: row,
    "array": torch.Tensor.numpy,
    "object array": lambda row: pd.Series(list(row.numpy()), dtype=object).to_numpy(),
    "reversed array": lambda row: row.flip(0).numpy()[::-1],
    "big-endian array": lambda row: row.numpy().astype(row.numpy().dtype.newbyteorder(">")),
    "read-only array": lambda row: np.broadcast_to(row.numpy(), row.shape),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
@given(
    testing.jagged_tensors(
        testing.lengths().filter(any),
        st.sampled_from([(), (2,), (2, 3)]),
        st.sampled_from([torch.int64, torch.float32, torch.bool]),
    )
)
def test_rows_of_each_form(form, x):
    batch = collate([FORMS[form](row) for row in x.unbind()], ragged=True)
    assert type(batch) is JaggedTensor
    testing.assert_close(batch, x, rtol=0, atol=0)


def test_mixed_forms_and_dtypes_are_promoted():
    batch = collate([[1, 2], np.array([0.5], np.float32), torch.tensor([3, 4, 5]), range(1)])
    assert (batch.tolist(), batch.dtype) == ([[1, 2], [0.5], [3, 4, 5], [0]], torch.float32)
    assert collate([[1, 2], [0.5]]).tolist() == [[1, 2], [0.5]]


@pytest.mark.parametrize("lengths", [[2], [2, 2], [2, 1]])
def test_a_batch_shares_no_memory_with_its_samples(lengths):
    samples = [torch.ones(length) for length in lengths]
    collate(samples).zero_()
    assert all(sample.all() for sample in samples)


def test_gradients_reach_the_samples():
    samples = [torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)]
    (collate(samples) * torch.tensor([[2.0], [3.0]])).sum().backward()
    assert [sample.grad.tolist() for sample in samples] == [[2, 2], [3]]


def test_structure_is_kept():
    samples = [
        {"pair": Pair([1, 2], ([0.5], 7)), "text": "ab", "words": ["a", "b"], "chat": [{"role": "user"}], "no": None},
        {"no": None, "pair": Pair([3], ([1.5, 2.5], 8)), "text": "c", "words": [], "chat": []},
    ]
    batch = collate(samples)
    assert type(batch["pair"]) is Pair and type(batch["pair"].target) is tuple
    source, (target, number) = batch.pop("pair")
    assert (source.tolist(), target.tolist(), number.tolist()) == ([[1, 2], [3]], [[0.5], [1.5, 2.5]], [7, 8])
    assert batch == {key: [sample[key] for sample in samples] for key in ("text", "words", "chat", "no")}


@pytest.mark.parametrize("words", [["a"], []], ids=str)
def test_arrays_of_strings_stay_in_a_list(words):
    assert [row.tolist() for row in collate([np.array([], str), np.array(words, str)], ragged=True)] == [[], words]


def test_dense_fields_are_those_of_default_collate():
    def sample(i):
        return i, i / 2, i > 0, np.float16(i), torch.tensor(i), torch.full((3, 2), i), np.full(2, i, np.uint8)

    samples = [sample(0), sample(1)]
    torch.testing.assert_close(collate(samples), tuple(default_collate(samples)), rtol=0, atol=0)


class Record(dict):
    def __init__(self, ids):
        super().__init__(ids=ids)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (collections.OrderedDict, collections.OrderedDict),
        (collections.UserDict, collections.UserDict),
        (types.MappingProxyType, types.MappingProxyType),
        (functools.partial(collections.defaultdict, list), dict),
        (lambda fields: Record(**fields), dict),
    ],
)
def test_a_mapping_keeps_its_class_if_that_is_built_from_a_dict(make, kind):
    batch = collate([make({"ids": [1, 2]}), make({"ids": [3]})])
    assert type(batch) is kind and batch["ids"].tolist() == [[1, 2], [3]]


def test_a_tokenizers_output():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "bb": 1}, "a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    batch = collate([tokenizer(text, return_offsets_mapping=True) for text in ("bb a", "", "a")], ragged=True)
    assert type(batch) is transformers.BatchEncoding and batch.encodings is None
    assert batch.input_ids.tolist() == [[1, 0], [], [0]]
    assert batch.offset_mapping.tolist() == [[[0, 2], [3, 4]], [], [[0, 1]]]
    batch = batch.to("meta")
    assert batch.input_ids.is_meta and batch.input_ids.offsets() is batch.attention_mask.offsets()


EVEN = [{"ids": [i, i], "user": {"clicks": [i], "age": i}, "pair": ([i], Pair([i], i))} for i in range(2)]


@pytest.mark.parametrize(
    ("ragged", "expected"),
    [
        (None, [False, False, False, False]),
        (False, [False, False, False, False]),
        (True, [True, True, True, True]),
        (["ids"], [True, False, False, False]),
        (("user.clicks", "pair.0"), [False, True, True, False]),
        ({"pair.1.source"}, [False, False, False, True]),
        (["user", "pair", "pair.0"], [False, True, True, True]),
    ],
)
def test_names_choose_among_fields_of_equal_lengths(ragged, expected):
    batch = collate(EVEN, ragged=ragged)
    fields = batch["ids"], batch["user"]["clicks"], batch["pair"][0], batch["pair"][1].source
    assert [type(field) is JaggedTensor for field in fields] == expected
    assert [field.tolist() for field in fields] == [[[0, 0], [1, 1]], *[[[0], [1]]] * 3]
    assert type(batch["user"]["age"]) is torch.Tensor


@pytest.mark.parametrize("empty", [[], np.array([]), torch.tensor([])], ids=lambda empty: type(empty).__name__)
@pytest.mark.parametrize("other", [[1], np.array([1]), [[1, 2]], [torch.tensor([1, 2])]], ids=str)
def test_an_empty_row_has_no_say_in_the_dtype(empty, other):
    batch = collate([empty, other])
    assert batch.dtype is torch.int64 and batch.lengths().tolist() == [0, 1]


def test_a_batch_of_empty_rows():
    assert collate([[], []], ragged=True).dtype is torch.int64
    assert collate([{"x": []}], ragged={"x": torch.half})["x"].dtype is torch.half
    typed = collate([[], np.empty((0, 3), np.int16)], ragged=True)
    assert (typed.shape, typed.dtype) == ((2, 0, 3), torch.int16)


@pytest.mark.parametrize("form", ["list", "tensor", "array"])
def test_a_named_dtype(form):
    samples = [{"a": {"x": FORMS[form](torch.tensor([1, 2])), "y": [3]}}]
    batch = collate(samples, ragged={"a": torch.int16, "a.x": torch.float64})["a"]
    assert (batch["x"].dtype, batch["y"].dtype, batch["x"].tolist()) == (torch.float64, torch.int16, [[1, 2]])


@pytest.mark.parametrize(
    ("samples", "ragged", "error", "message"),
    [
        ([], None, ValueError, "at least one sample"),
        ({"ids": [1]}, None, TypeError, "a list of samples, not dict; .* pass each to jagged.from_rows"),
        (EVEN, "ids", TypeError, r"write \['ids'\]"),
        (EVEN, {"ids": int}, TypeError, "map 'ids' to a torch.dtype"),
        (EVEN, ["ids", "idz"], ValueError, r"names \['idz'\].*choose from \['ids', 'user.clicks', 'pair.0'"),
        (EVEN, ["user.age"], ValueError, r"names \['user.age'\], but no sequence"),
        ([[1], [2]], [0], ValueError, "bare sequences, so pass ragged=True"),
        ([([1], [1]), ([2], [])], [0], ValueError, "field '1' .* sample 0 has 1 and sample 1 has 0; name it"),
        ([{"a": 1}, {"a": 1, "b": 2}], None, ValueError, r"same keys.*sample 1 has \['a', 'b'\]"),
        ([(1, 2), (3,)], None, ValueError, "same number of fields.*as a list"),
        ([{"a": [1]}, {"a": None}], None, ValueError, "field 'a' .* sample 1 has None"),
        ([{"a": None}, {"a": [1]}], None, ValueError, r"field 'a' .* sample 0 has None; put \[\] there"),
        ([{"a": [1]}, {"a": pd.NA}], None, ValueError, "field 'a' .* sample 1 has <NA>"),
        ([[[], [1, 2]], [[3]]], None, ValueError, "row 0 has inner lists of 0 and of 2 items"),
        ([{"a": [{"b": "c"}]}], ["a"], ValueError, r"names \['a'\], but no sequence of numbers"),
        ([[1], 2], None, ValueError, "one kind of value"),
        ([{"a": [1, None]}], None, ValueError, "cannot join field 'a'"),
        ([[2**70]], None, ValueError, "cannot join the samples"),
        ([torch.tensor(1), 2], None, ValueError, "cannot join the numbers"),
        ([torch.ones(0), torch.ones(2, 3), torch.ones(2, 4)], None, ValueError, r"row 1 has shape \[2, 3\] and row 2"),
        ([[[1], [2, 3]]], None, ValueError, "as in depth=2"),
        ([[torch.ones(3), 1]], None, ValueError, "give several fields as a tuple"),
    ],
)
def test_errors(samples, ragged, error, message):
    with pytest.raises(error, match=message):
        collate(samples, ragged=ragged)


def test_records_of_a_parquet_file():
    columns = {
        "ids": [[2**24 + 1, 2], [], [3]],
        "frames": [[[0.1, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]],
        "cubes": [[], [[[1], [2]]], [[[3], [4]], [[5], [6]]]],
        "label": [0, 1, 0],
        "words": [[], ["a"], ["b", "c"]],
        "phrases": [[[]], [[], ["a"]], []],
    }
    pd.DataFrame(columns).to_parquet(file := io.BytesIO())
    batch = collate(pd.read_parquet(file).to_dict("records"), ragged=True)
    assert type(batch.pop("phrases")) is list and [list(row) for row in batch.pop("words")] == columns["words"]
    assert {name: field.tolist() for name, field in batch.items()} == {name: columns[name] for name in batch}
    assert [field.dtype for field in batch.values()] == [torch.int64, torch.float64, torch.int64, torch.int64]


def test_series_are_sequences_and_frames_are_not_guessed_at():
    frame = pd.DataFrame({"user": [2, 1, 2], "item": [7, 8, 9]})
    assert collate([{"items": items} for _, items in frame.groupby("user")["item"]])["items"].tolist() == [[8], [7, 9]]
    with pytest.raises(TypeError, match=r'not a table; pass to_dict\("records"\)'):
        collate(frame)
    records = [frame.iloc[0], frame.iloc[1]]
    with pytest.raises(ValueError, match=r"fields or one sequence; return its to_dict\(\) or its to_numpy\(\)"):
        collate(records)
    assert collate([record.to_dict() for record in records])["item"].tolist() == [7, 8]
    assert collate([record.to_numpy() for record in records]).tolist() == [[2, 7], [1, 8]]


def test_a_sample_that_contains_itself():
    record, row = {}, []
    record.update(a=record, b=record), row.extend([row, row])
    for sample in (record, row, {"a": row}):
        with pytest.raises(ValueError, match="nested more than 16 levels deep, or contains itself"):
            collate([sample, sample])


@pytest.mark.parametrize(
    ("bad", "good", "expected"),
    [
        (([{"a": [1]}, {"a": [2, 3]}], "a"), ([{"a": [1]}, {"a": [2, 3]}], ["a"]), {"a": [[1], [2, 3]]}),
        (([{"a": [1]}, {"a": [2, 3]}], False), ([{"a": [1]}, {"a": [2, 3]}], True), {"a": [[1], [2, 3]]}),
        (([{"a": [1]}, {"a": None}], None), ([{"a": [1]}, {"a": []}], None), {"a": [[1], []]}),
        (({"a": [1]}, None), ([{"a": [1]}], None), {"a": [[1]]}),
        (([(1, 2), (3,)], None), ([[1, 2], [3]], None), [[1, 2], [3]]),
        (([[torch.ones(2), 1]], None), ([(torch.ones(2), 1)], None), ([[1, 1]], [1])),
    ],
)
def test_advice_can_be_followed(bad, good, expected):
    with pytest.raises((TypeError, ValueError), match="collate: "):
        collate(bad[0], ragged=bad[1])
    assert torch.utils._pytree.tree_map(lambda x: x.tolist(), collate(good[0], ragged=good[1])) == expected


def test_a_field_that_a_worker_cannot_send_is_named():
    causes = {
        "cannot pickle '_thread.lock'": threading.Lock(),
        "cannot pickle 'mappingproxy'": types.MappingProxyType({"b": 1}),
        r"requires gradients.*detach\(\)": (history := torch.ones(2, requires_grad=True) * 2),
    }
    samples = [{"text": "fine", "a": field} for field in (*causes.values(), history.detach())]
    batches = iter(DataLoader(samples, collate_fn=collate, num_workers=1, timeout=20))  # a hang would be a RuntimeError
    for cause in causes:
        with pytest.raises(ValueError, match=f"a worker cannot send field 'a' .*{cause}"):
            next(batches)
    assert [batch["a"].tolist() for batch in batches] == [[[2, 2]]]


def derived(samples):
    x = jagged.from_rows(samples, requires_grad=True)
    return [x, x * 2, x[:, 1:], x[1:], x.view(-1), x.view(-1) * 2, x[..., None] @ x[:, None]]


def test_a_worker_sends_results_slices_flattened_values_and_two_ragged_axes():
    rows = [[1.0, 2.0], [3.0]]
    (batch,) = DataLoader(rows, 2, collate_fn=derived, num_workers=1, timeout=20)
    assert [x.tolist() for x in batch] == [x.tolist() for x in derived(rows)]


LENGTHS = [3, 0, 2, 2, 5, 1]
SAMPLES = [
    {"ids": list(range(n)), "frames": np.full((n, 2), n, np.float32), "other": torch.ones(n + 1), "label": n}
    for n in LENGTHS
]


def check_batch(batch, lengths):
    assert batch["ids"].tolist() == [list(range(n)) for n in lengths]
    assert batch["frames"].tolist() == [[[n, n]] * n for n in lengths]
    assert batch["other"].tolist() == [[1] * (n + 1) for n in lengths]
    assert batch["label"].tolist() == lengths
    assert batch["ids"].offsets() is batch["frames"].offsets()


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_in_a_data_loader(start):
    loader = DataLoader(
        SAMPLES,
        batch_sampler=jagged.TokenBudgetSampler(LENGTHS, 5, shuffle=False),
        collate_fn=functools.partial(collate, ragged=["ids", "frames", "other"]),
        num_workers=1 if start else 0,
        multiprocessing_context=start,
    )
    for batch, lengths in zip(loader, [[3, 0, 2], [2], [5], [1]], strict=True):
        check_batch(batch, lengths)


def note_shared_memory(samples):
    return {key: field.is_shared() for key, field in collate(samples).items()}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_worker_builds_its_batch_in_shared_memory(workers):
    (shared,) = DataLoader(SAMPLES, len(SAMPLES), collate_fn=note_shared_memory, num_workers=workers)
    assert [shared[key] for key in ("ids", "frames", "other")] == [bool(workers)] * 3


def test_another_process_gets_the_whole_form_and_current_offsets():
    def sent(x):
        return pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(x))

    offsets = torch.tensor([0, 2, 3], dtype=torch.int32)
    x = JaggedTensor(torch.randn(3, 4), offsets, 5).movedim(0, -1).detach().requires_grad_()
    twin = sent(x)
    assert torch.equal(twin, x) and (twin.shape, twin.requires_grad) == (x.shape, True)
    assert twin.offsets().dtype is torch.int32
    offsets[1] = 1
    assert (twin.lengths().tolist(), sent(x).lengths().tolist()) == ([2, 1], [1, 2])


def test_each_move_of_a_batch_has_one_copy_of_its_offsets():
    batch = collate(SAMPLES)
    first, second = ({key: field.to("meta") for key, field in batch.items()} for _ in range(2))
    assert first["ids"].offsets() is first["frames"].offsets() is not second["ids"].offsets()
    assert second["ids"].offsets() is second["frames"].offsets()
    assert first["frames"][4].shape == (5, 2)  # by the host's copy, as a meta tensor cannot be read


@pytest.mark.parametrize("side", ["source", "copy"])
def test_moved_offsets_are_not_shared_after_an_edit(side):
    batch = collate(SAMPLES)
    moved = batch["ids"].to("meta").offsets()
    (moved if side == "copy" else batch["ids"].offsets())[1] = 2
    assert batch["frames"].to("meta").offsets() is not moved


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_from_pinned_memory_to_the_gpu_without_waiting(workers):
    (batch,) = DataLoader(SAMPLES, len(SAMPLES), collate_fn=collate, num_workers=workers, pin_memory=True)
    assert all(field.is_pinned() for field in batch.values())
    check_batch(batch, LENGTHS)
    torch.cuda.init()
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = {key: field.to("cuda", non_blocking=True) for key, field in batch.items()}
        row, total = batch["frames"][4], batch["frames"] + batch["ids"][..., None]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert offsets_cache.known(batch["other"].offsets()).host is not None
    assert row.tolist() == [[5, 5]] * 5 and total[0].tolist() == [[3, 3], [4, 4], [5, 5]]
    check_batch(batch, LENGTHS)


@pytest.mark.gpu
def test_each_stream_moves_its_own_offsets():
    x = jagged.from_rows([[1, 2], [3]]).pin_memory()
    with torch.cuda.stream(torch.cuda.Stream()):
        early = x.to("cuda", non_blocking=True)
    assert x.to("cuda", non_blocking=True).offsets() is not early.offsets()
    torch.cuda.synchronize()
