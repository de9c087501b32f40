"""Rules for layers and losses."""
