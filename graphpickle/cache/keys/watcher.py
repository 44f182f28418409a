"""Watches a trace through Python's profiling hook, which sees every call of a Python or a C function, and logs it.

Each code object gets a listener when it is first seen. What the user's code asks of the world outside Python's objects
becomes a dependency if it can be asked again. Any other call that is not known to be pure makes the trace a bypass.
"""

import contextlib
import decimal
import importlib
import io
import logging
import os
import random
import re
import sys
import time
from collections.abc import Iterator, Mapping
from importlib._bootstrap import _find_and_load  # type: ignore[attr-defined]
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy
import torch

from graphpickle._compiler import support
from graphpickle._compiler import trace_log as events
from graphpickle._compiler.dynamo.recorder import Listener
from graphpickle._compiler.introspect import ranks, state, tracers, values
from graphpickle._compiler.introspect.origins import (
    is_installed,
    is_toolchain_scope,
    package_of,
    registered_name,
)
from graphpickle._compiler.introspect.repeats import Repeats
from graphpickle.cache.keys import dependencies, profiling, questions
from graphpickle.cache.keys.callers import is_incidental, is_library, is_tracer, stack
from graphpickle.cache.keys.entries import keep_nobody_waiting
from graphpickle.cache.keys.globals import GlobalsReader
from graphpickle.cache.keys.observer import Observer
from graphpickle.cache.keys.purity import OPENS_UNSEEN, Purity, home_of, is_pure
from graphpickle.cache.reasons import reason_for

_HARMLESS_ON_FILES = frozenset({"isatty", "fileno", "close", "__exit__", "__enter__"})
_OTHER_THREADS = re.compile(
    r"threading:(start|join|wait|current_thread)|(queue|concurrent\.futures[\w.]*|multiprocessing\.pool):\w+"
)
_IMPORT, _IMPORT_BY_NAME = _find_and_load.__code__, importlib.import_module.__code__
_ENVIRON = type(os.environ)
_ENVIRON_CODES = (_ENVIRON.__getitem__.__code__, _ENVIRON.__iter__.__code__, _ENVIRON.__len__.__code__)
_QUIET_LIBRARIES = ("logging", "warnings", "tqdm", "sympy")
_is_pure = Purity()


