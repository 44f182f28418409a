"""SymInt, SymFloat and SymBool, and the bare symbols and ranges that torch.export keeps."""

from typing import Any

import torch
from torch import fx

from graphpickle._codec import origins
from graphpickle._codec.decoder import Decoder
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors.fake_world import FakeWorld
from graphpickle._codec.torch_private import fake_modes
from graphpickle._format.schema import Operand
from graphpickle._format.tables import Extent, SymbolicNumber
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()

_KINDS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


class SymbolWriter:
    omitted_facts: tuple[str, ...] = ()

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._table: Any = None
        self._rows: dict[tuple[Any, ...], int] = {}
        self.graph: fx.Graph | None = None  # a bare symbol belongs to the ShapeEnv of the graph that it is found near

    def extents(self, values: Any) -> tuple[Extent, ...]:
        return tuple([value if type(value) is int else self._extent(value) for value in values])

    def _extent(self, value: torch.SymInt) -> Extent:
        # torch may turn a symbolic size that has become constant into an int at any time, so it is saved as one.
        constant = getattr(getattr(value.node, "expr", None), "is_Integer", False)
        return int(value.node.expr) if constant else ~self.number(value)

    def number(self, value: Any) -> int:
        node = value.node
        if getattr(node, "shape_env", None) is None:
            raise UnsupportedValueError(
                f"the size {value} belongs to no ShapeEnv", remedy="Save the tensor that it comes from."
            )
        hint = node.hint if isinstance(node.hint, int | float) and "hint" not in self.omitted_facts else None
        if type(hint) is int and not -(1 << 63) <= hint < 1 << 63:
            raise UnsupportedValueError(f"the symbolic integer {value} does not fit in 64 bits", remedy="Use a float.")
        row = SymbolicNumber(_KINDS[type(value)], self._index(node.shape_env, node.expr), hint)
        key = (*row[:2], repr(hint))
        if key not in self._rows:
            self._rows[key] = len(self._encoder.tables.symbolic_numbers)
            self._encoder.tables.symbolic_numbers.append(row)
        return self._rows[key]

    def bare(self, expression: Any) -> int:
        nodes = self.graph.nodes if self.graph is not None else ()
        examples = (node.meta.get(key) for node in nodes for key in ("val", "example_value"))
        return self._index(fake_modes.shape_env_in(examples), expression)

    def write_facts(self) -> None:
        if self._table is not None:
            self._table.write_facts()

    def symbols_by_env(self) -> list[tuple[Any, origins.Symbols]]:
        return [] if self._table is None else self._table.symbols_by_env()

    def _index(self, env: Any, expression: Any) -> int:
        if self._table is None:
            from graphpickle._codec.tensors.expressions import ExpressionTable

            self._table = ExpressionTable(self._encoder.tables, self.omitted_facts)
        return self._table.index(env, expression)


class SymbolReader:
    """Every expression and symbolic number of the payload, in the load's ShapeEnv."""

    def __init__(self, decoder: Decoder) -> None:
        self.expressions: list[Any] = []
        self.numbers: list[Any] = []
        if decoder.tables.expressions:
            from graphpickle._codec.tensors.expressions import matching_symbols, read_expressions
            from graphpickle._codec.torch_private import shapes

            world = decoder.part(FakeWorld)
            env = world.shape_env()
            world.undo_steps.append(shapes.snapshot(env))
            own = origins.own_symbols(decoder.container.checksum, env)
            if decoder.request.match_symbols:
                own = matching_symbols(decoder.tables, env) | own
            self.expressions = read_expressions(decoder.tables, env, own)
            self.numbers = [
                shapes.make_number(env, kind, self.expressions[expression], hint)
                for kind, expression, hint in decoder.tables.symbolic_numbers
            ]

    def extents(self, values: tuple[Extent, ...]) -> tuple[Any, ...]:
        return tuple([value if value >= 0 else self._size(~value) for value in values])

    def _size(self, index: int) -> Any:
        number = self.numbers[index]
        expression = number.node.expr
        # torch turns a constant into an int, and does arithmetic with the rest.
        is_arithmetic = hasattr(expression, "is_number") and not (expression.is_Relational or expression.is_Boolean)
        if not is_arithmetic or (expression.is_number and not _is_whole_number(expression)):
            raise InvalidPayloadError("a symbolic size is not an integer")
        return number


@codecs.encodes(*_KINDS)
def _encode_symbolic(encoder: Encoder, value: Any) -> Operand:
    return encoder.intern(("symbolic", encoder.part(SymbolWriter).number(value)))


codecs.decodes("symbolic")(lambda decoder, index: decoder.part(SymbolReader).numbers[index])


@codecs.encodes_instances("sympy.core.basic.Basic")
def _encode_expression(encoder: Encoder, expression: Any) -> Operand:
    return encoder.intern(("expression", encoder.part(SymbolWriter).bare(expression)))


codecs.decodes("expression")(lambda decoder, index: decoder.part(SymbolReader).expressions[index])


@codecs.encodes_instances(fake_modes.VALUE_RANGES)
def _encode_value_range(encoder: Encoder, bounds: Any) -> Operand:
    return encoder.intern(("value_range", *encoder.items((bounds.lower, bounds.upper))))


@codecs.decodes("value_range")
def _decode_value_range(_: Decoder, lower: Any, upper: Any) -> Any:
    from graphpickle._codec.torch_private import shapes

    return shapes.value_range(lower, upper)


def _is_whole_number(constant: Any) -> bool:
    """torch's int_oo claims to be a finite integer, and so does an unevaluated `3 // 3`, which int() refuses."""
    if not (constant.is_integer and all(atom.is_Rational or atom.is_Float for atom in constant.atoms())):
        return False
    try:
        int(constant)
    except (TypeError, ValueError, ArithmeticError):
        return False
    return True
