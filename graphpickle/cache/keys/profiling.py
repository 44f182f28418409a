"""Calls a hook for every call that this thread makes, as `sys.setprofile` does, but as cheaply as Python allows.

From Python 3.12 this is built on `sys.monitoring`, which can be switched off for each code object, and which leaves
profilers alone. Most of what a trace runs is torch's own code, about which the hook has nothing to learn.
"""

import abc
import contextlib
import cProfile
import dis
import io
import itertools
import random
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

from graphpickle._compiler import Bypass
from graphpickle._compiler.dynamo.recorder import Listener
from graphpickle._compiler.introspect.tracers import hide_from_dynamo

USES_MONITORING = sys.version_info >= (3, 12)
SLOWDOWN_OF_DYNAMO, SLOWDOWN_OF_OTHERS = (1.7, 1.3) if USES_MONITORING else (4.0, 2.5)
"""About how many times as long a trace takes under the hook. "Seconds saved" leaves that overhead out."""

ignored: dict[int, object] = {}
"""By id, the code objects that no hook need ever be called for."""
answering_themselves: dict[int, object] = {}
"""By id, the code objects whose calls of a question no hook need hear of. See `only_questions`."""

_TOOL = 4  # Python gives 0, 1, 2 and 5 to debuggers, coverage, profilers and optimizers.
_UNHEARD = (FunctionType, type, abc.ABCMeta)  # Calling one of these is no "c_call".
_OUTSIDE_METHODS = {
    name for cls in (io.TextIOWrapper, io.BufferedRandom, socket.socket, random.Random) for name in dir(cls)
}.difference(dir(object))
_BEFORE_A_CALL = ("CACHE", "EXTENDED_ARG", "PUSH_NULL", "KW_NAMES", "LOAD_CONST")
_monitoring: Any = getattr(sys, "monitoring", None)
_hooks: dict[int, Listener | None] = {}
"""By thread. None for one whose hook is paused."""
_monitored: dict[int, CodeType] = {}
"""The code that has started under a hook, and whose returns and calls of C functions are therefore reported too."""
_native_only: dict[int, tuple[CodeType, Callable[[Any], bool], set[int]]] = {}
"""See `only_native_calls`; with the offsets of calls whose callee can change.

The start of such code is not reported, so this is never emptied.
"""
_starts_only: dict[int, CodeType] = {}
_questions: dict[int, CodeType] = {}
_lock = threading.RLock()


def ignore(code: CodeType) -> None:
    _add(code, ignored)


def ignore_questions_from(code: CodeType) -> None:
    _add(code, answering_themselves)


def _add(code: CodeType, table: dict[int, object]) -> None:
    number = id(code)
    table[number] = weakref.ref(code, lambda _: table.pop(number, None))


def only_native_calls(code: CodeType, is_harmless: Callable[[Any], bool]) -> None:
    """Declare that hooks need only the calls that some code of the toolchain makes to C, other than harmless ones."""
    if USES_MONITORING and id(code) not in _native_only:
        _native_only[id(code)] = code, is_harmless, set()
        _monitor(code, True)


def only_starts(code: CodeType) -> None:
    """Declare that hooks need only the event "call" of some code of the toolchain."""
    _starts_only[id(code)] = code


def only_questions(code: CodeType) -> None:
    """The same, and not even that event if the caller was passed to `ignore_questions_from`."""
    _starts_only[id(code)] = _questions[id(code)] = code


def require_hook() -> None:
    """A profiler that is written in C, such as torch's with `with_stack=True`, could not be put back afterwards."""
    if USES_MONITORING:
        if _monitoring.get_tool(_TOOL) not in (None, __name__):
            raise Bypass(f"another tool has the id {_TOOL} of sys.monitoring")
    elif not (sys.getprofile() is None or callable(sys.getprofile()) or isinstance(sys.getprofile(), cProfile.Profile)):
        raise Bypass("a profiler is running, and recording a trace would stop it")


def current_hook() -> Any:
    return _hooks.get(threading.get_ident()) if USES_MONITORING else sys.getprofile()


def set_hook(hook: Any) -> None:
    """Only within `hooked`."""
    if USES_MONITORING:
        with _lock:
            _hooks[threading.get_ident()] = hook
            _switch_events()
    elif isinstance(hook, cProfile.Profile):
        hook.enable()
    else:
        sys.setprofile(hook)


@contextlib.contextmanager
def hooked(hook: Listener | None) -> Iterator[None]:
    """The hook is told of the events "call", "return" and "c_call". None pauses the present one."""
    previous, is_outermost = current_hook(), threading.get_ident() not in _hooks
    set_hook(hook)
    try:
        yield
    finally:
        set_hook(previous)
        if USES_MONITORING and is_outermost:
            with _lock:
                del _hooks[threading.get_ident()]
                if not _hooks:
                    _monitored.clear()
                    _monitoring.free_tool_id(_TOOL)


