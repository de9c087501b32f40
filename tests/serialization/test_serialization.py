"""Pickle, deepcopy, torch.save, and the trip through a DataLoader's workers."""

import copy
import functools
import io
import pathlib
import pickle
import struct
import zipfile
import zlib
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from hypothesis import given
from torch import nn
from torch.utils.data import DataLoader

import jagged
from jagged import JaggedTensor, _serialization, testing
from jagged._serialization import formats
from tests.oracle import DEVICE, random_rows

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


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
# These share the values with the original.
SHALLOW_COPIERS = {"copy": copy.copy, "multiprocessing": lambda x: pickle.loads(ForkingPickler.dumps(x))}
ALL_COPIERS = COPIERS | SHALLOW_COPIERS


def scores(queries=(2, 0, 1), keys=(3, 1, 0)):
    """`[B, 2, queries, keys]` on the CPU."""
    q, k = (random_rows(lengths, 2, 4).cpu().transpose(1, 2) for lengths in (queries, keys))
    return q @ k.mT


KINDS = {"one axis": lambda: random_rows([2, 0, 1], 3).cpu(), "two axes": scores}


@pytest.mark.parametrize("copier", COPIERS)
@given(testing.jagged_tensors(device=DEVICE, slack=2))
def test_round_trip(copier, x):
    for original in (x, x.movedim(0, -1).detach().requires_grad_()):
        twin = COPIERS[copier](original)
        assert type(twin) is JaggedTensor and torch.equal(twin, original)
        for fact in (lambda t: t.shape, lambda t: t.requires_grad, lambda t: t.device, lambda t: t.offsets().dtype):
            assert fact(twin) == fact(original)
        assert not x.values().numel() or twin.values().data_ptr() != original.values().data_ptr()


@pytest.mark.parametrize("copier", ALL_COPIERS)
def test_round_trip_with_two_ragged_axes(copier):
    s = scores()
    for original in (s, s.mT, s.permute(3, 1, 0, 2), s[:, 0], s[:, :, 1:], scores([], []), scores([2, 0], [0, 3])):
        twin = ALL_COPIERS[copier](original)
        assert (type(twin), twin.shape, twin.tolist()) == (type(original), original.shape, original.tolist())
        testing.assert_close(twin + original, 2 * original)


@pytest.mark.parametrize("copier", ALL_COPIERS)
def test_square_matrices_keep_one_set_of_offsets(copier):
    x = random_rows([2, 1], 3).cpu()
    twin = ALL_COPIERS[copier](x @ x.mT)
    assert twin.sum(1).offsets() is twin.sum(2).offsets()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("copier", ALL_COPIERS)
def test_a_copy_keeps_what_a_dense_one_keeps(copier, kind):
    def kept(x, make):
        x = make(x.clone())
        x.note, x._private, x.mask = [1], "two", 3  # the last one hides a method of a JaggedTensor
        if x.requires_grad:
            (x * x).sum().backward()
        twin = ALL_COPIERS[copier](x)
        assert torch.equal(twin, x) and twin.is_leaf
        attributes = [vars(twin).get(name) for name in ("note", "_private", "mask")]
        kinds = isinstance(twin, nn.Parameter), isinstance(twin, nn.Buffer)
        return kinds, twin.requires_grad, twin.grad is None, attributes, attributes[0] is x.note

    frozen = functools.partial(nn.Parameter, requires_grad=False)
    for make in (torch.clone, torch.Tensor.requires_grad_, nn.Parameter, frozen, nn.Buffer):
        assert kept(KINDS[kind](), make) == kept(torch.randn(2), make)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("copier", ["pickle", "deepcopy", "save, unzipped", "multiprocessing"])
def test_a_copied_module_trains_its_tied_parameter(copier, kind):
    module = nn.Module()
    module.first = module.second = nn.Parameter(KINDS[kind]())
    twin, before = ALL_COPIERS[copier](module), module.first.detach().clone()
    assert twin.first is twin.second and len(list(twin.parameters())) == 1
    (twin.first + twin.second).sum().backward()
    torch.optim.SGD(twin.parameters(), lr=1).step()
    testing.assert_close(twin.first.detach(), before - 2)
    assert torch.equal(module.first, twin.first if copier == "multiprocessing" else before)


