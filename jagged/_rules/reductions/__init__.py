"""Rules for reductions, scans and sorting."""
