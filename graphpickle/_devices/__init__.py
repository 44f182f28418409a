"""Moving a saved program to another device."""
