"""The state of one save, and the dispatch from a value's type to the function that encodes it.

An encoder appends rows to the tables and returns an operand: by intern() for a value that is its content, and by
shared() for one that has an identity. What a kind of value must remember across a save lives in a part().
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from graphpickle._codec.registry import Codecs, Encode
from graphpickle._format.schema import TYPED_TAGS, Operand, Row
from graphpickle._format.tables import Tables
from graphpickle._format.validate.values import entry_kind, validate_operands
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError
from graphpickle.options import Limits, Options

T = TypeVar("T")

Reducer = Callable[[object], Any]
"""A pickler's reducer_override."""

_IN_PROGRESS = object()
_MAX_DEPTH = Limits().max_depth - 10  # leaves room for the entries that wrap a container


class Encoder:
    checked_tags = TYPED_TAGS - {"module", "module_state"}  # those two hold only what their encoder has made

    def __init__(self, options: Options, codecs: Codecs) -> None:
        self.options = options
        self.reducer: Reducer | None = None
        self.tables = Tables()
        self.features: set[str] = set()  # required ones, beyond those that follow from the tags
        self.in_metadata = False
        self.in_provenance = False  # a function or class with no importable name may be described instead
        self.operands: dict[int, Any] = {}  # by id(): the objects that are shared by identity
        self.keep_alive: list[object] = []  # so that no id() is reused during the save
        # What by_content() has met, by id(). Whoever changes how a value would be written starts a new one.
        self.recent: dict[int, tuple[int, object]] = {}
        self._interned: dict[object, int] = {}
        self._codecs = codecs
        self._encoders = dict(codecs.exact)
        self._parts: dict[object, Any] = {}
        self._depth = 0

    def part(self, kind: Callable[["Encoder"], T]) -> T:
        """The state that one kind of value keeps for this save."""
        try:
            return self._parts[kind]
        except KeyError:
            pass
        return self._parts.setdefault(kind, kind(self))

    def prefer(self, kind: type, encode: Encode) -> None:
        """Use this encoder for exactly this class, whatever its bases have."""
        self._encoders[kind] = encode

    def release(self) -> None:
        """Break the cycles with the parts, so that what the save held on to is freed at once."""
        self._parts.clear()

    def value(self, value: Any) -> Operand:
        kind = type(value)
        if kind is str or value is None:
            return value
        return (self._encoders.get(kind) or self._find_encoder(kind))(self, value)

    def _find_encoder(self, kind: type) -> Encode:
        encode = self._encoders[kind] = self._codecs.encoder_of(kind)
        return encode

    def as_reference(self, operand: Operand) -> int:
        """For a column, which holds numbers alone: a string or None gets a row."""
        return operand if type(operand) is int else self.intern(("const", operand))

    def values(self, values: Iterable[object]) -> Iterator[Operand]:
        """Like value() for each. A column is mostly of one type, so an encoder is looked up once for each run."""
        runs = itertools.groupby(values, type)
        return itertools.chain.from_iterable(itertools.starmap(self._run, runs))

    def _run(self, kind: type, run: Iterator[Any]) -> Iterator[Operand]:
        if kind is str or kind is type(None):
            return run
        return map(self._encoders.get(kind) or self._find_encoder(kind), itertools.repeat(self), run)

    def at(self, step: str, value: object) -> Operand:
        try:
            return self.value(value)
        except UnsupportedValueError as error:
            raise error.inside(step) from error.__cause__

    def items(self, values: Iterable[object], step: Callable[[int], str] = "[{}]".format) -> list[Operand]:
        operands: list[Operand] = []
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH:
                raise UnsupportedValueError(f"it is nested over {_MAX_DEPTH} deep", remedy="Flatten it.")
            for value in values:
                operands.append(value if type(value) is str else self.value(value))
        except UnsupportedValueError as error:
            raise error.inside(step(len(operands))) from error.__cause__
        finally:
            self._depth -= 1
        return operands

    def pairs(self, mapping: Mapping[Any, Any], step: str = "[{!r}]") -> list[Operand]:
        """Keys and values in turn."""
        flat = list(itertools.chain.from_iterable(mapping.items()))
        return self.items(flat, lambda index: step.format(flat[index & ~1]) if flat else "")

    def add(self, entry: Row) -> int:
        values = self.tables.values
        if entry[0] in self.checked_tags:
            self._check(entry)
        values.append(entry)
        return len(values) - 1

    def _check(self, entry: Row) -> None:
        try:
            validate_operands(entry, lambda index: entry_kind(self.tables.values[index]))
        except InvalidPayloadError as error:
            raise UnsupportedValueError(f"{error.problem}", remedy="Use the usual types in it.") from None

    def intern(self, entry: Row, key: object = None) -> int:
        """One entry for all equal ones. Operands are strings, integers and None, whose equality is exact."""
        values, key = self.tables.values, key or entry
        if entry[0] in self.checked_tags and key not in self._interned:
            self._check(entry)
        index = self._interned.setdefault(key, len(values))  # a tuple is hashed anew for each look-up
        if index == len(values):
            values.append(entry)
        return index

    def by_content(self, value: object, describe: Callable[[], Row]) -> int:
        """Like intern(), for a value that holds others. It is described once, or each level could double the work."""
        known = self.recent.get(id(value))
        if known is None:
            known = self.recent[id(value)] = self.intern(describe()), value
        return known[0]

    def remember(self, value: object, operand: T) -> T:
        self.operands[id(value)] = operand
        self.keep_alive.append(value)
        return operand

    def shared(self, value: object, describe: Callable[[], Row]) -> int:
        """One entry for each object, so that what was shared stays shared."""
        operand = self.operands.get(id(value))
        if operand is _IN_PROGRESS:
            raise UnsupportedValueError(f"this {type(value).__name__} contains itself", remedy="Break the cycle.")
        if operand is None:
            self.remember(value, _IN_PROGRESS)
            try:
                entry = describe()
            finally:
                del self.operands[id(value)]
            operand = self.operands[id(value)] = self.add(entry)
        return operand
