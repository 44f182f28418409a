"""Which function encodes each type, and which decodes each tag.

Each module of the codec fills a Codecs of its own, and builtin.py merges them. A type or a tag has one entry in all,
and an encoder is found through the class's bases, so the order of imports decides nothing.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from graphpickle._format.schema import Operand

if TYPE_CHECKING:
    from graphpickle._codec.encoder import Encoder

Encode = Callable[["Encoder", Any], Operand]
Decode = Callable[..., object]
E = TypeVar("E", bound=Encode)
D = TypeVar("D", bound=Decode)
K = TypeVar("K")
V = TypeVar("V")


class Codecs:
    def __init__(self, *merged: "Codecs") -> None:
        self.exact: dict[type, Encode] = {}
        self.inherited: dict[type | str, Encode] = {}
        self.decoders: dict[str, Decode] = {}
        for other in merged:
            _add(self.exact, other.exact.items())
            _add(self.inherited, other.inherited.items())
            _add(self.decoders, other.decoders.items())

    def encodes(self, *types: type) -> Callable[[E], E]:
        """For these exact types. A subclass may behave otherwise, so it is never saved as its base."""
        return _registrar(self.exact, types)

    def encodes_instances(self, *bases: type | str) -> Callable[[E], E]:
        """For these classes and their subclasses. A dotted name spares the import of the class."""
        return _registrar(self.inherited, bases)

    def decodes(self, tag: str) -> Callable[[D], D]:
        """The function gets the decoder, then the row's plain fields or its decoded operands."""
        return _registrar(self.decoders, [tag])

    def encoder_of(self, kind: type) -> Encode:
        """That of the nearest base which has one. The last base is `object`, which does."""
        keys = (key for base in kind.__mro__ for key in (base, f"{base.__module__}.{base.__qualname__}"))
        return next(self.inherited[key] for key in keys if key in self.inherited)


def _registrar(table: dict[K, Any], keys: Iterable[K]) -> Callable[[V], V]:
    def register(function: V) -> V:
        _add(table, dict.fromkeys(keys, function).items())
        return function

    return register


def _add(table: dict[K, V], items: Iterable[tuple[K, V]]) -> None:
    for key, function in items:
        if key in table:
            raise ValueError(f"{key!r} has two codecs")
        table[key] = function
