"""A manifest, as in ccache, lists the dependencies of a trace. What they observe gives the key of its entry.

Neither a manifest nor an entry may give away a secret that the trace read, such as a token in the environment:

- A manifest keeps only the start of each hash that it observed, which is enough to explain a miss.
- An entry is encrypted under its key. Only a process that observes the same values can read it.
- A dependency may itself hold a secret, as `L['headers'][token]` does. It goes into a later stage of the manifest,
  which is encrypted under the hash of all that the earlier stages observed. The secret came from one of those.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy

from graphpickle._compiler.dependency import KINDS, Dependency
from graphpickle._compiler.words import Words

Observations = dict[Dependency, str]

_LONG_HASH = re.compile(r"(?<=[0-9a-f]{8})[0-9a-f]{24,}")
_TAG_LENGTH = 16


class Key(bytes):
    """The hash of all that a look-up has observed so far."""

    def extended(self, *parts: object) -> "Key":
        return Key(hashlib.sha256(self + pack(parts)).digest())

    @property
    def name(self) -> str:
        """What the entry is stored under. The key cannot be worked out from it."""
        return self.extended("name").hex()

    def seal(self, plain: bytes) -> bytes:
        """Encrypt. Equal input gives equal output, so that two builders write the same manifest."""
        tag = hashlib.sha256(self + plain).digest()[:_TAG_LENGTH]
        return tag + self._masked(tag, plain)

    def unseal(self, sealed: bytes) -> bytes | None:
        """None if it was sealed under another key."""
        tag = sealed[:_TAG_LENGTH]
        plain = self._masked(tag, sealed[_TAG_LENGTH:])
        return plain if hashlib.sha256(self + plain).digest()[:_TAG_LENGTH] == tag else None

    def _masked(self, tag: bytes, data: bytes) -> bytes:
        stream = hashlib.shake_256(self + tag).digest(len(data))
        return (numpy.frombuffer(data, numpy.uint8) ^ numpy.frombuffer(stream, numpy.uint8)).tobytes()


class Stage(NamedTuple):
    packed: bytes
    """The dependencies, as they go into the key."""
    seen: tuple[str, ...]
    """What each observed when the manifest was written, with its hashes shortened."""

    def dependencies(self) -> tuple[Dependency, ...]:
        return _unpack_dependencies(self.packed)


@dataclasses.dataclass(frozen=True)
class Manifest:
    words: Words
    is_by_name: bool
    """Whether only those members of a class count that `words` name. That holds unless code really ran."""
    first: Stage
    sealed: tuple[bytes, ...]
    """The later stages."""
    settings: bytes
    """What was known before the trace, to explain a miss."""
    rank: int = 0
    """Of entries that fit, that of the highest rank is used: its kernels use the most of the processor."""
    varied: tuple[int, ...] = ()
    """The positions in the first stage at which this manifest's entries differ."""
    bypass: str = ""
    """Set in place of all else if the trace could not be stored, to say why."""

    @classmethod
    def of(
        cls, start: Key, stages: list[Observations], words: Words, is_by_name: bool, given: Mapping[str, str], rank: int
    ) -> tuple["Manifest", Key]:
        """Also the key of the entry."""
        key, first, sealed = key_for_words(start, words, is_by_name), None, []
        for observations in stages:
            stage = Stage(pack(tuple(observations)), tuple(map(shortened, observations.values())))
            if first is None:
                first = stage
            else:
                sealed.append(key.seal(pack(stage)))
            key = key.extended(stage.packed, list(observations.values()))
        settings = pack({name: shortened(text) for name, text in given.items()})
        return cls(words, is_by_name, first or Stage(pack(()), ()), tuple(sealed), settings, rank), key

    @classmethod
    def for_bypass(cls, reason: str) -> "Manifest":
        return cls(Words(), False, Stage(pack(()), ()), (), pack({}), bypass=reason)

    @classmethod
    def unpack(cls, packed: bytes) -> "Manifest":
        words, is_by_name, first, *others = unpack(packed)
        return cls(Words(*words), is_by_name, Stage(*first), *others)

    def pack(self) -> bytes:
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return pack([dataclasses.astuple(self.words), *fields[1:]])

    def identity(self) -> str:
        """Equal for manifests that lead to the same entries."""
        return (
            Key().extended(dataclasses.astuple(self.words), self.is_by_name, self.first.packed, self.sealed).hex()[:32]
        )

    def succeeding(self, older: "Manifest") -> "Manifest":
        """This manifest, as the replacement of one with the same identity."""
        pairs = enumerate(zip(self.first.seen, older.first.seen, strict=True))
        varied = {position for position, (ours, theirs) in pairs if ours != theirs}
        return dataclasses.replace(self, varied=tuple(sorted(varied.union(older.varied))))


def key_for_words(start: Key, words: Words, is_by_name: bool) -> Key:
    return start.extended(dataclasses.astuple(words), is_by_name)


def secrets_in(dependency: Dependency, words: Words) -> set[str]:
    """The text in a dependency that is no constant of the source code."""
    return {text for text in dependency.program_text() if text and not words.is_in_source(text)}


def in_stages(observations: Observations, words: Words) -> list[Observations]:
    """The first stage holds no secret. Each dependency comes after those that hold fewer."""
    stages: dict[int, Observations] = {0: {}}
    for dependency, text in observations.items():
        stages.setdefault(len(secrets_in(dependency, words)), {})[dependency] = text
    return [stages[count] for count in sorted(stages)]


def explain(dependency: Dependency, words: Words) -> str:
    return without(dependency.explain(), secrets_in(dependency, words))


def without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        for form in (repr(secret)[1:-1], repr(secret.encode(errors="surrogateescape"))[2:-1], secret):
            text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", "…", text)
    return text


def shortened(text: str) -> str:
    return _LONG_HASH.sub("", text) if len(text) >= 32 else text


def pack(value: object) -> bytes:
    return msgpack.packb(value, default=_fields_of, unicode_errors="surrogatepass")


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass")


@functools.lru_cache(maxsize=64)
def _unpack_dependencies(packed: bytes) -> tuple[Dependency, ...]:
    return msgpack.unpackb(packed, use_list=False, unicode_errors="surrogatepass", object_hook=_dependency_of)


def _fields_of(dependency: Dependency) -> dict[str, list[object]]:
    return {type(dependency).__name__: list(vars(dependency).values())}


def _dependency_of(row: dict[str, tuple[object, ...]]) -> Dependency:
    [(kind, fields)] = row.items()
    return KINDS[kind](*fields)
