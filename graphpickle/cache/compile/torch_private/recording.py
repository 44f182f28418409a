"""What Dynamo reads while it traces one frame, heard through the watcher's hook rather than by patching Dynamo.

Dynamo's guards cover only what it expects to change while a process runs. So this also records every value that it
wraps, guarded or not, and every string on its stack.
"""

import dataclasses
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, LazyVariableTracker
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder

from graphpickle.cache.compile.torch_private import optimizers
from graphpickle.cache.compile.torch_private.hooking import Frame
from graphpickle.cache.keys import questions
from graphpickle.cache.keys.objects import annotation_table
from graphpickle.cache.keys.origins import is_toolchain
from graphpickle.cache.keys.reads import Reads
from graphpickle.cache.keys.torch_private import tracers, values
from graphpickle.cache.keys.watching import Listener, Watcher


@dataclasses.dataclass
class Attempt:
    """Dynamo starts a frame again once it knows where the graph breaks. The last attempt is the one that counts."""

    output: Any
    guards: list[Any] = dataclasses.field(default_factory=list)
    scope: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The frame's globals at its end. Dynamo takes its own out again if it leaves the frame to Python."""
    reached_the_end: bool = False
    interpreted: set[CodeType] = dataclasses.field(default_factory=set)
    wrapped: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    """By path: a value, and what Dynamo made of it."""
    pathless: list[Any] = dataclasses.field(default_factory=list)
    continuations: dict[CodeType, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    """The code after a graph break, and the arguments from which Dynamo generated it."""


class Recording:
    def __init__(self, frame: Frame, reads: Reads) -> None:
        self.attempt: Attempt | None = None
        """None if Dynamo did not enter the frame."""
        self.preparations: dict[str, None] = {}
        self.reads, self.globals_before = reads, set(frame.globals)
        self._code = frame.code
        self._pushed: list[Any] = []
        listeners: dict[CodeType, Listener] = {
            tracers.INTERPRET: self._interprets,
            InstructionTranslatorBase.push.__code__: self._pushes,
            VariableBuilder.__call__.__code__: self._wraps,
            SourcelessBuilder.create.__code__: self._wraps_without_path,
            ContinueExecutionCache.lookup.__code__: self._continues,
            CheckFunctionManager.__init__.__code__: self._builds_guards,
            optimizers.READS_GROUPS: self._prepares,
            optimizers.CREATES_STATE: self._prepares,
        }
        self.watcher = Watcher(reads, listeners)

    def strings(self) -> set[str]:
        return {value for value in map(constant_in, self._pushed) if isinstance(value, str)}

    def _interprets(self, frame: FrameType, event: str, _argument: object) -> None:
        if event not in ("call", "return"):
            return
        translator, reads = frame.f_locals["self"], self.reads
        is_root = translator.f_code is self._code and translator.output.root_tx in (translator, None)
        if event == "return":
            if self.attempt and translator.output is self.attempt.output and is_root:
                self.attempt.guards = list(translator.output.guards)  # Dynamo is about to drop them.
                self.attempt.scope = dict(translator.output.global_scope)
                self.attempt.reached_the_end = translator.current_instruction.opname.startswith("RETURN_")
            return
        if is_root:
            self.attempt = Attempt(translator.output)
            reads.abandoned |= reads.inlined
            reads.inlined = {}
        if self.attempt and translator.output is self.attempt.output:
            self.attempt.interpreted.add(translator.f_code)
            reads.inlines(original_code(translator.f_code), translator.f_globals)
        else:  # A higher-order operator compiles its own body, and nothing keeps those guards.
            reads.interprets_unguarded(translator.f_code, translator.f_globals)

    def _builds_guards(self, frame: FrameType, event: str, _argument: object) -> None:
        """The trace is over, and an entry keeps none of what Dynamo builds from here on."""
        if event == "call" and self.attempt and self.attempt.guards and frame.f_locals["f_code"] is self._code:
            self.watcher.stop()

    def _pushes(self, frame: FrameType, event: str, _argument: object) -> None:
        if event == "call":
            self._pushed.append(frame.f_locals["val"])

    def _wraps(self, frame: FrameType, event: str, tracker: object) -> None:
        if event == "return" and self.attempt:
            builder, value = frame.f_locals["self"], frame.f_locals["value"]
            if builder.tx.output is self.attempt.output:
                self.attempt.wrapped[builder.name] = (value, tracker)
                self._pushed.append(tracker)
            self._may_fold(value)

    def _wraps_without_path(self, frame: FrameType, event: str, _argument: object) -> None:
        if event == "call" and self.attempt:
            value = frame.f_locals["value"]
            if issubclass(type(value), ModuleType):
                self.attempt.pathless.append(value)
            self._may_fold(value)

    def _may_fold(self, value: Any) -> None:
        """Dynamo calls some functions while it traces, and answers others from what it knows."""
        self.reads.strings.update(_names_behind(value))
        self.reads.holds_group |= values.is_mesh_or_group(value)
        if questions.only_bounds_libraries(value) and self._is_in_a_library():
            return
        if callable(value) and (routine := questions.routine_in(value)) is not None:
            if hasattr(routine, "__code__"):
                self.watcher.folded.add(routine.__code__)
            if question := questions.without_arguments(routine):
                self.watcher.asks(question)

    def _is_in_a_library(self) -> bool:
        return self.attempt is not None and is_toolchain(self.attempt.output.current_tx.f_globals.get("__name__"))

    def _continues(self, frame: FrameType, event: str, code: Any) -> None:
        if event == "return" and self.attempt and code is not None:
            arguments = frame.f_locals
            made_from = (arguments["code"], arguments["lineno"], arguments["init_offset"], arguments["key"])
            self.attempt.continuations[code] = made_from

    def _prepares(self, frame: FrameType, event: str, result: object) -> None:
        if event == "return" and (result is not None or frame.f_code is optimizers.READS_GROUPS):
            self.preparations[optimizers.preparation(frame, result)] = None


def _names_behind(value: Any) -> list[str]:
    """Those that are looked for although no code spells them: an operator's namespace, and a protocol's members."""
    if issubclass(type(value), ModuleType):
        return [value.name] if values.is_operator_namespace(value) and "name" in vars(value) else []
    if not issubclass(type(value), type) or not vars(value).get("_is_protocol"):
        return []
    return [name for base in value.__mro__[:-1] for name in (*vars(base), *annotation_table(base))]


def constant_in(tracker: Any) -> object:
    """The value that Dynamo has built into the trace for a variable, or `...` if it has not."""
    if issubclass(type(tracker), LazyVariableTracker) and tracker.is_realized():
        tracker = tracker.unwrap()
    return tracker.value if issubclass(type(tracker), ConstantVariable) else ...


def original_code(code: CodeType) -> CodeType:
    """For a continuation, the function that it continues."""
    metadata = ContinueExecutionCache.generated_code_metadata.get(code)
    return metadata.code if metadata else code


def continuation_point(code: CodeType) -> str:
    """Where a continuation starts, and with what on its stack. Its own bytecode holds counters of this process."""
    generated = ContinueExecutionCache.cache.get(original_code(code)) or {}
    return next((repr(key) for key, candidate in generated.items() if candidate is code), "")
