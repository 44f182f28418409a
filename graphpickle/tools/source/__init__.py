"""A graph module as a Python file that needs only torch.

`writer` assembles the file: one class for each graph, whose method comes from `forward`, and an `__init__` for the
root from `state`, which leaves constructor calls to `layers` and data to `tensors`. Every name and constant is spelled
by `text`, so nothing from a graph reaches the file as code.
"""

from graphpickle.tools.source.writer import to_source

__all__ = ["to_source"]
