"""Text that stands for a Python value: equal in two processes only if a trace could not tell the values apart."""

import collections
import contextlib
import contextvars
import copyreg
import functools
import io
import logging
import os
import random
import struct
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import sympy
import torch

from graphpickle.cache.keys.origins import (
    code_digest,
    digest,
    is_installed,
    is_toolchain,
    nested_codes,
    registered_name,
)
from graphpickle.cache.keys.torch_private import values as compile_values
from graphpickle.cache.keys.torch_private.values import Uncacheable

MAX_VALUES = 1_000_000
_LONGEST_TEXT = 120
_LITERALS = (type(None), bool, int, type(...), range, torch.dtype, torch.device, torch.layout, torch.memory_format)
_SCALARS = frozenset({*_LITERALS, float, complex, str, bytes})
_CONTAINERS = (dict, list, tuple, set, frozenset, MappingProxyType, collections.deque)
# Their state says nothing about what a trace computes. The environment is covered variable by variable.
_IRRELEVANT = (logging.Logger, logging.Handler, io.TextIOBase, type(os.environ), threading.Thread)
_BOOKKEEPING = frozenset(
    {"_abc_impl", "_is_protocol", "_value2member_map_", "_hashable_values_", *compile_values.CLASS_COUNTERS}
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_immutable(value: object) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_immutable, value))  # type: ignore[call-overload]
    return type(value) in _SCALARS


class Describer:
    """Remembers what it has described, so one describer serves one moment.

    Strings appear only as digests, since descriptions are logged and a string may be a password.
    """

    def __init__(self, names: Mapping[int, str] | None = None, *, in_classes_only: bool = False) -> None:
        """`names` stand for objects, by `id`, that the key covers in another way."""
        self.reached: set[CodeType] = set()
        """All code that the descriptions so far cover."""
        self._names, self._in_classes_only, self._markers = names or {}, in_classes_only, _Markers()
        self._described: dict[int, tuple[object, str]] = {}
        self._classes: dict[int, tuple[type, str, list[type]]] = {}

    def __call__(self, value: object) -> str:
        if type(value) in _SCALARS:
            return _scalar(value)
        if type(value) in (dict, collections.OrderedDict, set, list, tuple) and not value:
            return f"empty {type(value).__name__}"
        if id(value) not in self._described:
            try:
                with compile_values.outside_modes():
                    self._described[id(value)] = (value, self._describe(value))
            except RecursionError:
                raise Uncacheable(f"a {type(value).__name__} that the trace can read is nested too deeply") from None
        return self._described[id(value)][1]

    @contextlib.contextmanager
    def numbering_markers(self) -> Iterator[None]:
        """Tell apart the objects met in this block that have nothing but an identity, there and wherever they recur."""
        self._markers.open = True
        try:
            yield
        finally:
            self._markers.open = False

    def _describe(self, value: object) -> str:
        # A walk only names the classes that it meets. Each is described apart and once, whatever led to it.
        walk = _Walk(self.reached, {} if self._in_classes_only else self._names, self._markers)
        text = walk.text(value)
        pending, classes = walk.classes, {}
        while pending:
            cls = pending.pop()
            if id(cls) not in classes:
                classes[id(cls)], referenced = self._class(cls)
                pending += referenced
        members = "".join(sorted(classes.values()))
        if not members and len(text) <= _LONGEST_TEXT:
            return text
        name = getattr(value, "__qualname__", "") if isinstance(value, type | FunctionType) else type(value).__name__
        return f"{name} #{digest(text + members)}"

    def _class(self, cls: type) -> tuple[str, list[type]]:
        if id(cls) not in self._classes:
            walk = _Walk(self.reached, self._names, self._markers)
            self._classes[id(cls)] = (cls, walk.class_members(cls), walk.classes)
        return self._classes[id(cls)][1:]


