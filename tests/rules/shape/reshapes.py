"""Random reshapes, written as a model would write them: in terms of the sizes that it read from a shape."""

import itertools
import math
import random
from typing import NamedTuple

import jagged
from tests.oracle import randn

# Sizes this small are often equal, or 1. A row has `n * p` positions, and the batch `k * b` rows.
_LENGTHS = [[1], [2], [1, 1], [1, 0], [0, 0], [2, 1], [3, 1, 2], [1, 2, 0, 2], [1, 1, 0, 1], [4, 1, 2, 3]]
_BATCH, _RAGGED = "kb", "n"


class Reshape(NamedTuple):
    """Each axis is a string of letters, whose sizes it is the product of."""

    sizes: dict[str, int]
    patches: list[int]  # the `n` of each row
    source: list[str]
    target: list[str]
    inferred: int | None  # the place of a -1

    def operand(self):
        sizes, order = self.sizes, "".join(self.source)
        lengths = [count * sizes["p"] for count in self.patches]
        values = randn(sum(lengths), sizes["c"], sizes["d"], requires_grad=True)
        x = jagged.from_lengths(values, lengths, sizes["n"] * sizes["p"])
        x = x.permute(*(["kb", "np", "c", "d"].index(axis) for axis in _whole_axes(order)))
        for place, axis in enumerate(self.source):
            if "k" in axis and "b" not in axis:
                x = x.unflatten(place + len(_whole_axes(axis)) - 1, (sizes["k"], sizes["b"]))
            if "n" in axis and "p" not in axis:
                x = x.unflatten(place + len(_whole_axes(axis)) - 1, (-1, sizes["p"]))
            x = x.flatten(place, place + len(_whole_axes(axis)) - 1)
        return x, values

    def shape(self, x):
        sizes = self.sizes | {"n": x.size(_place(self.source)) // self._size(self.source[_place(self.source)])}
        shape = [math.prod(map(sizes.get, axis)) for axis in self.target]
        return [-1 if place == self.inferred else size for place, size in enumerate(shape)]

    def _size(self, axis, **sizes):
        return math.prod(map((self.sizes | {"n": 1} | sizes).get, axis))

    def expected(self, values):
        """Each row reshaped alone, and then padded with NaN."""
        place = _place(self.target)
        apart = [part for axis in self.target for part in ([axis] if _RAGGED in axis else axis)]
        padded = values.new_full([self._size(part, n=self.sizes["n"]) for part in apart], math.nan)
        rows = values.split([count * self.sizes["p"] for count in self.patches])
        for number, (row, count) in enumerate(zip(rows, self.patches, strict=True)):
            row = row.permute(*(["np", "c", "d"].index(a) for a in _whole_axes("".join(self.source)) if a != "kb"))
            index = dict(zip(_BATCH, divmod(number, self.sizes["b"]), strict=True))
            index[self.target[place]] = slice(self._size(self.target[place], n=count))
            shape = [self._size(part, n=count) for part in apart if part not in _BATCH]
            padded[tuple(index.get(part, slice(None)) for part in apart)] = row.reshape(shape)
        return padded.reshape([self._size(axis, n=self.sizes["n"]) for axis in self.target])


def _place(axes):
    return next(place for place, axis in enumerate(axes) if _RAGGED in axis)


def _whole_axes(letters):
    return letters.replace("", " ").replace("k b", "kb").replace("n p", "np").split()


def _grouped(choice, letters):
    """Cut the letters into axes, of which none has both the batch and the ragged axis."""
    while True:
        cuts = [cut for cut in range(1, len(letters)) if choice.random() < (0.25 if letters[cut] in "bp" else 0.65)]
        axes = [letters[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(letters)])]
        if set(_BATCH).isdisjoint(axes[_place(axes)]):
            return axes


def draw(seed):
    choice = random.Random(seed)
    patches = choice.choice(_LENGTHS)
    sizes = {letter: choice.choice([1, 2, 2, 3]) for letter in "pcd"}
    sizes["k"] = choice.choice([k for k in (1, 2, 4) if len(patches) % k == 0])
    sizes |= {"b": len(patches) // sizes["k"], "n": max(patches) + choice.choice([0, 0, 1])}
    letters = "".join(choice.sample(["kb", "np", "c", "d"], 4))
    source, target = _grouped(choice, letters), _grouped(choice, letters)
    if choice.random() < 0.2:
        target.insert(choice.randint(0, len(target)), "")
    # Without elements, a dense tensor cannot infer a size either.
    inferred = choice.choice([None, _place(target), choice.randrange(len(target))]) if sizes["n"] else None
    return Reshape(sizes, patches, source, target, inferred)
