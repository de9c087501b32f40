"""The fields of records: options that are given for all or by name, and fields that stay Python objects."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Path = tuple[str, ...]  # the keys and positions that lead from a record to one of its fields


class ByField:
    """One value, or a mapping from names such as `"user.clicks"`. The name of a record covers all its fields."""

    def __init__(self, option: str, given: Any, check: Callable[[Any], Any] = lambda value: value) -> None:
        self.option, is_named = option, isinstance(given, Mapping)
        self.named = {str(name): check(value) for name, value in given.items()} if is_named else {}
        self.default = None if is_named or given is None else check(given)
        self.unused = set(self.named)

    def names(self, path: Path) -> list[str]:
        """Those that cover a field: its own first, and then its containers'."""
        prefixes = (".".join(path[:depth]) for depth in range(len(path), 0, -1))
        return [name for name in prefixes if name in self.named]

    def take(self, path: Path) -> Any:
        """A field's value, or None. Its names then count as used."""
        self.unused.difference_update(names := self.names(path))
        return self.named[names[0]] if names else self.default

    def keys_below(self, path: Path) -> list[str]:
        """The fields of the record at `path` that names lead through."""
        prefix = "".join(f"{key}." for key in path)
        return [name.removeprefix(prefix).partition(".")[0] for name in self.named if name.startswith(prefix)]


def in_lists(items: Sequence[Any], outer: Sequence[Sequence[int]]) -> list[Any]:
    """Items that lie end to end as nested lists, which have these lengths at each level, outermost first."""
    for lengths in reversed(outer):
        items = [list(items[start:stop]) for start, stop in itertools.pairwise([0, *itertools.accumulate(lengths)])]
    return list(items)
