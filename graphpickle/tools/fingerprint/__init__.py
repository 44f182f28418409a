"""A hash of what a graph does, whatever its nodes are called and wherever it was traced."""

from graphpickle.tools.fingerprint.digest import fingerprint

__all__ = ["fingerprint"]
