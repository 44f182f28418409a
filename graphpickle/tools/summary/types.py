"""The dtype and shape of a saved value, read from the tables."""

from typing import NamedTuple

from graphpickle._format.tables import Extent, Operand, Tables

SEQUENCE_TAGS = frozenset(("tuple", "list", "fixed_list", "size"))
MAPPING_TAGS = frozenset(("dict", "ordered_dict", "fixed_dict"))

Shape = tuple[int | str, ...]

_MOST_ITEMS = 8
_MOST_LEVELS = 3
_MOST_CHARACTERS = 200
# For tensors that are not one strided view: the operand of their entry that has their dtype and device.
_PLAIN_PART = {"cast": 2, "mkldnn": 1, "batched": 0, "sparse": -1}
_OTHER_TENSORS = frozenset(("wrapper", "jagged", "nested", "uninitialized"))
_INFIX = {
    "Add": " + ", "Mul": "*", "Pow": "**", "PowByNatural": "**", "FloatPow": "**", "FloorDiv": "//", "CleanDiv": "//",
    "Mod": "%", "PythonMod": "%", "IntTrueDiv": "/", "FloatTrueDiv": "/", "Equality": " == ", "Unequality": " != ",
    "LessThan": " <= ", "StrictLessThan": " < ", "GreaterThan": " >= ", "StrictGreaterThan": " > ",
}  # fmt: skip


class Type(NamedTuple):
    """`text` describes any value. The other fields are known only of tensors."""

    text: str
    dtype: str | None = None
    shape: Shape | None = None
    device: str | None = None


def shortened(text: str, length: int = _MOST_CHARACTERS) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def class_name(tables: Tables, operand: Operand) -> str:
    """The dotted name of a class or function. Metadata often holds it as a string already."""
    if tables.tag(operand) in ("name", "description"):
        return ".".join(tables.items(operand))
    return operand if isinstance(operand, str) else "?"


class Types:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._known: dict[tuple[Operand, int], Type] = {}
        self._views: dict[tuple[int, int], Type] = {}
        self._expressions: dict[int, str] = {}

    def of(self, operand: Operand, levels: int = _MOST_LEVELS) -> Type:
        if not isinstance(operand, int):
            return Type(shortened(repr(operand)))
        if operand < 0:
            return self._view(~operand)
        if (operand, levels) not in self._known:
            self._known[operand, levels] = self._entry(operand, levels)
        return self._known[operand, levels]

    def expression(self, index: int) -> str:
        if index not in self._expressions:
            self._expressions[index] = shortened(self._write_expression(index))
        return self._expressions[index]

    def _view(self, tensor: int) -> Type:
        tables = self._tables
        key = tables.tensor_layouts[tensor], tables.storages[tables.tensor_storages[tensor]]
        if key not in self._views:
            layout = tables.layouts[key[0]]
            shape = tuple(map(self._extent, layout.shape))
            self._views[key] = _tensor(layout.dtype, shape, tables.storage_kinds[key[1]].device)
        return self._views[key]

    def _extent(self, extent: Extent) -> int | str:
        return extent if extent >= 0 else self.expression(self._tables.symbolic_numbers[~extent].expression)

    def _entry(self, operand: int, levels: int) -> Type:
        tables = self._tables
        tag, items = str(tables.tag(operand)), tables.items(operand)
        if tag == "const":
            return Type(shortened(repr(items[0])))
        if tag == "symbolic":
            number = tables.symbolic_numbers[items[0]]
            return Type(f"{number.kind} {self.expression(number.expression)}")
        if tag in _PLAIN_PART:
            plain = self.of(items[_PLAIN_PART[tag]], 0)
            return _tensor(plain.dtype, self._shape(items[2]), plain.device) if tag == "sparse" else plain
        if tag == "quantized":
            return _tensor(self._word(items[1]), self._shape(items[2]), self.of(items[5], 0).device)
        if tag == "external":
            return _tensor(self._word(items[2]), self._shape(items[1]), self._word(items[3]))
        if tag == "named_tuple" and class_name(tables, items[0]).endswith(".TensorMetadata"):
            return _tensor(self._word(items[2]), self._shape(items[1]), None)
        if tag in SEQUENCE_TAGS:
            return Type(f"({self._listed([None] * len(items), items, levels)})")
        if tag == "named_tuple":
            return Type(f"({self._listed([None] * (len(items) - 1), items[1:], levels)})")
        if tag in MAPPING_TAGS:
            return Type(f"{{{self._listed(list(items[::2]), items[1::2], levels)}}}")
        if tag in ("record", "new", "module", "graph_module"):
            return Type(class_name(tables, items[0]).rpartition(".")[2])
        if tag in ("dtype", "device"):
            return Type(f"{tag} {items[0]}")
        if tag in ("program", "graph"):
            return Type("ExportedProgram" if tag == "program" else "Graph")
        return Type(f"{tag} tensor" if tag in _OTHER_TENSORS else tag)

    def _listed(self, keys: list[Operand], items: tuple[Operand, ...], levels: int) -> str:
        shown = [
            ("" if key is None else f"{self.of(key, 0).text}: ") + self.of(item, levels - 1).text
            for key, item in zip(keys, items[: _MOST_ITEMS if levels else 0], strict=False)
        ]
        more = [f"{len(items) - len(shown):,} more" if shown else "..."] if len(items) > len(shown) else []
        return ", ".join(shown + more)

    def _word(self, operand: Operand) -> str | None:
        return str(self._tables.items(operand)[0]) if self._tables.tag(operand) in ("dtype", "device") else None

    def _shape(self, operand: Operand) -> Shape:
        return tuple(map(self._size, self._tables.items(operand)))

    def _size(self, operand: Operand) -> int | str:
        if self._tables.tag(operand) == "symbolic":
            return self._extent(~self._tables.items(operand)[0])
        size = self._tables.constant(operand)
        return size if type(size) is int else "?"

    def _write_expression(self, index: int) -> str:
        tag, *fields = self._tables.expressions[index]
        if tag in ("integer", "rational"):
            return "/".join(str(int(digits, 16)) for digits in fields)
        if tag in ("symbol", "float", "atom"):
            return str(fields[0]).replace("int_oo", "oo").replace("oo", "inf") if tag == "atom" else str(fields[0])
        if tag not in _INFIX:
            return f"{tag.removeprefix('sympy.')}({', '.join(map(self.expression, fields))})"
        if tag == "Add":  # sympy puts the constant first
            terms = sorted(fields, key=lambda field: self._tables.expressions[field][0] == "integer")
            return " + ".join(map(self.expression, terms)).replace("+ -1*", "- ").replace("+ -", "- ")
        return _INFIX[tag].join(map(self._operand, fields))

    def _operand(self, index: int) -> str:
        is_compound = self._tables.expressions[index][0] in (*_INFIX, "rational")
        return f"({self.expression(index)})" if is_compound else self.expression(index)


def _tensor(dtype: str | None, shape: Shape, device: str | None) -> Type:
    return Type(f"{dtype or 'tensor'}[{', '.join(map(str, shape))}]", dtype, shape, device)
