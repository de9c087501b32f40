"""Layers of networks that work along rows: sliding windows and group normalisation."""
