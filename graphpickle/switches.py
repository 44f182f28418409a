"""The on/off switches in the environment."""

import os

from graphpickle.errors import UsageError

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def is_on(variable: str) -> bool:
    """Read a switch, in any case and with any spaces around it. Raises UsageError if it is neither on nor off."""
    setting = os.environ.get(variable, "").strip().lower()
    if setting not in (*_ON, *_OFF):
        raise UsageError(f"{variable} is {setting!r}, which is neither on nor off", remedy="Set it to 1 or 0.")
    return setting in _ON
