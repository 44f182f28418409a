"""Where code comes from, and a hash of what it does.

The toolchain is Python, torch and the packages that torch runs on. Their versions stand for their code in a key. All
other code is hashed. The location of a file decides which is which, so a user's own `coverage.py` is the user's.
"""

import dis
import functools
import glob
import hashlib
import os
import sys
import sysconfig
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

import graphpickle

_TOOLCHAIN = frozenset(
    {"torch", "functorch", "torchgen", "sympy", "mpmath", "numpy", "networkx", "optree", "triton", "jinja2"}
    | {"markupsafe", "typing_extensions", "filelock", "setuptools", "pkg_resources", "packaging", "tabulate", "tqdm"}
    | {"_distutils_hack", "_pytest", "pluggy", "coverage", "debugpy", "IPython", "ipykernel", "graphpickle", "msgpack"}
    | {"exceptiongroup"}  # On Python 3.10 it formats Dynamo's own tracebacks.
)
_MAIN_NAMES = ("__main__", "__mp_main__")
_WRAPPED_FUNCTION = {
    **dict.fromkeys((functools.partial, functools.partialmethod), "func"),
    **dict.fromkeys((staticmethod, classmethod, MethodType), "__func__"),
    property: "fget",
    functools._lru_cache_wrapper: "__wrapped__",
}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SITE_FOLDERS = ("site-packages", "dist-packages", os.path.basename(sysconfig.get_path("purelib")))
_LOADS_CONSTANT = frozenset(dis.hasconst)

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(graphpickle.__file__) + os.sep

toolchain_scopes: dict[int, dict[str, Any]] = {}
"""Globals that are known to be the toolchain's, by id. Every key asks about thousands of its functions."""


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_installed(file: str) -> bool:
    return any(folder in _SITE_FOLDERS for folder in file.split(os.sep))


def is_users(module: object) -> bool:
    """Whether a module is the user's own, so that no version number stands for it."""
    scope = getattr(module, "__dict__", {})
    if is_toolchain_scope(scope):
        return False
    # A namespace package has only folders, and a submodule that an extension has made has only its package.
    package = getattr(sys.modules.get(package_of(scope.get("__name__"))), "__dict__", {})
    places = [scope.get("__file__") or package.get("__file__"), *(scope.get("__path__") or ())]
    return not any(is_installed(str(place)) for place in places)


def is_toolchain(module_name: object) -> bool:
    """Whether the module that is imported under this name belongs to the toolchain."""
    package = package_of(module_name)
    if package == "torch" or (package not in _TOOLCHAIN and package not in sys.stdlib_module_names):
        return package == "torch"
    module = sys.modules.get(str(module_name)) or sys.modules.get(package)
    return _is_at_home(package, getattr(module, "__dict__", {}).get("__file__"))


def is_toolchain_scope(scope: Mapping[str, Any]) -> bool:
    """The same for the globals of a function, whose module may not be in `sys.modules`."""
    name = scope.get("__name__")
    return is_toolchain(name) and _is_at_home(package_of(name), scope.get("__file__"))


@functools.lru_cache(maxsize=1 << 13)
def _is_at_home(package: str, file: str | None) -> bool:
    """Whether a file lies where the real package of that name would."""
    if not file or package == "torch":  # This module has imported the real torch, whose generated code lies elsewhere.
        return True
    if package not in _TOOLCHAIN:
        return not file.endswith(".py") or file.startswith(_STANDARD_LIBRARY)
    if is_installed(file) or file.startswith(OWN_FOLDER):
        return True
    parent = file.rpartition(os.sep + package + os.sep)[0] or os.path.dirname(file)
    is_beside_torch = package in ("functorch", "torchgen") and TORCH_FOLDER.startswith(parent + os.sep)
    return is_beside_torch or bool(glob.glob(os.path.join(glob.escape(parent), f"{package}-*.dist-info")))


def registered_name(scope: dict[str, Any]) -> str | None:
    """The name of the imported module whose globals these are. None if another process could not find them."""
    name = scope.get("__name__")
    module = sys.modules.get(name) if isinstance(name, str) else None
    return (
        name
        if module is not None and (getattr(module, "__dict__", None) is scope or scope_of(module) is scope)
        else None
    )


