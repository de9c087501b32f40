"""A vectorised PyTorch twin of each launcher, under the same module, name and signature.

They serve every device that Triton does not. None loops over rows, and none reads from the device.
"""
