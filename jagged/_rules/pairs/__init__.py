"""Rules for calls with an operand that has two ragged axes. Importing a module registers its rules."""

from jagged._rules.pairs import axes, copies, features, indexing, losses, pointwise, views  # noqa: F401
