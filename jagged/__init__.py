"""Batches of variable-length sequences that behave like tensors."""

import importlib
from types import ModuleType

from jagged import _rules, _serialization, _sizes, functional, serving  # noqa: F401  (they register their rules)
from jagged._api.constructors import from_dense, from_lengths, from_position_ids, from_row_ids, from_rows
from jagged._api.linear_scan import linear_scan
from jagged._api.map_rows import map_rows
from jagged._api.per_row import keep_where, slice_rows, split_rows
from jagged._api.segment_matmul import segment_matmul
from jagged._api.tokenwise import tokenwise
from jagged._compile import patches as _patches
from jagged._data.arrow import from_arrow
from jagged._data.collate import collate
from jagged._data.nested import from_nested
from jagged._data.packed import from_packed
from jagged._data.sampler import TokenBudgetSampler
from jagged._ops.backend import backend
from jagged._replay.graphed import graphed
from jagged._tensor.tensor import JaggedTensor
from jagged._transformers import patches as _transformers_patches

_patches.apply()
_transformers_patches.apply()

__version__ = "0.2.0.dev0"
__all__ = [
    "JaggedTensor",
    "TokenBudgetSampler",
    "backend",
    "collate",
    "from_arrow",
    "from_dense",
    "from_lengths",
    "from_nested",
    "from_packed",
    "from_position_ids",
    "from_row_ids",
    "from_rows",
    "functional",
    "graphed",
    "keep_where",
    "linear_scan",
    "map_rows",
    "segment_matmul",
    "serving",
    "slice_rows",
    "split_rows",
    "tokenwise",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("distributed", "huggingface", "testing"):  # on first use, as they bring in other libraries
        return importlib.import_module(f"jagged.{name}")
    raise AttributeError(f"module 'jagged' has no attribute {name!r}")
