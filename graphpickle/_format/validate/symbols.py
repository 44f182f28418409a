"""Checks of the symbolic tables: known functions, and expressions that sympy can handle in bounded time."""

import math
import re
from typing import NamedTuple

from graphpickle._format.guards import is_guard
from graphpickle._format.schema import Row
from graphpickle._format.tables import Tables
from graphpickle._format.validate.values import require_indices
from graphpickle.errors import InvalidPayloadError
from graphpickle.options import Limits

ATOMS = ("true", "false", "oo", "-oo", "int_oo", "-int_oo", "nan")
SYMPY_FUNCTIONS = frozenset(
    """Add Mul Pow Equality Unequality LessThan StrictLessThan GreaterThan StrictGreaterThan And Or Not Xor ITE
    Piecewise ExprCondPair Abs floor ceiling sympy.Max sympy.Min sympy.Mod""".split()
)
TORCH_FUNCTIONS = frozenset(
    """FloorDiv CleanDiv ModularIndexing Where PythonMod Mod CeilToInt FloorToInt LShift RShift Max Min PowByNatural
    FloatPow FloatTrueDiv IntTrueDiv IsNonOverlappingAndDenseIndicator TruncToFloat TruncToInt RoundToInt
    RoundDecimal ToFloat Identity""".split()
    + [f"OpaqueUnaryFn_{name}" for name in "sqrt cos cosh sin sinh tan tanh asin acos atan exp log asinh log2".split()]
    + [f"BitwiseFn_bitwise_{name}" for name in ("and", "or", "xor")]
)
ASSUMPTIONS = frozenset("integer real positive nonnegative negative nonpositive finite nonzero commutative".split())
_ASSUMPTION_ROWS = [(name, truth) for name in sorted(ASSUMPTIONS) for truth in (True, False)]

# A fact is (kind, note, *expressions). By kind: the type of the note, and how many expressions follow.
FACTS: dict[str, tuple[type, int]] = {
    "range": (type(None), 3),
    "hint": (type(None), 2),
    "hint_override": (int, 1),
    "ragged": (int, 1),
    "size_like": (type(None), 1),
    "unbacked_input": (type(None), 1),
    "source": (str, 1),
    "replacement": (type(None), 2),
    "renaming": (type(None), 2),
    "divisible": (type(None), 1),
    "guard": (bool, 1),
    "axiom": (bool, 1),
    "assertion": (str, 2),
}
_ABOUT_AN_EXPRESSION = ("divisible", "guard", "axiom", "assertion")  # the others are about a symbol
SYMBOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,62}[0-9]")  # FX prints it; no builtin ends in a digit
_HINT_TYPES = {"int": int, "float": float, "bool": bool}
_POWERS = ("Pow", "PowByNatural", "FloatPow", "LShift", "RShift", "RoundDecimal")
_MAX_NUMBER = 1 << 64


class ExpressionSize(NamedTuple):
    size: int  # nodes of the tree, with shared parts counted each time
    terms: int  # after multiplying out, which ShapeEnv does
    degree: int
    depth: int
    symbolic: bool


def validate_symbols(tables: Tables, limits: Limits) -> list[ExpressionSize]:
    costs: list[ExpressionSize] = []
    for entry in tables.expressions:
        costs.append(_cost(entry, costs, tables, limits))
    names = [entry[1] for entry in tables.expressions if entry[0] == "symbol"]
    if len(set(names)) != len(names):
        raise InvalidPayloadError("two symbols have one name")
    for number in tables.symbolic_numbers:
        _require_expressions((number.expression,), len(costs))
        if number.kind not in _HINT_TYPES or type(number.hint) not in (_HINT_TYPES[number.kind], type(None)):
            raise InvalidPayloadError("a symbolic number's hint is of another type")
    if any(len(fact) < 3 for fact in tables.facts) or any(len(setting) != 2 for setting in tables.settings):
        raise InvalidPayloadError("a fact or a setting is malformed")
    for kind, note, *expressions in tables.facts:
        _require_expressions(tuple(expressions), len(costs))
        if FACTS.get(kind) != (type(note), len(expressions)) or (kind == "source" and not is_guard(note)):
            raise InvalidPayloadError(f"a fact of kind {kind!r} is malformed")
        if kind not in _ABOUT_AN_EXPRESSION and tables.expressions[expressions[0]][0] != "symbol":
            raise InvalidPayloadError(f"a fact of kind {kind!r} is not about a symbol")
    used = [*(number.expression for number in tables.symbolic_numbers), *(i for fact in tables.facts for i in fact[2:])]
    limits.enforce("max_values", 10 * sum(costs[index].size for index in used))
    _validate_replacements(tables)
    if not all(type(name) is str and type(value) is bool for name, value in tables.settings):
        raise InvalidPayloadError("a setting of the fake mode is malformed")
    return costs


