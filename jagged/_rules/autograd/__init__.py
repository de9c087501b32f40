"""Rules that start a backward pass or watch a gradient."""