def scope_of(module: ModuleType) -> dict[str, Any]:
    """The globals of a module's functions. In a spawned worker, the main module holds only a copy of them."""
    members = getattr(module, "__dict__", {})
    if members.get("__name__") == "__mp_main__":
        for value in members.values():
            for member in vars(value).values() if isinstance(value, type) else [value]:
                if type(member) is FunctionType and member.__globals__.get("__name__") == "__mp_main__":
                    return member.__globals__
    return members


def portable_name(module_name: object) -> str:
    """One name for a module whether it is imported, run as a script, or the main module of a spawned worker."""
    if module_name not in _MAIN_NAMES:
        return str(module_name)
    main = sys.modules.get(str(module_name))
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None) or "__main__"
    name = spec.name if spec else os.path.splitext(os.path.basename(file))[0]
    return name if sys.modules.get(name, main) is main else "__main__"


def portable_text(text: str) -> str:
    """The same for the names of classes in a `repr`."""
    for name in _MAIN_NAMES:
        if name in text:
            text = text.replace(f"{name}.", f"{portable_name(name)}.")
    return text


def find_module(name: str) -> ModuleType | None:
    """The inverse of `portable_name`."""
    if name in sys.modules:
        return sys.modules[name]
    return next(
        (sys.modules[main] for main in _MAIN_NAMES if main in sys.modules and portable_name(main) == name), None
    )


def is_foreign(value: Any) -> bool:
    """Whether a value is code from outside the toolchain."""
    kind = type(value)
    if kind is FunctionType:
        scope = value.__globals__
        if id(scope) in toolchain_scopes:
            return False
        if is_toolchain_scope(scope):
            toolchain_scopes[id(scope)] = scope
            return False
        # Code without a file or a module was generated, as for a named tuple.
        return registered_name(scope) is not None or os.path.isfile(value.__code__.co_filename)
    if kind in _WRAPPED_FUNCTION:
        return is_foreign(getattr(value, _WRAPPED_FUNCTION[kind]))
    origin = (value if issubclass(kind, type) else kind).__module__  # a class, or a callable object such as a mock
    if not callable(value) or type(origin) is not str or origin.startswith("torch."):
        return False
    return origin in sys.modules and not is_toolchain(origin)


def is_generated(code: CodeType) -> bool:
    """Whether this is a method that `dataclass` or `namedtuple` has written. The names of its fields may be data."""
    return code.co_filename == "<string>" and (code.co_name.startswith("__") or "_cls" in code.co_varnames)


def aliases_in(scope: Mapping[str, Any]) -> dict[str, str]:
    """The functions and classes that a module of torch holds under another name than their own."""
    return {
        name: f"{value.__module__}.{value.__qualname__}"
        for name, value in list(scope.items())
        if isinstance(value, type | FunctionType | BuiltinFunctionType)
        and not name.startswith("_")
        and value.__name__ != name
    }


def nested_codes(code: CodeType) -> list[CodeType]:
    """`code`, and that of every function, class and comprehension inside it."""
    inner = (nested_codes(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(found for codes in inner for found in codes)]


def docstring_of(code: CodeType) -> str:
    first = code.co_consts[0] if code.co_consts else None
    return first if isinstance(first, str) else ""


@functools.lru_cache(maxsize=1 << 14)
def code_digest(code: CodeType) -> str:
    """A hash of behaviour only: line numbers, comments and the docstring are left out."""
    # A docstring renumbers the constants, so each instruction gets the constant itself in place of its number.
    instructions, constants, argument = bytearray(code.co_code), [], 0
    for offset in range(0, len(instructions), 2):
        operation, argument = instructions[offset], argument | instructions[offset + 1]
        if operation in _LOADS_CONSTANT:
            constants.append(_constant_text(code.co_consts[argument]))
            instructions[offset + 1] = 0
        argument = argument << 8 if operation == dis.EXTENDED_ARG else 0
    has_docstring = 1 << 26  # a flag from Python 3.14
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & ~has_docstring)
    names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return digest(repr((signature, names, instructions, getattr(code, "co_exceptiontable", b""), constants)))


def digest(content: str | bytes | memoryview) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:32]


def _constant_text(value: object) -> str:
    if isinstance(value, CodeType):
        return code_digest(value)
    return repr(sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)
