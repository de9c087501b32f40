"""A training step on new lengths reads nothing from the device, repeats bit for bit, and leaves nothing behind."""

import contextlib
import dataclasses
import functools
import gc
import random
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from torch import nn

import jagged
from jagged import JaggedTensor
from jagged._structure import offsets_cache
from tests.kernels.test_gpu import no_device_reads
from tests.oracle import DEVICE, bits, random_rows
from tests.rules.cases import TABLE
from tests.rules.cases._check import run
from tests.rules.cases._operands import Operands
from tests.rules.test_reads import LENGTHS

WORDS, WIDTH = 50, 32
ROWS, LONGEST = (24, 300) if DEVICE == "cuda" else (4, 12)
_Cache = type(functools.cache(len))


class Model(nn.Module):
    """Predicts each next token, and a class from the pooled row."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.start, self.gate = nn.Parameter(torch.randn(1, 1, WIDTH)), nn.Linear(3, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1, batch_first=True)
        self.next_word, self.score, self.label = nn.Linear(WIDTH, WORDS), nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 2)

    def forward(self, ids, context, labels):
        rows, columns = ids.shape
        x = (self.words(ids) + self.places[:columns]) * self.gate(context).sigmoid()[:, None]
        future = nn.Transformer.generate_square_subsequent_mask(columns + 1, device=ids.device)
        x = self.layer(torch.cat([self.start.expand(rows, 1, WIDTH), x], 1), future, is_causal=True)
        pooled = x.mean(1) + x.amax(1) + (x * self.score(x).softmax(1)).sum(1)
        by_token = F.cross_entropy(self.next_word(x[:, :-1]).view(-1, WORDS), ids.view(-1))
        return by_token + F.cross_entropy(self.label(pooled), labels)


class Trainer:
    def __init__(self, device=DEVICE, autocast=False):
        torch.manual_seed(0)
        self.device, self.autocast, self.model, self.draw = device, autocast, Model().to(device), random.Random(0)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), foreach=True)

    def batch(self):
        lengths = [self.draw.randint(row == 0, LONGEST) for row in range(self.draw.randint(ROWS // 2, ROWS))]
        ids = jagged.from_lengths(torch.randint(WORDS, (sum(lengths),), device=self.device), lengths)
        return ids, torch.randn(len(ids), 3, device=self.device), torch.randint(2, (len(ids),), device=self.device)

    def step(self):
        with torch.autocast(self.device, torch.bfloat16) if self.autocast else contextlib.nullcontext():
            loss = self.model(*self.batch())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


precisions = pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.gpu)])


def test_a_step_needs_no_data():
    """Meta tensors have none, so a read would raise."""
    trainer = Trainer("meta")
    with jagged.backend("torch"):
        assert [trainer.step().shape for _ in range(2)] == [(), ()]


@pytest.mark.gpu
@precisions
@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_a_step_reads_nothing_from_the_device(autocast, mode):
    trainer = Trainer(autocast=autocast)
    with mode(), no_device_reads():
        losses = [trainer.step() for _ in range(20)]
    assert torch.stack(losses).isfinite().all()


@precisions
def test_training_repeats_bit_for_bit(backend, autocast):
    steps = 20 if DEVICE == "cuda" else 1 if backend == "triton" else 5

    def train():
        trainer = Trainer(autocast=autocast)
        losses = torch.stack([trainer.step() for _ in range(steps)])
        assert losses.isfinite().all()  # in this mode, new memory holds NaN
        return [bits(result) for result in (losses, *trainer.model.state_dict().values())]

    with deterministic():
        assert train() == train()


def outcome(case, names, leaves):
    """The bits of each result and gradient, or the message with which torch refuses to be deterministic."""
    torch.manual_seed(0)
    try:
        parts = [part for part in run(case, names, leaves) if torch.is_tensor(part)]
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
        return str(error).split(",")[0]
    return [bits((part.values() if isinstance(part, JaggedTensor) else part).detach()) for part in parts]


@pytest.mark.gpu
@pytest.mark.parametrize("family", sorted({case.family for case in TABLE}))
def test_operators_repeat_or_are_refused_as_on_plain_tensors(family):
    def on_rows(case):
        operands = Operands(case, case.fit(LENGTHS))
        return outcome(case, operands.as_jagged(), operands.leaves(operands.net))

    def is_refused_on_plain_tensors(case):
        operands = Operands(case, case.fit(LENGTHS))
        names = operands.as_lists() if case.expected else next(operands.each_row())
        dense = dataclasses.replace(case, expression=case.expected or case.expression)
        return isinstance(outcome(dense, names, operands.leaves(operands.oracle_net)), str)

    faults = {}
    with deterministic():
        for case in [case for case in TABLE if case.family == family]:
            if (first := on_rows(case)) != on_rows(case):
                faults[str(case)] = "differs"
            elif isinstance(first, str) and not is_refused_on_plain_tensors(case):
                faults[str(case)] = first
    assert faults == {}


def footprint():
    """Bytes on the device, tensors, known offsets, and Python's blocks of memory; less what bounded caches hold."""
    for module in [module for name, module in sys.modules.items() if name.startswith("jagged")]:
        for member in vars(module).values():
            if type(member) is _Cache and member.cache_info().maxsize is not None:
                member.cache_clear()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
    return torch.cuda.memory_allocated(), tensors, len(offsets_cache._known), sys.getallocatedblocks()


