"""Operators for serving language models."""

from jagged.serving._paged import append_paged_kv_cache

__all__ = [
    "append_paged_kv_cache",
]
