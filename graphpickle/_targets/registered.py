"""The classes that register_type has taught this process to save and restore."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Registration(NamedTuple):
    cls: type
    save: Callable[[Any], object]
    restore: Callable[[Any], object]


REGISTRATIONS: dict[str, Registration] = {}
"""By the class's dotted name, which a load looks up here and never imports."""


def registered_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
