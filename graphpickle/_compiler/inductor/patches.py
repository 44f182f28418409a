"""Replacing a function of torch's or Triton's during one call of ours."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def replaced(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Other threads, which may be serving, get the original. The replacement of a method takes `self` or `cls`."""
    found, thread = inspect.getattr_static(owner, name), threading.get_ident()
    original = found.__func__ if isinstance(found, staticmethod | classmethod) else found

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    with mock.patch.object(owner, name, choose if original is found else type(found)(choose)):
        yield
