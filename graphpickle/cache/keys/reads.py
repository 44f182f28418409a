"""Watches Python code that runs during a trace, to learn which globals, variables and source files it depends on.

A probe is a pair of strings that says how to observe one of them again, in any process.
"""

import builtins
import contextlib
import cProfile
import dis
import gc
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from graphpickle.cache.keys.describe import Describer, foreign_functions, is_immutable
from graphpickle.cache.keys.origins import (
    code_digest,
    digest,
    is_installed,
    is_toolchain,
    nested_codes,
    registered_name,
)
from graphpickle.cache.keys.torch_private import state as compile_state
from graphpickle.cache.keys.torch_private.values import Uncacheable, first_of_each, graph_nodes

Probe = tuple[str, str]

_ENVIRON_LOOKUP = type(os.environ).__getitem__.__code__
_ENVIRON_LISTING = type(os.environ).__iter__.__code__
# Globals of the toolchain that give a model more than the versions settle.
_SURROUNDINGS = {
    "sys:argv": lambda: list(sys.argv),
    "os:cpu_count": os.cpu_count,
    "torch:get_num_threads": torch.get_num_threads,
}
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_REFLECTION = frozenset({"getattr", "hasattr", "vars", "__dict__"})


def observe(probe: Probe, describe: Describer, may_import: bool) -> str:
    kind, subject = probe
    if kind == "environment variable":
        return describe(os.environ.get(subject))
    if kind == "the whole environment":
        return describe(sorted(os.environ.items()))
    if kind == "global" and subject in _SURROUNDINGS:
        return describe(_SURROUNDINGS[subject]())
    if kind == "device":
        return compile_state.device_model(subject)
    if kind == "which are one object among":
        places = (place.partition(":") for place in subject.split())
        return str(first_of_each(*(vars(sys.modules[module])[name] for module, _, name in places)))
    module_name, _, name = subject.partition(":")
    module = sys.modules.get(module_name)
    if module is None:
        if not may_import:
            return "not imported"
        module = importlib.import_module(module_name)
    if kind == "source file of":
        return f"#{digest(Path(str(module.__file__)).read_bytes())}"
    if kind == "version of":
        return str(vars(module).get("__version__"))
    if kind == "every global of":
        return describe(module)
    namespace = vars(module)
    if is_toolchain(module_name):  # Tracers swap these as they work, so only a user's patch counts.
        return describe(foreign_functions({name: namespace.get(name)}).get(name))
    if isinstance(namespace.get(name), ModuleType):  # What is read from it has probes of its own.
        return f"module {namespace[name].__name__}"
    if name in namespace:
        return describe(namespace[name])
    builtin = vars(builtins).get(name)
    is_users = name in vars(builtins) and (not callable(builtin) or foreign_functions({name: builtin}))
    return f"builtin {describe(builtin)}" if is_users else "undefined"


