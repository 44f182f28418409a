"""Keying what a trace looked for and did not find.

A failed look-up leaves no mark, but the name that was looked for stood in the code or on the interpreter's stack. So a
recipe keeps every word that the trace had at hand, and a probe reports which of them a namespace holds. The words are
kept as hashes, since a string may be a password.
"""

import re
from collections.abc import Iterable

import xxhash

_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_HASH_LENGTH = 10
_LONGEST_SHOWN = 40
_LONGEST_SPLIT = 200


def packed(words: Iterable[str]) -> str:
    """A dotted path, a format string or a list may hold the name that is looked for, so their parts count too."""
    found = set(words)
    found.update(part for word in list(found) if len(word) <= _LONGEST_SPLIT for part in _IDENTIFIER.findall(word))
    return "".join(sorted(set(map(_hashed, found))))


class Words:
    def __init__(self, hashes: str) -> None:
        self._hashes = {hashes[start : start + _HASH_LENGTH] for start in range(0, len(hashes), _HASH_LENGTH)}
        self._known: dict[str, bool] = {}

    def __contains__(self, word: str) -> bool:
        if word not in self._known:
            self._known[word] = _hashed(word) in self._hashes
        return self._known[word]

    def among(self, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if name in self)


def shown(word: str) -> str:
    return word if word.isidentifier() and len(word) <= _LONGEST_SHOWN else f"#{_hashed(word)}"


def _hashed(word: str) -> str:
    return xxhash.xxh3_64_hexdigest(word.encode(errors="surrogatepass"))[:_HASH_LENGTH]
