"""Pickle, deepcopy, torch.save, and the trip through a DataLoader's workers."""

import copy
import functools
import io
import pathlib
import pickle
import struct

import pytest
import torch
from hypothesis import given

import jagged
from jagged import JaggedTensor, _serialization, testing
from tests.oracle import DEVICE, random_rows


def mapped(data, folder):
    (folder / "x.pt").write_bytes(data)
    return torch.load(folder / "x.pt", mmap=True)


def saved(x, **options):
    torch.save(x, file := io.BytesIO(), **options)
    return file.getvalue()


def loaded(data, folder=None, **options):
    return torch.load(io.BytesIO(data), **options)


# Torch 2.16 refuses `weights_only` for any unzipped file.
saved_unzipped = functools.partial(saved, _use_new_zipfile_serialization=False)
loaded_as_any_object = functools.partial(loaded, weights_only=False)

COPIERS = {
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "save": lambda x: loaded(saved({"x": x}))["x"],
    "save, unzipped": lambda x: loaded_as_any_object(saved_unzipped(x)),
}


@pytest.mark.parametrize("copier", COPIERS)
@given(testing.jagged_tensors(device=DEVICE, slack=2))
def test_round_trip(copier, x):
    for original in (x, x.movedim(0, -1).detach().requires_grad_()):
        twin = COPIERS[copier](original)
        assert type(twin) is JaggedTensor and torch.equal(twin, original)
        for fact in (lambda t: t.shape, lambda t: t.requires_grad, lambda t: t.device, lambda t: t.offsets().dtype):
            assert fact(twin) == fact(original)
        assert not x.values().numel() or twin.values().data_ptr() != original.values().data_ptr()


def test_map_location():
    x = loaded(saved(random_rows([2, 1], 3)), map_location="meta")
    assert x.is_meta and x.offsets().is_meta and x[0].shape == (2, 3)


def test_deepcopy_takes_the_gradient():
    x = random_rows([2, 1], requires_grad=True)
    (x * x).sum().backward()
    testing.assert_close(copy.deepcopy(x).grad, 2 * x)


# How to write bytes, and how to read them.
ROUTES = {
    "weights only": (saved, loaded),
    "any object": (saved, loaded_as_any_object),
    "mapped": (saved, mapped),
    "unzipped": (saved_unzipped, loaded_as_any_object),
    "pickle": (pickle.dumps, lambda data, folder: pickle.loads(data)),
}


@pytest.mark.parametrize("route", ["weights only", "any object", "mapped"])
@pytest.mark.parametrize("version", range(1, _serialization.FORMAT_VERSION + 1))
def test_each_format_still_opens(version, route, tmp_path):
    """A new format needs a fixture of the same tensor."""
    x = ROUTES[route][1]((pathlib.Path(__file__).parent / "fixtures" / f"format_{version}.pt").read_bytes(), tmp_path)
    assert x.tolist() == [[[1, 3], [2, 4]], [[], []], [[5], [6]]]
    assert (x.shape, x.dtype, x.offsets().dtype, x.requires_grad) == ((3, 2, 4), torch.half, torch.int32, True)


@pytest.mark.parametrize("route", ROUTES)
def test_every_truncation_is_refused(route, tmp_path):
    (write, read), x = ROUTES[route], jagged.from_rows([[1.0, 2.0], [], [3.0]])
    data = write(x)
    assert read(data, tmp_path).tolist() == x.tolist()
    for size in range(len(data)):
        with pytest.raises((RuntimeError, OSError, EOFError, pickle.UnpicklingError, IndexError, struct.error)):
            read(data[:size], tmp_path)


class Altered:
    """Is saved as rows of 2, 0 and 1 values would be, but for these fields."""

    def __init__(self, version=1, without=None, **fields):
        _, (_, state) = jagged.from_lengths(torch.ones(3, 2), [2, 0, 1]).__reduce_ex__(2)
        self.arguments = version, {name: field for name, field in (state | fields).items() if name != without}

    def __reduce__(self):
        return _serialization.rebuild, self.arguments


def words(*offsets):
    return struct.pack(f"<{len(offsets)}q", *offsets)


