"""Text that stands for a Python value: equal in two processes only if a trace could not tell the values apart.

A description follows everything that the value holds. What is better keyed apart, or only if the trace turns out to
use it, is named in the text and listed in the description's `Reach`.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import logging
import os
import random
import struct
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import sympy
import torch

from graphpickle.cache.keys import Uncacheable, memos, objects
from graphpickle.cache.keys.origins import (
    code_digest,
    digest,
    foreign_functions,
    is_installed,
    is_toolchain,
    nested_codes,
    registered_name,
)
from graphpickle.cache.keys.torch_private import values

MAX_VALUES = 1_000_000
CHECKPOINT_NAMES = frozenset({"_name_or_path", "name_or_path", "_commit_hash", "_original_object_hash"})
"""Where Hugging Face's libraries note the origin of a model. These count only if the traced code names them."""

_LONGEST_TEXT = 120
_OWN_MODULES = "graphpickle.cache."
_LITERALS = (type(None), bool, int, type(...), range, torch.dtype, torch.device, torch.layout, torch.memory_format)
_SCALARS = frozenset({*_LITERALS, float, complex, str, bytes})
_CONTAINERS = (dict, list, tuple, set, frozenset, MappingProxyType, collections.deque)
_WITHOUT_IDENTITY = (CodeType, MethodType, BuiltinFunctionType, frozenset, slice, MappingProxyType)
# Whatever a trace gets out of these, it gets by a call that is watched.
_WATCHED_INSTEAD = (logging.Handler, io.IOBase, type(os.environ), threading.Thread)


def is_immutable(value: object) -> bool:
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_immutable, value))  # type: ignore[call-overload]
    return type(value) in _SCALARS


@dataclasses.dataclass
class Reach:
    """What some descriptions met besides plain values."""

    codes: set[CodeType] = dataclasses.field(default_factory=set)
    left_out: list[object] = dataclasses.field(default_factory=list)
    """Tensors, loggers and names of checkpoints, whose content the text lacks. Their order is the same anywhere."""
    objects: list[object] = dataclasses.field(default_factory=list)
    """Those that a program can tell apart with `is`, in the same order anywhere."""
    libraries: dict[str, ModuleType] = dataclasses.field(default_factory=dict)
    """Installed modules, which the text only names."""
    operators: set[str] = dataclasses.field(default_factory=set)
    namespaces: set[str] = dataclasses.field(default_factory=set)
    """Those of operators. The empty name stands for all."""
    memoized: set[str] = dataclasses.field(default_factory=set)
    """The places of functions that remember their answers."""

    def include(self, other: "Reach") -> None:
        self.codes |= other.codes
        self.left_out += other.left_out
        self.objects += other.objects
        self.libraries |= other.libraries
        self.operators |= other.operators
        self.namespaces |= other.namespaces
        self.memoized |= other.memoized

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Describer:
    """Remembers what it has described, so one describer serves one moment.

    Strings appear only as digests, since descriptions are logged and a string may be a password.
    """

    def __init__(self, names: Mapping[int, str] | None = None, *, in_classes_only: bool = False) -> None:
        """`names` stand for objects, by `id`, that the key covers in another way."""
        self._names, self._in_classes_only = names or {}, in_classes_only
        self._described: dict[int, tuple[object, str, Reach]] = {}
        self._classes: dict[int, tuple[type, str, _Walk]] = {}
        self._collected: Reach | None = None

    def __call__(self, value: object) -> str:
        if type(value) is FunctionType:
            value = values.without_fx_patch(value)
        if type(value) in _SCALARS:
            return _scalar(value)
        if type(value) in (dict, set, list, tuple) and not value:
            if self._collected is not None and value != ():
                self._collected.objects.append(value)
            return f"empty {type(value).__name__}"
        if id(value) not in self._described:
            try:
                with values.outside_modes():
                    self._described[id(value)] = (value, *self._describe(value))
            except RecursionError:
                raise Uncacheable(f"a {type(value).__name__} that the trace can read is nested too deeply") from None
        _, text, reach = self._described[id(value)]
        if self._collected is not None:
            self._collected.include(reach)
        return text

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Reach]:
        """The reach of all that is described in this block."""
        outer, self._collected = self._collected, Reach()
        try:
            yield self._collected
        finally:
            self._collected = outer

    def _describe(self, value: object) -> tuple[str, Reach]:
        # A walk only names the classes that it meets. Each is described apart and once, whatever led to it.
        walk = _Walk({} if self._in_classes_only else self._names)
        text = walk.text(value)
        pending, classes = walk.classes, {}
        while pending:
            cls = pending.pop()
            if id(cls) not in classes:
                classes[id(cls)] = self._class(cls)
                pending += classes[id(cls)][1].classes
        members = ""
        for class_text, class_walk in sorted(classes.values(), key=lambda pair: pair[0]):
            members += class_text
            walk.reach.include(class_walk.reach)
        if not members and len(text) <= _LONGEST_TEXT:
            return text, walk.reach
        name = getattr(value, "__qualname__", "") if isinstance(value, type | FunctionType) else type(value).__name__
        return f"{name} #{digest(text + members)}", walk.reach

    def _class(self, cls: type) -> tuple[str, "_Walk"]:
        if id(cls) not in self._classes:
            walk = _Walk(self._names)
            self._classes[id(cls)] = (cls, walk.class_members(cls), walk)
            walk.reach.objects = list(filter(_is_data, walk.reach.objects))
        return self._classes[id(cls)][1:]


