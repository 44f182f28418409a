"""Replaces this process by the program."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from graphpickle._format.files import clean_path
from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cli.run.torch_private import COMPILER_MODULE
from graphpickle.errors import MissingFileError, UsageError

_STARTUP = Path(__file__).with_name("startup")
_IGNORING_PYTHONPATH = ("-E", "-I", "-S")


def run(arguments: argparse.Namespace) -> NoReturn:
    program = _program(arguments.program)
    location = (
        arguments.cache if arguments.cache is not None else os.environ.get("GRAPHPICKLE_CACHE", "").strip() or None
    )
    opened = GraphCache(location).location  # A mistake shows now, and not at the first compilation.
    descriptor, counts = tempfile.mkstemp(prefix="graphpickle-run-")
    os.close(descriptor)
    settings = {
        # The program may change its folder, and `opened` lacks a URL's credentials.
        "location": location if "://" in opened else opened,
        "strict": arguments.strict,
        "verify": arguments.verify,
        "counts": counts,
        "leader": os.getpid(),
        "compiler": COMPILER_MODULE,
        "package": str(Path(__file__).parents[3]),
    }
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "GRAPHPICKLE_RUN": json.dumps(settings)}
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *program], environment)


def _program(words: list[str]) -> list[str]:
    if not words or words == ["-m"]:
        raise UsageError("there is no program to run", remedy="Name a script, or a module after -m.")
    if words[0].startswith("-m"):
        return words
    script = words[0] if os.path.exists(words[0]) else str(clean_path(words[0]))
    if not os.path.exists(script):
        is_interpreter = Path(script).name.startswith("python")
        remedy = f"Leave out `{words[0]}`: the script follows at once." if is_interpreter else "For a module, write -m."
        raise MissingFileError(f"there is no script {words[0]!r}", remedy=remedy)
    return ["--", script, *words[1:]] if script.startswith("-") else [script, *words[1:]]


def _interpreter_flags() -> list[str]:
    """Those that this process was started with, such as the -u of torchrun."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    return [flag for flag in flags if flag not in ("-m", *_IGNORING_PYTHONPATH)]
