"""What the kernels and their references share. It imports without Triton."""
