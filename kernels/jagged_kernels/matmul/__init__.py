"""Matrix products with ragged axes."""
