"""Records what Dynamo reads while it traces one frame, through the profiling hook and without patching Dynamo.

Dynamo's guards cover only what it expects to change while a process runs. So this also records every value that it
wraps, guarded or not, and every string that it holds.
"""

import dataclasses
import inspect
import os
import random
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, Protocol

from torch._dynamo.variables import ConstantVariable, LazyVariableTracker

from graphpickle._compiler import trace_log as events
from graphpickle._compiler.dynamo import preparations
from graphpickle._compiler.dynamo.frames import Frame, is_entry_point, original_code
from graphpickle._compiler.dynamo.ordering import OrderWatch
from graphpickle._compiler.introspect import values
from graphpickle._compiler.introspect.origins import is_generated, is_toolchain_scope

Listener = Callable[[FrameType, str, Any], None]
"""Takes the arguments of a profiling hook."""


class Watching(Protocol):
    """The part of `cache.keys.watcher.Watcher` that a recorder uses."""

    log: events.TraceLog

    def interprets_unguarded(self, code: CodeType, scope: dict[str, Any]) -> None: ...

    def may_fold(self, value: object, in_toolchain: bool) -> None: ...

    def stop(self) -> None: ...


@dataclasses.dataclass
class Attempt:
    """Dynamo starts a frame again once it knows where the graph breaks. The last attempt is the one that counts."""

    output: Any
    """Dynamo's OutputGraph."""
    order: OrderWatch
    guards: list[Any] = dataclasses.field(default_factory=list)
    scope: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The frame's globals at its end. Dynamo takes its own out again if it leaves the frame to Python."""
    reached_the_end: bool = False
    interpreted: set[CodeType] = dataclasses.field(default_factory=set)
    wrapped: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    """By source: a value, and the VariableTracker that Dynamo made of it."""
    resume_functions: dict[CodeType, tuple[CodeType, int, tuple[Any, ...]]] = dataclasses.field(default_factory=dict)
    """By generated code: the function that it continues, the offset, and Dynamo's other arguments."""


