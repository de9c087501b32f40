"""Triton kernels for ragged data, their launchers, and a PyTorch reference for each launcher.

Everything here takes plain tensors and numbers, and trusts its caller to have checked shapes and
dtypes. It does not trust the contents of offsets: bad ones give wrong numbers, never a stray access.
The entry points have the same functions: `launchers` runs the kernels, `reference` runs PyTorch, and `fallback` tries
the first and then the second. Only `reference` and `common` import without Triton. This package is not public API.
"""
