"""The state of Python's objects, classes and modules, read without running their code."""

import abc
import contextvars
import copyreg
import functools
import re
import struct
import sys
import threading
import weakref
from _abc import _get_dump
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any

import numpy
import torch

from graphpickle._compiler import Bypass
from graphpickle._compiler.introspect import values
from graphpickle._compiler.introspect.origins import is_toolchain, package_of, portable_name, portable_text, scope_of
from graphpickle._compiler.words import Words
from graphpickle.cache.keys import native

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_PLAIN_DATA = (bool, int, float, str, bytes, tuple, list, dict, set, frozenset, type(None), torch.dtype)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# C types that pickle refuses, and whose state tells a trace nothing.
_STATELESS = re.compile(r"\w*[lL]ock|\w+_descriptor|method-wrapper|_tuplegetter|PyCapsule|instancemethod|_abc_data")
# What Python and libraries work out from the rest of a class, often on first use, or that says where it stands.
_DERIVED_MEMBER = re.compile(
    r"_abc_impl|_is_protocol|_value2member_map_|_hashable_values_"
    r"|__(dict|weakref|module|doc|firstlineno|static_attributes|slotnames|signature|classdictcell|annotat(e|ions)\w*)__"
)
# pydantic builds these from a model's fields, config and validators. They hold ids, and the locals of the definer.
_BUILT_BY_PYDANTIC = re.compile(r"__pydantic_(core_schema|validator|serializer|parent_namespace|setattr_handlers)__")
# Python and Dynamo look these up for themselves, as they do dunders and the methods that torch's own classes have.
_PROTOCOL_MEMBER = re.compile(r"__\w+__|_(torch)?dynamo\w*|keys|items|values")
_SET_BY_IMPORT = re.compile(
    r"__(name|package|loader|spec|file|path|cached|builtins|annotat\w+|conditional_annotations)__"
)


def attributes(value: object) -> dict[str, Any]:
    """An object's own attributes."""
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
    if issubclass(type(value), torch.nn.Module):
        return values.without_counters(found)
    return {name: field for name, field in found.items() if not _is_incidental(type(value), name, field)}


def _is_incidental(owner: type, name: str, value: object) -> bool:
    """An object may cache its own hash, which differs in every process. So do the ids that Dynamo notes on it."""
    is_hash = name.startswith("_") and name.endswith("hash") and type(value) is int and value.bit_length() > 32
    return (is_hash and _hashes_by(owner, name)) or name in values.DYNAMO_NOTES


def _hashes_by(owner: type, name: str) -> bool:
    code = getattr(owner.__hash__, "__code__", None)
    return code is not None and name in (*code.co_names, *code.co_consts)


def class_members(cls: type) -> dict[str, Any]:
    members = {
        name: value
        for name, value in vars(cls).items()
        if not _DERIVED_MEMBER.fullmatch(name)
        and name not in values.CLASS_COUNTERS
        and not (
            _BUILT_BY_PYDANTIC.fullmatch(name)
            and package_of(type(value).__module__) in ("builtins", "pydantic", "pydantic_core")
        )
        and value is not vars(object).get(name, cls)  # Export leaves `object.__getattribute__` on a tensor subclass.
    }
    return members | {"__annotations__": annotations(cls)}


def members_named_by(words: Words, cls: type) -> dict[str, Any]:
    """The members of a class that Dynamo can have reached in a trace with these words."""
    members = class_members(cls)
    if type(cls) not in (type, abc.ABCMeta) or issubclass(cls, tuple):  # Enums and their like are read as a whole.
        return members
    bases = [base for base in cls.__mro__ if is_toolchain(base.__module__)]
    named = {}
    for name, member in members.items():
        is_function = type(member) is FunctionType
        if name in words or (is_function and member.__code__.co_name in words):
            named[name] = member
        elif name == "__dataclass_fields__":
            named[name] = list(member)
        elif _PROTOCOL_MEMBER.fullmatch(name) or any(name in vars(base) for base in bases):
            named[name] = "not called" if is_function else member
    return named


def annotations(owner: type | FunctionType) -> str:
    """As text, since following them would describe much that no trace touches."""
    table = annotation_table(owner)
    return portable_text(_ADDRESS.sub("", repr(table))) if table else ""


