"""Rules for matrix products."""
