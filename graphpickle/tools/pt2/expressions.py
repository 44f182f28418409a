"""Size expressions, which torch hands to sympify, and so to eval()."""

import ast
import re

from graphpickle._format.schema import Row
from graphpickle._format.tables import Tables
from graphpickle._format.validate.symbols import (
    ASSUMPTIONS,
    SYMBOL_NAME,
    SYMPY_FUNCTIONS,
    TORCH_FUNCTIONS,
    validate_symbols,
)
from graphpickle.errors import InvalidPayloadError
from graphpickle.options import Limits
from graphpickle.tools.pt2.archive import needs_running

_ATOMS = ("true", "false", "oo", "int_oo", "nan")
_DECIMAL = re.compile(r"[-+]?(\d{1,40}\.?\d{0,40}(e[-+]?\d{1,3})?|inf|nan)")
_COUNTED_SYMBOL = re.compile(r"(u|zuf)(\d+)")  # torch counts up to the number of an unbacked symbol, one by one
# Older files print a size as `2*s0 + 1`, and newer ones as `Add(Mul(Integer(2), Symbol('s0')), Integer(1))`.
_OPERATORS = {
    **{ast.Add: "Add", ast.Sub: "Add", ast.Mult: "Mul", ast.Div: "Mul", ast.Pow: "Pow", ast.FloorDiv: "FloorDiv"},
    **{ast.Mod: "Mod", ast.BitAnd: "And", ast.BitOr: "Or"},
}
_OTHER_NAMES = {"Eq": "Equality", "Ne": "Unequality", "CeilDiv": "FloorDiv"}


def check_expressions(texts: set[str], limits: Limits) -> None:
    """Each must be a tree of the functions that a payload may hold, and within a payload's limits."""
    rows = _Rows(limits)
    for text in sorted(texts):
        try:
            rows.add(ast.parse(text, mode="eval").body)
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            raise needs_running(f"the size {text!r:.100} is more than arithmetic") from None
    try:
        validate_symbols(Tables(expressions=list(rows.numbers)), limits)
    except InvalidPayloadError as error:
        raise needs_running(f"in its sizes {error.problem}") from None


class _Rows:
    """Turns syntax into the rows of a payload, which are only measured. Raises ValueError for any other syntax."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.numbers: dict[Row, int] = {}

    def add(self, node: ast.expr) -> int:
        return self.numbers.setdefault(self._row(node), len(self.numbers))

    def _row(self, node: ast.expr) -> Row:
        # Any other function would pass a string on to sympify.
        match node:
            case ast.Constant(bool(truth)):
                return "atom", str(truth).lower()
            case ast.Constant(int(number)):
                return "integer", f"{number:x}"
            case ast.Constant(float(number)):
                return "float", number
            case ast.Name(name):
                return ("atom", name) if name in _ATOMS else self._symbol(name)
            case ast.UnaryOp(ast.USub() | ast.Invert(), operand):  # a sign adds nothing to the cost
                return self._row(operand)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)], self.add(left), self.add(right)
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
                return "LessThan", self.add(left), self.add(right)
            case ast.Tuple([value, condition]):
                return "ExprCondPair", self.add(value), self.add(condition)
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))], keywords) if all(
                map(_is_assumption, keywords)
            ):
                return self._symbol(name)
            case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))], [ast.keyword("precision", ast.Constant(53))]):
                if _DECIMAL.fullmatch(digits):
                    return "float", float(digits)
            case ast.Call(ast.Name("Integer"), [number], []) if (row := self._row(number))[0] == "integer":
                return row
            case ast.Call(ast.Name("Rational"), [above, below], []):
                parts = self._row(above), self._row(below)
                if parts[0][0] == parts[1][0] == "integer":
                    return "rational", parts[0][1], parts[1][1]
            case ast.Call(ast.Name(name), operands, []):
                if (function := _OTHER_NAMES.get(name, name)) in SYMPY_FUNCTIONS | TORCH_FUNCTIONS:
                    return function, *map(self.add, operands)
        raise ValueError

    def _symbol(self, name: str) -> Row:
        if not SYMBOL_NAME.fullmatch(name):
            raise ValueError
        if counted := _COUNTED_SYMBOL.fullmatch(name):
            self._limits.enforce("max_nodes", int(counted[2]))
        return "symbol", name, ()


def _is_assumption(keyword: ast.keyword) -> bool:
    return keyword.arg in ASSUMPTIONS and isinstance(keyword.value, ast.Constant) and type(keyword.value.value) is bool
