"""A live tensor of a program, and what the docs' promises about it depend on."""

import dataclasses
import enum
from typing import Any

from jagged import JaggedTensor
from tests.tensor.programs.model import Rows


class Trait(enum.Flag):
    """How a tensor came to share its memory. A view has the traits of its source."""

    NONE = 0
    ALIAS = enum.auto()  # through plain values: a constructor, `values()`, a row, flattening or a chunk
    LINKED = enum.auto()  # through a slice that is a linked copy
    SNAPSHOT = enum.auto()  # through a copy with no link, which neither shows edits nor passes them on
    UNRECORDED = enum.auto()  # through a view that was taken without gradients
    EXPANDED = enum.auto()  # so its elements overlap, and an edit has no meaning


@dataclasses.dataclass
class Memory:
    """What aliases share."""

    edits: int = 0
    has_history: bool = False
    is_leaf: bool = False
    is_saved: bool = False  # a derivative may need it
    is_spoiled: bool = False  # and it has been edited since
    has_plain_alias: bool = False  # a row, the values or a flattened view has been taken
    has_plain_copy: bool = False  # so has a column, or one of those from a slice
    has_hooked_view: bool = False
    columns: list = dataclasses.field(default_factory=list)  # copies of its parts, each with what models it anew


@dataclasses.dataclass(eq=False)
class Variable:
    name: str
    real: Any
    model: Any
    key: str  # names it whichever other steps the program has
    depth: int  # of the longest chain of steps that leads to it
    memory: Memory
    traits: Trait
    edits_at_birth: int  # of its memory, when the first view on the way to it was taken
    is_view: bool
    retains_grad: bool = False

    def __str__(self):
        return self.name

    @property
    def shape(self):
        return [*map(int, self.real.shape)]

    @property
    def rank(self):
        return self.real.dim()

    @property
    def is_jagged(self):
        return isinstance(self.real, JaggedTensor)

    @property
    def is_flat(self):
        return isinstance(self.model, Rows) and self.model.is_flat

    @property
    def is_dense(self):
        return not isinstance(self.model, Rows)

    @property
    def has_one_ragged_axis(self):
        return self.is_jagged and len(self.axes) == 2

    @property
    def axes(self):
        return self.model.axes if self.is_jagged else ()

    @property
    def features(self):
        """The positions of its feature axes."""
        return [axis for axis in range(self.rank) if axis not in self.axes]

    @property
    def is_editable(self):
        return not self.traits & (Trait.SNAPSHOT | Trait.EXPANDED)

    @property
    def has_seen_edits(self):
        return self.memory.edits > self.edits_at_birth
