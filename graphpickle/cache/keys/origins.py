"""Whose code a function is, and a digest of what it does."""

import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

# What these packages do is settled by the versions of Python and torch, or does not reach a trace.
_TOOLCHAIN = frozenset(
    {"torch", "functorch", "torchgen", "sympy", "mpmath", "numpy", "networkx", "optree", "triton", "jinja2"}
    | {"markupsafe", "typing_extensions", "filelock", "setuptools", "pkg_resources", "packaging", "tabulate", "tqdm"}
    | {"_distutils_hack", "_pytest", "pluggy", "coverage", "debugpy", "IPython", "ipykernel", "graphpickle", "msgpack"}
    | {"exceptiongroup"}  # On Python 3.10 it takes over the formatting of Dynamo's own tracebacks.
)
_CALLABLES = frozenset({FunctionType, functools.partial, staticmethod, classmethod})
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SITE_FOLDERS = ("site-packages", "dist-packages", os.path.basename(sysconfig.get_path("purelib")))

_toolchain_scopes: dict[int, dict[str, Any]] = {}
"""Globals that are known to be the toolchain's. Every key asks about thousands of its functions."""


def is_installed(file: str) -> bool:
    return any(folder in _SITE_FOLDERS for folder in file.split(os.sep))


def is_users(module: object) -> bool:
    """Whether a module is the user's own, which no version number settles."""
    namespace = getattr(module, "__dict__", {})
    return not is_toolchain(namespace.get("__name__")) and not is_installed(str(namespace.get("__file__")))


def is_toolchain(module_name: object) -> bool:
    """Whether a module belongs to Python, to torch, or to what torch runs on."""
    package = str(module_name).partition(".")[0]
    if package in _TOOLCHAIN:
        return True
    if package not in sys.stdlib_module_names:
        return False
    # A user's own `code.py` or `types/` may shadow the standard module.
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return not file or not file.endswith(".py") or file.startswith(_STANDARD_LIBRARY)


def registered_name(namespace: dict[str, Any]) -> str | None:
    """The name of the imported module whose globals these are, by which another process can find them."""
    name = namespace.get("__name__")
    return name if isinstance(name, str) and getattr(sys.modules.get(name), "__dict__", None) is namespace else None


def foreign_functions(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """What has been patched into a class or module of the toolchain."""
    return {
        name: value
        for name, value in list(namespace.items())
        if type(value) in _CALLABLES and is_foreign_function(value)
    }


def is_foreign_function(value: Any) -> bool:
    while type(value) is not FunctionType:
        if type(value) not in _CALLABLES:
            return False
        value = value.func if type(value) is functools.partial else value.__func__
    scope = value.__globals__
    if id(scope) in _toolchain_scopes:
        return False
    name = registered_name(scope)
    if name and is_toolchain(name):
        _toolchain_scopes[id(scope)] = scope
    return name is not None and id(scope) not in _toolchain_scopes


def stand_ins(namespace: Mapping[str, Any]) -> dict[str, str]:
    """What a namespace of torch holds under another name than its own."""
    return {
        name: f"{value.__module__}.{value.__qualname__}"
        for name, value in list(namespace.items())
        if isinstance(value, type | FunctionType | BuiltinFunctionType)
        and not name.startswith("_")
        and value.__name__ != name
    }


def nested_codes(code: CodeType) -> list[CodeType]:
    """`code`, and that of every function, class and comprehension inside it."""
    inner = (nested_codes(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(found for codes in inner for found in codes)]


@functools.lru_cache(maxsize=1 << 14)
def code_digest(code: CodeType) -> str:
    """Covers behaviour only, so that moving a function or editing a comment changes nothing."""
    signature = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    body = (code.co_code, getattr(code, "co_exceptiontable", b""), [_constant(value) for value in code.co_consts])
    return digest(repr((signature, names, body)))


def digest(content: str | bytes | memoryview) -> str:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:32]


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return code_digest(value)
    return repr(sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)
