"""The state of one load, and the dispatch from an entry's tag to the function that decodes it."""

from collections.abc import Callable
from typing import Any, TypeVar

from graphpickle._format.grammar import LITERAL_TAGS
from graphpickle._format.tables import Operand, Tables
from graphpickle._targets.trust import Trust
from graphpickle.errors import InvalidPayloadError

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_DECODERS: dict[str, Callable[..., Any]] = {}


def decodes(tag: str) -> Callable[[F], F]:
    """The function gets the decoder, then the entry's literal fields or its decoded operands."""

    def register(decode: F) -> F:
        _DECODERS[tag] = decode
        return decode

    return register


def expect(value: Any, kind: Any, what: str) -> Any:
    if not isinstance(value, kind):
        raise InvalidPayloadError(f"{what} is of type {type(value).__name__}")
    return value


class Decoder:
    def __init__(self, tables: Tables, trust: Trust, fake_mode: Any, fake: bool) -> None:
        self.tables = tables
        self.trust = trust
        self.given_fake_mode = fake_mode
        self.fake = fake  # every tensor is to be fake
        self.in_metadata = False
        self.position = 0  # of the entry that is being decoded
        # The values, then the tensors backwards, so that an operand of either kind is an index.
        self.objects: list[Any] = [None] * len(tables.values)
        self.final_checks: list[Callable[[], None]] = []
        self._parts: dict[Any, Any] = {}

    def part(self, kind: Callable[["Decoder"], T]) -> T:
        """The state that one kind of value keeps for this load."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        return self._parts[kind]

    def release(self) -> None:
        """Break the cycles with the parts, so that the tables are freed at once."""
        self._parts.clear()
        self.final_checks.clear()

    def value(self, operand: Operand) -> Any:
        return self.objects[operand] if type(operand) is int else operand

    def decode(self, start: int, end: int) -> None:
        """Decode these entries, whose operands are all decoded by now."""
        objects = self.objects
        for position, entry in enumerate(self.tables.values[start:end], start):
            self.position = position
            if entry[0] in LITERAL_TAGS:
                arguments = list(entry)
            else:
                arguments = []
                for operand in entry:  # a comprehension would cost a call for each entry
                    arguments.append(objects[operand] if type(operand) is int else operand)
            arguments[0] = self  # in place of the tag
            objects[position] = _DECODERS[entry[0]](*arguments)