class Reads:
    """A global is described when the first function that names it starts, before the trace can change it.

    With `guarded`, the caller has Dynamo's guards on what the code that Dynamo inlines reads.
    """

    def __init__(self, describe: Describer, guarded: bool = False) -> None:
        self.observed: dict[Probe, str] = {}
        self.executed: dict[CodeType, str | None] = {}
        """Code outside the toolchain, with the name of its module."""
        self._inlined: dict[CodeType, str | None] = {}
        self._describe, self._guarded = describe, guarded
        self._objects: dict[str, object] = {}
        self._problem: str | None = None
        self._settled: dict[int, CodeType] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        settled, on_call = self._settled, self._on_call

        def hook(frame: FrameType, event: str, _argument: object) -> None:
            if event == "call" and id(frame.f_code) not in settled:
                on_call(frame)

        compile_state.hide_from_dynamo(hook.__code__)
        previous = sys.getprofile()
        sys.setprofile(hook)
        try:
            yield
        finally:
            if sys.getprofile() is not hook:
                self._problem = "a profiler started during the trace"
            if isinstance(previous, cProfile.Profile):
                previous.enable()
            else:
                sys.setprofile(previous)

    def add(self, probe: Probe) -> None:
        if probe not in self.observed:
            self.observed[probe] = observe(probe, self._describe, may_import=False)
            module, _, name = probe[1].partition(":")
            if probe[0] == "global" and not is_toolchain(module):
                value = vars(sys.modules[module]).get(name)
                if not (is_immutable(value) or callable(value) or isinstance(value, ModuleType)):
                    self._objects[probe[1]] = value

    def add_devices(self, graph: torch.fx.GraphModule) -> None:
        for node in graph_nodes(graph):
            value = node.meta.get("example_value", node.meta.get("val"))
            for item in value if isinstance(value, tuple | list) else [value]:
                if isinstance(item, torch.Tensor) and item.device.type not in ("cpu", "meta"):
                    self.add(("device", str(item.device)))

    def finish(self) -> dict[Probe, str]:
        """Pin by its source file any code that no description covers. Call this after describing the rest."""
        if self._problem:
            raise Uncacheable(self._problem)
        modules = {**self._inlined, **self.executed}
        inner = {found for code in modules for found in nested_codes(code)[1:]}
        for code, module in modules.items():
            if module and is_installed(code.co_filename) and module.partition(".")[0] in sys.modules:
                self.add(("version of", module.partition(".")[0]))
            if code not in self._describe.reached and code not in inner:
                self._pin_source(code, module)
        if len(self._objects) < 2:
            return self.observed
        sameness = ("which are one object among", " ".join(self._objects))
        return {**self.observed, sameness: str(first_of_each(*self._objects.values()))}

    def _pin_source(self, code: CodeType, module: str | None) -> None:
        if module != "__main__" and not os.path.isfile(code.co_filename):
            return  # Generated by exec, from code that is covered in its own right.
        if not module or not (is_installed(code.co_filename) or _file_defines(module, code)):
            raise Uncacheable(f"a later process could not check that {code.co_name} in {code.co_filename} is unchanged")
        self.add(("source file of", module))

    def _on_call(self, frame: FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        try:
            if code is _ENVIRON_LOOKUP or code is _ENVIRON_LISTING:
                if _asked_by_model(frame) and not _is_incidental(frame):
                    is_one = code is _ENVIRON_LOOKUP
                    self.add(
                        ("environment variable", frame.f_locals["key"]) if is_one else ("the whole environment", "")
                    )
                return
            if inlined := compile_state.code_entering_dynamo(frame):
                code, namespace = inlined
                if self._guarded:
                    self._note_inlined(code, namespace)
                    return
            if is_toolchain(namespace.get("__name__")):
                self._settled[id(code)] = code
            elif not _is_incidental(frame):
                if module := registered_name(namespace):
                    self._read_globals(code, module)
                self._settled[id(code)] = code
                self.executed[code] = module
        except Exception as error:  # It must not surface inside the traced code.
            self._problem = str(error) if isinstance(error, Uncacheable) else f"{code.co_name}: {error!r}"
            self._settled[id(code)] = code

    def _note_inlined(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if code in self._inlined or is_toolchain(namespace.get("__name__")) or code.co_filename.startswith(_PACKAGE):
            return
        module = self._inlined[code] = registered_name(namespace)
        # Dynamo does not guard against a new global that hides a builtin.
        for name in _global_names(dis.get_instructions(code)) if module else ():
            if name not in namespace:
                self.add(("global", f"{module}:{name}"))

    def _read_globals(self, code: CodeType, module_name: str) -> None:
        namespace = vars(sys.modules[module_name])
        instructions = list(dis.get_instructions(code))
        modules = _imported_by(instructions, namespace)
        for name in _global_names(instructions):
            self.add(("global", f"{module_name}:{name}"))
            if isinstance(namespace.get(name), ModuleType):
                modules.append(namespace[name])
        if "globals" in code.co_names or "eval" in code.co_names:
            self._read_whole(sys.modules[module_name])
        # Any name that the code mentions may be an attribute of any module that it holds.
        names = sorted({*code.co_names, *(value for value in code.co_consts if isinstance(value, str))})
        for module in modules:
            if registered_name(vars(module)) is None:
                raise Uncacheable(f"{code.co_name} uses the module {module.__name__}, which is not in sys.modules")
            if _REFLECTION.intersection(code.co_names):
                self._read_whole(module)
            for name in names:
                if name in vars(module):
                    self.add(("global", f"{module.__name__}:{name}"))
                    value = vars(module)[name]
                    if isinstance(value, ModuleType) and value not in modules and registered_name(vars(value)):
                        modules.append(value)

    def _read_whole(self, module: ModuleType) -> None:
        if not is_toolchain(module.__name__):
            self.add(("every global of", module.__name__))


def _global_names(instructions: Iterable[dis.Instruction]) -> list[str]:
    return sorted({step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def _imported_by(instructions: list[dis.Instruction], namespace: dict[str, Any]) -> list[ModuleType]:
    """The modules that a function imports in its body."""
    modules, steps = [], [step for step in instructions if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            name = importlib.util.resolve_name(
                "." * steps[index - 2].argval + step.argval, namespace.get("__package__")
            )
            modules += [name, name.partition(".")[0], *(f"{name}.{part}" for part in steps[index - 1].argval or ())]
    return [sys.modules[name] for name in dict.fromkeys(modules) if sys.modules.get(name)]


def _file_defines(module: str, code: CodeType) -> bool:
    """Whether the file still holds the code that runs, and that code has no closure, which a file cannot pin."""
    try:
        compiled = compile(Path(str(sys.modules[module].__file__)).read_bytes(), module, "exec", dont_inherit=True)
    except (AttributeError, OSError, SyntaxError, ValueError):
        return False
    return set(code.co_freevars) <= {"__class__"} and code_digest(code) in map(code_digest, nested_codes(compiled))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """The callers of `frame`, up to the call into the cache."""
    while frame and not str(frame.f_globals.get("__name__")).startswith("graphpickle."):
        yield frame
        frame = frame.f_back


def _is_incidental(frame: FrameType) -> bool:
    """Whether a frame runs for an import, a log message, the garbage collector or a search through every module."""
    collector_callbacks = [_code_of(callback) for callback in gc.callbacks]
    return any(
        caller.f_code.co_name in ("_find_and_load", "__del__", "_showwarnmsg")
        or caller.f_code in collector_callbacks
        or caller.f_globals.get("__name__") == "logging"
        or _answers_a_search(caller)
        for caller in _stack(frame)
    )


def _code_of(callback: Any) -> CodeType | None:
    """Of a function, a method, a partial or a callable object."""
    function = getattr(callback, "func", callback)
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def _answers_a_search(frame: FrameType) -> bool:
    """Pickle and inspect ask every imported module for attributes, which wakes those that load lazily."""
    if frame.f_code.co_name not in ("__getattr__", "__getattribute__") or not frame.f_back:
        return False
    asked = frame.f_locals.get(frame.f_code.co_varnames[0])  # a module, or a name if the function is the module's
    return issubclass(type(asked), ModuleType | str) and is_toolchain(frame.f_back.f_globals.get("__name__"))


def _asked_by_model(frame: FrameType) -> bool:
    modules = (caller.f_globals.get("__name__") for caller in _stack(frame))
    return not is_toolchain(next((name for name in modules if name not in ("os", "collections.abc")), "os"))
