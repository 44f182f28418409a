"""The state of one save, and the dispatch from a value's type to the function that encodes it."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from graphpickle._format.grammar import TYPED_TAGS
from graphpickle._format.tables import Entry, Operand, Tables
from graphpickle._format.validate.values import entry_kind, validate_operands
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError
from graphpickle.options import Limits, Options

Encode = Callable[["Encoder", Any], Operand]
F = TypeVar("F", bound=Encode)
T = TypeVar("T")

_EXACT: dict[type, Encode] = {}
_INHERITED: dict[type | str, Encode] = {}
_BY_TEST: list[tuple[Callable[[type], bool], Encode]] = []
_CHECKED_TAGS = TYPED_TAGS - {"module", "module_state"}  # these hold only what their encoder has made
_IN_PROGRESS = object()
_MAX_DEPTH = Limits().max_depth - 10  # leaves room for the entries that wrap a container


def encodes(*types: type) -> Callable[[F], F]:
    """For these exact types. A subclass may behave otherwise, so it is never saved as its base."""
    return lambda encode: _register(_EXACT, types, encode)


def encodes_instances(*bases: type | str) -> Callable[[F], F]:
    """For these classes and their subclasses. A dotted name spares the import of the class."""
    return lambda encode: _register(_INHERITED, bases, encode)


def encodes_when(test: Callable[[type], bool]) -> Callable[[F], F]:
    """For the remaining classes that pass the test. Tests are tried in the order of their definition."""

    def register(encode: F) -> F:
        _BY_TEST.append((test, encode))
        return encode

    return register


def _register(table: dict[Any, Encode], keys: Iterable[Any], encode: F) -> F:
    table.update(dict.fromkeys(keys, encode))
    return encode


class Encoder:
    def __init__(self, options: Options, *, canonical: bool = False) -> None:
        self.options = options
        self.canonical = canonical  # for fingerprints: members are sorted by name
        self.tables = Tables()
        self.in_metadata = False
        self.in_provenance = False  # a function or class with no importable name may be described instead
        self.operands: dict[int, Any] = {}  # by id(): the objects that are shared by identity
        self.keep_alive: list[Any] = []  # so that no id() is reused during the save
        self._interned: dict[Any, int] = {}
        self._encoders = dict(_EXACT)
        self._parts: dict[Any, Any] = {}
        self._depth = 0

    def part(self, kind: Callable[["Encoder"], T]) -> T:
        """The state that one kind of value keeps for this save."""
        if kind not in self._parts:
            self._parts[kind] = kind(self)
        return self._parts[kind]

    def release(self) -> None:
        """Break the cycles with the parts, so that what the save held on to is freed at once."""
        self._parts.clear()

    def value(self, value: Any) -> Operand:
        kind = type(value)
        if kind is str or value is None:
            return value
        encode = self._encoders.get(kind)
        if encode is None:
            encode = self._encoders[kind] = _find_encoder(kind)
        return encode(self, value)

    def reference(self, value: Any) -> int:
        """Like value(), for a column, which holds numbers alone."""
        if type(value) is str:
            return self.intern(("const", value))
        encode = self._encoders.get(type(value))
        operand = self.value(value) if encode is None else encode(self, value)
        return operand if type(operand) is int else self.intern(("const", operand))

    def at(self, step: str, value: Any) -> Operand:
        try:
            return self.value(value)
        except UnsupportedValueError as error:
            raise error.inside(step) from error.__cause__

    def items(self, values: Iterable[Any], step: Callable[[int], str] = "[{}]".format) -> list[Operand]:
        operands: list[Operand] = []
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH:
                raise UnsupportedValueError(f"it is nested over {_MAX_DEPTH} deep. Flatten it.")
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

    def add(self, entry: Entry) -> int:
        values = self.tables.values
        if entry[0] in _CHECKED_TAGS and not self.canonical:
            try:
                validate_operands(entry, lambda index: entry_kind(values[index]))
            except InvalidPayloadError as error:
                raise UnsupportedValueError(f"{error.problem}. Use the usual types in it.") from None
        values.append(entry)
        return len(values) - 1

    def intern(self, entry: Entry, key: Any = None) -> int:
        """One entry for all equal ones. Operands are strings, integers and None, whose equality is exact."""
        key = entry if key is None else key
        index = self._interned.get(key)
        if index is None:
            index = self._interned[key] = self.add(entry)
        return index

    def remember(self, value: object, operand: T) -> T:
        self.operands[id(value)] = operand
        self.keep_alive.append(value)
        return operand

    def shared(self, value: Any, describe: Callable[[], Entry]) -> int:
        """One entry for each object, so that what was shared stays shared."""
        operand = self.operands.get(id(value))
        if operand is _IN_PROGRESS:
            raise UnsupportedValueError(f"this {type(value).__name__} contains itself. Break the cycle.")
        if operand is None:
            self.remember(value, _IN_PROGRESS)
            try:
                entry = describe()
            finally:
                del self.operands[id(value)]
            operand = self.operands[id(value)] = self.add(entry)
        return operand


def _find_encoder(kind: type) -> Encode:
    for base in kind.__mro__:
        encode = _INHERITED.get(base) or _INHERITED.get(f"{base.__module__}.{base.__qualname__}")
        if encode is not None:
            return encode
    return next(encode for test, encode in _BY_TEST if test(kind))
