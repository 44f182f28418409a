"""Watches a trace through Python's profiling hook, which sees every call of a Python or a C function.

Each code object gets a listener when it is first seen. The user's code is noted in `Reads`. What it asks of the world
outside Python's objects is keyed if it can be asked again. Any other call that is not known to be pure is refused.
"""

import contextlib
import cProfile
import importlib
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from importlib._bootstrap import _find_and_load  # type: ignore[attr-defined]
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy
import torch

from graphpickle.cache.keys import Uncacheable, questions
from graphpickle.cache.keys.callers import is_incidental, is_library, stack
from graphpickle.cache.keys.origins import is_toolchain, registered_name
from graphpickle.cache.keys.purity import OPENS_UNSEEN, Purity, home_of, is_pure
from graphpickle.cache.keys.reads import Reads
from graphpickle.cache.keys.torch_private import ranks, state, tracers, values
from graphpickle.cache.keys.torch_private.repeats import Repeats
from graphpickle.cache.keys.variants import keep_nobody_waiting

Listener = Callable[[FrameType, str, Any], None]
"""Takes the arguments of a profiling hook."""

_WRITING = frozenset({"write", "writelines", "flush", "isatty", "fileno", "close", "__exit__", "__enter__"})
_OTHER_THREADS = re.compile(
    r"threading:(start|join|wait|current_thread)|(queue|concurrent\.futures[\w.]*|multiprocessing\.pool):\w+"
)
_IMPORT, _IMPORT_BY_NAME = _find_and_load.__code__, importlib.import_module.__code__
_ENVIRON = type(os.environ)
_ENVIRON_CODES = (_ENVIRON.__getitem__.__code__, _ENVIRON.__iter__.__code__, _ENVIRON.__len__.__code__)
_QUIET_LIBRARIES = ("logging", "warnings", "tqdm", "sympy")


