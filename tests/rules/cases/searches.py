"""Distances, neighbours, searches, distinct values and draws."""

import torch

from tests.rules.cases._case import Case


def first_of(x):
    """Weights that leave no choice."""
    return (torch.ones_like(x[..., 0]).cumsum(1) == 1).to(x.dtype)


CASES = [
    Case("torch.cdist(x, z)", reads="lengths", pairs=True),
    Case("torch.cdist(x, m, compute_mode='use_mm_for_euclid_dist')"),
    Case("x[:, None].take_along_dim(ids[..., None, None] * 0, 2)", reads="data"),
    Case("torch.searchsorted(ids.sort(1).values, ids)"),
    Case("ids.unique(dim=1), ids.unique_consecutive(dim=1)", min_len=1, reads="data"),
    Case("torch.multinomial(first_of(x), 2, True)", min_len=1, reads="data"),
]
