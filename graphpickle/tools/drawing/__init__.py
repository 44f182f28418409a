"""A picture of a saved graph."""
