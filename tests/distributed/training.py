"""Checks that DDP and FSDP2 on jagged batches give the gradients of one process that runs each row alone, dense."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import jagged
from jagged import testing
from jagged.distributed import all_gather
from tests.distributed.model import VOCABULARY, WIDTH, Model, summed_loss

# For each step, the lengths of the rows on each of up to two ranks.
STEPS = [[[3, 0, 5], [0, 0]], [[1, 1], [8, 2, 0, 4]], [[], [2, 6]]]


def draw(lengths, device):
    """For each rank, the ids and the targets."""
    return [
        [jagged.from_lengths(torch.randint(VOCABULARY, (sum(own),)).to(device), own) for _ in range(2)]
        for own in lengths[: dist.get_world_size()]
    ]


def dense_rows(batches):
    pairs = [pair for ids, targets in batches for pair in zip(ids.unbind(), targets.unbind(), strict=True)]
    return [(ids[None], targets[None]) for ids, targets in pairs if len(ids)]


def own_part(whole, like):
    """The part of a single process's tensor that this rank holds."""
    return whole.chunk(dist.get_world_size())[dist.get_rank()] if isinstance(like, DTensor) else whole


def gradient_pairs(model, alone):
    for (name, expected), found in zip(alone.named_parameters(), model.parameters(), strict=True):
        if expected.grad is None or found.grad is None:
            yield name, found.grad, expected.grad
        else:
            local = found.grad.to_local() if isinstance(found, DTensor) else found.grad
            yield name, local.clone(), own_part(expected.grad, found).clone()


def assert_same(pairs):
    for name, found, expected in pairs:
        torch.testing.assert_close(found, expected, msg=lambda text, name=name: f"{name}: {text}")


def train(wrap, device, micro_batches=1, unsynchronized=None, **options):
    """Run every step on a wrapped model and on a plain one. Returns each parameter's two gradients at each."""
    alone = Model(**options).to(device, torch.float64)
    model, pairs = wrap(copy.deepcopy(alone)), []
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, weight_decay=0.1) for net in (model, alone)]
    for step in range(len(STEPS)):
        batches = [draw(STEPS[(step + later) % len(STEPS)], device) for later in range(micro_batches)]
        own = [batch[dist.get_rank()] for batch in batches]
        tokens = sum(targets.lengths().sum() for _, targets in own)
        dist.all_reduce(tokens)
        for number, (ids, targets) in enumerate(own, 1):
            with unsynchronized(model) if number < micro_batches else contextlib.nullcontext():
                (summed_loss(model(ids), targets) * dist.get_world_size() / tokens.clamp(min=1)).backward()

        if rows := [row for batch in batches for row in dense_rows(batch)]:
            total = sum(targets.numel() for _, targets in rows)
            (sum(summed_loss(alone(ids), targets) for ids, targets in rows) / total).backward()
            pairs += gradient_pairs(model, alone)
            for optimizer in optimizers:
                optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
    return pairs


def ddp(**options):
    return lambda model: DistributedDataParallel(model, bucket_cap_mb=0.002, **options)


def fsdp(**options):
    def wrap(model):
        mesh = DeviceMesh.from_group(dist.group.WORLD, model.positions.device.type)
        for part in (*model.parts(), model):
            fully_shard(part, mesh=mesh, **options)
        return model

    return wrap


def check_ddp(device):
    assert_same(train(ddp(), device))


def check_ddp_leaves_the_parameters_of_unused_outputs_without_gradients(device):
    pairs = train(ddp(find_unused_parameters=True), device, spare=True)
    assert_same(pairs)
    assert {name for name, found, _ in pairs if found is None} == {"spare.linear.weight", "spare.linear.bias"}


def check_ddp_with_a_static_graph_and_reentrant_checkpoints(device):
    assert_same(train(ddp(static_graph=True), device, reentrant=True))


def check_ddp_with_checkpoints(device):
    assert_same(train(ddp(find_unused_parameters=True, gradient_as_bucket_view=True), device, reentrant=False))


def check_ddp_accumulates_under_no_sync(device):
    assert_same(train(ddp(), device, 2, DistributedDataParallel.no_sync))


def check_fsdp_that_reshards_after_forward(device):
    assert_same(train(fsdp(reshard_after_forward=True), device))


def check_fsdp_that_keeps_its_parameters(device):
    assert_same(train(fsdp(reshard_after_forward=False), device, spare=True))


def check_fsdp_with_checkpoints(device):
    for reentrant in (False, True):
        assert_same(train(fsdp(), device, reentrant=reentrant))


def check_fsdp_accumulates_without_gradient_sync(device):
    @contextlib.contextmanager
    def unsynchronized(model):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    assert_same(train(fsdp(), device, 2, unsynchronized))


