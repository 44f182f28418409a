"""The state of one load, and the dispatch from an entry's tag to the function that decodes it.

A decoder gets values from a stranger, and checks whatever the schema cannot. No handler turns an unforeseen error
into InvalidPayloadError: it may be the machine's, the user's or our own fault, and the mutation test fails on it.
"""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from graphpickle._codec.registry import Codecs
from graphpickle._format.payload import Payload
from graphpickle._format.schema import LITERAL_TAGS, Operand
from graphpickle._targets.trust import Trust
from graphpickle._torch.fakes import FakeTensorMode
from graphpickle.errors import GraphPickleError, InvalidPayloadError
from graphpickle.options import Limits, Progress

T = TypeVar("T")

TORCH_REFUSALS = (RuntimeError, ValueError, IndexError, OverflowError)
"""How torch's operators refuse a value. An API that has moved raises AttributeError, ImportError or TypeError."""

_OUT_OF_MEMORY = ("can't allocate memory", "bad_alloc", "out of memory")


def expect(value: object, kind: Any, what: str) -> Any:
    if not isinstance(value, kind):
        raise InvalidPayloadError(f"{what} is of type {type(value).__name__}")
    return value


@contextlib.contextmanager
def refusal_of(what: str, *refusals: type[Exception]) -> Iterator[None]:
    """Around a call that checks the payload's values itself, and refuses them with one of these errors."""
    try:
        yield
    except refusals as error:
        if isinstance(error, GraphPickleError) or any(sign in str(error) for sign in _OUT_OF_MEMORY):
            raise
        raise InvalidPayloadError(f"{what} is malformed ({str(error)[:200]!r})") from None


class Request(NamedTuple):
    """What the caller asked of a load."""

    trust: Trust
    limits: Limits
    fake_mode: FakeTensorMode | None
    fake: bool  # every tensor is to be fake
    meta: bool
    state_dict: Mapping[str, object] | None
    mmap: bool
    native: bool
    match_symbols: bool
    progress: Progress | None
    any_rank: bool = False
    real_constants: bool = False  # external weights that are not supplied are then fake
    plain_containers: bool = False
    ignore_keys: tuple[str, ...] = ()
    duplicates: Mapping[str, tuple[int, object]] = types.MappingProxyType({})  # see tensors/unused_keys.py


class Decoder:
    def __init__(self, payload: Payload, codecs: Codecs, request: Request) -> None:
        self._decoders = codecs.decoders
        self.tables, self.container, self.request = payload.tables, payload.container, request
        self.trust, self.given_fake_mode, self.fake = request.trust, request.fake_mode, request.fake
        self.in_metadata = False
        self.position = 0  # of the entry that is being decoded
        # The values, then the tensors backwards, so that an operand of either kind is an index.
        self.objects: list[Any] = [None] * len(self.tables.values)
        self.final_checks: list[Callable[[], None]] = []
        self._parts: dict[Any, Any] = {}

    def part(self, kind: Callable[["Decoder"], T]) -> T:
        """The state that one kind of value keeps for this load."""
        try:
            return self._parts[kind]
        except KeyError:
            pass
        return self._parts.setdefault(kind, kind(self))

    def release(self) -> None:
        """Break the cycles with the parts, so that the tables are freed at once."""
        self._parts.clear()
        self.final_checks.clear()

    def value(self, operand: Operand) -> Any:
        return self.objects[operand] if type(operand) is int else operand

    def decode(self, start: int, end: int) -> None:
        """Decode these entries, whose operands are all decoded by now."""
        objects, decoders = self.objects, self._decoders
        for position, entry in enumerate(self.tables.values[start:end], start):
            self.position = position
            if entry[0] in LITERAL_TAGS:
                arguments = list(entry)
            else:
                arguments = []
                for operand in entry:  # a comprehension would cost a call for each entry
                    arguments.append(objects[operand] if type(operand) is int else operand)
            arguments[0] = self  # in place of the tag
            objects[position] = decoders[entry[0]](*arguments)
