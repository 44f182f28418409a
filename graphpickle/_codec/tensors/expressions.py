"""sympy expressions as trees, and what a ShapeEnv knows of their symbols. Importing this module imports sympy."""

import collections
from typing import Any

import sympy
from sympy.functions.elementary.piecewise import ExprCondPair

from graphpickle._codec.decoder import refusal_of
from graphpickle._codec.torch_private import shapes
from graphpickle._format.guards import is_guard
from graphpickle._format.schema import Row
from graphpickle._format.tables import Tables
from graphpickle._format.validate.symbols import ASSUMPTIONS, SYMBOL_NAME, SYMPY_FUNCTIONS, TORCH_FUNCTIONS
from graphpickle.errors import InvalidPayloadError, MissingNameError, UnsupportedValueError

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
_ARITHMETIC = ("Add", "Mul", "Pow")  # sympy lets these take a truth value, and fails when the result is used
# These put their operands in a canonical order when evaluated. The others would only simplify, and slowly.
_EVALUATED = frozenset((*_ARITHMETIC, "ExprCondPair", "Identity"))
_SYMPY_REFUSALS = (TypeError, ValueError, ArithmeticError, AssertionError, NotImplementedError)


class ExpressionTable:
    """The expressions and facts of one save, which may come from several ShapeEnvs."""

    def __init__(self, tables: Tables, omitted: tuple[str, ...]) -> None:
        """`omitted` are the kinds of fact to leave out."""
        self._tables, self._omitted = tables, omitted
        self._writers: dict[int, _EnvWriter] = {}  # by id() of the ShapeEnv
        self._indices: dict[str, int] = {}
        self.names: set[str] = set()
        self.undescribed: collections.deque[tuple[_EnvWriter, sympy.Symbol]] = collections.deque()

    def index(self, env: Any, expression: Any) -> int:
        """`env` is None for an expression that is found with no ShapeEnv near it."""
        if id(env) not in self._writers:
            self._writers[id(env)] = _EnvWriter(self, env)
        return self._writers[id(env)].index(expression)

    def symbols_by_env(self) -> list[tuple[Any, dict[str, sympy.Symbol]]]:
        writers = [writer for writer in self._writers.values() if writer.names]
        return [(writer.env, {name: symbol for symbol, name in writer.names.items()}) for writer in writers]

    def intern(self, entry: Row) -> int:
        index = self._indices.setdefault(repr(entry), len(self._tables.expressions))
        if index == len(self._tables.expressions):
            self._tables.expressions.append(entry)
        return index

    def write_facts(self) -> None:
        """Write what is known of the symbols met so far, in the order that one ShapeEnv holding them all would give."""
        if not self.undescribed:
            return
        relations = [(writer, fact) for writer in self._writers.values() for fact in writer.new_relations()]
        for writer, fact in sorted(relations, key=lambda pair: pair[1][0]):
            self._write(writer, fact)
        while self.undescribed:
            writer, symbol = self.undescribed.popleft()
            for fact in shapes.symbol_facts(writer.env, symbol):
                if fact[0] != "source" or is_guard(fact[1]):
                    self._write(writer, fact)

    def _write(self, writer: "_EnvWriter", fact: shapes.Fact) -> None:
        if fact[0] not in self._omitted:
            self._tables.facts.append((*fact[:2], *map(writer.index, fact[2:])))


