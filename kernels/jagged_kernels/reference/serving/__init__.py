"""The references for `jagged_kernels.serving`."""
