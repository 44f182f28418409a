"""Nested inputs and outputs, taken apart and put together by plain Python instead of torch's private pytree calls."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx.immutable_collections import immutable_dict, immutable_list

from graphpickle._targets.names import stable_name
from graphpickle._torch.pytrees import TreeSpec, spec_parts
from graphpickle.tools.source.text import Code, Text, Unwritable
from graphpickle.tools.source.torch_private.modules import is_constant_node

_NAMED_TUPLE: Any = collections.namedtuple
_LISTS = (list, immutable_list)
_DICTS = (dict, immutable_dict)


def leaves(text: Text, value: str, spec: TreeSpec) -> Iterator[str]:
    """An expression for each leaf of the structure that the expression `value` holds."""
    if spec.is_leaf():
        yield value
    for part, child in branches(text, value, spec):
        yield from leaves(text, part, child)


def branches(text: Text, value: str, spec: TreeSpec) -> list[tuple[str, TreeSpec]]:
    """An expression for each child of the structure, with the child's own structure."""
    kind, context, children = spec_parts(spec)
    if kind is None or is_constant_node(context):
        return []
    if (keys := _keys(kind, context, len(children))) is not None:
        parts = [f"{value}[{text.value(key)}]" for key in keys]
    elif _is_sequence(kind):
        parts = [f"{value}[{index}]" for index in range(len(children))]
    else:
        parts = [text.attribute(value, field) for field in _fields(kind, context, len(children))[0]]
    return list(zip(parts, children, strict=True))


def conditions(text: Text, value: str, spec: TreeSpec) -> list[str]:
    """What must hold of a container, or else `branches` would pass over some of its content."""
    kind, context, children = spec_parts(spec)
    if kind is None:
        return []
    if is_constant_node(context):
        return [f"{value} == {text.value(context.value)}"]
    if _is_sequence(kind) or _keys(kind, context, len(children)) is not None:
        is_no_tensor = f"not {text.module('torch')}.is_tensor({value}) and " if _is_sequence(kind) else ""
        return [f"{is_no_tensor}{text.builtin('len')}({value}) == {len(children)}"]
    return [f"{text.attribute(value, field)} is None" for field in _fields(kind, context, len(children))[1]]


def assembled(text: Text, values: Iterator[object], spec: TreeSpec) -> object:
    """The structure of `spec` over the next of `values`, as a value that `text` can spell."""
    kind, context, children = spec_parts(spec)
    if kind is None:
        return next(values)
    if is_constant_node(context):
        return context.value
    items = [assembled(text, values, child) for child in children]
    if kind is tuple or kind in _LISTS:
        return kind(items)
    if kind is _NAMED_TUPLE:
        return Code(text.call(text.reference(context), *items))
    keys = _keys(kind, context, len(items))
    entries = None if keys is None else dict(zip(keys, items, strict=True))
    if kind in _DICTS:
        return entries
    constructor = text.reference(kind)
    if kind is collections.deque:
        return Code(text.call(constructor, items, context))
    if kind is collections.defaultdict:
        return Code(text.call(constructor, context[0], entries))
    if kind is collections.OrderedDict or _is_sequence(kind):
        return Code(text.call(constructor, items if entries is None else entries))
    if entries is None:
        given, unset = _fields(kind, context, len(items))
        entries = {**dict(zip(given, items, strict=True)), **dict.fromkeys(unset)}
    return Code(text.call(constructor, **entries))


def _is_sequence(kind: object) -> bool:
    return kind in (tuple, *_LISTS, _NAMED_TUPLE, collections.deque) or hasattr(kind, "n_fields")


def _keys(kind: type, context: Any, count: int) -> list[Any] | None:
    """The keys of a mapping. A dataclass that is one, such as a ModelOutput of transformers, has its fields as keys."""
    if kind is collections.defaultdict:
        return list(context[1])
    if kind in (*_DICTS, collections.OrderedDict):
        return list(context)
    is_record = isinstance(kind, type) and issubclass(kind, Mapping) and dataclasses.is_dataclass(kind)
    return list(context) if is_record and _names_fields(kind, context) and len(context) == count else None


def _fields(kind: type, context: object, count: int) -> tuple[list[str], list[str]]:
    """The fields of a registered dataclass that hold children, and those that are None."""
    if dataclasses.is_dataclass(kind) and isinstance(context, (list, tuple)) and len(context) == 2:
        given, unset = context
        if _names_fields(kind, given) and _names_fields(kind, unset) and len(given) == count:
            return given, unset
    raise Unwritable(f"{stable_name(kind)} is taken apart by pytree functions of its own")


def _names_fields(kind: type, names: object) -> bool:
    fields = [field.name for field in dataclasses.fields(kind)]
    return isinstance(names, (list, tuple)) and all(name in fields for name in names)