@pytest.mark.parametrize("copier", COPIERS)
def test_an_attribute_may_be_jagged(copier):
    x = random_rows([2, 1])
    x.scores = scores()
    assert COPIERS[copier](x).scores.tolist() == x.scores.tolist()


def test_internal_state_is_no_attribute():
    x = random_rows([2, 1], 3, requires_grad=True)
    for tensor in (x * 2, x[:, 1:], nn.Parameter(x), scores()[:, :, 1:]):
        assert tensor.__reduce_ex__(2)[1][1]["attributes"] == {}


def test_map_location():
    x = loaded(saved(random_rows([2, 1], 3)), map_location="meta")
    assert x.is_meta and x.offsets().is_meta and x[0].shape == (2, 3)
    s = loaded(saved(scores()), map_location="meta")
    assert s.is_meta and s[0].shape == (2, 2, 3)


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
@pytest.mark.parametrize("version", range(1, formats.VERSION + 1))
def test_each_format_still_opens(version, route, tmp_path):
    """A new format needs a fixture of the same tensor."""
    x = ROUTES[route][1]((FIXTURES / f"format_{version}.pt").read_bytes(), tmp_path)
    assert x.tolist() == [[[1, 3], [2, 4]], [[], []], [[5], [6]]]
    assert (x.shape, x.dtype, x.offsets().dtype, x.requires_grad) == ((3, 2, 4), torch.half, torch.int32, True)


def test_a_file_with_two_ragged_axes_still_opens():
    x = torch.load(FIXTURES / "format_2_two_axes.pt", weights_only=True)
    assert x.tolist() == [[[11, 21], [12, 22], [13, 23]], [[]], [[35]]] and x.shape == (3, 4, 2)
    assert isinstance(x, nn.Parameter) and (x.requires_grad, x.note) == (False, "kept")
    assert (x.sum(1).offsets().dtype, x.sum(2).offsets().dtype) == (torch.int64, torch.int32)


def test_the_checksum_is_the_documented_one():
    _, (_, state) = jagged.from_rows([[1, 2], [], [3]]).__reduce_ex__(2)
    header = b'[2,[3],"torch.int64",[3],[[32,"torch.int64",2,null]],[[["batch",0]],[["ragged",0]]],false,false,[]]'
    assert state["checksum"] == zlib.crc32(header + words(0, 2, 2, 3))


@pytest.mark.filterwarnings("ignore")  # torch's, about what it finds in a damaged pickle
def test_a_flipped_bit_gives_an_error_or_an_equal_tensor():
    def facts(x):
        return x.tolist(), x.shape, x.dtype, x.offsets().dtype, x.requires_grad, isinstance(x, nn.Parameter)

    # Spare room under the bound lets a moved row boundary pass every check but the checksum.
    x = JaggedTensor(torch.arange(12.0), torch.tensor([0, 5, 8, 12]), 8)
    data = saved(x)
    pickled = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    # Everything but torch's own record of the values, which lies between these two keys.
    start, end = pickled.index(b"values") + len(b"values"), pickled.index(b"batch") - 5
    base, right, caught_by_checksum = data.index(pickled), facts(x), 0
    for place in (*range(start), *range(end, len(pickled))):
        for bit in range(8):
            flipped = bytearray(data)
            flipped[base + place] ^= 1 << bit
            try:
                twin = loaded(flipped)
            except Exception as error:
                caught_by_checksum += "match their checksum" in str(error)
            else:
                # A longer first key ends at a ".", pickle's STOP, so that the file is that string and calls nothing.
                assert twin.startswith("values") if type(twin) is str else facts(twin) == right, (place, bit)
    assert caught_by_checksum >= 4 * 8 * 7  # at least the low seven bits of each byte of the offsets


@pytest.mark.parametrize("route", ROUTES)
def test_every_truncation_is_refused(route, tmp_path):
    (write, read), x = ROUTES[route], jagged.from_rows([[1.0, 2.0], [], [3.0]])
    data = write(x)
    assert read(data, tmp_path).tolist() == x.tolist()
    for size in range(len(data)):
        with pytest.raises((RuntimeError, OSError, EOFError, pickle.UnpicklingError, IndexError, struct.error)):
            read(data[:size], tmp_path)


