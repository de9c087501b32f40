"""Rules that view, copy, join or rearrange."""
