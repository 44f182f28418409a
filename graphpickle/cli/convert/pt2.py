"""Programs to and from torch.export's .pt2 archives."""

import contextlib
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from graphpickle.cli import terminal
from graphpickle.cli.files import open_input, open_output
from graphpickle.cli.loading import sole_graph
from graphpickle.cli.remedies import first_line
from graphpickle.errors import ConversionError, GraphPickleWarning
from graphpickle.tools.conversion.torch_private import export_again, recorded_inputs
from graphpickle.tools.conversion.weights import is_fake_tensor

_MARKERS = ("archive_format", "serialized_exported_program.json")
_EXTRA = re.compile(r"[^/]*/extra/.")


def read(name: str) -> ExportedProgram:
    with open_input(name) as file:
        if not zipfile.is_zipfile(file):
            raise ConversionError(
                f"{name} is not a whole .pt2 archive", remedy="Pass a file that torch.export.save wrote."
            )
        if not any(entry.endswith(_MARKERS) for entry in zipfile.ZipFile(file).namelist()):
            raise ConversionError(
                f"{name} is another kind of zip file", remedy="Pass a file that torch.export.save wrote."
            )
        file.seek(0)
        terminal.report("note", f"reading a .pt2 trusts it: torch.export.load can run code that {name} holds.")
        with _torch_errors(
            f"torch {torch.__version__} cannot read {name}", "Use the torch and packages that wrote it."
        ):
            program = torch.export.load(file)
        extra_files = [entry.split("/", 2)[2] for entry in zipfile.ZipFile(file).namelist() if _EXTRA.match(entry)]
    if extra_files:
        warnings.warn(
            f"the extra files {sorted(extra_files)} of {name} are left out.", GraphPickleWarning, stacklevel=1
        )
    return program


def write(root: object, name: str) -> None:
    graph = sole_graph(root)
    program = graph if isinstance(graph, ExportedProgram) else _exported(graph, root)
    for key, value in {**program.state_dict, **program.constants}.items():
        if is_fake_tensor(value):
            raise ConversionError(
                f"a .pt2 needs real weights, and {key!r} is fake", remedy="Start from a payload that has them."
            )
    # torch's writer can abort the process when its file fails, so it writes to memory.
    archive = io.BytesIO()
    with _torch_errors("torch.export.save cannot write this program", "Keep it in a .gpk file."):
        torch.export.save(program, archive)
    with open_output(name) as out:
        out.write(archive.getbuffer())
    if program is not graph:
        terminal.report("warning", "the GraphModule was traced again; sizes that were not symbolic are now fixed.")
    elif graph is not root:
        terminal.report("warning", "a .pt2 holds the program alone; what was saved beside it is left out.")


def _exported(gm: torch.fx.GraphModule, root: Any) -> ExportedProgram:
    is_pair = isinstance(root, tuple | list) and len(root) == 2 and root[0] is gm and isinstance(root[1], tuple | list)
    inputs = recorded_inputs(gm, root[1] if is_pair else None)
    if inputs is None:
        raise ConversionError(
            "a .pt2 holds an ExportedProgram, and this GraphModule has no example inputs to export it with",
            remedy="Save (gm, example_inputs), or save torch.export.export(gm, example_inputs).",
        )
    with _torch_errors("torch.export cannot capture this GraphModule", "Keep it in a .gpk file."):
        return export_again(gm, inputs)


@contextlib.contextmanager
def _torch_errors(what: str, remedy: str) -> Iterator[None]:
    """torch logs a traceback, or prints the graph, before it raises."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            yield
    except Exception as error:
        raise ConversionError(f"{what} ({first_line(error)})", remedy=remedy) from error
    finally:
        logging.disable(previous)
