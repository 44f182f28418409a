"""Questions that traced code puts to Python or torch, such as whether a file, a package or a GPU exists.

The answer ends up in the graph as a constant. A question is a function and plain arguments, which a look-up repeats.
"""

import ast
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import NamedTuple

from graphpickle._compiler.introspect import tracers
from graphpickle._compiler.introspect.origins import is_toolchain
from graphpickle._compiler.introspect.values import is_immutable

_ABOUT_PATHS = r"l?exists|is(file|dir|link)|get(size|[amc]time)|(real|abs)path"
_STANDARD = re.compile(
    rf"(genericpath|posixpath|ntpath):({_ABOUT_PATHS})|glob:glob|shutil:which|importlib\.util:find_spec"
    r"|importlib\.metadata:version|platform:[a-z]\w+|getpass:getuser|tempfile:gettempdir|_socket:gethostname"
    r"|(posix|nt):(getcwd|cpu_count|uname|gete?[ug]id)|sys:get(recursionlimit|switchinterval|_int_max_str_digits)"
)
_PATH_METHODS = {"exists": "exists", "is_file": "isfile", "is_dir": "isdir"}
_IMPORTING = "importlib.util:find_spec"  # It imports the parents of a dotted name.
_PLAIN = (type(None), bool, int, float, str, bytes)


class Question(NamedTuple):
    function: str
    """As "module:name"."""
    arguments: str = "{}"
    """The `repr` of a dict of plain values, by position or name."""


def is_question(module: object, name: str) -> bool:
    function = f"{module}:{name}"
    is_listed = _STANDARD.fullmatch(function) or tracers.QUESTIONS.fullmatch(function) or _is_path_method(module, name)
    return bool(is_listed) and is_toolchain(module)


def is_method(frame: FrameType) -> bool:
    """Whether a frame runs a method. Whatever its name, `asked_in` finds no question there."""
    code = frame.f_code
    owner = getattr(code, "co_qualname", "").rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>") and code.co_name not in frame.f_globals


def only_bounds_libraries(function: object) -> bool:
    """`inspect` bounds a loop by the recursion limit, which Inductor raises in a process that has compiled."""
    return function is sys.getrecursionlimit


def routine_in(value: object) -> object | None:
    """The function behind a method or a decorator, if it belongs to Python or torch."""
    if type(value) is MethodType:
        value = value.__func__
    if type(value) in (FunctionType, functools._lru_cache_wrapper):
        value = inspect.unwrap(value)  # type: ignore[arg-type]
    return value if type(value) in (FunctionType, BuiltinFunctionType) and is_toolchain(value.__module__) else None


def without_arguments(function: object) -> Question | None:
    """The question that calling `function` would be, if it is one."""
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if not is_question(module, name):
        return None
    owners = [owner for owner in (str(module), tracers.BINDINGS) if hasattr(sys.modules.get(owner), name)]
    return Question(f"{owners[0]}:{name}") if owners else None


def asked_in(frame: FrameType) -> Question | None:
    """The question that a frame starts to answer. None if another process could not repeat the call."""
    module, code = frame.f_globals["__name__"], frame.f_code
    arguments = inspect.getargvalues(frame)
    if _is_path_method(module, code.co_name):
        return Question(f"genericpath:{_PATH_METHODS[code.co_name]}", repr({0: os.fspath(arguments.locals["self"])}))
    function = inspect.unwrap(frame.f_globals.get(code.co_name, len))
    if getattr(function, "__code__", None) is not code or arguments.varargs or arguments.keywords:
        return None
    given: dict[int | str, object] = {}
    for position, name in enumerate(arguments.args):
        value = arguments.locals[name]
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if type(value) not in _PLAIN:
            return None
        given[position if position < code.co_argcount else name] = value
    return Question(f"{module}:{code.co_name}", repr(given))


def text_in(arguments: str) -> list[str]:
    return [os.fsdecode(value) for value in ast.literal_eval(arguments).values() if isinstance(value, str | bytes)]


def answer(question: Question, describe: Callable[[object], str], may_import: bool) -> str:
    module, _, name = question.function.partition(":")
    given = ast.literal_eval(question.arguments)
    if not is_question(module, name) or (
        question.function == _IMPORTING and "." in given.get(0, "") and not may_import
    ):
        return "not asked"
    args = [value for key, value in given.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
    try:
        result = getattr(sys.modules[module], name)(*args, **kwargs)
    except Exception as error:
        return type(error).__name__
    if isinstance(result, ModuleSpec):
        return "found"
    items = list(result) if isinstance(result, list | tuple) else result
    is_plain = all(map(is_immutable, items)) if isinstance(items, list) else is_immutable(items)
    return describe(items) if is_plain else type(result).__name__


def _is_path_method(module: object, name: str) -> bool:
    return str(module).startswith("pathlib") and name in _PATH_METHODS
