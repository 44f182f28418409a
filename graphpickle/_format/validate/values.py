"""Checks of the value table: each row is as the schema describes its tag."""

import itertools
import re
from collections.abc import Callable, Iterable

from graphpickle._format.schema import (
    COMPOSITE_TAGS,
    CONSTANT_KINDS,
    LITERAL_TAGS,
    STATEMENTS,
    STRUCTURE_ONLY,
    TYPED_TAGS,
    Expression,
    External,
    GraphModule,
    GraphValue,
    Mapping,
    Mkldnn,
    ModuleState,
    Operand,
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

KindOf = Callable[[int], str]
"""Gives the kind of an earlier entry."""

DEVICE = re.compile(r"[a-z][a-z_]*(:(0|[1-9][0-9]?|1[01][0-9]|12[0-7]))?")


def validate_values(tables: Tables) -> None:
    """The operands are known to point backwards."""
    values, by_tag = tables.values, tables.by_tag()
    for tag in itertools.filterfalse(COMPOSITE_TAGS.__contains__, by_tag):
        for operand in by_tag[tag]:
            _validate_literal(values[operand], tables)
    for tag, operands in by_tag.items():
        if tag in TYPED_TAGS:
            _validate_alike([values[operand] for operand in operands], values)
        elif tag in _MAPPING_TAGS and not all(len(values[operand]) % 2 for operand in operands):
            raise InvalidPayloadError(f"a key of a {tag!r} entry has no value")
    _validate_statements(tables)
    require_operand(tables, tables.root, tables.structure_lengths["values"])
    for _, weight in tables.externals or ():
        require_operand(tables, weight, tables.structure_lengths["values"])
        if tables.tag(weight) not in (None, "tensor", External.tag):
            raise InvalidPayloadError("a state_dict key stands for no tensor")


def _validate_alike(rows: list[Row], values: list[Row]) -> None:
    """Rows of one tag. Those of one length are checked column by column, and each distinct operand once."""

    def kind_of(operand: int) -> str:
        return entry_kind(values[operand])

    allowed = COMPOSITE_TAGS[rows[0][0]].kinds
    for _, group in itertools.groupby(sorted(rows, key=len), len):
        first, *others = group
        validate_operands(first, kind_of)
        for position, column in enumerate(list(zip(*others, strict=True))[1:]):
            if (choices := allowed[min(position, len(allowed) - 1)]) is not None:
                _require_kinds(first[0], set(column), choices, kind_of)


def _require_kinds(tag: str, operands: Iterable[Operand], choices: frozenset[str], kind_of: KindOf) -> None:
    for operand in operands:
        kind = (
            CONSTANT_KINDS[type(operand)] if type(operand) is not int else "tensor" if operand < 0 else kind_of(operand)
        )
        if kind not in choices:
            raise InvalidPayloadError(f"a {tag!r} entry cannot hold a value of kind {kind!r}")


def validate_operands(entry: Row, kind_of: KindOf) -> None:
    allowed, least, most, step = COMPOSITE_TAGS[entry[0]]
    if not least <= len(entry) - 1 <= most or (len(entry) - 1 - least) % step:
        raise InvalidPayloadError(f"a {entry[0]!r} entry has {len(entry) - 1} operands")
    for choices, operand in zip(allowed[:-1], entry[1:], strict=False):
        if choices is not None:
            _require_kinds(entry[0], (operand,), choices, kind_of)
    if allowed[-1] is not None:
        _require_kinds(entry[0], entry[len(allowed) :], allowed[-1], kind_of)


def entry_kind(entry: Row) -> str:
    return CONSTANT_KINDS[type(entry[1])] if entry[0] == "const" else entry[0]


def _validate_statements(tables: Tables) -> None:
    """What has been checked must not be changed by a later entry."""
    values, by_tag = tables.values, tables.by_tag()
    for tag in by_tag.keys() & STATEMENTS:
        if len({values[operand][1] for operand in by_tag[tag]}) != len(by_tag[tag]):
            raise InvalidPayloadError("a value is given its state twice")
    states = map(values.__getitem__, by_tag.get(ModuleState.tag, ()))
    if {row[1] for row in states if row[_GRAPH_OF_STATE] is not None} != set(by_tag.get(GraphModule.tag, ())):
        raise InvalidPayloadError("a GraphModule has no graph, or another module has one")
    if any(by_tag[tag][-1] >= tables.structure_lengths["values"] for tag in by_tag.keys() & STRUCTURE_ONLY):
        raise InvalidPayloadError("the metadata holds a graph, a module or an object's state")
    dense = [Mkldnn(values[operand]).tensor for operand in by_tag.get(Mkldnn.tag, ())]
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
