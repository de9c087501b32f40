"""References for `jagged_kernels.padding`."""