LONG = 2**32 + 3
DAMAGE = [
    *[({"version": version}, "is no format version") for version in (0, "1", 1.0, None)],
    ({"without": "axes"}, r"state must be a dict of \[.*'axes'"),
    ({"extra": 1}, "state must be a dict of .* not .*'extra'"),
    *[({"values": values}, "values must be a plain") for values in (None, [1, 2, 3], torch.tensor(1.0))],
    ({"values": jagged.from_rows([[1], [2], [3]])}, "values must be a plain"),
    ({"values": torch.ones(3, 2).to_sparse()}, "values must be a plain"),
    ({"values": torch.ones(4, 2)}, "end at the number of values, 4, but the rows add up to 3"),
    *[({"offsets": data}, "offsets must be the bytes") for data in (b"\0" * 9, [0, 2, 2, 3], torch.arange(4), None)],
    ({"offsets": words(0, 2, 2)}, "end at the number of values, 3, but the rows add up to 2"),
    ({"offsets": words(1, 2, 2, 3)}, "must start at 0, not at 1$"),
    ({"offsets": words(0, 2, 1, 3)}, "row 1 runs from 2 to 1$"),
    ({"offsets": words(0, 2**63 - 1, -2, 3)}, "9223372036854775807"),  # the differences overflow
    *[({"offsets_dtype": dtype}, "offsets_dtype must be") for dtype in (torch.int8, "int64", torch.ones(2))],
    (
        {"values": torch.ones(1).expand(LONG), "offsets": words(0, LONG), "offsets_dtype": torch.int32},
        "torch.int32 cannot count 4294967299 values",
    ),
    *[({"max_len": bound}, "max_len must be an integer") for bound in (None, -1, 2.0, "2")],
    ({"max_len": 1}, "max_len is 1 but the offsets describe a row of length 2$"),
    *[({"max_len": bound}, "too large for 64-bit sizes") for bound in (2**62, 2**70)],
    *[({"axes": axes}, "axes must be two integers") for axes in (None, (0,), (-1, 0), (0.0, 1.0))],
    *[({"axes": axes}, r"do not fit values of shape \[3, 2\]") for axes in ((1, 1), (0, 3))],
    ({"requires_grad": None}, "requires_grad must be a bool"),
    ({"values": torch.ones(3).long(), "requires_grad": True}, "torch.int64 cannot require gradients"),
]


@pytest.mark.parametrize("route", ROUTES)
def test_each_inconsistent_field_is_named(route, tmp_path):
    write, read = ROUTES[route]
    assert read(write(Altered()), tmp_path).lengths().tolist() == [2, 0, 1]
    for fields, message in DAMAGE:
        with pytest.raises(ValueError, match=f"(?s)^this saved JaggedTensor is damaged: .*{message}"):
            read(write(Altered(**fields)), tmp_path)


def test_what_would_not_load_is_not_saved():
    x = JaggedTensor(torch.ones(3), torch.tensor([0, 2, 9]), 9, check=False)
    with pytest.raises(ValueError, match=r"cannot be saved.*the rows add up to 9"):
        saved(x)


def test_numpy_sizes_do_not_reach_the_file():
    np = pytest.importorskip("numpy")
    x = torch.nn.functional.pad(jagged.from_rows([[1, 2], [3]]), (np.int64(1), 0))[..., None].movedim(np.int64(1), 2)
    assert loaded(saved(x)).tolist() == x.tolist()
    assert pickle.loads(pickle.dumps(Altered(max_len=np.int64(4), axes=(np.int64(0), 2)))).shape == (3, 2, 4)


def test_a_state_dict_loads_only_into_the_same_rows():
    def module(lengths):
        return torch.nn.ParameterList([torch.nn.Parameter(random_rows(lengths, 2))])

    source, target = module([2, 1]), module([2, 1])
    state = loaded(saved(source.state_dict()))
    target.load_state_dict(state)
    assert torch.equal(target[0], source[0])
    with pytest.raises(RuntimeError, match="row 0 has length 1 on the left and 2 on the right"):
        module([1, 2]).load_state_dict(state)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"saved in format 2.*upgrade"):
        _serialization.rebuild(2, {})


def test_data_loader_with_a_worker():
    rows = [[1, 2], [], [3], [4, 5, 6]]
    loader = torch.utils.data.DataLoader(
        rows, 2, collate_fn=jagged.from_rows, num_workers=1, pin_memory=DEVICE == "cuda"
    )
    batches = list(loader)
    assert [batch.tolist() for batch in batches] == [rows[:2], rows[2:]]
    assert all(batch.is_pinned() == (DEVICE == "cuda") for batch in batches)
