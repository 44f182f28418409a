"""`state_dict=Renamed(...)`: giving a checkpoint's keys the names that the payload has for them."""

from collections.abc import Callable, Collection, Iterable

from graphpickle.errors import Argument, InPython, Phrase, StateDictError, UsageError


def renamer(rename: str | Callable[[str], str]) -> Callable[[str], str]:
    """A function for one checkpoint. It refuses to give two keys one name, of which a load would use either."""
    old_keys: dict[str, str] = {}

    def renamed(key: str) -> str:
        new = rename(key) if callable(rename) else f"{prefix}.{key}" if (prefix := rename.strip(" .")) else key
        if not isinstance(new, str):
            raise UsageError(f"rename turned the key {key!r} into {new!r:.100}", remedy="Return the payload's key.")
        if old_keys.setdefault(new, key) != key:
            raise StateDictError(f"rename turns both {old_keys[new]!r} and {key!r} into {new!r}", remedy="Keep one.")
        return new

    return renamed


def require_same_prefix(wanted: Collection[str], names: Iterable[object]) -> None:
    """Name the remedy where the payload's keys are the checkpoint's, behind the name of a wrapper."""
    given = set(names)
    for parts in (key.split(".") for key in wanted) if given.isdisjoint(wanted) else ():
        for depth in range(1, len(parts)):
            if ".".join(parts[depth:]) in given:
                prefix = "".join(f"{part}." for part in parts[:depth])
                in_python = InPython(f", or pass graphpickle.Renamed(weights, {prefix!r})")
                raise StateDictError(
                    Phrase("the keys of ", Argument("state_dict"), f" lack the payload's prefix {prefix!r}"),
                    remedy=Phrase("Rename them", in_python, "."),
                )