class Recorder:
    def __init__(self, frame: Frame, watcher: Watching) -> None:
        self.attempt: Attempt | None = None
        """None if Dynamo did not enter the frame."""
        self.preparations: dict[preparations.PinParameters | preparations.CreateState, None] = {}
        self.lazy_modules: list[preparations.LazyModule] = []
        self.globals_before = set(frame.globals)
        self._watcher, self._log, self._code = watcher, watcher.log, frame.code
        self._keywords = frozenset(frame.locals.get(keywords_variable(frame.code) or "", ()))
        self._strings: set[str] = set()
        self._is_popping_several = False
        self._is_wrapping_environment = False

    def listeners(self) -> dict[str, Listener]:
        """By the name of a hook point in `support.py`."""
        return {
            "interpret": self._interprets,
            "pop": self._pops,
            "pop several": self._pops_several,
            "call": self._calls,
            "constant": self._makes_constant,
            "wrap": self._wraps,
            "wrap without source": self._wraps_without_source,
            "resume": self._resumes,
            "build guards": self._builds_guards,
            "optimizer groups": self._reads_optimizer,
            "optimizer state": self._creates_optimizer_state,
            "lazy module": self._initializes_module,
        }

    def finish(self) -> None:
        """Log what was gathered in bulk."""
        self._log.append(events.Computed(frozenset(self._strings)))

    def release(self) -> None:
        """Let go of the program's values. Dynamo's own objects refer to each other, and would keep them alive."""
        if self.attempt:
            vars(self.attempt).clear()
        self.attempt = None

    def _interprets(self, frame: FrameType, event: str, _argument: object) -> None:
        if event not in ("call", "return"):
            return
        translator = frame.f_locals["self"]
        is_root = translator.f_code is self._code and translator.output.root_tx in (translator, None)
        if event == "return":
            if self.attempt and translator.output is self.attempt.output and is_root:
                self.attempt.guards = list(translator.output.guards)  # Dynamo is about to drop them.
                self.attempt.scope = dict(translator.output.global_scope)
                self.attempt.reached_the_end = translator.current_instruction.opname.startswith("RETURN_")
            return
        if is_root:
            self.attempt = Attempt(translator.output, OrderWatch(self._keywords))
            self._log.append(events.Restarted())
        if self.attempt and translator.output is self.attempt.output:
            if translator.f_code not in self.attempt.interpreted or is_root:
                kind = events.Computed if is_generated(translator.f_code) else events.Named
                self._log.append(kind(frozenset(translator.f_code.co_varnames)))
            self.attempt.interpreted.add(translator.f_code)
            self._log.append(events.Inlined(original_code(translator.f_code), translator.f_globals))
        else:  # A higher-order operator compiles its own body, and nothing keeps those guards.
            self._watcher.interprets_unguarded(translator.f_code, translator.f_globals)

    def _builds_guards(self, frame: FrameType, event: str, _argument: object) -> None:
        """The trace is over, and an entry keeps none of what Dynamo builds from here on."""
        if event == "call" and self.attempt and self.attempt.guards and frame.f_locals["f_code"] is self._code:
            self._watcher.stop()

    def _pops(self, frame: FrameType, event: str, tracker: object) -> None:
        if event == "return" and self.attempt and not self._is_popping_several:
            self.attempt.order.consumes(frame.f_locals["self"], tracker)

    def _pops_several(self, frame: FrameType, event: str, trackers: Any) -> None:
        """Only some versions of Dynamo do this through `pop`."""
        if event in ("call", "return"):
            self._is_popping_several = event == "call"
        for tracker in reversed(trackers or ()) if event == "return" else ():
            self._pops(frame, event, tracker)

    def _calls(self, frame: FrameType, event: str, _argument: object) -> None:
        if event in ("call", "return") and self.attempt:
            variables = frame.f_locals
            if event == "call":
                self.attempt.order.starts_call(variables["self"], variables["args"], variables["kwargs"])
            else:
                self.attempt.order.ends_call(variables["self"], variables["fn"], variables["args"], variables["kwargs"])

    def _makes_constant(self, frame: FrameType, event: str, _argument: object) -> None:
        if event == "call" and not self._is_wrapping_environment:
            value = frame.f_locals["value"]
            if isinstance(value, str | bytes):
                self._strings.add(
                    str.__str__(value) if isinstance(value, str) else value.decode(errors="surrogateescape")
                )

    def _wraps(self, frame: FrameType, event: str, tracker: object) -> None:
        # To read one variable, Dynamo makes a constant of every variable's name. The trace has not used those.
        if event in ("call", "return") and frame.f_locals["value"] is getattr(os.environ, "_data", self):
            self._is_wrapping_environment = event == "call"
        if event == "return" and self.attempt:
            builder, value = frame.f_locals["self"], frame.f_locals["value"]
            if builder.tx.output is self.attempt.output:
                self.attempt.wrapped[builder.name] = (value, tracker)
            self._holds(value)

    def _wraps_without_source(self, frame: FrameType, event: str, _argument: object) -> None:
        if event == "call" and self.attempt:
            value = frame.f_locals["value"]
            if issubclass(type(value), ModuleType):
                self._log.append(events.HeldModule(value))
            self._holds(value)

    def _holds(self, value: Any) -> None:
        """Dynamo calls some functions while it traces, and answers others from what it knows."""
        if names := _names_behind(value):
            self._log.append(events.Named(frozenset(names)))
        if values.is_mesh_or_group(value):
            self._log.append(events.HeldGroup())
        if issubclass(type(value), random.Random) or value is random.Random:
            self._log.append(events.Refused("Dynamo builds the state of a random.Random into the trace"))
        # Dynamo leaves the draws from Python's own generator to each call.
        if callable(value) and self.attempt and not values.draws_from_global_generator(value):
            translator = self.attempt.output.current_tx
            in_toolchain = is_toolchain_scope(translator.f_globals) or is_entry_point(translator.f_code)
            self._watcher.may_fold(value, in_toolchain)

    def _resumes(self, frame: FrameType, event: str, code: Any) -> None:
        if event == "return" and self.attempt and code is not None:
            arguments = frame.f_locals
            self.attempt.resume_functions[code] = (arguments["code"], arguments["init_offset"], arguments["key"])

    def _reads_optimizer(self, frame: FrameType, event: str, _result: object) -> None:
        if event == "return":
            self.preparations[preparations.PinParameters(frame.f_locals["self"].source.name)] = None

    def _creates_optimizer_state(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and result is not None:
            self.preparations[preparations.CreateState.of(frame.f_locals["self"], *result)] = None

    def _initializes_module(self, frame: FrameType, event: str, _argument: object) -> None:
        if event == "call" and self.attempt:
            module, arguments = frame.f_locals["module"], frame.f_locals
            source = next((name for name, (value, _) in self.attempt.wrapped.items() if value is module), None)
            self.lazy_modules.append(preparations.LazyModule.of(source, module, arguments["args"], arguments["kwargs"]))


def keywords_variable(code: CodeType) -> str | None:
    """The name of the dict that holds a frame's surplus keyword arguments."""
    return "kwargs" if is_entry_point(code) else inspect.getargs(code).varkw


def _names_behind(value: Any) -> list[str]:
    """Names that are looked for although no code spells them: an operator's namespace, and a protocol's members."""
    if issubclass(type(value), ModuleType):
        return [value.name] if values.is_operator_namespace(value) and "name" in vars(value) else []
    if not issubclass(type(value), type) or not vars(value).get("_is_protocol"):
        return []
    return [name for base in value.__mro__[:-1] for name in (*vars(base), *inspect.get_annotations(base))]


def is_built_in(tracker: Any) -> bool:
    """Whether Dynamo has built a variable's value into the trace."""
    if issubclass(type(tracker), LazyVariableTracker) and tracker.is_realized():
        tracker = tracker.unwrap()
    return issubclass(type(tracker), ConstantVariable)
