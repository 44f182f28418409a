"""Objects to tables and back: one file for each kind, with its encoder beside its decoder."""
