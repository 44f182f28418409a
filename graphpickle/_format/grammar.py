"""The former name of schema.py."""

from graphpickle._format.schema import LITERAL_TAGS

__all__ = ["LITERAL_TAGS"]
