"""Check code against each row alone, and generate ragged data with Hypothesis."""

import importlib
from typing import Any

from jagged.testing._rowwise import assert_rowwise

__all__ = ["assert_close", "assert_rowwise", "jagged_tensors", "lengths", "offsets", "tensors"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # on first use, as `assert_rowwise` needs no Hypothesis
        return getattr(importlib.import_module("jagged.testing._strategies"), name)
    raise AttributeError(f"module 'jagged.testing' has no attribute {name!r}")
