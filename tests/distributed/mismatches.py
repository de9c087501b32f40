"""Checks that take two ranks or more, to disagree."""

import torch
import torch.distributed as dist

from jagged.distributed import all_gather, all_to_all
from tests.distributed.collectives import all_to_last, assert_all_raise


def check_every_rank_reports_a_mismatch(device):
    last, usual = dist.get_world_size() - 1, rf"all_gather of torch.float64 \[B, j, 3\] on {device}, with gradients"
    for message, wrong in [
        ("torch.int64", lambda x: all_gather(x.long())),
        (r"\[B, j, 2\]", lambda x: all_gather(x[..., :2])),
        (r"\[B, j, 3, 1\]", lambda x: all_gather(x[..., None])),
        (r"\[B, 3, j\]", lambda x: all_gather(x.mT)),
        ("without gradients", lambda x: all_gather(x.detach())),
        ("without gradients", torch.no_grad()(all_gather)),
        ("all_to_all", lambda x: all_to_all(x, all_to_last(x))),
    ]:
        assert_all_raise(f"rank 0 called {usual}, but rank {last} called .*{message}", all_gather, wrong, device)
