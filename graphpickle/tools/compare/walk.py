"""The pieces that every comparison is made of: places, pairs still to compare, findings and what has been met."""

import enum
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from graphpickle._targets.names import stable_name

if TYPE_CHECKING:
    from sympy import Symbol


class Place(NamedTuple):
    """A path, as a chain, so that a step costs the same at any depth. Its flags hold for everything below it."""

    parent: "Place | None"
    step: str
    in_metadata: bool = False
    by_value: bool = False  # Whether two references to one plain object count the same as two equal objects.
    in_examples: bool = False  # In a program's example inputs.

    def at(self, step: str) -> "Place":
        return Place(self, step, self.in_metadata, self.by_value, self.in_examples)

    def value_at(self, step: str) -> "Place":
        return Place(self, step, self.in_metadata, True, self.in_examples)

    def metadata_at(self, step: str) -> "Place":
        return Place(self, step, True, True)

    def examples_at(self, step: str) -> "Place":
        return Place(self, step, self.in_metadata, True, True)

    @property
    def is_trimmed(self) -> bool:
        """Whether a save keeps only the elements of a slice here, and not where they lay."""
        return self.in_metadata or self.in_examples

    def member(self, name: object) -> "Place":
        """An attribute, which in a module may have any name."""
        plain = isinstance(name, str) and name.isprintable() and " " not in name
        return self.at(f".{name}" if plain else f".{name!r}")

    def steps(self) -> list[str]:
        steps = []
        place: Place | None = self
        while place is not None:
            steps.append(place.step)
            place = place.parent
        return steps[::-1]

    def __str__(self) -> str:
        return "".join(self.steps())


class Pair(NamedTuple):
    place: Place
    a: Any
    b: Any


class Finding(NamedTuple):
    place: Place
    text: str


# A comparison yields the pairs inside its own instead of calling itself, so depth costs no stack.
Steps = Iterator[Pair | Finding]


@dataclass
class Walk:
    """What one comparison has met so far. It keeps those objects alive, so that their ids stay theirs."""

    meta: bool
    visited: dict[tuple[int, int], Pair] = field(default_factory=dict)
    first_in_a: dict[tuple[str, int], Pair] = field(default_factory=dict)
    first_in_b: dict[tuple[str, int], Pair] = field(default_factory=dict)
    # For each two graphs, the node of the second that stands for each node of the first.
    node_partners: dict[tuple[fx.Graph, fx.Graph], dict[fx.Node, fx.Node]] = field(default_factory=dict)
    # The same for the symbols of each two ShapeEnvs. A bare expression belongs to the two that were met last.
    symbol_partners: dict[tuple[int, int], "dict[Symbol, Symbol]"] = field(default_factory=dict)
    latest_symbols: "dict[Symbol, Symbol]" = field(default_factory=dict)
    # And for the ids by which meta["from_node"] names graphs.
    graph_id_partners: dict[int, int] = field(default_factory=dict)

    def is_new(self, pair: Pair) -> bool:
        return self.visited.setdefault((id(pair.a), id(pair.b)), pair) is pair

    def sharing(self, pair: Pair, relation: str = "is the same object as") -> Steps:
        """Report an object that is met again on one side only."""
        in_a = self.first_in_a.setdefault((relation, id(pair.a)), pair)
        in_b = self.first_in_b.setdefault((relation, id(pair.b)), pair)
        if in_a.b is not pair.b:
            yield Finding(pair.place, f"{relation} {in_a.place} only in the first")
        elif in_b.a is not pair.a:
            yield Finding(pair.place, f"{relation} {in_b.place} only in the second")


def unequal(place: Place, a: object, b: object) -> Finding:
    first, second = show(a), show(b)
    if first != second:
        return Finding(place, f"{first} != {second}")
    if type(a) is not type(b):
        return Finding(place, f"{first} is a {stable_name(type(a))} != a {stable_name(type(b))}")
    return Finding(place, f"two different values that both read {first}")


def only_in(side: str, place: Place, value: object) -> Finding:
    return Finding(place, f"only in the {side}: {show(value)}")


def by_key(
    place: Place, a: Mapping[str, object], b: Mapping[str, object], step: Callable[[Place, str], Place] = Place.at
) -> Steps:
    """Pair the entries of two mappings in any order. `step(place, key)` is where an entry lies."""
    for key, value in a.items():
        yield Pair(step(place, key), value, b[key]) if key in b else only_in("first", step(place, key), value)
    for key, value in b.items():
        if key not in a:
            yield only_in("second", step(place, key), value)


def item(place: Place, key: object) -> Place:
    return place.at(f"[{key!r}]")


def key_order(place: Place, what: str, a: Mapping[str, object], b: Mapping[str, object]) -> Steps:
    """Report the first of the keys that both have which is out of order."""
    for first, second in zip((key for key in a if key in b), (key for key in b if key in a), strict=True):
        if first != second:
            yield Finding(place, f"{what} are in another order: {first!r} comes where the second has {second!r}")
            return


class _Brief(reprlib.Repr):
    """One short line for any value. It reads no tensor data and runs no repr that could."""

    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 100
        self.maxlevel = 3

    def repr_instance(self, x: object, level: int) -> str:
        if isinstance(x, torch.Tensor):
            return f"a {type(x).__name__} of {x.dtype}"
        if isinstance(x, fx.Node):
            return f"node {x.name!r}"
        if isinstance(x, list):
            return self.repr1(list(x), level)
        if isinstance(x, dict):
            return self.repr1(dict(x), level)
        if isinstance(x, (torch.nn.Module, fx.Graph, torch.export.ExportedProgram)):
            name = _printable(type(x).__name__)
            return f"{'an' if name.startswith(tuple('AEIOU')) else 'a'} {name}"
        if callable(x) and not isinstance(x, enum.Enum) and hasattr(x, "__name__") and not hasattr(x, "__origin__"):
            return _printable(stable_name(x))
        if type(x).__repr__ is object.__repr__:
            return f"a {stable_name(type(x))}"
        return _printable(" ".join(super().repr_instance(x, level).split()))


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


show = _Brief().repr
