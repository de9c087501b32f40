"""Checks that only CUDA tensors can run."""

import copy
import warnings

import torch
import torch.distributed as dist
from torch import nn

import jagged
from jagged import testing
from jagged.distributed import all_gather
from tests.distributed.collectives import own_rows


def check_sync_batch_norm_on_values_and_flattened_rows(device):
    alone = nn.BatchNorm1d(4).to(device)
    for lengths in ([[3, 0, 2], [1, 6]], [[3, 0, 2], [0, 0]]):
        lengths, rank = lengths[: dist.get_world_size()], dist.get_rank()
        totals = [sum(own) for own in lengths]
        whole, weights = (torch.randn(sum(totals), 4).to(device).requires_grad_() for _ in range(2))
        expected = alone(whole)
        wanted = [part.split(totals)[rank] for part in (expected, *torch.autograd.grad(expected, whole, weights))]
        x = jagged.from_lengths(whole.detach().split(totals)[rank], lengths[rank]).requires_grad_()
        for flat in (x.values(), x.view(-1, 4)):
            found = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))(flat)
            (found * weights.detach().split(totals)[rank]).sum().backward()
            torch.testing.assert_close(found.view(-1).tolist(), wanted[0].view(-1).tolist(), atol=1e-4, rtol=0)
            if totals[rank]:
                torch.testing.assert_close(x.grad.values(), wanted[1], atol=1e-4, rtol=0)
            x.grad = None


def check_ddp_moves_rows_to_its_device(device):
    linear, x = nn.Linear(3, 2).to(device, torch.float64), own_rows("cpu").detach()
    found = nn.parallel.DistributedDataParallel(copy.deepcopy(linear), device_ids=[0])(x)
    testing.assert_close(found, linear(x.to(device)))


def check_the_number_of_device_reads(device):
    x = own_rows(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            gathered = all_gather(x)
            gathered.sum().backward()
            gathered.unbind()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    reads = [warning for warning in caught if "called a synchronizing" in str(warning.message)]
    assert len(reads) == (0 if "cpu" in dist.get_backend_config() else 2), reads
