"""The graphpickle command."""
