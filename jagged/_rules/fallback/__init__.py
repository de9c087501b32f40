"""The exact fallback: operators without a rule run as dense calls on groups of rows of equal shape."""