class Watcher:
    def __init__(self, reads: Reads, listeners: dict[CodeType, Listener] | None = None) -> None:
        """`listeners` are for code of torch's that the caller wants to hear of."""
        self.reads = reads
        self.folded: set[CodeType] = set()
        """Functions of the toolchain that inlined code holds, and that Dynamo may call in its place."""
        self._special = {id(code): listener for code, listener in (listeners or {}).items()}
        self._listeners: dict[int, Listener] = {}
        self._ignored: set[int] = set()
        self._seen: list[CodeType] = []  # Keeps the ids in use.
        self._tracers: set[int] = set()
        self._unnamed_files, self._files = 0, dict[int, object]()
        self._users_calls, self._has_stopped = 0, False
        self._repeats: Repeats | None = None
        self._purity = Purity()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        ignored, tell = self._ignored, self._tell

        def hook(frame: FrameType, event: str, argument: object) -> None:
            if event != "c_return" and id(frame.f_code) not in ignored:  # This runs millions of times.
                tell(frame, event, argument)

        tracers.hide_from_dynamo(hook.__code__)
        ranks.forget_shardings()
        drawn = _numpy_state()
        self._repeats = repeats = Repeats(hook, lambda: self._users_calls)
        with profiling(hook):
            try:
                yield
            finally:
                repeats.leave()
                if sys.getprofile() is not (None if self._has_stopped else hook):
                    self.reads.refuse("a profiler started during the trace")
        if self._unnamed_files:
            self.reads.refuse("the traced code opens a file whose name cannot be learned")
        if self.reads.executed and drawn != _numpy_state():
            self.reads.refuse("the traced code draws random numbers from NumPy")

    def stop(self) -> None:
        """For a listener that knows the rest of the work to have no bearing on the result."""
        self._has_stopped = True
        sys.setprofile(None)

    def _tell(self, frame: FrameType, event: str, argument: object) -> None:
        try:
            self._listeners.get(id(frame.f_code), self._meet)(frame, event, argument)
        except Exception as error:  # It must not surface inside the traced code.
            self.reads.refuse(str(error) if isinstance(error, Uncacheable) else f"{frame.f_code.co_name}: {error!r}")
            self._ignored.add(id(frame.f_code))

    def _meet(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        module = str(frame.f_globals.get("__name__"))
        self._seen.append(code)
        if is_toolchain(module) and not is_library(module):
            self._tracers.add(id(code))
        if listener := self._listener_for(code, module):
            self._listeners[id(code)] = listener
            listener(frame, event, argument)
        else:
            self._ignored.add(id(code))

    def _listener_for(self, code: CodeType, module: str) -> Listener | None:
        if id(code) in self._special:
            return self._special[id(code)]
        if not is_toolchain(module):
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
            return self._in_librarys_question if is_library(module) else self._in_question
        if _OTHER_THREADS.fullmatch(f"{module}:{code.co_name}"):
            return self._in_threading
        if any(code is known for known in tracers.CALL_OPERATOR):
            return self._in_operator_call
        if code is tracers.RECORD_OPERATOR:
            return self._in_recorded_operator
        if tracers.may_read_elements(module):
            return self._in_tensor_method
        return self._in_library if is_library(module) and not module.startswith(_QUIET_LIBRARIES) else None

    def _in_users_code(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            is_new = not self.reads.has_run(frame)
            if is_new and self._is_tracers_own(frame):
                self._ignored.add(id(frame.f_code))
                return
            self._users_calls += 1
            if is_new and not is_incidental(frame):
                self.reads.runs(frame.f_code, frame.f_globals)
            # Dynamo runs the user's code only to get a constant, and gives it real tensors.
            self.reads.reads_elements |= tracers.folds_constant(frame.f_back)
        elif event == "c_call" and self.reads.has_run(frame):
            module = home_of(argument)
            if module.startswith("torch") or isinstance(getattr(argument, "__self__", None), torch.Tensor):
                self._calls_torch(argument)
            elif not is_pure(argument, module) and not is_incidental(frame):
                self._calls_outside(argument, module)

    def _is_tracers_own(self, frame: FrameType) -> bool:
        """Whether this is code that the toolchain has generated for itself, such as a guard or a named tuple's."""
        code, caller = frame.f_code, frame.f_back
        if code.co_name != "<module>" and (registered_name(frame.f_globals) or os.path.isfile(code.co_filename)):
            return False
        is_described = any(code in reach.codes for reach in self.reads.prober.reaches.values())
        return not is_described and not self.reads.has_run(caller)

    def _in_library(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "c_call" or self._purity(argument) or questions.only_bounds_libraries(argument):
            return
        if self._is_for_model(frame):
            self._calls_outside(argument, home_of(argument))

    def _in_question(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._is_for_model(frame) and (question := questions.asked_in(frame)):
            self.asks(question)

    def _in_librarys_question(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._in_question(frame, event, argument)
        elif event == "c_call" and not questions.asked_in(frame):
            self._in_library(frame, event, argument)

    def _in_environ(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._is_for_model(frame):
            if frame.f_code.co_name == "__getitem__":
                self.reads.add(("environment variable", os.fsdecode(frame.f_locals["key"])))
            else:
                self.reads.add(("the whole environment", ""))

    def _in_import(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "return":
            return
        name = argument.__name__ if isinstance(argument, ModuleType) else frame.f_locals["name"]
        by_model = (frame.f_back is not None and self._is_for_model(frame.f_back)) or frame.f_code in self.folded
        if by_model or (tracers.is_dynamo(frame.f_back) and name in self.reads.names | self.reads.strings):
            self.reads.imports(name)
            self.reads.after_import()
            if frame.f_code is _IMPORT_BY_NAME and isinstance(argument, ModuleType) and frame.f_code not in self.folded:
                self.reads.passes_on(argument)

    def _in_logger_lookup(self, frame: FrameType, event: str, logger: Any) -> None:
        if event == "return" and logger and self.reads.has_run(frame.f_back):
            self.reads.loggers.add(logger.name)

    def _in_threading(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._is_for_model(frame):
            self.reads.refuse("the traced code runs part of its work in another thread or process")

    def _in_rank_query(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and state.is_distributed() and ranks.matters(frame):
            self.reads.add_afterwards(("rank", ""))

    def _in_collective(self, frame: FrameType, event: str, argument: Any) -> None:
        """The other ranks have to come here too, so they may neither wait for this build nor ever skip it."""
        if event == "call" and ranks.communicates(frame):
            self.reads.refuse(f"building it takes a collective call ({frame.f_code.co_name})")
            keep_nobody_waiting()

    def _in_recorded_operator(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._repeats:
            self.reads.reads_elements |= tracers.depends_on_data(frame)
            self._repeats.attend(frame)

    def _in_tensor_method(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call" and tracers.reads_elements(argument):
            callers = (
                caller for caller in stack(frame) if not tracers.may_read_elements(caller.f_globals.get("__name__"))
            )
            caller = next(callers, None)
            self.reads.reads_elements |= caller is None or self.reads.has_run(caller) or self._is_for_model(caller)

    def _in_operator_call(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self.reads.has_run(frame.f_back):
            self.reads.operators.add(str(values.operator_name(frame.f_locals["self"])).partition(".")[0])

    def asks(self, question: str) -> None:
        if question.startswith("torch"):
            self.reads.add_afterwards(("answer to", question))
            for device in tracers.devices_asked_about(question):
                self.reads.add_afterwards(("device", device))
        else:
            self.reads.add(("answer to", question))

    def _calls_torch(self, function: Any) -> None:
        if tracers.reads_elements(function):
            self.reads.reads_elements = True
        elif function.__name__ in OPENS_UNSEEN:
            self.reads.refuse(f"the traced code reads a file with {function.__name__}")
        elif question := questions.without_arguments(function):
            self.asks(question)

    def _calls_outside(self, function: Any, module: str) -> None:
        owner = getattr(function, "__self__", None)
        if function is io.open:
            self._unnamed_files += 1  # The hook is not told the arguments. The file's first method shows its name.
        elif isinstance(owner, io.IOBase):
            self._uses_file(owner, function.__name__)
        elif question := questions.without_arguments(function):
            self.asks(question)
        else:
            self.reads.refuse(f"the traced code calls {module.lstrip('_')}.{function.__name__}, which no key can cover")

    def _uses_file(self, file: Any, method: str) -> None:
        name = getattr(file, "name", None)
        if id(file) in self._files or file in (sys.stdout, sys.stderr):
            return
        if self._unnamed_files and isinstance(name, str | bytes | os.PathLike):
            self._unnamed_files -= 1
            self._files[id(file)] = file
            if "r" in file.mode or "+" in file.mode:
                self.reads.add(("file", os.fsdecode(name)))
        elif method not in _WRITING and not isinstance(file, io.StringIO | io.BytesIO):
            self.reads.refuse("the traced code reads from a file that was already open")

    def _is_for_model(self, frame: FrameType) -> bool:
        """Whether a frame works for the traced code rather than for the tracer, and not within a keyed question."""
        if frame.f_back and id(frame.f_back.f_code) in self._tracers and frame.f_code not in self.folded:
            return self.reads.has_run(frame) and not is_incidental(frame)  # Torch asks itself all the time.
        outermost = frame
        for caller in stack(frame):
            module = str(caller.f_globals.get("__name__"))
            if self.reads.has_run(caller):
                return not is_incidental(frame)
            if caller is not frame:
                if not is_library(module):
                    break
                if module.startswith(_QUIET_LIBRARIES) or self._is_keyed_question(caller):
                    return False
            outermost = caller
        return outermost.f_code in self.folded and tracers.folds_constant(outermost.f_back)

    def _is_keyed_question(self, frame: FrameType) -> bool:
        return questions.is_question(frame.f_globals["__name__"], frame.f_code.co_name) and bool(
            questions.asked_in(frame)
        )


@contextlib.contextmanager
def profiling(hook: Listener | None) -> Iterator[None]:
    previous = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        if isinstance(previous, cProfile.Profile):
            previous.enable()
        else:
            sys.setprofile(previous)


def _numpy_state() -> str:
    _, key, position, *_ = numpy.random.get_state()
    return f"{key[0]} {position}"  # type: ignore[index]
