"""The text itself, and what is said when it would not be faithful."""

import warnings
from collections.abc import Iterable

from torch import fx
from torch.export import ExportedProgram

from graphpickle.errors import ConversionError, GraphPickleWarning, UsageError
from graphpickle.tools.flexflow.lines import NEEDS_SHAPES
from graphpickle.tools.flexflow.translation import Translation

_RECORD_SHAPES = "To record fixed shapes, run torch.fx.passes.shape_prop.ShapeProp(gm).propagate(*inputs) first."


def to_flexflow(gm: fx.GraphModule | ExportedProgram, *, strict: bool = True) -> str:
    """The graph as FlexFlow's `.ff` text. It holds the operations only: no weights, shapes or dtypes.

    Raises ConversionError, listing the nodes, where FlexFlow would compute something else. With `strict=False`,
    such a node gets the nearest line and one warning lists them; only a node with no near line is still refused.
    """
    module = gm.module() if isinstance(gm, ExportedProgram) else gm
    if not isinstance(module, fx.GraphModule):
        raise UsageError(
            f"to_flexflow takes a GraphModule or ExportedProgram, not a {type(gm).__name__}. "
            "Capture a model first, with torch.fx.symbolic_trace."
        )
    translation = Translation(module)
    if translation.impossible:
        refused = translation.impossible | (translation.inexact if strict else {})
        remedy = "Rewrite them with operations that FlexFlow has."
        raise ConversionError(_report("FlexFlow's text cannot express these nodes", translation, refused, remedy))
    if translation.inexact:
        heading = "FlexFlow would compute something else at these nodes"
        if strict:
            remedy = "Change these nodes, or pass strict=False to write the nearest lines."
            raise ConversionError(_report(heading, translation, translation.inexact, remedy))
        message = _report(heading, translation, translation.inexact, "The nearest lines were written.")
        warnings.warn(message, GraphPickleWarning, stacklevel=2)
    return "".join(
        "; ".join([name, _names(each.name for each in line.inputs), _names(translation.users[name]), line.op])
        + "".join(f"; {field}" for field in line.fields)
        + "\n"
        for name, line in translation.lines.items()
    )


def _names(names: Iterable[str]) -> str:
    return "".join(f"{name}," for name in names)


def _report(heading: str, translation: Translation, problems: dict[fx.Node, str], remedy: str) -> str:
    nodes = [node for node in translation.gm.graph.nodes if node in problems]
    listed = [f"  {translation.describe(node)}: {problems[node]}" for node in nodes]
    needs_shapes = any(NEEDS_SHAPES in problem for problem in problems.values())
    return "\n".join([f"{heading}:", *listed, f"{_RECORD_SHAPES} {remedy}" if needs_shapes else remedy])
