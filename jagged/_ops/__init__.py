"""Differentiable operators on plain tensors: one `torch.library` op and one autograd Function per launcher."""
