"""Rules for indices, masks, gather and scatter."""
