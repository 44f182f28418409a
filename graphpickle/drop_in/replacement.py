"""replace_torch_pickler, and the record of the replacements that are in force."""

import contextlib
import threading

from graphpickle._targets.trust import Trust
from graphpickle.drop_in import torch_private
from graphpickle.errors import UsageError
from graphpickle.pickler import Trusted

_lock = threading.RLock()
_in_force: list["Replacement"] = []
_patches = contextlib.ExitStack()


class Replacement:
    """What `replace_torch_pickler` returns. It is in force until `undo()`, or the end of its `with` block.

    Of several that are in force, the latest decides what is trusted.

    Attributes:
        trusted: As it was given.
        native: Likewise.
    """

    def __init__(self, trusted: Trusted, native: bool) -> None:
        self.trusted, self.native = trusted, native

    def undo(self) -> None:
        """End this replacement. torch gets its own pickler back once none is in force. A second call does nothing."""
        with _lock:
            if self in _in_force:
                _in_force.remove(self)
            if not _in_force:
                _patches.close()

    def __enter__(self) -> "Replacement":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def replace_torch_pickler(trusted: Trusted = (), native: bool = False) -> Replacement:
    """Make torch's GraphPickler save and load with graphpickle, for every caller in this process.

    Args:
        trusted: As for `loads`. Those callers pass no trust, so this holds for all their loads.
        native: Likewise.

    Returns:
        An object whose `undo()` restores torch's pickler. It is also a context manager.

    Raises:
        UsageError: An argument is of the wrong kind.
    """
    if native not in (True, False):
        raise UsageError(f"native={native!r} is not a boolean", remedy="Pass True or False.")
    replacement = Replacement(Trust(trusted).items, native)
    with _lock:
        if not _in_force:
            _patches.enter_context(torch_private.patched(_latest_permissions))
        _in_force.append(replacement)
    return replacement


def _latest_permissions() -> tuple[Trusted, bool]:
    for replacement in _in_force[-1:]:
        return replacement.trusted, replacement.native
    return (), False
