"""The twins of `jagged_kernels.serving`."""
