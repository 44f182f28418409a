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
    """In force until undo(), or the end of its `with` block. Of several, the latest decides what is trusted."""

    def __init__(self, trusted: Trusted, native: bool) -> None:
        self.trusted, self.native = trusted, native

    def undo(self) -> None:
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

    Those callers pass no trust, so `trusted` and `native` hold for all their loads.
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
