"""Ragged data on its way in: from other libraries, and from samples into batches."""
