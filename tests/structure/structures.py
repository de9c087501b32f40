"""Tensors of every structure."""

import math

import torch

import jagged
from jagged._serialization import structure
from jagged._structure import offsets_cache
from tests.oracle import DEVICE, randn, random_rows
from tests.rules.cases.pairs import scores


def assembled(values, lengths, positions, nested=False, slack=0):
    """A leaf with these `lengths` along each ragged axis, outermost first, which stand at `positions`."""
    ragged = tuple(
        structure.Ragged(
            offsets_cache.from_host(offsets_cache.running_sums(torch.tensor(own)), values.device),
            max(own) + slack,
            k - 1 if nested and k else None,
        )
        for k, own in enumerate(lengths)
    )
    axes = structure.unmerged_axes([0, *positions], values.dim() + len(lengths))
    return structure.assemble(structure.Parts(values, (len(lengths[0]),), ragged, axes, values.requires_grad, False))


def from_blocks(rows, positions, nested=False, slack=0):
    """Dense rows, in which the axes at `positions` vary. Those count the batch axis."""
    blocks = [row.movedim([dim - 1 for dim in positions], list(range(len(positions)))) for row in rows]
    lengths = [
        [block.size(k) for block in blocks for _ in range(math.prod(block.shape[:k]) if nested else 1)]
        for k in range(len(positions))
    ]
    return assembled(
        torch.cat([block.flatten(0, len(positions) - 1) for block in blocks]), lengths, positions, nested, slack
    )


def rows_of_rows(*features, device=DEVICE):
    """Three rows, which hold rows of 2 and 3 values; nothing; and rows of 0, 1 and 4."""
    return assembled(randn(10, *features).to(device), [[2, 0, 3], [2, 3, 0, 1, 4]], [1, 2], nested=True)


def _heads(lengths=(3, 0, 2, 5, 1, 4)):
    return random_rows(lengths, 8).unflatten(2, (2, 4))


def _scores():
    return scores(random_rows([3, 0, 2, 1], 6), random_rows([2, 1, 4, 0], 6))


def _cubes():
    return _scores()[..., None] * random_rows([2, 3, 2, 5])[:, None, None, None]


STRUCTURES = {
    "heads in the batch": lambda: _heads().transpose(1, 2).flatten(0, 1),
    "the batch in heads": lambda: _heads().permute(2, 0, 1, 3).flatten(0, 1),
    "time first": lambda: _heads().transpose(0, 1).flatten(1, 2),
    "no rows": lambda: _heads([]).transpose(1, 2).flatten(0, 1),
    "groups": lambda: _heads().unflatten(0, (2, 3)),
    "a group of one": lambda: _heads().unflatten(0, (1, 6)),
    "swapped groups": lambda: _heads().unflatten(0, (2, 3)).transpose(0, 1),
    "swapped groups, merged": lambda: _heads().unflatten(0, (2, 3)).transpose(0, 1).flatten(0, 1),
    "heads in a group": lambda: _heads().unflatten(0, (2, 3)).transpose(2, 3).flatten(1, 2),
    "scores": _scores,
    "scores, transposed": lambda: _scores().mT,
    "scores with heads in the batch": lambda: _scores().flatten(0, 1),
    "scores in groups": lambda: _scores().unflatten(0, (2, 2)).mT,
    "three ragged axes": _cubes,
    "three ragged axes, permuted": lambda: _cubes().permute(4, 0, 3, 1, 2),
    "rows of rows": lambda: rows_of_rows(2),
    "rows of scores": lambda: jagged.from_lengths(_scores(), [1, 0, 3]),
    "three levels in groups": lambda: jagged.from_lengths(rows_of_rows(2), [1, 0, 2, 0]).unflatten(0, (2, 2)),
}
