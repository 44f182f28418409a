"""Writing a graph as FlexFlow's `.ff` text."""

from graphpickle.tools.flexflow.writer import to_flexflow

__all__ = ["to_flexflow"]
