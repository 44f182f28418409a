"""Putting graphpickle in the place of torch's own GraphPickler."""

from graphpickle.drop_in.replacement import Replacement, replace_torch_pickler

__all__ = ["Replacement", "replace_torch_pickler"]
