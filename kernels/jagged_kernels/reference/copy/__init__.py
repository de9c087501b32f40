"""References for `jagged_kernels.copy`."""
