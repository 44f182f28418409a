"""The text itself, and what is said when it would not be faithful."""

import warnings
from collections.abc import Iterable

from torch import fx
from torch.export import ExportedProgram

from graphpickle.errors import Argument, ConversionError, GraphPickleWarning, Phrase, UsageError
from graphpickle.tools.flexflow.lines import NEEDS_SHAPES, Line
from graphpickle.tools.flexflow.transcript import Transcript

_RECORD_SHAPES = "To record fixed shapes, run torch.fx.passes.shape_prop.ShapeProp(gm).propagate(*inputs) first."
# FlexFlow's reader accepts these, but create_operator_from_layer has no case for them and fails an assertion.
_NEVER_BUILT = ("BATCH_NORM", "MEAN")


def to_flexflow(gm: fx.GraphModule | ExportedProgram, *, strict: bool = True) -> str:
    """Write a graph as FlexFlow's `.ff` text, which holds the operations only: no weights, shapes or dtypes.

    It warns of BATCH_NORM and MEAN lines, which FlexFlow reads but cannot build.

    Args:
        gm: A GraphModule, or an ExportedProgram, which stands for its `.module()`.
        strict: False gives a node that has no exact line the nearest one, and one warning lists such nodes.

    Returns:
        The text, with one line for each operation.

    Raises:
        ConversionError: FlexFlow would compute something else. `details` lists the nodes.
        UsageError: `gm` is neither of those.
    """
    module = gm.module() if isinstance(gm, ExportedProgram) else gm
    if not isinstance(module, fx.GraphModule):
        raise UsageError(
            f"to_flexflow takes a GraphModule or ExportedProgram, not a {type(gm).__name__}",
            remedy="Capture a model first, with torch.fx.symbolic_trace.",
        )
    transcript = Transcript(module)
    if transcript.impossible:
        refused = transcript.impossible | (transcript.inexact if strict else {})
        remedy = "Rewrite them with operations that FlexFlow has."
        raise _error("FlexFlow's text cannot express these nodes", transcript, refused, remedy)
    if transcript.inexact and strict:
        remedy = Phrase("Change these nodes, or pass ", Argument("strict", False), " to write the nearest lines.")
        raise _error("FlexFlow would compute something else at these nodes", transcript, transcript.inexact, remedy)
    if warning := _warning(transcript):
        warnings.warn(warning, GraphPickleWarning, stacklevel=2)
    return "".join(_text(name, line, transcript.users[name]) for name, line in transcript.lines.items())


def _text(name: str, line: Line, users: list[str]) -> str:
    inputs = _names(source.name for source in line.inputs)
    return "; ".join([name, inputs, _names(users), line.op, *map(str, line.fields)]) + "\n"


def _names(names: Iterable[str]) -> str:
    return "".join(f"{name}," for name in names)


def _warning(transcript: Transcript) -> str | None:
    problems = dict(transcript.inexact)
    for node in transcript.gm.graph.nodes:
        line = transcript.lines.get(node.name)
        if line is not None and line.op in _NEVER_BUILT:
            problem = f"FlexFlow reads {line.op}, but fails an assertion when it builds the model"
            problems[node] = f"{problems[node]}; {problem}" if node in problems else problem
    if transcript.inexact:
        heading, remedy = "FlexFlow would compute something else at these nodes", "The nearest lines were written."
    else:
        heading, remedy = (
            "FlexFlow cannot build these nodes",
            "Their lines were written. Replace them to run the model.",
        )
    return str(_error(heading, transcript, problems, remedy)) if problems else None


def _error(heading: str, transcript: Transcript, problems: dict[fx.Node, str], remedy: str) -> ConversionError:
    nodes = [node for node in transcript.gm.graph.nodes if node in problems]
    if any(NEEDS_SHAPES in problem for problem in problems.values()):
        remedy = Phrase(_RECORD_SHAPES, " ", remedy)
    details = [f"{transcript.describe(node)}: {problems[node]}" for node in nodes]
    return ConversionError(f"{heading}:", details=details, remedy=remedy)
