"""`jagged.graphed`: record a function's operators, run them on buffers with filler, and capture that."""