class Altered:
    """Is saved as rows of 2, 0 and 1 values would be in format 1, but for these fields."""

    def __init__(self, version=1, without=None, **fields):
        state = {"values": torch.ones(3, 2), "offsets": words(0, 2, 2, 3), "offsets_dtype": torch.int64}
        state |= {"max_len": 2, "axes": (0, 1), "requires_grad": False}
        self.arguments = version, {name: field for name, field in (state | fields).items() if name != without}

    def __reduce__(self):
        return _serialization.rebuild, self.arguments


def altered_state(**fields):
    """The same rows in format 2, with their checksum, and then these fields changed."""
    _, (_, state) = jagged.from_lengths(torch.ones(3, 2), [2, 0, 1]).__reduce_ex__(2)
    return state | fields


def with_checksum(state):
    return state | {"checksum": formats.checksum(state)}


def ragged(*offsets, **fields):
    return {"offsets": words(*offsets or (0, 2, 2, 3)), "dtype": torch.int64, "bound": 2, "parent": None} | fields


def axes(spelling):
    """From a spelling such as "b0*f0 r0"."""
    kinds = {"b": "batch", "r": "ragged", "f": "feature"}
    return tuple(tuple((kinds[name[0]], int(name[1])) for name in axis.split("*")) for axis in spelling.split())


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
    *[({"axes": dims}, "axes must be two integers") for dims in (None, (0,), (-1, 0), (0.0, 1.0))],
    *[({"axes": dims}, r"do not fit values of shape \[3, 2\]") for dims in ((1, 1), (0, 3))],
    ({"requires_grad": None}, "requires_grad must be a bool"),
    ({"values": torch.ones(3).long(), "requires_grad": True}, "torch.int64 cannot require gradients"),
]


@pytest.mark.parametrize("route", ROUTES)
def test_each_inconsistent_field_of_format_1_is_named(route, tmp_path):
    write, read = ROUTES[route]
    assert read(write(Altered()), tmp_path).lengths().tolist() == [2, 0, 1]
    for fields, message in DAMAGE:
        with pytest.raises(ValueError, match=f"(?s)^this saved JaggedTensor is damaged: .*{message}"):
            read(write(Altered(**fields)), tmp_path)


def test_the_checksum_covers_each_field():
    assert _serialization.rebuild(2, altered_state(ragged=(ragged(),), axes=axes("b0 r0 f0"))).shape == (3, 2, 2)
    for fields in (
        *[{"values": values} for values in (torch.ones(3, 1), torch.ones(3, 2).int())],
        {"batch": (3, 1)},
        {"ragged": (ragged(0, 1, 2, 3),)},
        *[{"ragged": (ragged(**field),)} for field in ({"dtype": torch.int32}, {"bound": 3}, {"parent": 0})],
        {"axes": axes("r0 b0 f0")},
        {"requires_grad": True},
        {"is_parameter": True},
        {"attributes": {"note": 1}},
    ):
        with pytest.raises(ValueError, match=r"damaged: .* do not match their checksum"):
            _serialization.rebuild(2, altered_state(**fields))


def test_neither_format_is_taken_for_the_other():
    for version, state in ((1, altered_state()), (2, Altered().arguments[1])):
        with pytest.raises(ValueError, match="damaged: its state must be a dict of"):
            _serialization.rebuild(version, state)


def test_each_field_of_the_wrong_kind_is_named():
    for name in altered_state():
        with pytest.raises(ValueError, match=f"damaged: {name} must be"):
            _serialization.rebuild(2, altered_state(**{name: [1]}))
    for name in ragged():
        with pytest.raises(ValueError, match=f"damaged: {name} must be"):
            _serialization.rebuild(2, altered_state(ragged=(ragged(**{name: -1}),)))