class _EnvWriter:
    def __init__(self, table: ExpressionTable, env: Any) -> None:
        self._table, self.env = table, env
        self._indices: dict[tuple[type, Any], int] = {}
        self.names: dict[sympy.Symbol, str] = {}  # that each symbol is saved under
        self._relations: list[shapes.Fact] = [] if env is None else list(shapes.relations(env))
        self._mentioning: dict[sympy.Symbol, list[int]] = {}  # by symbol: its relations, while they are unwritten
        for position, fact in enumerate(self._relations):
            for symbol in _symbols_in(fact):
                self._mentioning.setdefault(symbol, []).append(position)

    def index(self, expression: Any) -> int:
        if isinstance(expression, bool | int | float):
            expression = sympy.sympify(expression, strict=True)
        key = (type(expression), expression)
        if key not in self._indices:
            self._indices[key] = self._table.intern(self._entry(expression))
        return self._indices[key]

    def _entry(self, expression: Any) -> Row:
        is_root = type(expression) is sympy.Pow and not (expression.exp.is_Integer or expression.exp.is_Symbol)
        if type(expression) in _FUNCTION_NAMES and not is_root:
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
            f"the symbolic expression {expression} is of an unknown kind", remedy="Specialize that size."
        )

    def _symbol(self, symbol: sympy.Symbol) -> Row:
        assumptions = shapes.symbol_assumptions(symbol)
        if not (SYMBOL_NAME.fullmatch(symbol.name) and assumptions.keys() <= ASSUMPTIONS):
            raise UnsupportedValueError(
                f"the symbol {symbol.name!r} has an unusual name or assumptions", remedy="Rename it."
            )
        name, names = symbol.name, self._table.names
        if self.env is not None:
            # All symbols load into one ShapeEnv, so those of two must differ in name.
            name = shapes.free_name(name, names) if name in names else name
            names.add(name)
            self.names[symbol] = name
            self._table.undescribed.append((self, symbol))
        return "symbol", name, tuple(sorted(assumptions.items()))

    def new_relations(self) -> list[shapes.Fact]:
        """Those not yet written that concern a symbol met so far, or a symbol that a relation ties to one."""
        written: set[int] = set()
        waiting = [symbol for symbol in self._mentioning if symbol in self.names]
        while waiting:
            for position in self._mentioning.pop(waiting.pop(), ()):
                if position not in written:
                    written.add(position)
                    waiting += _symbols_in(self._relations[position])
        return [self._relations[position] for position in sorted(written)]


def _symbols_in(fact: shapes.Fact) -> set[sympy.Symbol]:
    return set().union(*(part.free_symbols for part in fact[2:]))


def read_expressions(tables: Tables, env: Any, own: dict[str, sympy.Symbol]) -> list[Any]:
    """The expressions, in `env`. `own` are the symbols that it has already; the others are added under free names."""
    in_use = shapes.names_in_use(env)
    taken = in_use | {entry[1] for entry in tables.expressions if entry[0] == "symbol"}
    built: list[Any] = []
    added: list[sympy.Symbol] = []
    for entry in tables.expressions:
        if entry[0] != "symbol":
            built.append(_build(entry, built))
        elif entry[1] in own:
            built.append(own[entry[1]])
        else:
            name = shapes.free_name(entry[1], taken) if entry[1] in in_use else entry[1]
            taken.add(name)
            added.append(_build(("symbol", name, entry[2]), built))
            built.append(added[-1])
    facts = [(*fact[:2], *map(built.__getitem__, fact[2:])) for fact in tables.facts]
    if known := set(own.values()):  # the ShapeEnv knows as much of its own symbols, and may have learned more since
        facts = [fact for fact in facts if not fact[2].free_symbols <= known]
    if added or facts:
        shapes.add_facts(env, added, facts)
    return built


def matching_symbols(tables: Tables, env: Any) -> dict[str, sympy.Symbol]:
    """By name: the symbols of `env` that have the name, the sources and the hint of one in the payload."""
    sources: dict[int, set[str]] = collections.defaultdict(set)
    hints: dict[int, sympy.Basic] = {}
    for kind, note, subject, *rest in tables.facts:
        if kind == "source":
            sources[subject].add(note)
        elif kind == "hint" and tables.expressions[rest[0]][0] in ("integer", "rational", "float"):
            hints[subject] = _build(tables.expressions[rest[0]], [])
    matches = {}
    for index, (tag, *fields) in enumerate(tables.expressions):
        if tag == "symbol":
            symbol = shapes.symbol_like(env, fields[0], sources[index] - {fields[0]}, hints.get(index))
            if symbol is not None:
                matches[fields[0]] = symbol
    return matches


def _build(entry: Row, built: list[Any]) -> Any:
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
        raise MissingNameError(
            f"this torch lacks the symbolic function {tag}", remedy="Load with the torch that saved it."
        )
    operands = [built[field] for field in fields]
    if tag in _ARITHMETIC and not all(isinstance(operand, sympy.Expr) for operand in operands):
        raise InvalidPayloadError(f"a symbolic expression is malformed (an operand of {tag} is no number)")
    with refusal_of("a symbolic expression", *_SYMPY_REFUSALS):
        return _FUNCTIONS[tag](*operands) if tag in _EVALUATED else _FUNCTIONS[tag](*operands, evaluate=False)
