"""Remember how the rows of a batch were picked from those of another.

A ragged size gives its lengths by place. Beside `x[perm]`, the size of `x` would give each row another row's length.
"""

from collections.abc import Callable, Iterable, Sequence

import torch

Arrange = Callable[..., torch.Tensor]  # picks from a vector on the CPU for each source, as the rows were picked

_DEEPEST = 32  # a loop that picks rows at each step must not keep every index alive
_MOST_ALIGNED = 8


class RowOrder:
    """One arrangement of rows. A batch has a set of them, since it lines up with each batch that it was joined from."""

    __slots__ = ("arrange", "depth", "sources")

    def __init__(self, arrange: Arrange | None = None, sources: Sequence["Orders"] = (), depth: int = 0) -> None:
        self.arrange, self.sources, self.depth = arrange, sources, depth


Orders = frozenset[RowOrder]


def picked(arrange: Arrange, *sources: Orders) -> Orders:
    depth = 1 + max([order.depth for orders in sources for order in orders], default=0)
    return frozenset([RowOrder(arrange, sources, depth) if depth <= _DEEPEST else RowOrder()])


def aligned(first: Orders, *others: Orders) -> Orders:
    joined = first.union(*others)
    return joined if len(joined) <= _MOST_ALIGNED else first


def places(orders: Iterable[Orders], earlier: Orders, rows: int) -> list[torch.Tensor]:
    """For each of `orders` that descends from `earlier`, a batch of `rows` rows: where each of its rows stood there."""
    found: dict[Orders, torch.Tensor | None] = {}

    def find(own: Orders) -> torch.Tensor | None:
        if own not in found:
            is_same = not own.isdisjoint(earlier)
            each = [torch.arange(rows, device="cpu")] if is_same else map(through, own)
            found[own] = next((numbers for numbers in each if numbers is not None), None)
        return found[own]

    def through(order: RowOrder) -> torch.Tensor | None:
        numbers = [*map(find, order.sources)]
        return None if order.arrange is None or any(each is None for each in numbers) else order.arrange(*numbers)

    return [numbers for numbers in map(find, orders) if numbers is not None]
