"""Programs to and from torch.export's .pt2 archives."""

import argparse
import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch.export import ExportedProgram

from graphpickle.cli import terminal
from graphpickle.cli.files import open_input, open_output
from graphpickle.cli.loading import sole_graph
from graphpickle.cli.remedies import first_line
from graphpickle.errors import ConversionError, GraphPickleError, GraphPickleWarning
from graphpickle.tools.conversion.torch_private import export_again, recorded_inputs
from graphpickle.tools.conversion.weights import is_fake_tensor
from graphpickle.tools.pt2 import read_pt2, write_programs


def read(arguments: argparse.Namespace) -> ExportedProgram | dict[str, ExportedProgram]:
    """The archive's program, or if it has several, all of them by name."""
    name = arguments.input
    cannot_read = f"torch {torch.__version__} cannot read {name}"
    with (
        open_input(name) as file,
        _torch_errors(cannot_read, "Check that it is whole, or use the torch that wrote it."),
    ):
        programs, aoti_models, other_files = read_pt2(
            file,
            name,
            arguments.limits,
            arguments.trust,
            plain_containers=arguments.plain_containers,
            runs_code=arguments.trust_pt2,
        )
    for what, names in (("AOTInductor models", aoti_models), ("extra files", other_files)):
        if names:
            warnings.warn(f"the {what} {names} of {name} are left out.", GraphPickleWarning, stacklevel=1)
    if len(programs) == 1:
        return next(iter(programs.values()))
    terminal.report("note", f"{name} holds the programs {list(programs)}, which become a dict with those keys.")
    return programs


def write(root: object, name: str) -> None:
    if _is_named_programs(root):
        _write(root, name)
        return
    graph = sole_graph(root)
    program = graph if isinstance(graph, ExportedProgram) else _exported(graph, root)
    _write({"model": program}, name)
    if program is not graph:
        terminal.report("warning", "the GraphModule was traced again; sizes that were not symbolic are now fixed.")
    elif graph is not root:
        terminal.report("warning", "a .pt2 holds the program alone; what was saved beside it is left out.")


def _is_named_programs(root: object) -> TypeGuard[dict[str, ExportedProgram]]:
    """What read() makes of an archive of several. The names become those of files."""
    if type(root) is not dict or len(root) < 2:
        return False
    return all(re.fullmatch(r"[\w.-]+", str(key)) and isinstance(item, ExportedProgram) for key, item in root.items())


def _write(programs: dict[str, ExportedProgram], name: str) -> None:
    for key, value in (pair for p in programs.values() for pair in {**p.state_dict, **p.constants}.items()):
        if is_fake_tensor(value):
            raise ConversionError(
                f"a .pt2 needs real weights, and {key!r} is fake", remedy="Start from a payload that has them."
            )
    # torch's writer can abort the process when its file fails, so it writes to memory.
    archive = io.BytesIO()
    with _torch_errors("torch.export.save cannot write this program", "Keep it in a .gpk file."):
        write_programs(programs, archive)
    with open_output(name) as out:
        out.write(archive.getbuffer())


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
        with (
            warnings.catch_warnings(record=True) as caught,
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            yield
    except (GraphPickleError, MemoryError):
        raise
    except Exception as error:
        raise ConversionError(f"{what} ({first_line(error)})", remedy=remedy) from error
    finally:
        logging.disable(previous)
    for warning in caught:
        if isinstance(warning.message, GraphPickleWarning):
            warnings.warn(warning.message, stacklevel=1)
