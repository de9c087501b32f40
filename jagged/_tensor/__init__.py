"""The JaggedTensor class, its autograd history, its in-place edits, and the dispatch to rules."""
