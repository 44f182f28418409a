"""Graphs, their metadata, and the modules and programs that hold them."""