def assert_no_growth(step, batches):
    """Judged by the median tenth of the run: a leak shows in each, and a compilation only in some.

    Torch's own helpers leave small cycles, so the collector may find Python objects, but never a tensor.
    """
    window, marks = batches // 10, torch.zeros(10, 2, 4, dtype=torch.int64)
    with no_collector():
        for tenth in range(10):
            for _ in range(window):
                step()
            marks[tenth, 0] = torch.tensor(footprint())
            gc.collect()
            marks[tenth, 1] = torch.tensor(footprint())
    uncollected, kept = marks.unbind(1)
    *growth, blocks = kept.diff(dim=0).median(0).values.tolist()
    assert growth == [0, 0, 0] and blocks < window / 2 and kept[-1, 0] <= kept[0, 0], f"memory grows: {kept.tolist()}"
    assert (uncollected - kept).median(0).values[:3].tolist() == [0, 0, 0], f"tensors wait for the collector: {marks}"


def test_memory_does_not_grow():
    is_quick = DEVICE == "cpu" and settings.default.max_examples <= 30
    assert_no_growth(Trainer(autocast=DEVICE == "cuda").step, 200 if is_quick else 1000)


def test_fixed_rows_keep_nothing_of_the_batches_they_meet():
    trainer, queries = Trainer(), random_rows([2, 1], 4, requires_grad=True)

    def step():
        keys = random_rows([trainer.draw.randint(1, LONGEST) for _ in range(2)], 4)
        weights = (queries @ keys.mT).softmax(-1)
        attended = weights @ keys + F.scaled_dot_product_attention(queries, keys, keys)
        (torch.cat([attended, keys], 1).sum() + queries[:, 0].sum()).backward()

    with jagged.backend("torch"):
        assert_no_growth(step, 100)


def test_no_operator_leaves_a_tensor_to_the_collector():
    def survivors(case):
        operands, known = Operands(case, case.fit(LENGTHS)), set(offsets_cache._known)
        names = operands.as_jagged()
        parts = [*run(case, names, operands.leaves(operands.net)), *names.values(), *operands.ragged.values()]
        watched = [weakref.ref(part) for part in parts if torch.is_tensor(part)]
        del operands, names, parts
        return any(reference() is not None for reference in watched) or set(offsets_cache._known) - known

    # A first call may import a module, which leaves cycles through the caller's frames.
    # Autograd's thread for a device may still hold its last task when the caller goes on.
    with no_collector(), jagged.backend("torch"), torch.autograd.set_multithreading_enabled(False):
        assert [str(case) for case in TABLE if survivors(case) and survivors(case)] == []


def test_leaks_and_cycles_are_seen():
    trainer, kept = Trainer(), []
    for keep in (JaggedTensor.offsets, JaggedTensor.size):
        with pytest.raises(AssertionError, match="memory grows"):
            assert_no_growth(lambda keep=keep: kept.append(keep(trainer.batch()[0])), 100)
    with pytest.raises(AssertionError, match="wait for the collector"):
        assert_no_growth(lambda: (cycle := [*trainer.batch()]).append(cycle), 200)
