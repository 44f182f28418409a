"""Text that stands for a Python value: equal in two processes only if a trace could not tell the values apart.

A description follows everything that the value holds. What is better keyed apart, or only if the trace turns out to
use it, is named in the text and listed in the description's `Reach`.
"""

import collections
import contextlib
import functools
import io
import logging
import os
import struct
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import sympy
import torch

from graphpickle._compiler import Bypass
from graphpickle._compiler.dependency import NativeCode, Reach, SetOrder
from graphpickle._compiler.introspect import patches, state, values
from graphpickle._compiler.introspect.origins import (
    OWN_FOLDER,
    code_digest,
    digest,
    docstring_of,
    is_installed,
    is_toolchain,
    is_toolchain_scope,
    nested_codes,
    package_of,
    portable_name,
    portable_text,
    registered_name,
)
from graphpickle._compiler.words import Words
from graphpickle.cache.keys import memos, native, objects

MAX_VALUES = 1_000_000
CHECKPOINT_NAMES = frozenset({"_name_or_path", "name_or_path", "_commit_hash", "_original_object_hash"})
"""Where Hugging Face's classes note the origin of a model. These count only if the traced code names them."""

_HUGGING_FACE = ("transformers", "diffusers", "peft")
_LONGEST_TEXT = 120
_ADDRESSES = range(1 << 24, 1 << 48, 8)
_OWN_MODULES = ("graphpickle.cache.", "graphpickle._compiler.")
_CONTAINERS = (dict, list, tuple, set, frozenset, MappingProxyType, collections.deque)
_WITHOUT_IDENTITY = (CodeType, MethodType, BuiltinFunctionType, frozenset, slice, MappingProxyType)
# Whatever a trace gets out of these, it gets by a call that is watched.
_WATCHED_INSTEAD = (logging.Handler, io.IOBase, type(os.environ), threading.Thread)


class Describer:
    """It remembers what it has described, so one describer serves one moment.

    Strings appear only as hashes, since descriptions are logged and a string may be a password.
    """

    def __init__(
        self, names: Mapping[int, str] | None = None, *, in_classes_only: bool = False, words: Words | None = None
    ) -> None:
        """`names` stand for objects, by `id`, that the key covers in another way: everywhere, or only where a class
        refers to them. With `words`, only those members of a class count that a trace with these words can reach.
        """
        self.names, self._in_classes_only, self._words = names or {}, in_classes_only, words
        self._described: dict[tuple[int, str | None], tuple[object, str, Reach]] = {}
        self._classes: dict[int, tuple[type, str, _Walk]] = {}
        self._collected: Reach | None = None

    def __call__(self, value: object, label: str | None = None) -> str:
        """`label` is the name under which the program has the value."""
        if values.is_scalar(value) and not (type(value) is int and value in _ADDRESSES):
            return _scalar(value)
        if type(value) is FunctionType:
            value = values.without_fx_patch(value)
        if type(value) in (dict, set, list, tuple) and not value:
            if self._collected is not None and value != ():
                self._collected.objects.append(value)
            return f"empty {type(value).__name__}"
        if (id(value), label) not in self._described:
            try:
                with values.outside_modes():
                    self._described[id(value), label] = (value, *self._describe(value, label))
            except RecursionError:
                raise Bypass(f"a {type(value).__name__} that the trace can read is nested too deeply") from None
        _, text, reach = self._described[id(value), label]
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

    def leave_out(self, items: Iterable[object]) -> None:
        """Add to the reach what the caller has taken out of a value before describing it."""
        if self._collected is not None:
            self._collected.left_out += items

    def renewed(self, members_named_by: Words | None) -> "Describer":
        return Describer(self.names, in_classes_only=self._in_classes_only, words=members_named_by)

    def forget(self) -> None:
        self._described.clear()
        self._classes.clear()

    def _describe(self, value: object, label: str | None) -> tuple[str, Reach]:
        # A walk only names the classes that it meets. Each is described apart and once, whatever led to it.
        walk = _Walk({} if self._in_classes_only else self.names, (label,) if label else ())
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
        if isinstance(value, type | FunctionType):
            return (
                f"{'class' if isinstance(value, type) else 'function'} {value.__qualname__} #{digest(text + members)}",
                walk.reach,
            )
        return f"{type(value).__name__} #{digest(text + members)}", walk.reach

    def _class(self, cls: type) -> tuple[str, "_Walk"]:
        if id(cls) not in self._classes:
            walk = _Walk(self.names)
            self._classes[id(cls)] = (cls, walk.class_members(cls, self._words), walk)
            walk.reach.objects = list(filter(_is_data, walk.reach.objects))
        return self._classes[id(cls)][1:]


