"""The start and the end of each Python process under `graphpickle run`.

It uses only the standard library. The process may belong to an environment without graphpickle, and the program may
still want to set variables that torch reads on import. The cache is activated once the program imports Dynamo.
"""

import atexit
import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable, Sequence
from select import POLLERR, poll  # bound now, since eventlet removes poll from its module
from types import ModuleType
from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING or __package__:
    from graphpickle.cli.run.startup.graphpickle_counts import Address, Counts, Totals
else:  # imported by sitecustomize.py, with this folder on the path
    from graphpickle_counts import Address, Counts, Totals

SETTINGS_VARIABLE = "GRAPHPICKLE_RUN"
LEADER_VARIABLE = "GRAPHPICKLE_RUN_LEADER"
"""The id of the outermost Python process, which prints the summary. Under a shell script, there may be several."""

_STDERR = 2


class Settings(TypedDict):
    """What the launcher tells each process, as JSON in SETTINGS_VARIABLE."""

    location: str | None
    on_miss: Literal["build", "eager", "raise"]
    verify: bool
    explain: bool
    summary: Address | None
    report: Address | None
    launched: int
    """The id of the process that the launcher became."""
    compiler: str
    """The name of Dynamo's module."""
    prefix: str
    """The launcher's `sys.prefix`, which identifies its environment."""
    package: str
    """The launcher's `graphpickle/__init__.py`."""
    version: str


def install() -> None:
    if text := os.environ.get(SETTINGS_VARIABLE):
        _Process(json.loads(text)).start()


def say(line: str) -> None:
    """Print to the process's standard error, whatever the program has done to `sys.stderr`. This never raises."""
    with contextlib.suppress(OSError):
        broken_pipe = poll()  # A write to one kills a program that has restored SIGPIPE.
        broken_pipe.register(_STDERR, POLLERR)
        # If the stream was closed, a file that the program opened may have its number. Such a one is not inheritable.
        if os.get_inheritable(_STDERR) and not any(events & POLLERR for _, events in broken_pipe.poll(0)):
            os.write(_STDERR, f"graphpickle: {line}\n".encode(errors="backslashreplace"))


class _Process:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._summary = settings["summary"] and Counts(Address(*settings["summary"]))
        self._report = settings["report"] and Counts(Address(*settings["report"]))
        self._leader = os.environ.setdefault(LEADER_VARIABLE, str(os.getpid()))

    def start(self) -> None:
        if self._is_leader() and self._summary:
            atexit.register(self._summarize, self._summary, self._summary.add(Totals()))
        if self._settings["compiler"] in sys.modules:  # A .pth file has imported it.
            self._activate()
        else:
            sys.meta_path.insert(0, _AfterImport(self._settings["compiler"], self._activate))

    def _is_leader(self) -> bool:
        return self._leader == str(os.getpid())

    def _is_launched(self) -> bool:
        return self._settings["launched"] == os.getpid()

    def _activate(self) -> None:
        try:
            _import_graphpickle(self._settings)
            from graphpickle.cli.run.worker import activate
        except ImportError as error:
            problem = f"{sys.executable} cannot use the cache: {error}"
            problem += f". Install graphpickle {self._settings['version']} there."
            if self._is_launched() and self._settings["on_miss"] == "raise":
                raise RuntimeError(f"graphpickle run --strict: {problem}") from None
            if self._is_leader() or self._settings["explain"]:  # A child of another environment is not disturbed.
                say(f"warning: {problem}")
        else:
            activate(self._settings, self._count)

    def _count(self, hits: int, misses: int, seconds_saved: float) -> None:
        """At once, since a process may end without running its exit handlers."""
        for counts in filter(None, (self._summary, self._report)):
            counts.add(Totals(hits, misses, seconds_saved))

    def _summarize(self, summary: Counts, at_start: Totals) -> None:
        if not self._is_leader():  # A forked child inherits the exit handlers.
            return
        totals = summary.add(Totals())
        if self._is_launched() or totals != at_start:  # A shell script may start many Pythons that compile nothing.
            for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            say(str(totals))


class _AfterImport:
    """An import hook that finds nothing itself, and calls `action` once the module `name` has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True  # Other hooks may ask this one in turn.
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve a whole archive.
                    self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def _import_graphpickle(settings: Settings) -> None:
    """Raises ImportError unless this environment has the launcher's version. It never changes `sys.path`."""
    if sys.prefix == settings["prefix"] and importlib.util.find_spec("graphpickle") is None:
        # The launcher ran from a checkout that is not installed.
        spec = importlib.util.spec_from_file_location("graphpickle", settings["package"])
        if spec is not None and spec.loader is not None:
            package = sys.modules["graphpickle"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(package)
    version = getattr(importlib.import_module("graphpickle"), "__version__", None)
    if version != settings["version"]:
        raise ImportError(f"it has graphpickle {version}")