def annotation_table(owner: type | FunctionType) -> dict[str, Any]:
    members: Mapping[str, Any] = vars(owner) if isinstance(owner, type) else {}
    if "__annotations__" in members or "__annotations_cache__" in members:
        table = members.get("__annotations__", members.get("__annotations_cache__"))
    elif sys.version_info >= (3, 14):  # They are evaluated on first use, and may name what is not defined.
        import annotationlib

        lenient = annotationlib.Format.FORWARDREF
        if isinstance(owner, type):  # Asking a class for them would add members to it.
            annotate = annotationlib.get_annotate_from_class_namespace(members)
            table = annotate and annotationlib.call_annotate_function(annotate, lenient, owner=owner)
        else:
            table = annotationlib.get_annotations(owner, format=lenient)
    else:
        table = None if isinstance(owner, type) else owner.__annotations__
    return table if isinstance(table, dict) else {}


def annotating_code(owner: type | FunctionType) -> list[CodeType]:
    """From Python 3.14, what evaluates the annotations on first use. Describing them covers it."""
    annotate = vars(owner).get("__annotate_func__") if isinstance(owner, type) else getattr(owner, "__annotate__", None)
    return [annotate.__code__] if type(annotate) is FunctionType else []


def class_settings(cls: type) -> dict[str, Any]:
    """The public members of a class that are plain data."""
    members = vars(cls).items()
    return {name: value for name, value in members if not name.startswith("_") and type(value) in _PLAIN_DATA}


def module_members(module: ModuleType) -> dict[str, Any]:
    """Without what the import system, `warnings` and Dynamo keep there."""
    return {
        name: value
        for name, value in sorted(scope_of(module).items())
        if not (
            _SET_BY_IMPORT.fullmatch(name)
            or name in ("__doc__", "__warningregistry__")
            or values.is_dynamo_global(name)
        )
    }


def can_change(cls: type) -> bool:
    return bool(cls.__flags__ & _HEAP_TYPE)


def registrations(cls: type) -> list[str]:
    """The calls of `ABC.register` that involve this class, other than among the classes of Python and torch."""
    return _registrations(abc.get_cache_token()).get(id(cls), [])


@functools.lru_cache(maxsize=1)
def _registrations(token: object) -> dict[int, list[str]]:
    """Python changes `token` at every registration."""
    found: dict[int, set[str]] = {}
    pending, seen = [object], set()
    while pending:
        for base in type.__subclasses__(pending.pop()):
            if id(base) in seen:
                continue
            seen.add(id(base))
            pending.append(base)
            if not isinstance(base, abc.ABCMeta) or "_abc_impl" not in vars(base):
                continue
            for member in filter(None, (reference() for reference in _get_dump(base)[0])):
                # Each pair is noted on the side that is the user's: the other side's pairs vary with what is imported.
                owner = base if is_toolchain(member.__module__) else member
                if is_toolchain(owner.__module__):
                    owner = member if member is torch.Tensor or member is torch.nn.Module else None
                if owner is not None:
                    found.setdefault(id(owner), set()).add(f"{_name(member)} is a {_name(base)}")
    return {number: sorted(pairs) for number, pairs in found.items()}


def _name(cls: type) -> str:
    return f"{portable_name(cls.__module__)}.{cls.__qualname__}"


def has_native_state(kind: type) -> bool:
    return any(map(is_native, kind.__mro__[:-1]))


def is_native(cls: type) -> bool:
    if cls.__module__ == "typing":
        return False
    static = cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE
    new = vars(cls).get("__new__")
    return bool(static) or (isinstance(new, BuiltinFunctionType) and new.__self__ is cls)


def extensions_behind(cls: type) -> list[str]:
    """The modules outside the toolchain that define a class or its bases in C."""
    modules = [native.module_of(base) for base in cls.__mro__[:-1] if is_native(base)]
    return [module for module in modules if not is_toolchain(module)]


def native_state(value: Any) -> object:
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
        return value.gi_code, value.gi_frame and (value.gi_frame.f_lasti, dict(value.gi_frame.f_locals))
    if isinstance(value, threading.local):
        return vars(value)
    if isinstance(value, struct.Struct):
        return value.format
    if isinstance(value, weakref.ref):
        return value()
    if isinstance(value, contextvars.ContextVar):
        return _context_value(value)
    try:
        reducer = copyreg.dispatch_table.get(kind)
        state = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        if is_toolchain(kind.__module__) and _STATELESS.fullmatch(kind.__name__):
            return None
        raise Bypass(f"the trace can read a {_name(kind)}, whose state is hidden") from None
    if isinstance(state, str):
        return state
    layout = (value.strides, value.flags.writeable) if isinstance(value, numpy.ndarray) else None
    return (*state[:3], *(list(items or ()) for items in state[3:5]), layout)


def _context_value(variable: contextvars.ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return []
