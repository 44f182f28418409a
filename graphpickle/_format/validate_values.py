"""Checks of the value table: known tags, references that point backwards, bounded depth and size."""

import re
from typing import Any

from graphpickle._format.tables import Tables
from graphpickle._format.text import is_dotted_name
from graphpickle.errors import InvalidPayloadError
from graphpickle.options import Limits

_ANY = 1 << 62

# Entries whose fields are literal: the types allowed in each field.
LITERAL_TAGS: dict[str, tuple[tuple[type, ...], ...]] = {
    "const": ((int, float, bool, bytes, str, type(None)),),
    "big_int": ((bytes,),),
    "ellipsis": (),
    **dict.fromkeys(("dtype", "device", "layout", "memory_format", "qscheme", "operator"), ((str,),)),
    "name": ((str,), (str,)),
    "description": ((str,), (str,)),
    **dict.fromkeys(("input", "graph", "symbolic", "expression", "hook_id"), ((int,),)),
    "node": ((int,), (int,)),
    "fake_mode": (),
    "shape_env": (),
}

# Entries made of operands: the least and the most of them.
COMPOSITE_TAGS: dict[str, tuple[int, int]] = {
    **dict.fromkeys(("tuple", "list", "fixed_list", "set", "frozenset", "size", "union", "tensor_type"), (0, _ANY)),
    **dict.fromkeys(("dict", "ordered_dict", "fixed_dict", "guards"), (0, _ANY)),
    **dict.fromkeys(("default_dict", "deque", "named_tuple", "record", "generic", "codegen"), (1, _ANY)),
    **dict.fromkeys(("bytearray", "new", "forward_reference", "weak_reference", "module"), (1, 1)),
    **dict.fromkeys(("complex", "enum", "state", "method", "attributes", "generator", "value_range"), (2, 2)),
    **dict.fromkeys(("numpy_scalar", "script_object", "mkldnn", "tracked", "closure", "triton"), (2, 2)),
    **dict.fromkeys(("slice", "range", "partial", "numpy_array", "cast"), (3, 3)),
    "batched": (3, 3),
    "parametrized": (1, _ANY),
    "tree": (1, _ANY),
    "graph_module": (2, 2),
    "module_state": (3, _ANY),
    "uninitialized": (4, 4),
    "hook_handle": (2, _ANY),
    "tree_spec": (2, _ANY),
    "node_source": (5, _ANY),
    "sparse": (6, 7),
    "quantized": (8, 9),
    "wrapper": (6, 6),
    "external": (5, 5),
    "jagged": (6, 6),
    "nested": (5, 5),
    "program": (9, 9),
}

# Entries that change an earlier value, and what that may be. It is never a class, a function or an operator.
_OWNERS = {
    "state": ("new",),
    "module_state": ("module", "graph_module"),
    "parametrized": ("module", "graph_module"),
    "attributes": tuple(
        "ordered_dict tensor sparse quantized cast nested mkldnn batched tracked uninitialized".split()
    ),
}
_STRUCTURE_ONLY = frozenset(
    ("graph", "new", "state", "module", "graph_module", "module_state", "parametrized", "program")
)

DEVICE = re.compile(r"[a-z][a-z_]*(:(0|[1-9][0-9]?|1[01][0-9]|12[0-7]))?")


def validate_values(tables: Tables, limits: Limits) -> list[int]:
    """Returns how many values each entry stands for when it is written out in full."""
    lowest = -len(tables.tensor_layouts)
    sizes: list[int] = []
    depths: list[int] = []
    for index, entry in enumerate(tables.values):
        size, depth = 1, 0
        bounds = COMPOSITE_TAGS.get(entry[0])
        if bounds is None:
            size += _validate_literal(entry, tables)
        elif not bounds[0] < len(entry) <= bounds[1] + 1:
            raise InvalidPayloadError(f"a {entry[0]!r} entry has {len(entry) - 1} operands")
        else:
            for operand in entry[1:]:
                if type(operand) is str:
                    size += 1 + (len(operand) >> 6)
                elif type(operand) is int and 0 <= operand < index:
                    size += sizes[operand]
                    if depths[operand] > depth:
                        depth = depths[operand]
                elif operand is None or (type(operand) is int and lowest <= operand < 0):
                    size += 1
                else:
                    raise InvalidPayloadError(f"a {entry[0]!r} entry refers to no earlier value")
            if entry[0] in _OWNERS and tables.tag(entry[1]) not in _OWNERS[entry[0]]:
                raise InvalidPayloadError(f"a {entry[0]!r} entry changes a value that is not its own")
            # Shared entries can double the size at each level, and hashing or printing them visits every copy.
            if size > limits.max_values or depth >= limits.max_depth:
                limits.enforce("max_values", size)
                limits.enforce("max_depth", depth + 1)
        sizes.append(size)
        depths.append(depth + 1)
    if not _STRUCTURE_ONLY.isdisjoint([entry[0] for entry in tables.values[tables.structure_lengths["values"] :]]):
        raise InvalidPayloadError("the metadata holds a graph, a module or an object's state")
    require_operand(tables, tables.root, tables.structure_lengths["values"])
    for key, operand in tables.externals or ():
        require_operand(tables, operand, tables.structure_lengths["values"])
        if type(key) is not str:
            raise InvalidPayloadError("a state_dict key is not a string")
    return sizes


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
        ends = {"symbolic": tables.symbolic_numbers, "expression": tables.expressions, "graph": tables.graphs}
        require_indices(fields, len(ends[tag]) if tag in ends else _ANY, f"a {tag}")
    return 0


def is_importable_name(text: str) -> bool:
    # Operators may be named by keywords, as aten.random.from is, and a module's file may start with a digit.
    return is_dotted_name(text) or re.fullmatch(r"[\w-]+(\.[\w-]+)*", text, re.ASCII) is not None
