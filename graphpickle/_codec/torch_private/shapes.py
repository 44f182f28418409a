"""What a ShapeEnv knows, as a list of facts. Importing this module imports sympy."""

import copy
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch._guards import GuardSource, ShapeGuard, SLoc, Source
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import RuntimeAssert, ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.singleton_int import SingletonInt
from torch.utils._sympy.value_ranges import ValueRanges
from torch.utils._traceback import CapturedTraceback

from graphpickle._codec.decoder import refusal_of

Fact = tuple[Any, ...]
"""(kind, note, *sympy expressions)"""

INT_INFINITY = int_oo
_WHERE = SLoc("a graph loaded by graphpickle", None)
_NUMBER_TYPES: dict[str, tuple[type, type]] = {
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
    "bool": (bool, torch.SymBool),
}
_COUNTERS = {"u": "unbacked_symint_counter", "zuf": "unbacked_symfloat_counter"}
_ragged_ids = itertools.count(1 << 40)  # far above those that torch gives to the jagged tensors of a process
_NUMBERED = re.compile(r"(\D+)(\d+)")


def torch_function(name: str) -> Any | None:
    return getattr(functions, name, None)


def value_range(lower: sympy.Basic, upper: sympy.Basic) -> Any:
    with refusal_of("a range", TypeError, AssertionError, RuntimeError):
        return ValueRanges(lower, upper)


def make_number(env: ShapeEnv, kind: str, expression: sympy.Basic, hint: Any) -> Any:
    python_type, symbolic_type = _NUMBER_TYPES[kind]
    node = SymNode(expression, env, python_type, python_type())  # given no hint, it would slowly search for one
    node._hint = _ragged_hint(env, expression) if hint is None and kind == "int" else hint
    return symbolic_type(node)


def _ragged_hint(env: Any, expression: sympy.Basic) -> torch.SymInt | None:
    factor, symbol = expression.as_coeff_Mul() if expression.is_Mul else (1, expression)
    ragged = env.backed_var_to_val.get(symbol)
    if not isinstance(ragged, SingletonInt):
        return None
    from torch.nested._internal.nested_int import NestedIntNode

    return torch.SymInt(NestedIntNode(ragged._val, int(factor) * ragged._coeff))


