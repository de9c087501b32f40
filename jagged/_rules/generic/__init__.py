"""Rules that serve whole classes of operators, and what the other families share."""
