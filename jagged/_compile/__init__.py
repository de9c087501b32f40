"""What makes JaggedTensors right at the edges of a compiled graph."""
