"""Reductions and scans within each row."""