class _Walk:
    def __init__(self, names: Mapping[int, str]) -> None:
        self.classes: list[type] = []
        self.reach = Reach()
        self._names = names
        self._seen: MutableMapping[int, tuple[int, object]] = {}

    def text(self, value: Any) -> str:
        if type(value) is FunctionType:
            value = values.without_fx_patch(value)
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
        if kind not in _WITHOUT_IDENTITY:
            self.reach.objects.append(value)
        text = self._compound(value, kind)
        return text if len(text) <= _LONGEST_TEXT else f"{kind.__name__} #{digest(text)}"

    def class_members(self, cls: type) -> str:
        registrations = objects.registrations(cls)
        if is_toolchain(cls.__module__) and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
            self.classes += cls.__bases__
            patches = foreign_functions(vars(cls))
            forward = getattr(vars(cls).get("forward"), "__qualname__", "")  # It may be another layer's.
            if issubclass(cls, torch.nn.Module | torch.Tensor):
                patches |= objects.class_settings(cls)
            changes = patches or forward or registrations
            return cls.__qualname__ + forward + self._join((patches, registrations)) if changes else ""
        if not objects.can_change(cls):
            return ""
        as_tree = values.tree_registration(cls)
        return digest(self._join((cls, cls.__bases__, type(cls), objects.class_members(cls), registrations, as_tree)))

    def _compound(self, value: Any, kind: type) -> str:
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            self.reach.codes.update(nested_codes(value))
            return f"code of {value.co_name} #{code_digest(value)}"
        if kind is MethodType:
            return f"method({self._join((value.__func__, value.__self__))})"
        if kind is BuiltinFunctionType:
            # Drawing a random number is refused when it happens, so the generator's state need not count.
            is_method = value.__module__ is None and not isinstance(value.__self__, random.Random)
            owner = value.__self__ if is_method and not values.is_binding(value.__self__) else None
            return f"builtin {value.__module__}.{value.__qualname__}" + ("" if owner is None else self.text(owner))
        if issubclass(kind, ModuleType):
            return self._module(value)
        if issubclass(kind, torch.Tensor):
            self.reach.left_out.append(value)
            return f"tensor({self._join((kind, *values.tensor_outline(value)))})"
        if issubclass(kind, logging.Logger):
            self.reach.left_out.append(value)
            return f"logger {value.name}"
        if (operator := values.operator_name(value)) is not None:
            self.reach.operators.add(operator.partition(".")[0])
            return f"operator {operator}"
        is_watched = issubclass(kind, _WATCHED_INSTEAD) and not issubclass(kind, io.StringIO | io.BytesIO)
        if is_watched or str(kind.__module__).startswith(_OWN_MODULES):
            return kind.__name__
        if kind.__module__ == "typing" or issubclass(kind, sympy.Basic):
            return f"{kind.__name__} {value}"  # Type hints and sympy's expressions fill in attributes as they are used.
        if kind is functools._lru_cache_wrapper:
            return self._memoized(value)
        if (essence := values.essence(value)) is not None:
            return f"{kind.__name__}({self._join(essence)})"
        if kind in _CONTAINERS:
            return f"{kind.__name__}({self._items(value)})"
        fields = objects.attributes(value)
        if issubclass(kind, _CONTAINERS):
            content = self._items(value)
        elif objects.has_native_state(kind):
            content = self.text(objects.native_state(value))
        else:
            content = ""
        return f"{self.text(kind)}({content}; {self._pairs(fields.items())})"

    def _items(self, container: Any) -> str:
        if isinstance(container, set | frozenset):
            return self._members(container)
        if isinstance(container, collections.defaultdict):
            return f"{self.text(container.default_factory)},{self._pairs(dict.items(container))}"
        if isinstance(container, collections.deque):
            return self._join((container.maxlen, *collections.deque.__iter__(container)))
        for base in (collections.OrderedDict, dict, MappingProxyType):
            if isinstance(container, base):
                return self._pairs(base.items(container))  # type: ignore[arg-type]
        return self._join(list((list if isinstance(container, list) else tuple).__iter__(container)))

    def _members(self, members: set[Any] | frozenset[Any]) -> str:
        """Numbers keep one order in every process. Other members are put in order, each described apart."""
        if all(type(member) in (int, float, bool) for member in members):
            return self._join(members)
        described = []
        for member in members:
            branch = _Walk(self._names)
            branch.classes, branch._seen = self.classes, collections.ChainMap({}, self._seen)
            described.append((branch.text(member), branch.reach))
        described.sort(key=lambda pair: pair[0])
        for _, reach in described:
            self.reach.include(reach)
        return ",".join(text for text, _ in described)

    def _function(self, function: FunctionType) -> str:
        code, module = function.__code__, registered_name(function.__globals__)
        cells = [_cell_content(cell) for cell in function.__closure__ or ()]
        if module and module.startswith(_OWN_MODULES):  # To a trace, what this cache has compiled is the original.
            return f"compiled({self.text(vars(function).get('__wrapped__'))})"
        if module and is_toolchain(module):
            # A decorator of torch's, such as no_grad, holds the user's function in its closure.
            return f"{module}.{code.co_name}:{code.co_firstlineno}({self._join(cells)})"
        parts = [code, module, function.__name__, function.__defaults__, function.__kwdefaults__, cells]
        parts += [objects.attributes(function), objects.annotations(function)]
        if not module:  # No probe can find these globals.
            names = sorted({name for inner in nested_codes(code) for name in inner.co_names})
            parts += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
        return f"function({self._join(parts)})"

    def _memoized(self, function: Any) -> str:
        answers = None
        if not is_toolchain(getattr(function, "__module__", None)):
            if place := memos.place_of(function):
                self.reach.memoized.add(place)
            else:
                answers = memos.remembered(function)
        return f"lru_cache({self._join((function.__wrapped__, answers))})"

    def _module(self, module: ModuleType) -> str:
        name = registered_name(vars(module))
        if values.is_operator_namespace(module):
            self.reach.namespaces.add(vars(module).get("name", ""))
            return f"module {module.__name__}"
        if name and (is_toolchain(name) or is_installed(vars(module).get("__file__") or "")):
            self.reach.libraries[name] = module
            return f"module {name}"
        return f"module {module.__name__}({self._join((type(module), *objects.module_members(module).items()))})"

    def _pairs(self, pairs: Iterable[tuple[object, object]]) -> str:
        texts = []
        for key, value in list(pairs):
            if type(key) is str and type(value) in (str, int) and key in CHECKPOINT_NAMES:
                self.reach.left_out.append(value)
                value = None
            texts.append(f"{self.text(key)}:{self.text(value)}")
        return ",".join(texts)

    def _join(self, items: Iterable[object]) -> str:
        return ",".join([self.text(item) for item in items])


def _is_data(member: object) -> bool:
    return not callable(member) and not hasattr(type(member), "__get__")


def _scalar(value: Any) -> str:
    if type(value) in (str, bytes):
        return f"{type(value).__name__} #{digest(value)}"
    if value != value:
        return f"{value!r} #{struct.pack('>dd', value.real, value.imag).hex()}"
    return hex(value) if type(value) is int and value.bit_length() > 256 else repr(value)


def _cell_content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ...
