"""Send PyTorch's own samples of every operator (OpInfo) and module (ModuleInfo) through the oracle.

A sample becomes a batch in several ways: one of its axes holds the rows, and one or two others are ragged. With every
row whole, the result must be the dense one. If the dense call treats those rows independently, they are also cut to
different lengths, and each must give what it gives alone. Values and gradients are compared. An error is no fault.

All of it runs on the CPU, since a cut row may make an index invalid, which ends a process on a GPU.
"""
