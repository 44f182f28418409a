"""The stable name of a function, class or operator: a public one wherever the same object has one."""

import functools
import importlib
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphpickle._targets.table import OPERATORS, Name
from graphpickle._torch.operators import BINDINGS_MODULE, OPERATOR_TYPES, hidden_binding_path, operator_name

# Where public aliases are looked for, the preferred namespace first.
_PUBLIC_MODULES = (
    "builtins",
    "operator",
    "math",
    "typing",
    "collections",
    "torch",
    "torch.nn.functional",
    "torch.linalg",
    "torch.fft",
    "torch.special",
    "torch.sparse",
    "torch.nested",
    "torch.nn",
    "torch.fx",
    "torch.export",
    "torch.return_types",
)


class Registration(NamedTuple):
    cls: type
    save: Callable[[Any], object]
    restore: Callable[[Any], object]


REGISTRATIONS: dict[str, Registration] = {}
"""Those of register_type, by the class's dotted name, which a load looks up here and never imports."""


def registered_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def name_of(target: Any) -> Name | None:
    """The name under which another process finds this very object, or None if there is none."""
    if isinstance(target, OPERATOR_TYPES):
        return Name(OPERATORS, operator_name(target))
    alias = _public_aliases().get(id(target))
    if alias is not None:
        return alias[0]
    return _defined_name(target)


def stable_name(target: Any) -> str:
    """A dotted name for any node target. A string is its own name; what has no importable name is described."""
    return target if isinstance(target, str) else str(name_of(target) or described_name(target))


def described_name(target: Any) -> Name:
    """What an object calls itself, whether or not it can be found there."""
    described = target if isinstance(getattr(target, "__qualname__", None), str) else type(target)
    return Name(str(getattr(described, "__module__", None) or "builtins"), described.__qualname__)


def look_up(namespace: object, path: str) -> Any | None:
    """Follow a dotted path. It never passes through a module, which would lead to whatever that one imports."""
    found = namespace
    for part in path.split("."):
        # vars() rather than getattr(), because a module's __getattr__ may import.
        found = vars(found).get(part) if isinstance(found, types.ModuleType) else getattr(found, part, None)
        if found is None or isinstance(found, types.ModuleType):
            return None
    return found


def _defined_name(target: Any) -> Name | None:
    if target is type(None):
        return Name("types", "NoneType")
    own_name = getattr(target, "__name__", None)
    if isinstance(own_name, str) and getattr(torch.Tensor, own_name, None) is target:
        return Name("torch", f"Tensor.{own_name}")
    if isinstance(target, types.FunctionType) and (method := _tensor_methods().get(id(target))):
        return Name("torch", f"Tensor.{method}")
    if isinstance(own_name, str) and (path := hidden_binding_path(target, own_name)):
        return Name(BINDINGS_MODULE, path)
    described = described_name(target)
    module = sys.modules.get(described.module)
    if module is None or _is_patch(target, described.module):
        return None
    for path in (described.path, own_name):
        if not isinstance(path, str):
            continue
        found = look_up(module, path)
        if found is target or (isinstance(found, types.MethodType) and found == target):
            return Name(described.module, path)
    # A decorator may have left the object under a name other than its own.
    if own_name == "<lambda>":
        return None
    return next((Name(described.module, key) for key, value in list(vars(module).items()) if value is target), None)


def _is_patch(target: Any, module: str) -> bool:
    """Whether someone else's function has taken a name of torch's, under which another process finds the original."""
    if not isinstance(target, types.FunctionType) or module.partition(".")[0] != "torch":
        return False
    author = str(target.__globals__.get("__name__")).partition(".")[0]
    return author not in ("torch", "typing_extensions", *sys.stdlib_module_names)


@functools.cache
def _tensor_methods() -> dict[int, str]:
    """Some operators of Tensor, such as __pow__, are wrappers that go by another name."""
    members = sorted(vars(torch.Tensor).items(), reverse=True)
    return {
        id(value): name
        for name, value in members
        if type(value) is types.FunctionType and not _is_patch(value, "torch")
    }


@functools.cache
def _public_aliases() -> dict[int, tuple[Name, object]]:
    """By id(): the best public name of each object, and the object, which keeps its id from being reused."""
    ranked: dict[int, tuple[tuple[bool, int, str], Name, object]] = {}
    for order, module in enumerate(_PUBLIC_MODULES):
        members = dict(vars(importlib.import_module(module)))
        exported = set(members.get("__all__", ()))
        for key, value in members.items():
            if callable(value) and not key.startswith("_") and _belongs_to(value, module, key in exported):
                rank = (key != getattr(value, "__name__", None), order, key)
                if id(value) not in ranked or rank < ranked[id(value)][0]:
                    ranked[id(value)] = (rank, Name(module, key), value)
    return {identity: (name, value) for identity, (_, name, value) in ranked.items()}


def _belongs_to(value: Any, module: str, exported: bool) -> bool:
    """False for what a namespace merely imports, and for a replacement that someone patched into it."""
    if isinstance(value, types.FunctionType):
        home = value.__globals__.get("__name__")
    else:
        home = getattr(value, "__module__", None)
    if not (isinstance(home, str) and home.partition(".")[0].lstrip("_") == module.partition(".")[0]):
        return False
    is_from_below = f"{getattr(value, '__module__', '')}.".startswith(f"{module}.")
    return exported or is_from_below or isinstance(value, types.BuiltinFunctionType)
