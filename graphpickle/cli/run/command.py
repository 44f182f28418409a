"""Replaces this process by the program."""

import argparse
import errno
import json
import os
import signal
import stat
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import graphpickle
from graphpickle._format.files import clean_path, file_errors
from graphpickle._format.urls import as_url
from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cache.stores.folder import is_full
from graphpickle.cli.run.program import Program, find_program, reading_pythonpath
from graphpickle.cli.run.startup.graphpickle_counts import Address, share
from graphpickle.cli.run.startup.graphpickle_hook import LEADER_VARIABLE, SETTINGS_VARIABLE, Settings, say
from graphpickle.cli.run.torch_private import COMPILER_MODULE
from graphpickle.cli.terminal import harmless
from graphpickle.errors import FileError, UsageError
from graphpickle.switches import is_on

_STARTUP = str(Path(__file__).with_name("startup"))
_REMEDIES = {
    errno.EACCES: "Make it executable, as with chmod +x.",
    errno.ENOENT: "The interpreter that its first line names is missing. Correct that line, or install it again.",
    errno.ENOEXEC: "Start it with a #! line that names its interpreter, or build it for this machine.",
}


def run(arguments: argparse.Namespace) -> NoReturn:
    program = find_program(arguments.program)
    if arguments.strict and arguments.on_miss not in (None, "raise"):
        problem = f"--strict means --on-miss raise, which contradicts --on-miss {arguments.on_miss}"
        raise UsageError(problem, remedy="Pass one of them.")
    # These are set if this launcher runs under another.
    environment = {
        name: value for name, value in os.environ.items() if name not in (SETTINGS_VARIABLE, LEADER_VARIABLE)
    }
    if is_on("GRAPHPICKLE_CACHE_DISABLE"):
        _open_report(arguments.report)  # so that an earlier run's counts are not taken for this one's
        say("note: GRAPHPICKLE_CACHE_DISABLE is on, so the program runs without the cache")
        _become(program, environment)
    program = reading_pythonpath(program)
    if program.ignores_environment:
        environment = {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, environment.get("PYTHONPATH")]))
    environment[SETTINGS_VARIABLE] = json.dumps(_settings(arguments))
    _become(program, environment)


def _settings(arguments: argparse.Namespace) -> Settings:
    location = (
        arguments.cache if arguments.cache is not None else os.environ.get("GRAPHPICKLE_CACHE", "").strip() or None
    )
    opened = GraphCache(location).location  # A mistake shows now, and not at the first compilation.
    return Settings(
        # The program may change its folder, and `opened` lacks a URL's credentials.
        location=location if "://" in opened else opened,
        on_miss="raise" if arguments.strict else arguments.on_miss or "build",
        verify=arguments.verify,
        explain=arguments.explain,
        summary=_open_summary(),
        report=_open_report(arguments.report),
        launched=os.getpid(),
        compiler=COMPILER_MODULE,
        prefix=sys.prefix,
        package=graphpickle.__file__,
        version=graphpickle.__version__,
    )


def _open_summary() -> Address | None:
    """A file without a name. Where the system can, it is in memory, which needs no writable disk."""
    try:
        if hasattr(os, "memfd_create"):
            return share(os.memfd_create("graphpickle-run"))
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        return share(descriptor)
    except OSError as error:
        say(f"warning: hits and misses are not counted: {error.strerror or error}")
        return None


def _open_report(name: str | None) -> Address | None:
    if name is None:
        return None
    path = clean_path(name).absolute()
    if name == "-" or as_url(name) or (os.path.exists(path) and not stat.S_ISREG(path.stat().st_mode)):
        raise UsageError(f"--report {name} is not a regular file", remedy="Name one, such as report.json.")
    try:
        with file_errors("write the report", path):
            return share(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), str(path))
    except FileError as error:
        if not is_full(error):
            raise
        say(harmless(f"warning: {error.problem}"))
        return None


def _become(program: Program, environment: Mapping[str, str]) -> NoReturn:
    # Python ignores these two, and a program would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execve(program.executable, program.arguments, environment)
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check that it runs from a shell.")
        raise FileError(f"cannot run {program.executable!r}: {error.strerror}", remedy=remedy) from error
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
