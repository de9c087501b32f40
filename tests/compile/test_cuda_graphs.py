"""A CUDA graph captured on one batch gives the right answer on another with the same rows, total and bound."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import jagged
from jagged import JaggedTensor, testing
from tests.kernels.test_gpu import no_device_reads
from tests.rules.cases import TABLE
from tests.rules.cases._check import run
from tests.rules.cases._operands import Operands
from tests.rules.test_reads import on_unread_offsets, waits_on_plain_tensors

pytestmark = pytest.mark.gpu

BOUND, VOCABULARY = 300, 50
BATCHES = [[100, 100, 100, 100], [300, 0, 99, 1], [0, 1, 129, 270], [64, 65, 271, 0], [0, 0, 100, 300]]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, 32), nn.Parameter(torch.randn(BOUND, 32))
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, ids, labels):
        x = self.layer(self.tokens(ids) + self.positions)
        x = x * x.softmax(1) + x.cumsum(1) / BOUND - x.sum(1, keepdim=True) / BOUND
        return F.cross_entropy(self.head(x).view(-1, VOCABULARY), labels.view(-1))


def batch_of(lengths):
    ids = jagged.from_lengths(torch.randint(VOCABULARY, (sum(lengths),), device="cuda"), lengths, BOUND)
    return ids, ids.with_values(torch.randint_like(ids.values(), VOCABULARY))


def trainer(model, prepare=lambda model: model):
    forward, optimizer = prepare(model), torch.optim.SGD(model.parameters(), 0.1)

    def step(*batch):
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def assert_trains_alike(step, model, reference):
    eager = trainer(reference)
    for lengths in BATCHES:
        batch = batch_of(lengths)
        torch.testing.assert_close(step(*batch), eager(*batch), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prepare", [lambda model: model, torch.compile], ids=["eager", "compiled"])
def test_a_captured_training_step(prepare):
    model = Model().cuda()
    step, (ids, labels) = trainer(model, prepare), batch_of([7, 193, 0, 200])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(ids, labels)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step(ids, labels)

    def replay(new_ids, new_labels):
        ids.offsets().copy_(new_ids.offsets())
        ids.values().copy_(new_ids.values())
        labels.values().copy_(new_labels.values())
        graph.replay()
        return loss

    assert_trains_alike(replay, model, copy.deepcopy(model))


def test_a_training_step_that_the_compiler_captures():
    model = Model().cuda()
    reference = copy.deepcopy(model)
    step = trainer(model, lambda model: torch.compile(model, fullgraph=True, mode="reduce-overhead"))
    assert_trains_alike(step, model, reference)
    assert torch._inductor.cudagraph_trees.get_manager(0, False).path_state.name == "EXECUTION"
    assert not counters["inductor"]["cudagraph_skips"]


def assert_doubled(doubled, x):
    """Through each thing that is cached about offsets: the host's copy, and the inverse."""
    testing.assert_close(doubled, [torch.cat([row, row]) for row in x.unbind()])
    assert torch.equal(doubled.inverse_offsets().long(), torch.repeat_interleave(2 * x.lengths()))


def test_offsets_that_a_replay_computes_are_never_stale():
    x = batch_of(BATCHES[0])[0]
    torch.cat([x, x], 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = torch.cat([x, x], 1)
    for lengths in BATCHES:
        x.offsets().copy_(batch_of(lengths)[0].offsets())
        graph.replay()
        assert_doubled(doubled, x)


def test_offsets_that_the_compilers_replay_returns_are_never_stale():
    double = torch.compile(lambda x: torch.cat([x, x], 1), fullgraph=True, mode="reduce-overhead")
    for lengths in BATCHES:
        x = batch_of(lengths)[0]
        assert_doubled(double(x), x)


def test_the_compiler_captures_each_total_apart():
    pool = torch.compile(lambda x: x.sin().sum(1), fullgraph=True, mode="reduce-overhead")
    for lengths in [[9, 3, 4], [9, 8, 7], [2, 9, 0]] * 3:
        x = jagged.from_lengths(torch.randn(sum(lengths), 8, device="cuda"), lengths)
        torch.testing.assert_close(pool(x), x.sin().sum(1))


@pytest.mark.parametrize(
    "use",
    [lambda x: x[1], JaggedTensor.unbind, lambda x: x[:, 1:], lambda x: x[1:], lambda x: x[..., None] * x[:, None]],
)
def test_what_would_keep_the_captured_lengths_is_refused(use):
    x = batch_of(BATCHES[0])[0]
    use(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x * 2
        with pytest.raises(NotImplementedError, match="captured graph"):
            use(x)


@pytest.fixture
def side_stream():
    """A backward pass runs on the stream of its forward pass, and the default one cannot be captured."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def replayed_and_eager(case):
    """The results and gradients on other lengths than the captured ones, or None if the case cannot be captured."""
    operands, lengths = Operands(case, case.fit([3, 0, 9, 4]), slack=1), case.fit([9, 4, 3, 0])
    names, leaves = operands.as_jagged(on_unread_offsets("cuda")), operands.leaves(operands.net)

    def step():
        results = [part.values() if isinstance(part, JaggedTensor) else part for part in run(case, names, leaves)]
        return [part for part in results if torch.is_tensor(part)]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        try:
            with no_device_reads():
                found = step()
        except RuntimeError as error:
            if not re.search("captured graph|synchronizing|during CUDA graph capture", str(error)):
                raise
            return None
    for name, x in Operands(case, lengths, slack=1).as_jagged().items():
        if isinstance(x, JaggedTensor):
            names[name].offsets().copy_(x.offsets())
    graph.replay()
    return found, step()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("family", sorted({case.family for case in TABLE} - {"pairs"}))
def test_every_case_replays_with_new_offsets_or_is_refused(family, side_stream):
    for case in (case for case in TABLE if case.family == family and "deepcopy" not in case.expression):
        if (results := replayed_and_eager(case)) is None:
            assert case.reads or waits_on_plain_tensors(case), case
        else:
            torch.testing.assert_close(*results, equal_nan=True, msg=lambda text, case=case: f"{case}: {text}")


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("use", [torch.exp, lambda s: s.softmax(-1), lambda s: s.values(), lambda s: s.to_dense()])
def test_two_ragged_axes_from_before_a_capture_are_refused(use):
    x = jagged.from_lengths(torch.randn(5, 4, device="cuda"), [2, 3])
    scores = x @ x.mT
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(NotImplementedError, match=r"captured graph .* two"):
        use(scores)
