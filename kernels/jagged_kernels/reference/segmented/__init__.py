"""References for `jagged_kernels.segmented`."""
