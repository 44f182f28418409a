"""Checks of the value table: known tags, references that point backwards, bounded depth and size."""

import re
from collections.abc import Callable
from typing import Any

from graphpickle._format.grammar import (
    COMPOSITE_TAGS,
    CONSTANT_KINDS,
    LITERAL_TAGS,
    STATEMENTS,
    STRUCTURE_ONLY,
    TYPED_TAGS,
)
from graphpickle._format.tables import Tables
from graphpickle._format.text import is_dotted_name
from graphpickle.errors import InvalidPayloadError
from graphpickle.options import Limits

_ANY = 1 << 62
_HASHING = {
    "set": 1,
    "frozenset": 1,
    "generic": 1,
    "union": 1,
    "dict": 2,
    "ordered_dict": 2,
    "fixed_dict": 2,
}  # every nth
_COPYING = frozenset(("bytearray", "numpy_array", "generator", "default_dict", "script_object", "tree"))

DEVICE = re.compile(r"[a-z][a-z_]*(:(0|[1-9][0-9]?|1[01][0-9]|12[0-7]))?")


def validate_values(tables: Tables, limits: Limits) -> list[int]:
    """Returns how many values each entry stands for when it is written out in full."""
    lowest = -len(tables.tensor_layouts)
    kinds: list[str] = []
    kind_of = kinds.__getitem__
    sizes: list[int] = []
    depths: list[int] = []
    work = 0  # Shared entries can double in size at each level, and hashing or copying them visits every repeat.
    max_values, max_depth = limits.max_values, limits.max_depth
    for index, entry in enumerate(tables.values):
        tag, size, depth = entry[0], 0, 0
        if tag not in COMPOSITE_TAGS:
            size = 1 + _validate_literal(entry, tables)
        else:
            for operand in entry:  # the tag counts for the entry itself
                if type(operand) is str:
                    size += 1 if len(operand) < 64 else 1 + len(operand) // 64
                elif type(operand) is int and 0 <= operand < index:
                    size += sizes[operand]
                    if depths[operand] > depth:
                        depth = depths[operand]
                elif operand is None or (type(operand) is int and lowest <= operand < 0):
                    size += 1
                else:
                    raise InvalidPayloadError(f"a {tag!r} entry refers to no earlier value")
            if tag in _HASHING:
                for key in entry[1 :: _HASHING[tag]]:
                    if type(key) is int and key >= 0:
                        work += sizes[key]
            if tag in TYPED_TAGS:
                validate_operands(entry, kind_of)
                work += 8 * size if tag in _COPYING else 0
            if size > max_values or work > max_values or depth >= max_depth:
                limits.enforce("max_values", max(size, work))
                limits.enforce("max_depth", depth + 1)
        kinds.append(entry_kind(entry) if tag == "const" else tag)
        sizes.append(size)
        depths.append(depth + 1)
    _validate_statements(tables, kinds)
    require_operand(tables, tables.root, tables.structure_lengths["values"])
    for key, operand in tables.externals or ():
        require_operand(tables, operand, tables.structure_lengths["values"])
        if type(key) is not str:
            raise InvalidPayloadError("a state_dict key is not a string")
    return sizes


def validate_operands(entry: tuple[Any, ...], kind_of: Callable[[int], str]) -> None:
    """`kind_of` gives the kind of an earlier entry."""
    allowed, least, most = COMPOSITE_TAGS[entry[0]]
    if not least <= len(entry) - 1 <= most:
        raise InvalidPayloadError(f"a {entry[0]!r} entry has {len(entry) - 1} operands")
    position, last = 0, len(allowed) - 1
    for operand in entry[1:]:
        choices = allowed[position]
        position += position < last
        if choices is not None:
            if type(operand) is int:
                kind = kind_of(operand) if operand >= 0 else "tensor"
            else:
                kind = CONSTANT_KINDS[type(operand)]
            if kind not in choices:
                raise InvalidPayloadError(f"a {entry[0]!r} entry cannot hold a value of kind {kind!r}")


def entry_kind(entry: tuple[Any, ...]) -> str:
    return CONSTANT_KINDS[type(entry[1])] if entry[0] == "const" else entry[0]


def _validate_statements(tables: Tables, kinds: list[str]) -> None:
    """What has been checked must not be changed by a later entry."""
    statements = [entry for entry in tables.values if entry[0] in STATEMENTS]
    if len({entry[:2] for entry in statements}) != len(statements):
        raise InvalidPayloadError("a value is given its state twice")
    attached = {entry[1] for entry in statements if entry[0] == "module_state" and entry[2] is not None}
    if attached != {index for index, kind in enumerate(kinds) if kind == "graph_module"}:
        raise InvalidPayloadError("a GraphModule has no graph, or another module has one")
    if not STRUCTURE_ONLY.isdisjoint(kinds[tables.structure_lengths["values"] :]):
        raise InvalidPayloadError("the metadata holds a graph, a module or an object's state")
    copied = (
        [tables.tensor_storages[~entry[2]] for entry in tables.values if entry[0] == "mkldnn"]
        if "mkldnn" in kinds
        else []
    )
    if len(set(copied)) != len(copied):
        raise InvalidPayloadError("one storage is copied into several mkldnn tensors")


def require_operand(tables: Tables, operand: Any, end: int) -> None:
    if not (
        operand is None
        or type(operand) is str
        or (type(operand) is int and -len(tables.tensor_layouts) <= operand < end)
    ):
        raise InvalidPayloadError("a reference points outside the value table")


def require_indices(column: list[int] | tuple[int, ...], end: int, what: str, start: int = 0) -> None:
    if column and not start <= min(column) <= max(column) < end:
        raise InvalidPayloadError(f"a reference to {what} is out of range")


def _validate_literal(entry: tuple[Any, ...], tables: Tables) -> int:
    tag, *fields = entry
    types = LITERAL_TAGS.get(tag)
    if types is None:
        raise InvalidPayloadError(f"{tag!r} is no kind of value")
    if len(fields) != len(types) or not all(
        type(field) in allowed for field, allowed in zip(fields, types, strict=True)
    ):
        raise InvalidPayloadError(f"a {tag!r} entry is malformed")
    if tag in ("const", "big_int"):
        return len(fields[0]) >> 6 if type(fields[0]) in (str, bytes) else 0
    if tag in ("name", "operator") and not all(map(is_importable_name, fields)):
        raise InvalidPayloadError(f"{'.'.join(fields)!r} is not a dotted name")
    if tag == "device" and not DEVICE.fullmatch(fields[0]):
        raise InvalidPayloadError(f"{fields[0]!r} is not a device")
    if types and types[0] == (int,):
        ends: dict[str, list[Any]] = {
            "symbolic": tables.symbolic_numbers,
            "expression": tables.expressions,
            "graph": tables.graphs,
        }
        require_indices(fields, len(ends[tag]) if tag in ends else _ANY, f"a {tag}")
    return 0


def is_importable_name(text: str) -> bool:
    # Operators may be named by keywords, as aten.random.from is, and a module's file may start with a digit.
    return is_dotted_name(text) or re.fullmatch(r"[\w-]+(\.[\w-]+)*", text, re.ASCII) is not None
