"""Carry out calls that use the size of a ragged axis, so that each row gets its own."""

from jagged._sizes import resolve  # noqa: F401  (it registers its rules)
