"""A graph module as a Python file that needs only torch."""

from graphpickle.tools.source.writer import to_source

__all__ = ["to_source"]
