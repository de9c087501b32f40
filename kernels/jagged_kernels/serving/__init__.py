"""The kernels behind `jagged.serving`."""
