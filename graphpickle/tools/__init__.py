"""Tools that work on graphs and payloads."""