def _require_expressions(indices: tuple[int, ...], end: int) -> None:
    if not all(type(index) is int for index in indices):
        raise InvalidPayloadError("a reference to an expression is malformed")
    require_indices(indices, end, "an expression")


def _cost(entry: Row, costs: list[ExpressionSize], tables: Tables, limits: Limits) -> ExpressionSize:
    tag, *fields = entry
    if tag not in SYMPY_FUNCTIONS and tag not in TORCH_FUNCTIONS:
        if not _is_leaf(entry):
            raise InvalidPayloadError(f"{tag!r} is no kind of symbolic expression, or is malformed")
        return ExpressionSize(1, 1, 1, 1, tag == "symbol")
    if not fields:
        raise InvalidPayloadError(f"the symbolic function {tag} has no operands")
    _require_expressions(tuple(fields), len(costs))
    parts = [costs[field] for field in fields]
    terms, degree = 1, max(part.degree for part in parts)
    if tag == "Add":
        terms = sum(part.terms for part in parts)
    elif tag == "Mul":
        terms = math.prod(part.terms for part in parts[:64]) * max((part.terms for part in parts[64:]), default=1)
        degree = sum(part.degree for part in parts)
    elif tag in _POWERS:
        if len(parts) != 2:
            raise InvalidPayloadError("a power has not two operands")
        exponent = _exponent(tables.expressions[fields[1]], parts[1])
        limits.enforce("max_exponent", exponent)
        if tag == "Pow" and tables.expressions[fields[1]][0] not in ("integer", "symbol"):
            raise InvalidPayloadError("a power has an exponent that sympy would take roots for")
        degree *= max(exponent, 1)
        terms = math.comb(parts[0].terms + exponent - 1, exponent) if tag == "Pow" else 1
    size = 1 + sum(part.size for part in parts)
    depth = 1 + max(part.depth for part in parts)
    limits.enforce("max_exponent", degree)
    limits.enforce("max_expression_size", max(size, min(terms, _MAX_NUMBER)))
    limits.enforce("max_depth", depth)
    return ExpressionSize(size, terms, degree, depth, any(part.symbolic for part in parts))


def _exponent(entry: Row, cost: ExpressionSize) -> int:
    if entry[0] in ("integer", "rational"):
        return abs(int(entry[1], 16))
    if entry[0] == "float":
        return math.ceil(min(_MAX_NUMBER, abs(entry[1])))  # in this order, nan counts as the greatest
    return 1 if cost.symbolic else _MAX_NUMBER  # sympy would work out a constant one, however large


def _is_leaf(entry: Row) -> bool:
    match entry:
        case ("symbol", str(name), tuple(assumptions)):
            return bool(SYMBOL_NAME.fullmatch(name)) and all(
                assumption in _ASSUMPTION_ROWS and type(assumption[1]) is bool for assumption in assumptions
            )
        case ("integer", str()) | ("rational", str(), str()):
            return all(re.fullmatch(r"-?[0-9a-f]{1,256}", digits) for digits in entry[1:])
        case ("float", float()):
            return True
        case ("atom", name):
            return name in ATOMS
    return False


def _validate_replacements(tables: Tables) -> None:
    """Replacements are stored resolved, so that they can neither loop nor nest."""
    replaced = {fact[2] for fact in tables.facts if fact[0] == "replacement"}
    if not replaced:
        return
    mentions: list[bool] = []
    for index, (tag, *fields) in enumerate(tables.expressions):
        is_function = tag in SYMPY_FUNCTIONS or tag in TORCH_FUNCTIONS
        mentions.append(any(mentions[field] for field in fields) if is_function else index in replaced)
    if any(mentions[fact[3]] for fact in tables.facts if fact[0] == "replacement"):
        raise InvalidPayloadError("a symbol is replaced by an expression that is itself replaced")
