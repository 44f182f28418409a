"""Assembling the file, and the one error that lists all that cannot be written."""

import functools
import textwrap

from torch import fx
from torch.export import ExportedProgram

from graphpickle._rewrites.graphs import public_graph
from graphpickle._torch.modes import neutral_modes
from graphpickle.errors import ConversionError
from graphpickle.tools.normalize import graph_module_of
from graphpickle.tools.source.forward import Forward
from graphpickle.tools.source.state import Initializer, Usage
from graphpickle.tools.source.text import CLASS_NAME, LINE_LENGTH, Text, Unwritable, indented
from graphpickle.tools.source.torch_private.modules import has_input_checks

_MOST_PROBLEMS_SHOWN = 20


def to_source(gm: fx.GraphModule | ExportedProgram) -> str:
    """Write a graph as Python source that uses public names wherever torch has them, and needs no graphpickle.

    Args:
        gm: A GraphModule, or an ExportedProgram, which stands for its `.module()` and keeps its input checks.

    Returns:
        The text of a file whose class `GraphModule` computes what `gm` does, once it has loaded `gm.state_dict()`.

    Raises:
        ConversionError: Something cannot be written faithfully. `details` names the nodes and attributes.
        UsageError: `gm` is neither of those.
    """
    root = graph_module_of(gm, "to_source")
    with neutral_modes():
        return _File(root).write()


class _File:
    def __init__(self, root: fx.GraphModule) -> None:
        self._root = root
        self._paths = {id(module): path for path, module in root.named_modules()}
        self._problems: list[str] = []

    def write(self) -> str:
        usage = Usage(self._root)
        forwards = self._plan(usage.graph_modules)
        text = Text(name for forward in forwards.values() for name in forward.variables.all())
        classes = {key: text.globals.new(self._class_name(key)) for key in forwards if key != id(self._root)}
        classes[id(self._root)] = CLASS_NAME
        initializer = Initializer(self._root, usage, text, classes, functools.partial(self._report, ""))
        definitions = []
        for key, forward in forwards.items():
            try:
                methods = [*(initializer.lines() if key == id(self._root) else []), *forward.lines(text)]
            except Unwritable as error:
                self._report(self._paths[key], "the signature", error)
                continue
            definitions.append("\n".join([f"class {classes[key]}(torch.nn.Module):", *indented(methods)]))
        self._stop_on_problems()
        docstring = _docstring(text, initializer.tensors.unknown, has_input_checks(self._root))
        header = [docstring, "\n".join(sorted(text.imports, key=_import_order))]
        helpers = [code.strip() for _, code in text.helpers.values()]
        return "\n\n\n".join(["\n\n".join(header), *helpers, *definitions, *initializer.tensors.data]) + "\n"

    def _plan(self, modules: list[fx.GraphModule]) -> dict[int, Forward]:
        """Variables are named first, so that no import or class takes the name of one."""
        forwards = {}
        for module in modules:
            report = functools.partial(self._report, self._paths[id(module)])
            try:
                forwards[id(module)] = Forward(module, public_graph(module.graph), report)
            except Unwritable as error:
                report("the graph", error)
        self._stop_on_problems()
        return forwards

    def _class_name(self, key: int) -> str:
        words = self._paths[key].replace(".", "_").split("_")
        name = "".join(word[:1].upper() + word[1:] for word in words)
        return name if name[:1].isalpha() else f"Subgraph{name}"

    def _report(self, subgraph: str, place: str, error: Exception) -> None:
        self._problems.append(f"{place}{f' of {subgraph!a}' if subgraph else ''}: {error}")

    def _stop_on_problems(self) -> None:
        if not self._problems:
            return
        shown = self._problems[:_MOST_PROBLEMS_SHOWN]
        if len(self._problems) > len(shown):
            shown.append(f"and {len(self._problems) - len(shown)} more")
        raise ConversionError(
            "cannot write the module as Python source:",
            details=shown,
            remedy="Replace these, or define them at the top level of an importable module. "
            "Capturing with torch.export also traces through layers, hooks and wrapped functions.",
        )


def _import_order(statement: str) -> tuple[bool, bool, str]:
    return statement.startswith("from"), statement.startswith("import torch"), statement


def _docstring(text: Text, unknown: list[str], checks_inputs: bool) -> str:
    arguments = "constants" if unknown else ""
    paragraphs = [
        "A captured PyTorch graph. It "
        + ("checks" if checks_inputs else "does not check")
        + " that its inputs are like those that it was captured with.",
        f"    model = {CLASS_NAME}({arguments})\n    model.load_state_dict(state_dict)",
    ]
    notes = {
        "`constants` supplies these tensors, which are not in the state_dict and had no values:": unknown,
        "Import whatever registers these operators first:": sorted(text.outside_operators),
    }
    for lead, names in notes.items():
        if names:
            # Escaped, since the names come from the graph and must not end the docstring.
            listed = ", ".join(names).encode("unicode_escape").decode().replace('"', '\\"')
            paragraphs.append(textwrap.fill(f"{lead} {listed}.", LINE_LENGTH, break_long_words=False))
    return '"""' + "\n\n".join(paragraphs) + '\n"""'
