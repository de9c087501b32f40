"""Kernels that copy whole tokens."""