def test_a_right_checksum_does_not_excuse_a_contradiction():
    two_axes = {"axes": axes("b0 r0 r1 f0")}
    for fields, message in (
        ({"batch": (2,)}, "2 rows need 3 offsets, not 4"),
        *[({"axes": axes(dims)}, "axes must name each of") for dims in ("b0 r0", "b0 r0 f0 f0", "b0 r1 f0")],
        ({"ragged": (ragged(parent=0),)}, "must be an earlier one"),
        (two_axes | {"ragged": (ragged(), ragged())}, "the rows hold 5 values, but there are 3"),
        (two_axes | {"ragged": (ragged(), ragged(0, 1, 0, 1))}, "must never decrease"),
        (two_axes | {"ragged": (ragged(), ragged(0, 1, 4, 5))}, "a row of length 3"),
        (two_axes | {"ragged": (ragged(bound=2**32), ragged(bound=2**32))}, "too large for 64-bit sizes"),
        *[({"attributes": {name: None}}, "the tensor's own state") for name in ("_values", "_layout", "_is_param")],
    ):
        with pytest.raises(ValueError, match=f"damaged: .*{message}"):
            _serialization.rebuild(2, with_checksum(altered_state(**fields)))


LATER_STRUCTURES = {
    "a ragged axis merged with features": {"axes": axes("b0 r0*f0")},
    "a parent that is not the axis before": {
        "ragged": (ragged(), ragged(0, 1, 2, 3), ragged(0, 1, 1, 3, parent=0)),
        "axes": axes("b0 r0 r1 r2 f0"),
    },
}


@pytest.mark.parametrize("structure", LATER_STRUCTURES)
def test_a_structure_that_cannot_be_built_asks_for_an_upgrade(structure):
    with pytest.raises(NotImplementedError, match=r"cannot build.*upgrade jagged-tensor"):
        _serialization.rebuild(2, with_checksum(altered_state(**LATER_STRUCTURES[structure])))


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


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_parameter_stays_one_through_a_state_dict(kind, assign):
    source, target = (nn.ParameterList([nn.Parameter(KINDS[kind]())]) for _ in range(2))
    with torch.no_grad():
        target[0].zero_()
    state = loaded(saved(source.state_dict()))
    target.load_state_dict(state, assign=assign)
    assert torch.equal(target[0], source[0]) and isinstance(target[0], nn.Parameter) and target[0].requires_grad
    assert isinstance(loaded(saved(source.state_dict(keep_vars=True)))["0"], nn.Parameter)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"saved in format 3.*upgrade"):
        _serialization.rebuild(3, {})


def test_data_loader_with_a_worker():
    rows = [[1, 2], [], [3], [4, 5, 6]]
    loader = DataLoader(rows, 2, collate_fn=jagged.from_rows, num_workers=1, pin_memory=DEVICE == "cuda")
    batches = list(loader)
    assert [batch.tolist() for batch in batches] == [rows[:2], rows[2:]]
    assert all(batch.is_pinned() == (DEVICE == "cuda") for batch in batches)


def assorted(rows):
    x = jagged.from_rows(rows)
    s, noted = x[:, :, None] - 2 * x[:, None], x.clone()
    noted.note = lambda: "cannot be pickled"
    with_history = x.clone().requires_grad_() * 2
    return [x, s, s.mT, x[:, 1:], s[:, 1:], noted, nn.Parameter(x), with_history, with_history[:, 1:]]


def test_a_worker_can_return_any_jagged_tensor():
    rows = [[1.0, 2.0], [], [3.0]]
    (batch,) = DataLoader(rows, 3, collate_fn=assorted, num_workers=1, timeout=60)
    for got, right in zip(batch, assorted(rows), strict=True):
        assert (got.tolist(), got.shape, got.requires_grad) == (right.tolist(), right.shape, right.requires_grad)
    assert batch[0].offsets() is batch[1].sum(1).offsets() is batch[2].sum(1).offsets()


def with_wrong_offsets(rows=None):
    return JaggedTensor(torch.ones(3), torch.tensor([0, 2, 9]), 9, check=False)


def test_a_batch_that_cannot_be_sent_raises_where_it_is_awaited():
    with pytest.raises(ValueError, match="the rows add up to 9"):
        list(DataLoader([0], collate_fn=with_wrong_offsets, num_workers=1, timeout=60))
    with pytest.raises(ValueError, match="the rows add up to 9"):
        ForkingPickler.dumps(with_wrong_offsets())
