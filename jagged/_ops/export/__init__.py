"""What `torch.export` records in place of the registered ops, and their decompositions into core ATen."""
