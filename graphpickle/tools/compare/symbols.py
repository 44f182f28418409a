"""Comparing symbolic numbers. Symbols may be renamed throughout, as loading into a ShapeEnv in use does."""

import string
from typing import TYPE_CHECKING

from graphpickle.tools.compare.torch_private.tensor_parts import symbol_parts, symbolic_parts
from graphpickle.tools.compare.walk import Finding, Pair, Place, Steps, Walk, by_key, unequal

if TYPE_CHECKING:
    from sympy import Basic, Symbol
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    Located = tuple[ShapeEnv | None, Basic]


def compare_symbolic_numbers(walk: Walk, pair: Pair) -> Steps:
    place, a, b = pair
    (env_a, expression_a, hint_a), (env_b, expression_b, hint_b) = symbolic_parts(a), symbolic_parts(b)
    if expression_a is not None and expression_b is not None:
        walk.latest_symbols = walk.symbol_partners.setdefault((id(env_a), id(env_b)), {})
        yield from _compare(walk.latest_symbols, place, (env_a, expression_a), (env_b, expression_b))
        if expression_a.is_Symbol:
            return  # Its hint has been compared once for all its uses.
    elif expression_a is not expression_b:
        yield unequal(place, a, b)
    yield Pair(place.at(".hint"), hint_a, hint_b)


def compare_expressions(walk: Walk, pair: Pair) -> Steps:
    return _compare(walk.latest_symbols, pair.place, (None, pair.a), (None, pair.b))


def _compare(partners: "dict[Symbol, Symbol]", place: Place, first: "Located", second: "Located") -> Steps:
    (env_a, a), (env_b, b) = first, second
    new_in_a = sorted((symbol for symbol in a.free_symbols if symbol not in partners), key=_age)
    if new_in_a:
        new_in_b = sorted(b.free_symbols.difference(partners.values()), key=_age)
        for symbol, partner in zip(new_in_a, new_in_b, strict=False):
            partners[symbol] = partner
            yield from by_key(place.value_at(f".{symbol}"), symbol_parts(env_a, symbol), symbol_parts(env_b, partner))
    renamed = {symbol: partners[symbol] for symbol in a.free_symbols if partners.get(symbol, symbol) != symbol}
    if any(symbol not in partners for symbol in a.free_symbols):
        yield Finding(place, f"{a} != {b}, where the first has a symbol that the second lacks")
    elif a.xreplace(renamed) != b or type(a) is not type(b):
        names = ", ".join(sorted(f"{symbol} is the second's {partner}" for symbol, partner in renamed.items()))
        yield Finding(place, f"{a} != {b}" + (f", where {names}" if names else ""))


def _age(symbol: "Symbol") -> tuple[str, int, str]:
    return symbol.name.rstrip(string.digits), len(symbol.name), symbol.name
