"""sympy expressions as trees, and what a ShapeEnv knows of their symbols. Importing this module imports sympy."""

from typing import Any

import sympy
from sympy.functions.elementary.piecewise import ExprCondPair

from graphpickle._format.guards import is_guard
from graphpickle._format.tables import Entry, Tables
from graphpickle._format.validate_symbols import ASSUMPTIONS, SYMBOL_NAME, SYMPY_FUNCTIONS, TORCH_FUNCTIONS
from graphpickle._torch import shapes
from graphpickle.errors import MissingNameError, UnsupportedValueError

_ATOMS = {
    "true": sympy.true,
    "false": sympy.false,
    "oo": sympy.oo,
    "-oo": -sympy.oo,
    "int_oo": shapes.INT_INFINITY,
    "-int_oo": -shapes.INT_INFINITY,
    "nan": sympy.nan,
}
_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(sympy, name.removeprefix("sympy."), ExprCondPair) for name in SYMPY_FUNCTIONS},
    **{name: shapes.torch_function(name) for name in TORCH_FUNCTIONS},
}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}
# These put their operands in a canonical order when evaluated. The others would only simplify, and slowly.
_EVALUATED = frozenset(("Add", "Mul", "Pow", "ExprCondPair", "Identity"))


class ExpressionWriter:
    """Writes the expressions of one ShapeEnv, or of none."""

    def __init__(self, tables: Tables, env: Any, taken: set[str], omitted: tuple[str, ...]) -> None:
        """`taken` holds the names of all symbols written so far; `omitted` the kinds of fact to leave out."""
        self._tables, self._env, self._taken, self._omitted = tables, env, taken, omitted
        self._indices: dict[tuple[type, Any], int] = {}
        self._undescribed: list[sympy.Symbol] = []
        self._unwritten: list[shapes.Fact] | None = None
        self.symbols: set[sympy.Symbol] = set()

    def index(self, expression: Any) -> int:
        if isinstance(expression, bool | int | float):
            expression = sympy.sympify(expression, strict=True)
        key = (type(expression), expression)
        if key not in self._indices:
            self._tables.expressions.append(self._entry(expression))
            self._indices[key] = len(self._tables.expressions) - 1
        return self._indices[key]

    def _entry(self, expression: Any) -> Entry:
        if type(expression) in _FUNCTION_NAMES:
            return (_FUNCTION_NAMES[type(expression)], *map(self.index, expression.args))
        if type(expression) is sympy.Symbol:
            return self._symbol(expression)
        if isinstance(expression, sympy.Integer):
            return "integer", f"{expression.p:x}"
        if isinstance(expression, sympy.Rational):
            return "rational", f"{expression.p:x}", f"{expression.q:x}"
        if isinstance(expression, sympy.Float) and sympy.Float(float(expression)) == expression:
            return "float", float(expression)
        for name, atom in _ATOMS.items():
            if expression is atom:
                return "atom", name
        raise UnsupportedValueError(
            f"the symbolic expression {expression} is of an unknown kind. Specialize that size."
        )

    def _symbol(self, symbol: sympy.Symbol) -> Entry:
        assumptions = shapes.symbol_assumptions(symbol)
        if not (SYMBOL_NAME.fullmatch(symbol.name) and assumptions.keys() <= ASSUMPTIONS):
            raise UnsupportedValueError(f"the symbol {symbol.name!r} has an unusual name or assumptions. Rename it.")
        if self._env is not None and shapes.is_nested_size(self._env, symbol):
            raise UnsupportedValueError(
                "the symbolic size of a jagged tensor belongs to one trace. Save the real tensor."
            )
        # All symbols load into one ShapeEnv, so those of two must differ in name.
        name = shapes.free_name(symbol.name, self._taken) if symbol.name in self._taken else symbol.name
        self._taken.add(name)
        self.symbols.add(symbol)
        self._undescribed.append(symbol)
        return "symbol", name, tuple(sorted(assumptions.items()))

    def write_facts(self) -> None:
        """Write what is known of the symbols met so far, and of every symbol that a relation ties to them."""
        if self._env is None or not self._undescribed:
            return
        waiting = list(shapes.relations(self._env)) if self._unwritten is None else self._unwritten
        mentions = [set().union(*(part.free_symbols for part in fact[2:])) for fact in waiting]
        reached = set(self.symbols)
        while more := set().union(*(symbols for symbols in mentions if symbols & reached)) - reached:
            reached |= more
        self._unwritten = []
        for fact, symbols in zip(waiting, mentions, strict=True):
            self._write(fact) if symbols & reached else self._unwritten.append(fact)
        while self._undescribed:
            for fact in shapes.symbol_facts(self._env, self._undescribed.pop(0)):
                if fact[0] != "source" or is_guard(fact[1]):
                    self._write(fact)

    def _write(self, fact: shapes.Fact) -> None:
        if fact[0] not in self._omitted:
            self._tables.facts.append((*fact[:2], *map(self.index, fact[2:])))


def read_expressions(tables: Tables, env: Any) -> list[Any]:
    """The expressions, after adding their symbols and facts to `env` under names that it does not use yet."""
    in_use = shapes.names_in_use(env)
    taken = in_use | {entry[1] for entry in tables.expressions if entry[0] == "symbol"}
    built: list[Any] = []
    for entry in tables.expressions:
        if entry[0] == "symbol" and entry[1] in in_use:
            entry = ("symbol", shapes.free_name(entry[1], taken), entry[2])
            taken.add(entry[1])
        built.append(_build(entry, built))
    symbols = [expression for entry, expression in zip(tables.expressions, built, strict=True) if entry[0] == "symbol"]
    shapes.add_facts(env, symbols, ((*fact[:2], *map(built.__getitem__, fact[2:])) for fact in tables.facts))
    return built


def _build(entry: Entry, built: list[Any]) -> Any:
    tag, *fields = entry
    match tag:
        case "symbol":
            return sympy.Symbol(fields[0], **dict(fields[1]))
        case "integer" | "rational":
            return sympy.Rational(*(int(digits, 16) for digits in fields))
        case "float":
            return sympy.Float(fields[0])
        case "atom":
            return _ATOMS[fields[0]]
    if _FUNCTIONS[tag] is None:
        raise MissingNameError(f"this torch lacks the symbolic function {tag}. Load with the torch that saved it.")
    operands = [built[field] for field in fields]
    return _FUNCTIONS[tag](*operands) if tag in _EVALUATED else _FUNCTIONS[tag](*operands, evaluate=False)