def foreign_functions(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """What has been patched into a class or module of the toolchain."""
    return {
        name: value
        for name, value in list(namespace.items())
        if type(value) is FunctionType and registered_name(value.__globals__) and not _is_toolchain_function(value)
    }


def stand_ins(namespace: Mapping[str, Any]) -> dict[str, str]:
    """What a namespace of torch holds under another name than its own, or from another package."""
    foreign = foreign_functions(namespace)
    return {
        name: f"{value.__module__}.{value.__qualname__}"
        for name, value in list(namespace.items())
        if isinstance(value, type | FunctionType | BuiltinFunctionType)
        and not name.startswith("_")
        and (value.__name__ != name or name in foreign)
    }


class _Markers:
    def __init__(self) -> None:
        self.open = False
        self._numbers: dict[int, tuple[int, object]] = {}

    def number(self, marker: object) -> int | None:
        if self.open:
            self._numbers.setdefault(id(marker), (len(self._numbers), marker))
        return self._numbers.get(id(marker), (None,))[0]


class _Walk:
    def __init__(self, reached: set[CodeType], names: Mapping[int, str], markers: _Markers) -> None:
        self.classes: list[type] = []
        self._reached, self._names, self._markers = reached, names, markers
        self._seen: MutableMapping[int, tuple[int, object]] = {}
        self._follow_globals = False

    def text(self, value: Any) -> str:
        kind = type(value)
        if kind in _SCALARS:
            return _scalar(value)
        if kind in (tuple, torch.Size):  # Whether equal tuples are one object is an accident.
            return f"{kind.__name__}({self._join(value)})"
        if issubclass(kind, type):
            self.classes.append(value)
            return f"class {value.__module__}.{value.__qualname__}"
        if id(value) in self._names:
            return self._names[id(value)]
        if id(value) in self._seen:
            return f"@{self._seen[id(value)][0]}"
        if len(self._seen) > MAX_VALUES:
            raise Uncacheable(f"the trace can read over {MAX_VALUES:,} objects")
        self._seen[id(value)] = (len(self._seen), value)
        text = self._compound(value, kind)
        return text if len(text) <= _LONGEST_TEXT else f"{kind.__name__} #{digest(text)}"

    def class_members(self, cls: type) -> str:
        if is_toolchain(cls.__module__) and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
            self.classes += cls.__bases__
            patches = foreign_functions(vars(cls))
            forward = getattr(vars(cls).get("forward"), "__qualname__", "")  # It may be another layer's.
            return cls.__qualname__ + forward + self.text(patches) if patches or forward else ""
        if not cls.__flags__ & _HEAP_TYPE:
            return ""
        members = {
            name: value
            for name, value in sorted(vars(cls).items())
            if name not in _BOOKKEEPING and (not _is_dunder(name) or _is_method(value) or name == "__match_args__")
        }
        return digest(self._join((cls, cls.__bases__, type(cls), members)))

    def _compound(self, value: Any, kind: type) -> str:
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            self._reached.update(nested_codes(value))
            return f"code of {value.co_name} #{code_digest(value)}"
        if kind is MethodType:
            return f"method({self._join((value.__func__, value.__self__))})"
        if kind is BuiltinFunctionType:
            is_method = value.__module__ is None and not isinstance(value.__self__, random.Random)
            owner = value.__self__ if is_method and not compile_values.is_binding(value.__self__) else None
            return f"builtin {value.__module__}.{value.__qualname__}" + ("" if owner is None else self.text(owner))
        if issubclass(kind, ModuleType):
            return self._module(value)
        if issubclass(kind, torch.Tensor):
            return f"tensor({self._join((kind, compile_values.tensor_content(value), compile_values.extras(value)))})"
        if (definition := compile_values.operator_definition(value)) is not None:
            return f"operator({self._join(definition)})"
        if issubclass(kind, _IRRELEVANT) or str(kind.__module__).startswith("graphpickle.cache."):
            return kind.__name__
        if kind.__module__ == "typing" or issubclass(kind, sympy.Basic):
            return f"{kind.__name__} {value}"  # Type hints and sympy's expressions fill in attributes as they are used.
        if kind is functools._lru_cache_wrapper:
            # A remembered answer hides what the function would read, so its globals are looked up without a run.
            following, self._follow_globals = self._follow_globals, True
            text = self.text(value.__wrapped__)
            self._follow_globals = following
            return f"lru_cache({text})"
        if kind in _CONTAINERS:
            return f"{kind.__name__}({self._items(value)})"
        fields = attributes(value)
        if issubclass(kind, _CONTAINERS):
            content = self._items(value)
        elif any(map(_is_native, kind.__mro__[:-1])):
            content = self.text(_native_state(value))
        else:
            content = "" if fields else f"marker {self._markers.number(value)}"
        return f"{self.text(kind)}({content}; {self._join(fields.items())})"

    def _items(self, container: Any) -> str:
        if isinstance(container, set | frozenset):
            # Apart, because the order of a set differs between processes and would change the numbering.
            return ",".join(sorted(self._branch().text(item) for item in container))
        if isinstance(container, collections.defaultdict):
            return self._join((container.default_factory, *dict.items(container)))
        for base in (collections.OrderedDict, dict, MappingProxyType):
            if isinstance(container, base):
                return self._join(list(base.items(container)))  # type: ignore[arg-type]
        return self._join(list(container))

    def _branch(self) -> "_Walk":
        walk = _Walk(self._reached, self._names, _Markers())
        walk.classes, walk._seen = self.classes, collections.ChainMap({}, self._seen)
        return walk

    def _function(self, function: FunctionType) -> str:
        code, module = function.__code__, registered_name(function.__globals__)
        cells = [_cell_content(cell) for cell in function.__closure__ or ()]
        if module and is_toolchain(module):
            # A decorator of torch's, such as no_grad, holds the user's function in its closure.
            return f"{module}.{code.co_name}({self._join(cells)})"
        parts = [code, module, function.__defaults__, function.__kwdefaults__, cells, vars(function)]
        if not module or (self._follow_globals and not is_installed(code.co_filename)):
            names = sorted({name for inner in nested_codes(code) for name in inner.co_names})
            parts += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
        return f"function({self._join(parts)})"

    def _module(self, module: ModuleType) -> str:
        if is_toolchain(module.__name__) or is_installed(vars(module).get("__file__") or ""):
            return _module_name(module)
        members = [item for item in sorted(vars(module).items()) if not item[0].startswith("__")]
        return f"{_module_name(module)}({self._join(members)})"

    def _join(self, values: Iterable[object]) -> str:
        return ",".join([self.text(value) for value in values])


def attributes(value: object) -> dict[str, Any]:
    """An object's own attributes, read without running its code."""
    try:
        found = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        found = {}
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType):
                    try:
                        found[name] = slot.__get__(value)
                    except AttributeError:
                        continue
    if isinstance(value, torch.nn.Module):
        return compile_values.without_counters(found)
    return {name: field for name, field in found.items() if not _is_remembered_hash(name, field)}


