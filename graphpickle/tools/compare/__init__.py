"""Whether two graphs are the same and, if not, where they differ."""

from graphpickle.tools.compare.comparison import differences, node_kinds

__all__ = ["differences", "node_kinds"]
