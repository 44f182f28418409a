"""Python's own values, and what is saved by name."""
