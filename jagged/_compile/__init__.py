"""The patches to torch, and what keeps aliases right at the edges of a compiled graph."""