def _is_remembered_hash(name: str, value: object) -> bool:
    """The hash of a string differs in every process."""
    return name.startswith("_") and name.endswith("hash") and type(value) is int and value.bit_length() > 32


def _native_state(value: Any) -> object:
    """What an object keeps outside its attributes, because its class is written in C."""
    kind = type(value)
    for base in (int, float, str, bytes, complex):
        if isinstance(value, base):
            return base.__getnewargs__(value)  # type: ignore[union-attr, arg-type]
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, GeneratorType):  # A context manager that serves as a decorator keeps one.
        return value.gi_code, value.gi_frame and (value.gi_frame.f_lasti, value.gi_frame.f_locals)
    if isinstance(value, threading.local):
        return vars(value)
    if isinstance(value, weakref.ref):
        return value()
    if isinstance(value, contextvars.ContextVar):
        return next(iter(_context_value(value)), "unset")
    try:
        reducer = copyreg.dispatch_table.get(kind)
        state = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        if is_toolchain(kind.__module__) and not compile_values.is_torch_type(kind) and not hasattr(kind, "__iter__"):
            return None  # a lock or a descriptor
        raise Uncacheable(
            f"the trace can read a {kind.__module__}.{kind.__qualname__}, whose state is hidden"
        ) from None
    return state if isinstance(state, str) else (*state[:3], *(list(items or ()) for items in state[3:5]))


def _context_value(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []


def _is_native(cls: type) -> bool:
    if cls.__module__ == "typing":
        return False
    static = cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE
    new = vars(cls).get("__new__")
    return bool(static) or (isinstance(new, BuiltinFunctionType) and new.__self__ is cls)


def _scalar(value: Any) -> str:
    if type(value) in (str, bytes):
        return f"{type(value).__name__} #{digest(value)}"
    if type(value) is float and value != value:
        return f"nan #{struct.pack('>d', value).hex()}"
    return hex(value) if type(value) is int and value.bit_length() > 256 else repr(value)


def _module_name(module: ModuleType) -> str:
    return f"module {module.__name__}"


def _cell_content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ...


def _is_toolchain_function(function: FunctionType) -> bool:
    return is_toolchain(function.__globals__.get("__name__"))


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_method(value: object) -> bool:
    return callable(value) or isinstance(value, staticmethod | classmethod | property)