def symbol_assumptions(symbol: sympy.Symbol) -> dict[str, bool]:
    return {key: value for key, value in symbol._assumptions_orig.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class SavedSource(Source):
    """Where a symbol came from. torch.export needs the text to turn guards into checks of the inputs."""

    text: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.text

    @property
    def _name_template(self) -> str:
        return self.text.replace("{", "{{").replace("}", "}}")

    @property
    def guard_source(self) -> GuardSource:  # type: ignore[override]
        return GuardSource.LOCAL


def symbol_like(env: Any, name: str, sources: set[str], hint: sympy.Basic | None) -> sympy.Symbol | None:
    """The ShapeEnv's symbol of that name, if it has the same sources and hint."""
    symbol = next((symbol for symbol in (*env.var_to_range, *env.backed_var_to_val) if symbol.name == name), None)
    own_hint = env.backed_var_to_val.get(symbol)
    own_sources = {source.name for source in env.var_to_sources.get(symbol, ())} - {name}
    if not (own_sources & sources or own_sources == sources):
        return None
    return symbol if isinstance(own_hint, SingletonInt) or own_hint == hint else None


def symbol_facts(env: Any, symbol: sympy.Symbol) -> Iterator[Fact]:
    if symbol in env.var_to_range:
        yield "range", None, symbol, env.var_to_range[symbol].lower, env.var_to_range[symbol].upper
    hint = env.backed_var_to_val.get(symbol)
    if isinstance(hint, SingletonInt):  # the ragged size of a jagged tensor, which has no value
        yield "ragged", int(hint._coeff), symbol
    elif hint is not None:
        yield "hint", None, symbol, hint
    if symbol in env.var_to_hint_override:
        yield "hint_override", int(env.var_to_hint_override[symbol]), symbol
    if symbol in getattr(env, "size_like", ()):
        yield "size_like", None, symbol
    if symbol in env.unbacked_inputs:
        yield "unbacked_input", None, symbol
    for source in env.var_to_sources.get(symbol, ()):
        yield "source", source.name, symbol


def relations(env: Any) -> Iterator[Fact]:
    """Every fact that can tie one symbol to another, in an order that does not depend on the process."""
    for symbol, replacement in list(env.replacements.items()):
        yield "replacement", None, symbol, env.replace(replacement)
    for old, new in env.unbacked_renamings.items():
        yield "renaming", None, old, new
    for expression in sorted(env.divisible, key=sympy.default_sort_key):
        yield "divisible", None, expression
    for guard in env.guards:
        yield "guard", bool(getattr(guard, "size_oblivious", False)), guard.expr
    for symbol, assertions in env.deferred_runtime_asserts.items():
        for assertion in assertions:
            yield "assertion", str(assertion.msg), assertion.expr, sympy.true if symbol is None else symbol
    for expression, truth in env.axioms.items():
        yield "axiom", bool(truth), expression


def add_facts(env: Any, symbols: list[sympy.Symbol], facts: Iterable[Fact]) -> None:
    """Teach the ShapeEnv new symbols and what is known of them."""
    for symbol in symbols:
        _reserve(env, symbol)
    stack = CapturedTraceback.extract()
    for kind, note, subject, *rest in facts:
        match kind:
            case "range":
                env.var_to_range[subject] = value_range(*rest)
                env.var_to_range_sloc[subject] = symbolic_shapes.ValueRangesSLoc(_WHERE, _WHERE)
                env.var_to_stack[subject] = stack
                if subject.name.startswith("s"):
                    env.var_to_sources.setdefault(subject, [])
            case "hint":
                env.backed_var_to_val[subject] = rest[0]
            case "ragged":
                env.backed_var_to_val[subject] = SingletonInt(next(_ragged_ids), coeff=note)
            case "hint_override":
                env.var_to_hint_override[subject] = note
            case "size_like" | "unbacked_input":
                getattr(env, "size_like" if kind == "size_like" else "unbacked_inputs", set()).add(subject)
            case "source":
                env.var_to_sources.setdefault(subject, []).append(SavedSource(note))
            case "replacement":
                env.replacements[subject], env.replacements_slocs[subject] = rest[0], _WHERE
            case "renaming":
                env.unbacked_renamings[subject] = rest[0]
            case "divisible":
                env.divisible.add(subject)
            case "guard":
                fields: Any = (subject, _WHERE, note)  # newer versions have dropped the last
                env.guards.append(ShapeGuard(*fields[: len(ShapeGuard._fields)]))
            case "axiom":
                env.axioms[subject] = sympy.true if note else sympy.false
            case "assertion":
                owner = None if rest[0] is sympy.true else rest[0]
                env.deferred_runtime_asserts.setdefault(owner, []).append(RuntimeAssert(subject, note, stack))
                env.num_deferred_runtime_asserts += 1
    _mark_unknown_sources(env, symbols)
    _forget_cached_answers(env)


def names_in_use(env: Any) -> set[str]:
    return {symbol.name for symbol in (*env.var_to_range, *env.backed_var_to_val, *env.replacements)}


def free_name(name: str, taken: set[str]) -> str:
    """A name with the same prefix, since the prefix tells torch whether a symbol is backed."""
    prefix = name.rstrip("0123456789")
    number = len(taken)
    while f"{prefix}{number}" in taken:
        number += 1
    return f"{prefix}{number}"


def snapshot(env: Any) -> Callable[[], None]:
    """Returns a function that puts the ShapeEnv back as it is now."""
    saved = {name: copy.copy(value) for name, value in vars(env).items() if _is_table(value)}
    saved["deferred_runtime_asserts"] = {key: list(rest) for key, rest in env.deferred_runtime_asserts.items()}
    saved.update({name: getattr(env, name) for name in (*_COUNTERS.values(), "num_deferred_runtime_asserts")})

    def restore() -> None:
        vars(env).update(saved)
        _forget_cached_answers(env)

    return restore


def _is_table(value: object) -> bool:
    return isinstance(value, dict | list | set) or type(value).__name__ == "OrderedSet"


def _reserve(env: Any, symbol: sympy.Symbol) -> None:
    """Keep the ShapeEnv from ever making another symbol of this name."""
    getattr(env, "name_to_symbol", {})[symbol.name] = symbol
    if numbered := _NUMBERED.fullmatch(symbol.name):
        prefix, number = numbered[1], int(numbered[2])
        if prefix in _COUNTERS:
            setattr(env, _COUNTERS[prefix], max(getattr(env, _COUNTERS[prefix]), number + 1))
        else:
            env.unique_ids.add(number)


def _mark_unknown_sources(env: Any, symbols: list[sympy.Symbol]) -> None:
    """torch prints guards through sources, and leaves out those of a symbol whose source is a constant."""
    for symbol in symbols:
        if env.var_to_sources.get(symbol) == []:
            from torch._dynamo.source import ConstantSource

            env.var_to_sources[symbol].append(ConstantSource(symbol.name))


def _forget_cached_answers(env: Any) -> None:
    for counter in ("_version_counter", "_replacements_version_counter", "_var_to_range_version_counter"):
        if hasattr(env, counter) and (
            counter != "_replacements_version_counter" or env.replacements or getattr(env, counter)
        ):
            setattr(env, counter, getattr(env, counter) + 1)
    env._prev_cache_key = env._get_key()