class Watcher:
    def __init__(self, observer: Observer) -> None:
        self.log = events.TraceLog()
        self.heard: set[str] = set()
        """The hook points that have fired."""
        self.seconds = 0.0
        """How long the hook has been on."""
        self._observer, self._globals = observer, GlobalsReader(self.log, observer)
        self._hook_points: dict[int, tuple[str, Listener]] = {}
        self._listeners: dict[int, Listener] = {}
        self._ignored: set[int] = set()
        self._seen: list[CodeType] = []  # Keeps the ids in use.
        self._ran: set[tuple[int, int]] = set()
        self._folded: set[CodeType] = set()
        """Functions of the toolchain that inlined code holds, and that Dynamo may call in its place."""
        self._go_betweens: dict[int, CodeType] = {}
        """By id, code of libraries that always works for its caller."""
        self._unnamed_files, self._files = 0, dict[int, object]()
        self._users_calls = 0
        self._started: float | None = None
        self._repeats: Repeats | None = None

    @contextlib.contextmanager
    def watching(self, listeners: Mapping[str, Listener] | None = None) -> Iterator[None]:
        """`listeners` are for further hook points of `support.py`."""
        own = dict.fromkeys(("call operator", "call operator packet"), self._in_operator_call)
        points = {**own, "record operator": self._in_recorded_operator, **(listeners or {})}
        self._hook_points = {id(support.hook_point(name)): (name, listener) for name, listener in points.items()}
        self._all_hook_points = {id(support.hook_point(name)) for name in support.HOOK_POINTS}
        for name in (*own, "record operator"):
            profiling.only_starts(support.hook_point(name))
        ignored, tell = self._ignored, self._tell

        def hook(frame: FrameType, event: str, argument: object) -> None:
            if event != "c_return" and id(frame.f_code) not in ignored:  # This runs millions of times.
                tell(frame, event, argument)

        tracers.hide_from_dynamo(hook.__code__)
        ranks.forget_shardings()
        generators = _generator_states()
        repeats = Repeats(hook, lambda: self._users_calls)
        self._repeats = None if profiling.USES_MONITORING else repeats
        with profiling.hooked(hook):
            self._started = time.perf_counter()
            try:
                yield
            finally:
                repeats.leave()
                if profiling.current_hook() is not (hook if self._started else None):
                    self._refuse("a profiler started during the trace")
                self.stop()
                self._listeners, self._hook_points, self._repeats = {}, {}, None  # These refer back to this object.
        try:
            self._finish(generators)
        except Exception as error:
            self._refuse(reason_for(error))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that is watched apart, or not at all."""
        started = time.perf_counter()
        with profiling.hooked(None):
            yield
        self.seconds -= time.perf_counter() - started

    def stop(self) -> None:
        """For a listener that knows the rest of the work to have no bearing on the result."""
        if self._started:
            profiling.set_hook(None)
            self.seconds += time.perf_counter() - self._started
            self._started = None

    def overhead(self) -> float:
        """The seconds that the hook has added."""
        slowdown = profiling.SLOWDOWN_OF_DYNAMO if "interpret" in self.heard else profiling.SLOWDOWN_OF_OTHERS
        return max(0.0, self.seconds) * (1 - 1 / slowdown)

    def interprets_unguarded(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Dynamo interprets code whose guards nothing keeps, so it counts as having run."""
        if (id(code), id(scope)) not in self._ran and not is_toolchain_scope(scope):
            self.log.append(events.Inlined(code, scope))
            self._runs(code, scope)

    def may_fold(self, value: object, in_toolchain: bool) -> None:
        """Dynamo holds a callable, which it may call for real or answer from what it knows."""
        if (routine := questions.routine_in(value)) is None or (
            in_toolchain and questions.only_bounds_libraries(value)
        ):
            return
        if hasattr(routine, "__code__"):
            self._folded.add(routine.__code__)
        if question := questions.without_arguments(routine):
            self._asks(question)

    def _finish(self, generators: object) -> None:
        self._globals.after_import(is_last=True)
        if self._unnamed_files:
            self._refuse("the traced code opens a file whose name cannot be learned")
        if self._ran and generators != _generator_states():
            self._refuse(
                "the traced code draws random numbers from NumPy, seeds a generator, or changes the decimal context"
            )

    def _runs(self, code: CodeType, scope: dict[str, Any]) -> None:
        self._ran.add((id(code), id(scope)))
        self.log.append(events.Ran(code, scope))
        self._globals.starts(code, scope)

    def _has_run(self, frame: FrameType | None) -> bool:
        """By identity, since equal code in another module reads other globals."""
        return frame is not None and (id(frame.f_code), id(frame.f_globals)) in self._ran

    def _refuse(self, reason: str) -> None:
        self.log.append(events.Refused(reason))

    def _tell(self, frame: FrameType, event: str, argument: object) -> None:
        try:
            self._listeners.get(id(frame.f_code), self._meet)(frame, event, argument)
        except Exception as error:  # It must not surface inside the traced code.
            self._refuse(reason_for(error))
            self._ignored.add(id(frame.f_code))

    def _meet(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        self._seen.append(code)
        if id(code) not in profiling.ignored and (listener := self._listener_for(frame)):
            self._listeners[id(code)] = listener
            listener(frame, event, argument)
            return
        self._ignored.add(id(code))
        if id(code) not in self._all_hook_points and id(code) not in profiling.ignored:
            profiling.ignore(code)

    def _listener_for(self, frame: FrameType) -> Listener | None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if id(code) in self._hook_points:
            name, listener = self._hook_points[id(code)]
            self.heard.add(name)
            return listener
        if not is_toolchain_scope(frame.f_globals):
            return self._in_users_code
        if code is _IMPORT or code is _IMPORT_BY_NAME:
            return self._in_import
        if code is logging.getLogger.__code__:
            return self._in_logger_lookup
        if any(code is known for known in _ENVIRON_CODES):
            return self._in_environ
        if ranks.is_query(module, code.co_name):
            return self._in_rank_query
        if ranks.is_collective(module, code.co_name):
            return self._in_collective
        if questions.is_question(module, code.co_name):
            if is_library(frame):
                return self._in_librarys_question
            if not questions.is_method(frame):
                profiling.only_questions(code)
                return self._in_torchs_question
        if _OTHER_THREADS.fullmatch(f"{module}:{code.co_name}"):
            return self._in_threading
        if tracers.may_read_elements(module):
            profiling.only_native_calls(code, tracers.never_reads_elements)
            return self._in_tensor_method
        if not is_library(frame) or package_of(module) in _QUIET_LIBRARIES:
            return None
        profiling.only_native_calls(code, _is_pure)
        return self._in_library

    def _in_users_code(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            is_new = not self._has_run(frame)
            if is_new and self._is_tracers_own(frame):
                self._ignored.add(id(frame.f_code))
                return
            self._users_calls += 1
            if is_new and not is_incidental(frame):
                self._runs(frame.f_code, frame.f_globals)
            if tracers.folds_constant(frame.f_back):  # Dynamo gives such a function real tensors.
                self.log.append(events.ReadElements())
        elif event == "c_call" and self._has_run(frame):
            module = home_of(argument)
            if package_of(module) == "torch" or isinstance(getattr(argument, "__self__", None), torch.Tensor):
                self._calls_torch(argument)
            elif (argument is id or argument is hash) and frame.f_code.co_name != "__hash__":
                if argument is id and is_installed(frame.f_code.co_filename):
                    self.log.append(events.TookId())
                elif not is_incidental(frame):
                    self._refuse(f"the traced code uses {argument.__name__}(), which differs by process")
            elif not is_pure(argument, module):
                if not is_incidental(frame):
                    self._calls_outside(argument, module)
            elif package_of(module) not in sys.stdlib_module_names:
                self.log.append(events.CalledNative(module))

    def _is_tracers_own(self, frame: FrameType) -> bool:
        """Whether this is code that the toolchain has generated for itself, such as a guard or a named tuple's."""
        code, caller = frame.f_code, frame.f_back
        if code.co_name != "<module>" and (registered_name(frame.f_globals) or os.path.isfile(code.co_filename)):
            return False
        is_described = any(code in reach.codes for reach in self._observer.reaches.values())
        return not is_described and not self._has_run(caller)

    def _in_library(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "c_call" or _is_pure(argument) or questions.only_bounds_libraries(argument):
            return
        if argument.__name__ != "get_ident" and self._is_for_model(frame):  # Libraries ask that for their locks.
            self._calls_outside(argument, home_of(argument))

    def _in_question(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._is_for_model(frame) and (question := questions.asked_in(frame)):
            self._asks(question)

    def _in_torchs_question(self, frame: FrameType, event: str, argument: Any) -> None:
        caller = frame.f_back
        if event != "call" or (caller and id(caller.f_code) in profiling.answering_themselves):
            return
        if caller and is_tracer(caller) and not tracers.folds_constant(caller):
            profiling.ignore_questions_from(caller.f_code)
        else:
            self._in_question(frame, event, argument)

    def _in_librarys_question(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._in_question(frame, event, argument)
        elif event == "c_call" and not questions.asked_in(frame):
            self._in_library(frame, event, argument)

    def _in_environ(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._is_for_model(frame):
            if frame.f_code.co_name == "__getitem__":
                self._globals.observe(dependencies.EnvironmentVariable(os.fsdecode(frame.f_locals["key"])))
            else:
                self._globals.observe(dependencies.WholeEnvironment())

    def _in_import(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "return":
            return
        name = argument.__name__ if isinstance(argument, ModuleType) else frame.f_locals["name"]
        is_folded = frame.f_code in self._folded
        if is_folded or (frame.f_back is not None and self._is_for_model(frame.f_back)):
            self.log.append(events.Imported(name))
            self._globals.after_import()
            if frame.f_code is _IMPORT_BY_NAME and isinstance(argument, ModuleType) and not is_folded:
                self._globals.holds(argument)
        elif tracers.is_dynamo(frame.f_back):
            self.log.append(events.Imported(name, by_dynamo=True))
            self._globals.after_import()

    def _in_logger_lookup(self, frame: FrameType, event: str, logger: Any) -> None:
        if event == "return" and logger and self._has_run(frame.f_back):
            self.log.append(events.GotLogger(logger.name))

    def _in_threading(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._is_for_model(frame):
            self._refuse("the traced code runs part of its work in another thread or process")

    def _in_rank_query(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and state.is_distributed() and ranks.matters(frame):
            self.log.append(events.Needs(dependencies.Rank()))

    def _in_collective(self, frame: FrameType, event: str, argument: Any) -> None:
        """The other ranks have to come here too, so they may neither wait for this build nor ever skip it."""
        if event == "call" and ranks.communicates(frame):
            self._refuse(f"building it takes a collective call ({frame.f_code.co_name})")
            keep_nobody_waiting()

    def _in_recorded_operator(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and tracers.depends_on_data(frame):
            self.log.append(events.ReadElements())
        if event == "call" and self._repeats:
            self._repeats.attend(frame)

    def _in_tensor_method(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call" and tracers.reads_elements(argument):
            callers = (
                caller for caller in stack(frame) if not tracers.may_read_elements(caller.f_globals.get("__name__"))
            )
            caller = next(callers, None)
            if caller is None or self._has_run(caller) or self._is_for_model(caller):
                self._calls_torch(argument)

    def _in_operator_call(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._has_run(frame.f_back):
            self.log.append(events.CalledOperator(str(values.operator_name(frame.f_locals["self"])).partition(".")[0]))

    def _asks(self, question: questions.Question) -> None:
        if package_of(question.function.partition(":")[0]) != "torch":
            self._globals.observe(dependencies.Answer(*question))
            return
        # The tracers change torch's state while they work, so these are asked afterwards.
        self.log.append(events.Needs(dependencies.Answer(*question)))
        for device in tracers.devices_asked_about(question.function):
            self.log.append(events.Needs(dependencies.Device(device)))

    def _calls_torch(self, function: Any) -> None:
        name = function.__name__
        if name == "data_ptr" and tracers.reads_elements(function):
            self._refuse("the traced code uses the address of a tensor")
        elif tracers.reads_elements(function):
            self.log.append(events.ReadElements())
        elif name in OPENS_UNSEEN:
            self._refuse(f"the traced code reads a file with {name}")
        elif tracers.is_unrepeatable(function):
            self._refuse(f"the traced code asks torch._C.{name}, with arguments that cannot be learned")
        elif question := questions.without_arguments(function):
            self._asks(question)

    def _calls_outside(self, function: Any, module: str) -> None:
        owner = getattr(function, "__self__", None)
        if function is io.open:
            self._unnamed_files += 1  # The hook is not told the arguments. The file's first method shows its name.
        elif isinstance(owner, io.IOBase):
            self._uses_file(owner, function.__name__)
        elif question := questions.without_arguments(function):
            self._asks(question)
        else:
            self._refuse(f"the traced code calls {module.lstrip('_')}.{function.__name__}, which no key can cover")

    def _uses_file(self, file: Any, method: str) -> None:
        name = getattr(file, "name", None)
        if id(file) in self._files or file in (sys.stdout, sys.stderr):
            return
        if isinstance(file, io.StringIO | io.BytesIO):
            return
        if file.writable():
            self._refuse("the traced code writes to a file, which a hit would not")
        elif self._unnamed_files and isinstance(name, str | bytes | os.PathLike):
            self._unnamed_files -= 1
            self._files[id(file)] = file
            self._globals.observe(dependencies.File(os.fsdecode(name)))
        elif method not in _HARMLESS_ON_FILES:
            self._refuse("the traced code reads from a file that was already open")

    def _is_for_model(self, frame: FrameType) -> bool:
        """Whether a frame works for the traced code rather than for the tracer, and not within a keyed question."""
        back = frame.f_back
        if back and (id(back.f_code) in profiling.ignored or is_tracer(back)) and frame.f_code not in self._folded:
            return self._has_run(frame) and not is_incidental(frame)  # torch asks itself all the time.
        outermost = frame
        for caller in stack(frame):
            if self._has_run(caller):
                return not is_incidental(frame)
            if caller is not frame and id(caller.f_code) not in self._go_betweens:
                if not is_library(caller):
                    break
                module = caller.f_globals["__name__"]
                is_question = questions.is_question(module, caller.f_code.co_name)
                if package_of(module) in _QUIET_LIBRARIES or (is_question and questions.asked_in(caller)):
                    return False
                if not is_question:
                    self._go_betweens[id(caller.f_code)] = caller.f_code
            outermost = caller
        return outermost.f_code in self._folded and tracers.folds_constant(outermost.f_back)


def _generator_states() -> object:
    _, key, *position = numpy.random.get_state()
    context = decimal.getcontext()
    spare = random.getstate()[-1]  # `gauss` draws two numbers at once, and later gives the second without a call to C.
    return key[0], position, spare, torch.initial_seed(), context.prec, context.rounding  # type: ignore[index]
