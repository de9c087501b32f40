"""The registered ops behind `jagged.serving`."""
