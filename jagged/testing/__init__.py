"""Hypothesis strategies for ragged data, and a comparison that understands rows."""

from jagged.testing._strategies import assert_close, jagged_tensors, lengths, offsets, tensors

__all__ = ["assert_close", "jagged_tensors", "lengths", "offsets", "tensors"]
