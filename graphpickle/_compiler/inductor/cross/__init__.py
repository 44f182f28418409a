"""Making Inductor build for a machine that it knows only by its description."""
