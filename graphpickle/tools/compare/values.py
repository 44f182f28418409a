"""Comparing Python's own values: constants, containers, functions and plain objects."""

import copyreg
import functools
import struct
import types
import typing
import weakref
from collections import OrderedDict
from typing import Any

from graphpickle._targets.names import name_of
from graphpickle.tools.compare.walk import Finding, Pair, Place, Steps, Walk, by_key, item, key_order, show, unequal

_CODE_FIELDS = (
    "co_code",
    "co_consts",
    "co_names",
    "co_varnames",
    "co_argcount",
    "co_posonlyargcount",
    "co_kwonlyargcount",
)
_CONTEXT = 30  # Characters shown before the first difference in a long text.


def compare_numbers(walk: Walk, pair: Pair) -> Steps:
    # -0.0 == 0.0 and nan != nan, so floats are compared by their bits.
    place, a, b = pair
    if struct.pack("dd", a.real, a.imag) != struct.pack("dd", b.real, b.imag):
        yield unequal(place, a, b)


def compare_texts(walk: Walk, pair: Pair) -> Steps:
    place, a, b = pair
    if a != b:
        changed = (index for index, (first, second) in enumerate(zip(a, b, strict=False)) if first != second)
        start = next(changed, min(len(a), len(b))) - _CONTEXT
        if start > 0:
            place, a, b = place.at(f"[{start}:]"), a[start:], b[start:]
        yield unequal(place, a[: 3 * _CONTEXT], b[: 3 * _CONTEXT])


def compare_sequences(walk: Walk, pair: Pair) -> Steps:
    place, *both = pair
    a, b = (tuple(tuple.__iter__(side)) if isinstance(side, tuple) else side for side in both)  # past any override
    if len(a) != len(b):
        yield Finding(place, f"{len(a)} items != {len(b)} items: {show(a)} != {show(b)}")
        return
    fields = getattr(pair.a, "_fields", None)
    for index, (first, second) in enumerate(zip(a, b, strict=True)):
        yield Pair(place.member(fields[index]) if fields else item(place, index), first, second)
    yield from _subclass_attributes(pair)


def compare_sets(walk: Walk, pair: Pair) -> Steps:
    yield Pair(pair.place, sorted(pair.a, key=_set_order), sorted(pair.b, key=_set_order))


def _set_order(member: object) -> str:
    return repr(member) if isinstance(member, (str, bytes, int)) else show(member)


def compare_dicts(walk: Walk, pair: Pair) -> Steps:
    place, a, b = pair
    if all(type(key) is str for key in (*a, *b)):
        yield from key_order(place, "keys", a, b)
        yield from by_key(place, a, b, item)
    else:
        # Other keys can be equal yet different (1 and True) or the reverse (tensors), so they go by position.
        yield Pair(place.at(".keys()"), list(a), list(b))
        if len(a) == len(b):
            for (key, first), second in zip(a.items(), b.values(), strict=True):
                yield Pair(place.at(f"[{show(key)}]"), first, second)
    if type(a) not in (dict, OrderedDict):
        yield Pair(
            place.at(".default_factory"), getattr(a, "default_factory", None), getattr(b, "default_factory", None)
        )
    yield from _subclass_attributes(pair)


def _subclass_attributes(pair: Pair) -> Steps:
    return by_key(pair.place, getattr(pair.a, "__dict__", {}), getattr(pair.b, "__dict__", {}), Place.member)


def compare_functions(walk: Walk, pair: Pair) -> Steps:
    """Functions that can be imported are the same only if they are one object. Others are compared by code."""
    place, a, b = pair
    if name_of(a) or name_of(b):
        yield unequal(place, a, b)
    else:
        yield from by_key(place.value_at(""), _function_parts(a), _function_parts(b))


def _function_parts(function: types.FunctionType) -> dict[str, object]:
    code, known = function.__code__, function.__globals__
    return {
        ".__code__": code,
        ".__defaults__": function.__defaults__,
        ".__kwdefaults__": function.__kwdefaults__,
        ".__closure__": function.__closure__,
        ".__globals__": {name: known[name] for name in code.co_names if name in known},
    }


def compare_objects(walk: Walk, pair: Pair) -> Steps:
    place, a, b = pair
    first, second = _object_parts(a), _object_parts(b)
    if first is not None and second is not None:
        yield from by_key(place, first, second)
    elif a is not b and (a == b) is not True:
        yield unequal(place, a, b)


def _object_parts(value: object) -> dict[str, object] | None:
    """What an object consists of, or None if it does not say."""
    if isinstance(value, types.CodeType):
        return {f".{name}": getattr(value, name) for name in _CODE_FIELDS}
    if isinstance(value, types.CellType):
        return {".cell_contents": value.cell_contents} if value != types.CellType() else {}
    if isinstance(value, types.MethodType):
        return {".__func__": value.__func__, ".__self__": value.__self__}
    if type(value) is functools.partial:
        return {".func": value.func, ".args": value.args, ".keywords": value.keywords} | _as_members(vars(value))
    if isinstance(value, slice):
        return {".start": value.start, ".stop": value.stop, ".step": value.step}
    if isinstance(value, weakref.ref):
        return {"()": value()}
    if isinstance(value, typing.ForwardRef):
        return {".__forward_arg__": value.__forward_arg__}
    if typing.get_origin(value) is not None:
        return {".__origin__": typing.get_origin(value), ".__args__": typing.get_args(value)}
    return _reduced_parts(value)


def _reduced_parts(value: object) -> dict[str, object] | None:
    """The state that the copy protocol exposes, which covers slots and objects written in C."""
    reduce = copyreg.dispatch_table.get(type(value))
    try:
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # A class may refuse to be copied with any error.
        return _as_members(vars(value)) if getattr(value, "__dict__", None) else None
    if isinstance(reduced, str):
        return None
    maker, arguments, state, items, entries = (*reduced, None, None, None)[:5]
    parts: dict[str, object] = {
        ".__reduce__()": (maker, arguments),
        "[:]": list(items or ()),
        ".items()": list(entries or ()),
    }
    if isinstance(state, dict):
        return parts | _as_members(state)
    if type(type(value)).__name__ == "pybind11_type":  # The state of its C++ part knows nothing of its attributes.
        parts |= _as_members(getattr(value, "__dict__", {}))
    return parts | {".__getstate__()": state}


def _as_members(state: dict[str, object]) -> dict[str, object]:
    return {Place(None, "").member(name).step: value for name, value in state.items()}
