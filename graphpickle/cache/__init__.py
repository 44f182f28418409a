"""A cache of graphs, exported programs and compiled functions."""
