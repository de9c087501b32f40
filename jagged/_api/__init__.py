"""Public functions: they check arguments and build tensors."""