def _switch_events() -> None:
    events, is_on = _monitoring.events, any(_hooks.values())
    if _monitoring.get_tool(_TOOL) != __name__:
        _monitoring.use_tool_id(_TOOL, __name__)
        callbacks = {_starts: "PY_START PY_RESUME", _is_thrown_into: "PY_THROW", _calls: "CALL"}
        for callback, names in (callbacks | {_returns: "PY_RETURN PY_YIELD", _unwinds: "PY_UNWIND"}).items():
            hide_from_dynamo(callback.__code__)
            for name in names.split():
                _monitoring.register_callback(_TOOL, getattr(events, name), callback)
    _monitoring.set_events(_TOOL, is_on * (events.PY_START | events.PY_RESUME | events.PY_THROW | events.PY_UNWIND))
    for code in [*_monitored.values(), *(code for code, _, _ in list(_native_only.values()))]:
        _monitor(code, is_on)


def _monitor(code: CodeType, is_on: bool) -> None:
    events = _monitoring.events
    wanted = events.CALL if id(code) in _native_only else events.PY_RETURN | events.PY_YIELD | events.CALL
    _monitoring.set_local_events(_TOOL, code, is_on * wanted)


def _starts(code: CodeType, _offset: int) -> object:
    number = id(code)
    if number in _questions:  # Nearly all events are these: torch asks itself all the time.
        try:
            if id(sys._getframe(2).f_code) in answering_themselves:
                return None
        except ValueError:  # It is the first frame of a thread.
            pass
    elif number in ignored or number in _native_only:
        return _monitoring.DISABLE
    if hook := _hooks.get(threading.get_ident()):
        hook(sys._getframe(1), "call", None)
        if not (number in _starts_only or number in _monitored or number in ignored or number in _native_only):
            _monitored[number] = code
            _monitor(code, True)
    return None


def _is_thrown_into(code: CodeType, _offset: int, _error: object) -> None:
    if id(code) in _monitored and (hook := _hooks.get(threading.get_ident())):
        hook(sys._getframe(1), "call", None)


def _returns(_code: CodeType, _offset: int, value: object) -> None:
    if hook := _hooks.get(threading.get_ident()):
        hook(sys._getframe(1), "return", value)


def _unwinds(code: CodeType, _offset: int, _error: object) -> None:
    if id(code) in _monitored and (hook := _hooks.get(threading.get_ident())):
        hook(sys._getframe(1), "return", None)


def _calls(code: CodeType, offset: int, callee: Any, first: object) -> object:
    if type(callee) is MethodType:
        callee, first = callee.__func__, callee.__self__
    if type(callee) is MethodDescriptorType and issubclass(type(first), callee.__objclass__):
        callee = callee.__get__(first, type(first))
    is_native = issubclass(type(callee), BuiltinFunctionType)
    if declared := _native_only.get(id(code)):
        _, is_harmless, varying = declared
        if is_harmless(callee) if is_native else type(callee) in _UNHEARD:
            if offset not in varying and _stays_harmless(code, offset, callee):
                return _monitoring.DISABLE
            varying.add(offset)
            return None
    if is_native and (hook := _hooks.get(threading.get_ident())):
        hook(sys._getframe(1), "c_call", callee)
    return None


def _stays_harmless(code: CodeType, offset: int, callee: Any) -> bool:
    """A global is the same at each call. A method is that of whatever the code is given, which may be a file next."""
    opname, argument = _load_of_callee(code, offset)
    if opname == "LOAD_ATTR":
        return code.co_names[argument >> 1] == callee.__name__ and callee.__name__ not in _OUTSIDE_METHODS
    return opname == "LOAD_GLOBAL"


def _load_of_callee(code: Any, offset: int) -> tuple[str, int]:
    """The last instruction that starts where a call does in the source. Disassembling would take ten times as long."""
    units, places = code.co_code, list(itertools.islice(code.co_positions(), offset // 2 + 1))
    line, _, column, _ = places[-1]
    for at in range(offset - 2, -1, -2) if column is not None else ():
        place = places[at // 2]
        if place[2] == column and place[0] == line and dis.opname[units[at]] not in _BEFORE_A_CALL:
            is_extended = at > 0 and units[at - 2] == dis.EXTENDED_ARG
            return dis.opname[units[at]], units[at + 1] + (units[at - 1] << 8 if is_extended else 0)
    return "", 0
