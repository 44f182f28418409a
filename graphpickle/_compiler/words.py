"""The names and strings that a trace had at hand.

A failed look-up, such as `hasattr(config, "scale")`, leaves no guard. But the name stood in the code or on Dynamo's
stack. So a manifest keeps these words, and a dependency reports which of them a namespace holds. They are kept as
hashes, since a string may be a password.
"""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable

_HASH_LENGTH = 10
_LONGEST_SPLIT = 200
# A dotted path or a format string may hold the name that is looked for. Other text is kept whole, because the hashes of
# short pieces would give a secret away.
_SOURCE_PIECE = re.compile(r"[^\W\d]\w*")
_COMPUTED_PIECE = re.compile(r"[^.,\s{}$]+")


@dataclasses.dataclass(frozen=True)
class Words:
    """Each field is a run of hashes."""

    names: str = ""
    """The names of globals, attributes and variables in the traced code."""
    constants: str = ""
    """Its string constants."""
    computed: str = ""
    """Strings from anywhere else, which must not be shown."""

    @classmethod
    def of(cls, names: Iterable[str], constants: Iterable[str], computed: Iterable[str]) -> "Words":
        return cls(
            _packed(names),
            _packed(_with_pieces(constants, _SOURCE_PIECE)),
            _packed(_with_pieces(computed, _COMPUTED_PIECE)),
        )

    def __or__(self, other: "Words") -> "Words":
        return Words(*("".join(sorted(ours | theirs)) for ours, theirs in zip(self._sets, other._sets, strict=True)))

    def __contains__(self, word: str) -> bool:
        hashed = _hashed(word)
        names, constants, computed = self._sets
        return hashed in names or hashed in constants or hashed in computed

    def has_string(self, word: str) -> bool:
        return any(_hashed(word) in hashes for hashes in self._sets[1:])

    def is_in_source(self, word: str) -> bool:
        return any(_hashed(word) in hashes for hashes in self._sets[:2])

    def among(self, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if name in self)

    def shown(self, word: str) -> str:
        """The word itself if the source spells it, and otherwise its hash."""
        return word if self.is_in_source(word) else f"#{_hashed(word)}"

    @functools.cached_property
    def _sets(self) -> tuple[set[str], ...]:
        return tuple(
            {hashes[start : start + _HASH_LENGTH] for start in range(0, len(hashes), _HASH_LENGTH)}
            for hashes in (self.names, self.constants, self.computed)
        )


def _with_pieces(strings: Iterable[str], piece: re.Pattern[str]) -> set[str]:
    found = set(strings)
    return found.union(*(piece.findall(string) for string in found if len(string) <= _LONGEST_SPLIT))


def _packed(words: Iterable[str]) -> str:
    return "".join(sorted(set(map(_hashed, words))))


@functools.lru_cache(maxsize=1 << 14)
def _hashed(word: str) -> str:
    return hashlib.blake2b(word.encode(errors="surrogatepass"), digest_size=_HASH_LENGTH // 2).hexdigest()
