"""Fused attention over rows of different lengths."""
