"""Operators for serving language models."""