def check_fsdp_with_mixed_precision(device):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.float32)
    pairs = train(fsdp(mp_policy=policy), device)
    errors = torch.stack([(found - expected).norm() / expected.norm() for _, found, expected in pairs])
    assert errors.median() > 1e-4 and errors.max() < 0.1, errors  # bfloat16 was used, and is all that differs


def check_fsdp_gathers_and_reduces_each_part_in_its_turn(device):
    """If a hook were passed by, FSDP would still reduce at the end of the pass, with all parts whole until then."""
    model, events = fsdp()(Model().to(device, torch.float64)), []
    parts = model.parts()

    def note_whole_parts(_):
        events.append([number for number, part in enumerate(parts) if type(next(part.parameters())) is nn.Parameter])

    def watch(part, _):
        next(part.parameters()).register_hook(note_whole_parts)

    for part in parts:
        part.register_forward_pre_hook(watch)
    ids, targets = draw(STEPS[0], device)[dist.get_rank()]
    summed_loss(model(ids), targets).backward()
    assert events == [[4], [3], [2], [1], [0]]


def check_wrapped_modules_pass_gradients_to_each_kind_of_input(device):
    class Scale(nn.Linear):
        def forward(self, x, unused):
            return x * self.weight.prod() + self.bias.sum()

    mesh, lengths = DeviceMesh.from_group(dist.group.WORLD, device), STEPS[0][dist.get_rank()]
    alone = Scale(2, 2).to(device, torch.float64)
    x = jagged.from_lengths(torch.randn(8, 4).to(alone.weight)[: sum(lengths)], lengths).requires_grad_()
    for wrap in (ddp(find_unused_parameters=True), lambda module: fully_shard(module, mesh=mesh)):
        model = wrap(copy.deepcopy(alone))
        for form in (
            lambda t: t,
            lambda t: t.sin().mT,
            lambda t: t[:, 1:],
            lambda t: t.view(-1, 4),
            lambda t: t @ t.mT,
        ):
            expected, x.grad = alone(form(x), None), None
            found = model(form(x), form(x))
            found.square().sum().backward()
            assert type(found) is type(expected)
            testing.assert_close(x.grad, torch.autograd.grad(expected.square().sum(), x)[0])


def check_compiled_ddp_with_several_buckets(device):
    layers = nn.Embedding(VOCABULARY, 512), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 512)  # 2 MB each
    alone, ids = nn.Sequential(*layers).to(device, torch.float64), [ids for ids, _ in draw(STEPS[0], device)]
    model = torch.compile(DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1), backend="aot_eager")
    (model(ids[dist.get_rank()]).square().sum() * dist.get_world_size()).backward()
    alone(torch.cat([own.values() for own in ids])).square().sum().backward()
    assert_same(gradient_pairs(model, alone))


def check_a_mean_loss_weighted_as_the_docs_say(device):
    alone = nn.Embedding(VOCABULARY, VOCABULARY).to(device, torch.float64)
    model, batches = ddp()(copy.deepcopy(alone)), draw(STEPS[0], device)
    ids, targets = batches[dist.get_rank()]
    own, tokens = (targets.lengths().sum() for _ in range(2))
    dist.all_reduce(tokens)
    mean = F.cross_entropy(model(ids).view(-1, VOCABULARY), targets.view(-1))
    loss = mean.where(own > 0, 0) * own * dist.get_world_size() / tokens
    loss.backward()
    ids, targets = (torch.cat([part.values() for part in parts]) for parts in zip(*batches, strict=True))
    F.cross_entropy(alone(ids), targets).backward()
    assert_same(gradient_pairs(model, alone))
    assert loss.isfinite()


def check_ddp_with_a_loss_on_gathered_rows(device):
    """Every rank computes the same loss, which needs no weight: the gather sums what DDP then averages."""

    def contrastive(x):
        pooled = x.sum(1)
        return (pooled @ pooled.T).logsumexp(1).mean()

    alone = nn.Embedding(VOCABULARY, WIDTH).to(device, torch.float64)
    model, ids = ddp()(copy.deepcopy(alone)), [ids for ids, _ in draw(STEPS[1], device)]
    contrastive(all_gather(model(ids[dist.get_rank()]))).backward()
    contrastive(alone(torch.cat(ids))).backward()
    assert_same(gradient_pairs(model, alone))


def check_sync_batch_norm_refuses_rows(device):
    """Its Function counts samples by `numel()`. The module runs it only on GPUs, and with several ranks."""
    x = jagged.from_lengths(torch.randn(5, 4, device=device), [2, 3]).mT
    with pytest.raises(NotImplementedError, match=r"batch_norm_stats is not supported.*x\.values\(\)"):
        nn.modules.batchnorm.sync_batch_norm.apply(x, None, None, None, None, 1e-5, 0.1, dist.group.WORLD, 2)
