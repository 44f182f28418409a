"""Checks of the value table: each row is as the schema describes its tag."""

import itertools
import re
from collections.abc import Callable

from graphpickle._format.schema import (
    COMPOSITE_TAGS,
    CONSTANT_KINDS,
    LITERAL_TAGS,
    STATEMENTS,
    STRUCTURE_ONLY,
    TYPED_TAGS,
    Expression,
    External,
    GraphValue,
    Mapping,
    Mkldnn,
    ModuleState,
    Row,
    Symbolic,
    tags_of,
)
from graphpickle._format.tables import Tables
from graphpickle._format.text import is_dotted_name
from graphpickle.errors import InvalidPayloadError

_LITERAL_FORMS = {tag: set(itertools.product(*types)) for tag, types in LITERAL_TAGS.items()}
_INDEXED_TABLES = {Symbolic.tag: "symbolic_numbers", Expression.tag: "expressions", GraphValue.tag: "graphs"}
_GRAPH_OF_STATE = ModuleState.position_of("graph")
_MOST_ROWS = 1 << 62
_LONGEST_NAME = 1000
_MAPPING_TAGS = tags_of(Mapping)

DEVICE = re.compile(r"[a-z][a-z_]*(:(0|[1-9][0-9]?|1[01][0-9]|12[0-7]))?")


def validate_values(tables: Tables) -> None:
    """The operands are known to point backwards."""
    kinds: list[str] = []
    kind_of = kinds.__getitem__
    for row in tables.values:
        tag = row[0]
        if tag in TYPED_TAGS:
            validate_operands(row, kind_of)
        elif tag not in COMPOSITE_TAGS:
            _validate_literal(row, tables)
        elif tag in _MAPPING_TAGS and not len(row) % 2:
            raise InvalidPayloadError(f"a key of a {tag!r} entry has no value")
        kinds.append(entry_kind(row) if tag == "const" else tag)
    _validate_statements(tables, kinds)
    require_operand(tables, tables.root, tables.structure_lengths["values"])
    for _, operand in tables.externals or ():
        require_operand(tables, operand, tables.structure_lengths["values"])
        if tables.tag(operand) not in (None, "tensor", External.tag):
            raise InvalidPayloadError("a state_dict key stands for no tensor")


def validate_operands(entry: Row, kind_of: Callable[[int], str]) -> None:
    """`kind_of` gives the kind of an earlier entry."""
    allowed, least, most, step = COMPOSITE_TAGS[entry[0]]
    if not least <= len(entry) - 1 <= most or (len(entry) - 1 - least) % step:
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


def entry_kind(entry: Row) -> str:
    return CONSTANT_KINDS[type(entry[1])] if entry[0] == "const" else entry[0]


def _validate_statements(tables: Tables, kinds: list[str]) -> None:
    """What has been checked must not be changed by a later entry."""
    statements = [entry for entry in tables.values if entry[0] in STATEMENTS]
    if len({entry[:2] for entry in statements}) != len(statements):
        raise InvalidPayloadError("a value is given its state twice")
    attached = {row[1] for row in statements if row[0] == ModuleState.tag and row[_GRAPH_OF_STATE] is not None}
    if attached != {index for index, kind in enumerate(kinds) if kind == "graph_module"}:
        raise InvalidPayloadError("a GraphModule has no graph, or another module has one")
    if not STRUCTURE_ONLY.isdisjoint(kinds[tables.structure_lengths["values"] :]):
        raise InvalidPayloadError("the metadata holds a graph, a module or an object's state")
    dense = [Mkldnn(row).tensor for row in tables.values if row[0] == Mkldnn.tag] if Mkldnn.tag in kinds else []
    copied = [tables.tensor_storages[~tensor] for tensor in dense]
    if len(set(copied)) != len(copied):
        raise InvalidPayloadError("one storage is copied into several mkldnn tensors")


def require_operand(tables: Tables, operand: object, end: int) -> None:
    if not (
        operand is None
        or type(operand) is str
        or (type(operand) is int and -len(tables.tensor_layouts) <= operand < end)
    ):
        raise InvalidPayloadError("a reference points outside the value table")


def require_indices(column: list[int] | tuple[int, ...], end: int, what: str, start: int = 0) -> None:
    if column and not start <= min(column) <= max(column) < end:
        raise InvalidPayloadError(f"a reference to {what} is out of range")


def _validate_literal(row: Row, tables: Tables) -> None:
    tag, *fields = row
    if tuple(map(type, fields)) not in _LITERAL_FORMS.get(tag, ()):
        known = tag in LITERAL_TAGS
        raise InvalidPayloadError(f"a {tag!r} entry is malformed" if known else f"{tag!r:.200} is no kind of value")
    if tag == "const":
        return
    if tag in ("name", "operator") and not all(map(is_importable_name, fields)):
        raise InvalidPayloadError(f"{'.'.join(fields)!r:.200} is not a dotted name")
    if tag == "device" and not DEVICE.fullmatch(fields[0]):
        raise InvalidPayloadError(f"{fields[0]!r:.200} is not a device")
    if fields and type(fields[0]) is int:
        table = _INDEXED_TABLES.get(tag)
        require_indices(fields, len(getattr(tables, table)) if table else _MOST_ROWS, f"a {tag}")


def is_importable_name(text: str) -> bool:
    if len(text) > _LONGEST_NAME:
        return False
    # Operators may be named by keywords, as aten.random.from is, and a module's file may start with a digit.
    return is_dotted_name(text) or re.fullmatch(r"[\w-]+(\.[\w-]+)*", text, re.ASCII) is not None
