"""Loading a graph payload out of an entry whose signature has been checked."""

from typing import Any

from graphpickle.errors import UntrustedError
from graphpickle.pickler import loads


def load_trusting(payload: bytes, **arguments: Any) -> Any:
    """`loads`, for a writer who may use any name."""
    try:
        return loads(payload, **arguments)
    except UntrustedError as error:
        return loads(payload, trusted=error.names, **arguments)
