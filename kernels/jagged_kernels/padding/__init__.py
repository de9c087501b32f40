"""Kernels that move values to and from padded tensors."""
