"""The dtype and shape of a saved value, read from the tables."""

from typing import NamedTuple

from graphpickle._format import schema
from graphpickle._format.schema import Operand
from graphpickle._format.tables import Extent, Tables

Shape = tuple[int | str, ...]

_MOST_ITEMS = 8
_MOST_LEVELS = 3
_GREATEST_RANK = 64
_MOST_CHARACTERS = 200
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
    if named := tables.view_as(operand, schema.Named):
        return named.dotted
    return operand if isinstance(operand, str) else "?"


class Types:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._known: dict[tuple[Operand, int], Type] = {}
        self._views: dict[tuple[int, int], Type] = {}
        self._shapes: dict[Operand, Shape] = {}
        self._expressions: dict[int, str] = {}

    def of(self, operand: Operand, levels: int = _MOST_LEVELS) -> Type:
        if not isinstance(operand, int):
            return Type(shortened(repr(operand)))
        if operand < 0:
            return self._view(~operand)
        if (operand, levels) not in self._known:
            self._known[operand, levels] = self._row(operand, levels)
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

    def _row(self, operand: int, levels: int) -> Type:
        tables = self._tables
        view = tables.view(operand)
        match view:
            case schema.Const():
                return Type(
                    shortened(repr(view.value[:_MOST_CHARACTERS] if isinstance(view.value, bytes) else view.value))
                )
            case schema.Symbolic():
                number = tables.symbolic_numbers[view.number]
                return Type(f"{number.kind} {self.expression(number.expression)}")
            case schema.BuiltTensor():
                return self._built_tensor(view)
            case schema.NamedTupleValue() if (
                class_name(tables, view.cls).endswith(".TensorMetadata") and view.items[1:]
            ):
                shape, dtype, *_ = view.items
                return _tensor(self._word(dtype), self._shape(shape), None)
            case schema.Sequence() | schema.NamedTupleValue():
                return Type(f"({self._listed([(None, item) for item in view.items], levels)})")
            case schema.Mapping():
                return Type(f"{{{self._listed(list(view.pairs.items()), levels)}}}")
            case schema.Record() | schema.New() | schema.WholeInstance() | schema.Shell():
                return Type(class_name(tables, view.cls).rpartition(".")[2])
            case schema.Dtype() | schema.Device():
                return Type(f"{view.tag} {shortened(view.name)}")
            case schema.Program():
                return Type("ExportedProgram")
            case schema.CompiledProgram():
                return Type("CompiledProgram")
            case schema.GraphValue():
                return Type("Graph")
        return Type(str(tables.tag(operand)))

    def _built_tensor(self, view: schema.BuiltTensor) -> Type:
        match view:
            case schema.Cast() | schema.Mkldnn() | schema.Batched() | schema.Tracked() | schema.Functional():
                return self.of(view.tensor, 0)
            case schema.Sparse():
                values = self.of(view.values, 0)
                return _tensor(values.dtype, self._shape(view.shape), values.device)
            case schema.DTensor():
                local = self.of(view.local, 0)
                return _tensor(local.dtype, self._shape(view.shape), local.device)
            case schema.Quantized():
                return _tensor(self._word(view.dtype), self._shape(view.shape), self.of(view.storage, 0).device)
            case schema.External():
                return _tensor(self._word(view.dtype), self._shape(view.shape), self._word(view.device))
        return Type(f"{view.tag} tensor")

    def _listed(self, pairs: list[tuple[Operand, Operand]], levels: int) -> str:
        """A sequence has None for each key."""
        shown = [
            ("" if key is None else f"{self.of(key, 0).text}: ") + self.of(item, levels - 1).text
            for key, item in pairs[: _MOST_ITEMS if levels else 0]
        ]
        more = [f"{len(pairs) - len(shown):,} more" if shown else "..."] if len(pairs) > len(shown) else []
        return ", ".join(shown + more)

    def _word(self, operand: Operand) -> str | None:
        constant = self._tables.view_as(operand, schema.TorchConstant)
        return shortened(constant.name) if constant else None

    def _shape(self, operand: Operand) -> Shape:
        if operand not in self._shapes:
            sizes = self._tables.view_as(operand, schema.Sequence)
            self._shapes[operand] = tuple(map(self._size, sizes.items[:_GREATEST_RANK] if sizes else ()))
        return self._shapes[operand]

    def _size(self, operand: Operand) -> int | str:
        if symbolic := self._tables.view_as(operand, schema.Symbolic):
            return self._extent(~symbolic.number)
        size = self._tables.constant(operand)
        return size if type(size) is int else "?"

    def _write_expression(self, index: int) -> str:
        tag, *fields = self._tables.expressions[index]
        if tag in ("integer", "rational"):
            return "/".join(str(int(digits, 16)) for digits in fields)
        if tag == "atom":
            return fields[0].replace("int_oo", "oo").replace("oo", "inf")
        if tag in ("symbol", "float"):
            return str(fields[0])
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
