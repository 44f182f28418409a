"""The answers that a function under `functools.lru_cache` remembers. A trace gets them without any code running."""

import functools
import gc
import inspect
from typing import Any

from graphpickle._compiler import Bypass
from graphpickle._compiler.introspect.origins import find_module, portable_name


def place_of(function: Any) -> str | None:
    """The name under which another process finds this function."""
    place = f"{portable_name(getattr(function, '__module__', ''))}:{getattr(function, '__qualname__', '')}"
    return place if at(place) is function else None


def at(place: str) -> Any:
    module, _, path = place.partition(":")
    found: Any = find_module(module)
    for name in path.split("."):
        found = inspect.getattr_static(found, name, None)
    # It may lie under other decorators.
    while found is not None and type(found) is not functools._lru_cache_wrapper:
        found = found.fget if isinstance(found, property) else getattr(found, "__wrapped__", None)
    return found


def remembered(function: Any) -> list[tuple[object, object]]:
    """Pairs of arguments and answer. `lru_cache` shows them only to the garbage collector."""
    size, limit = function.cache_info().currsize, function.cache_info().maxsize
    if not size:
        return []
    held = gc.get_referents(function)[1:]  # The first is the wrapper's type.
    if limit is None:
        pairs = list(held[0].items()) if type(held[0]) is dict else []
    else:  # A bounded cache reports each link of its list first: the arguments, the answer and the link's type.
        links = [held[start : start + 3] for start in range(0, 3 * size, 3)]
        pairs = [(link[0], link[1]) for link in links if getattr(link[-1], "__name__", "") == "_lru_list_elem"]
    if len(pairs) != size:
        raise Bypass(f"what {function.__qualname__} remembers cannot be read")
    return pairs