class _Walk:
    def __init__(self, names: Mapping[int, str], labels: tuple[str, ...] = ()) -> None:
        self.classes: list[type] = []
        self.reach = Reach()
        self._names, self._labels = names, labels
        self._seen: MutableMapping[int, tuple[int, object]] = {}
        self._labelled_within: dict[int, list[SetOrder | NativeCode]] = {}
        self._extensions: dict[int, list[str]] = {}

    def text(self, value: Any) -> str:
        if type(value) is FunctionType:
            value = values.without_fx_patch(value)
        kind = type(value)
        if values.is_scalar(value):
            if kind is int and value in _ADDRESSES:
                self.reach.addresses.add(value)
            return _scalar(value)
        if kind in (tuple, torch.Size):  # Whether equal tuples are one object is an accident.
            return f"{kind.__name__}({self._join(value)})"
        self._note_native_code(value, kind)
        if issubclass(kind, type):
            return self._class_name(value)
        if id(value) in self._names:
            return self._names[id(value)]
        if id(value) in self._seen:
            within = self._labelled_within.get(id(value), ())
            self.reach.left_out += [item._replace(labels=self._labels + item.labels) for item in within]
            return f"@{self._seen[id(value)][0]}"
        if len(self._seen) > MAX_VALUES:
            raise Bypass(f"the trace can read over {MAX_VALUES:,} objects")
        self._seen[id(value)] = (len(self._seen), value)
        if kind not in _WITHOUT_IDENTITY:
            self.reach.objects.append(value)
        before = len(self.reach.left_out)
        text = self._compound(value, kind)
        if kind in _CONTAINERS:  # It may be met again under another label.
            found = [item for item in self.reach.left_out[before:] if isinstance(item, SetOrder | NativeCode)]
            depth = len(self._labels)
            self._labelled_within[id(value)] = [
                item._replace(labels=item.labels[depth:]) for item in found if item.labels[:depth] == self._labels
            ]
        return text if len(text) <= _LONGEST_TEXT else f"{kind.__name__} #{digest(text)}"

    def class_members(self, cls: type, words: Words | None) -> str:
        registrations = objects.registrations(cls)
        if is_toolchain(cls.__module__) and getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
            self.classes += cls.__bases__
            patched = patches.patches_to(cls)
            forward = getattr(vars(cls).get("forward"), "__qualname__", "")  # It may be another layer's.
            if issubclass(cls, torch.nn.Module | torch.Tensor):
                patched |= objects.class_settings(cls)
            changes = patched or forward or registrations
            return cls.__qualname__ + forward + self._join((patched, registrations)) if changes else ""
        self.reach.origins.update([str(cls.__module__), *objects.extensions_behind(cls)])
        if not objects.can_change(cls):
            return ""
        self.reach.docstrings.add(str(vars(cls).get("__doc__")))
        members = objects.class_members(cls) if words is None else objects.members_named_by(words, cls)
        self.reach.codes.update(objects.annotating_code(cls) if "__annotations__" in members else ())
        registered = (registrations, values.tree_registration(cls), values.dynamo_treatment(cls))
        lineage = ",".join(map(self._class_name, (cls, *cls.__bases__, type(cls))))
        text = digest(lineage + self._join((members, *registered)))
        if objects.is_native(cls):  # Its methods are used only through the class or an instance, which are noted.
            self.reach.left_out = [item for item in self.reach.left_out if not isinstance(item, NativeCode)]
        return text

    def _class_name(self, cls: type) -> str:
        self.classes.append(cls)
        return f"class {portable_name(cls.__module__)}.{cls.__qualname__}"

    def _note_native_code(self, value: Any, kind: type) -> None:
        cls = value if issubclass(kind, type) else kind
        if id(cls) not in self._extensions:
            self._extensions[id(cls)] = objects.extensions_behind(cls)
        modules = self._extensions[id(cls)]
        if kind is BuiltinFunctionType or (modules and callable(value)):  # Functions share a class, and not a module.
            module = getattr(value, "__module__", None)
            modules = [*modules, module] if module and not is_toolchain(module) else modules
        for module in modules:
            self.reach.left_out.append(NativeCode(self._labels, module))

    def _compound(self, value: Any, kind: type) -> str:
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            codes = nested_codes(value)
            self.reach.codes.update(codes)
            self.reach.docstrings.update(map(docstring_of, codes))
            return f"code of {value.co_name} #{code_digest(value)}"
        if values.draws_from_global_generator(value):  # A draw is refused, or left to each call, so no state counts.
            return f"{type(value.__self__).__name__}.{value.__name__}"
        if kind is MethodType:
            return f"method({self.text(value.__func__)},{self.text(value.__self__)})"
        if kind is BuiltinFunctionType:
            self.reach.origins.add(str(value.__module__))
            is_method = value.__module__ is None and not values.is_binding(value.__self__)
            subject = value.__self__ if is_method else None
            if type(subject) is frozenset and value.__name__ == "__contains__" and values.is_immutable(subject):
                subject = tuple(sorted(subject, key=repr))  # as `keyword.iskeyword`, which never shows the order
            owner = "" if subject is None else self.text(subject)
            return f"builtin {value.__module__}.{value.__qualname__}{owner}{values.dynamo_treatment(value)}"
        if issubclass(kind, ModuleType):
            return self._module(value)
        if issubclass(kind, torch.Tensor):
            self.reach.left_out.append(value)
            return f"tensor({self._join((kind, *values.tensor_outline(value)))})"
        if issubclass(kind, logging.Logger):
            self.reach.left_out.append(value)
            return f"logger {self.text(portable_name(value.name))}"
        if (operator := values.operator_name(value)) is not None:
            self.reach.operators.add(operator.partition(".")[0])
            return f"operator {operator}"
        is_watched = issubclass(kind, _WATCHED_INSTEAD) and not issubclass(kind, io.StringIO | io.BytesIO)
        if is_watched or str(kind.__module__).startswith(_OWN_MODULES):
            return kind.__name__
        if kind.__module__ == "typing" or issubclass(kind, sympy.Basic):
            # Type hints and sympy's expressions fill in attributes as they are used.
            return f"{kind.__name__} {self.text(portable_text(str(value)))}"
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
            if callable(value):  # A function of Cython's has the type of all those, and its own module.
                self.reach.origins.add(str(getattr(value, "__module__", "")))
            content = self.text(objects.native_state(value))
        else:
            content = ""
        self.reach.left_out += take_checkpoint_names(kind, fields)
        return f"{self._class_name(kind)}({content}; {self._pairs(fields.items())})"

    def _items(self, container: Any) -> str:
        if isinstance(container, set | frozenset):
            return self._members(container)
        if isinstance(container, collections.defaultdict):
            return f"{self.text(container.default_factory)},{self._pairs(dict.items(container), self._labels)}"
        if isinstance(container, collections.deque):
            return self._join((container.maxlen, *collections.deque.__iter__(container)))
        for base in (collections.OrderedDict, dict, MappingProxyType):
            if isinstance(container, base):
                return self._pairs(base.items(container), self._labels)  # type: ignore[arg-type]
        return self._join(list((list if isinstance(container, list) else tuple).__iter__(container)))

    def _members(self, members: set[Any] | frozenset[Any]) -> str:
        """Numbers keep one order in every process. Other members are sorted, and their real order is left out."""
        if all(type(member) in (int, float, bool) for member in members):
            return self._join(members)
        described = []
        for member in members:
            branch = _Walk(self._names, self._labels)
            branch.classes, branch._seen = self.classes, collections.ChainMap({}, self._seen)
            described.append((branch.text(member), branch.reach))
        if len(described) > 1:  # The hash seed also decides the order of a set that is computed from this one.
            self.reach.left_out.append(
                SetOrder(self._labels, digest(repr((hash("seed"), [text for text, _ in described]))))
            )
        described.sort(key=lambda pair: pair[0])
        for _, reach in described:
            self.reach.include(reach)
        return ",".join(text for text, _ in described)

    def _function(self, function: FunctionType) -> str:
        code, module = function.__code__, registered_name(function.__globals__)
        cells = [
            (name, _cell_content(cell)) for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        if code.co_filename.startswith(OWN_FOLDER):  # To a trace, what this cache has compiled is the original.
            return f"compiled({self.text(vars(function).get('__wrapped__'))})"
        if (original := values.compiled_original(function)) is not None:
            return f"{module}.{code.co_name}({self.text(original)})"
        if module and is_toolchain_scope(function.__globals__):
            # A decorator of torch's, such as no_grad, holds the user's function in its closure.
            if module == "functools":  # singledispatch fills these in from its registry.
                cells = [cell for cell in cells if cell[0] not in ("dispatch_cache", "cache_token")]
            place = f"{module}.{code.co_name}:{code.co_firstlineno}"
            return f"{place}({self._pairs(cells)}){values.dynamo_treatment(function)}"
        self.reach.origins.add(str(module))
        self.reach.docstrings.add(str(function.__doc__))
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        named = [*cells, *defaults, *(function.__kwdefaults__ or {}).items(), *objects.attributes(function).items()]
        if not module:  # No dependency can find these globals.
            names = sorted({name for inner in nested_codes(code) for name in inner.co_names})
            named += [(name, function.__globals__[name]) for name in names if name in function.__globals__]
        self.reach.codes.update(objects.annotating_code(function))
        about = (code, module and portable_name(module), function.__name__, objects.annotations(function))
        return f"function({self._join(about)},{self._pairs(named)}){values.dynamo_treatment(function)}"

    def _memoized(self, function: Any) -> str:
        answers = None
        if not is_toolchain(getattr(function, "__module__", None)):
            if place := memos.place_of(function):
                self.reach.memoized.add(place)
            else:
                answers = memos.remembered(function)
        return f"lru_cache({self._join((function.__wrapped__, answers))})"

    def _module(self, module: ModuleType) -> str:
        name, file = registered_name(vars(module)), vars(module).get("__file__") or ""
        if values.is_operator_namespace(module):
            self.reach.namespaces.add(vars(module).get("name", ""))
            return f"module {module.__name__}"
        self.reach.origins.add(str(name))
        if name and (is_toolchain(name) or is_installed(file) or native.is_extension(file)):
            self.reach.libraries.add(name)
            return f"module {name}"
        self.reach.docstrings.add(str(module.__doc__))
        members = objects.module_members(module).items()
        return f"module {portable_name(module.__name__)}({self.text(type(module))},{self._pairs(members)})"

    def _pairs(self, pairs: Iterable[tuple[object, object]], path: tuple[str, ...] = ()) -> str:
        """`path` is that of a dict, whose values code can reach without their keys."""
        outer, texts = self._labels, []
        for key, value in list(pairs):
            key_text = self.text(key)
            self._labels = (*path, key) if type(key) is str else outer
            texts.append(f"{key_text}:{self.text(value)}")
        self._labels = outer
        return ",".join(texts)

    def _join(self, items: Iterable[object]) -> str:
        return ",".join([self.text(item) for item in items])


class CheckpointName(NamedTuple):
    value: object


def take_checkpoint_names(cls: type, fields: dict[str, Any]) -> list[CheckpointName]:
    """Remove the origin of a Hugging Face model from the fields of one of that library's objects."""
    names = sorted(CHECKPOINT_NAMES.intersection(fields))
    is_theirs = names and any(package_of(base.__module__) in _HUGGING_FACE for base in cls.__mro__)
    return [CheckpointName(fields.pop(name)) for name in names] if is_theirs else []


def _is_data(member: object) -> bool:
    return not callable(member) and not hasattr(type(member), "__get__")


def _scalar(value: Any) -> str:
    if type(value) in (str, bytes):
        return f"{type(value).__name__} #{digest(value)}"
    if type(value) is torch.device:
        return state.device_name(value)
    if value != value:
        return f"{value!r} #{struct.pack('>dd', value.real, value.imag).hex()}"
    return hex(value) if type(value) is int and value.bit_length() > 256 else repr(value)


def _cell_content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ...
