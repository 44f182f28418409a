"""Rules that translate the operators of one backend."""
