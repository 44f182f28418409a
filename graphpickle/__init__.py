"""Save and load PyTorch FX graphs: exact, safe and fast."""
