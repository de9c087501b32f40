"""Pickle, deepcopy, torch.save, and the trip through a DataLoader's workers."""

import copy
import io
import pathlib
import pickle

import pytest
import torch
from hypothesis import given

import jagged
from jagged import JaggedTensor, _serialization, testing
from tests.oracle import DEVICE, random_rows


def saved_and_loaded(x, zipped=True, **options):
    file = io.BytesIO()
    torch.save({"x": x}, file, _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)["x"]


COPIERS = {
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "deepcopy": copy.deepcopy,
    "save": saved_and_loaded,
    "save, unzipped": lambda x: saved_and_loaded(x, zipped=False),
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
    x = saved_and_loaded(random_rows([2, 1], 3), map_location="meta")
    assert x.is_meta and x.offsets().is_meta and x[0].shape == (2, 3)


def test_deepcopy_takes_the_gradient():
    x = random_rows([2, 1], requires_grad=True)
    (x * x).sum().backward()
    testing.assert_close(copy.deepcopy(x).grad, 2 * x)


def test_format_1_still_opens():
    x = torch.load(pathlib.Path(__file__).parent / "fixtures" / "format_1.pt", weights_only=True)
    assert x.tolist() == [[[1, 3], [2, 4]], [[], []], [[5], [6]]]
    assert (x.shape, x.dtype, x.offsets().dtype, x.requires_grad) == ((3, 2, 4), torch.half, torch.int32, True)


@pytest.mark.parametrize(
    "damage", [{"max_len": 1}, {"axes": (0, 5)}, {"offsets": b"\0" * 9}, {"values": torch.ones(9)}, {"extra": 1}]
)
def test_damaged_state_is_refused(damage):
    rebuild, (version, state) = random_rows([2, 1]).__reduce_ex__(2)
    with pytest.raises(ValueError, match="damaged"):
        rebuild(version, state | damage)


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
