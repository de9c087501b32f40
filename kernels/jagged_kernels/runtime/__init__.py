"""Launching, and the device functions that every family uses."""
