"""Python imports this as each process of `graphpickle run` starts.

It imports neither torch nor graphpickle: the program may still want to set variables that torch reads on import. It
waits until the program has imported torch's compiler.
"""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any


class _AfterCompiler:
    """An import hook that finds nothing itself, and activates the cache once torch's compiler has been imported."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._settings["compiler"]:
            return None
        specs = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, _AfterCompiler)
        )
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_activate(module: ModuleType) -> None:
                execute(module)
                self._activate()

            spec.loader.exec_module = execute_and_activate  # type: ignore[method-assign]
        return spec

    def _activate(self) -> None:
        if importlib.util.find_spec("graphpickle") is None:  # The command ran from a checkout.
            sys.path.append(self._settings["package"])
        try:
            from graphpickle.cli.run.worker import activate
        except ImportError as error:  # The program has started another installation of Python.
            print(f"graphpickle: warning: {sys.executable} runs without the cache: {error}", file=sys.stderr)
        else:
            activate(self._settings)


def _report(settings: dict[str, Any]) -> None:
    if os.getpid() != settings["leader"] or not os.path.exists(settings["counts"]):  # A forked child inherits this.
        return
    with open(settings["counts"]) as file:
        rows = [json.loads(line) for line in file]
    os.unlink(settings["counts"])
    hits, misses, seconds = (sum(row[column] for row in rows) for column in range(3))
    counts = f"{hits} hit{'s' * (hits != 1)}, {misses} miss{'es' * (misses != 1)}"
    if sys.stdout is not None and not sys.stdout.closed:
        sys.stdout.flush()
    print(f"graphpickle: {counts}, {max(seconds, 0):.1f} s saved", file=sys.stderr)


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if text := os.environ.get("GRAPHPICKLE_RUN"):
        settings = json.loads(text)
        sys.meta_path.insert(0, _AfterCompiler(settings))
        atexit.register(_report, settings)
    # This file hides the installation's own.
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize")) and spec.loader:
        hidden = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    _start()
