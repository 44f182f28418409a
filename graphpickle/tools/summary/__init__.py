"""What a payload holds, read from its tables."""

from graphpickle.tools.summary.inspection import Frame, GraphSummary, Summary, Value, Weights, inspect

__all__ = ["Frame", "GraphSummary", "Summary", "Value", "Weights", "inspect"]
