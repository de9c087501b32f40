"""Triton kernels for ragged data, their launchers, and a PyTorch twin of each launcher.

Everything here takes plain tensors and numbers, and trusts its caller to have checked shapes and
dtypes. It does not trust the contents of offsets: bad ones give wrong numbers, never a stray access.
Only `twins`, `operands` and `tuning` import without Triton. This package is not public API.
"""
