"""Words for why something was not cached, which never quote the program's data."""

import os
import pickle
import re
import traceback

from graphpickle._compiler import Bypass
from graphpickle.errors import GraphPickleError

# A quoted string, unless it names a local or a global in a source such as `L['x']`.
_QUOTED = re.compile(r"""([LG]\['\w+'\])|'(?:[^'\\\n]|\\.)*'(?!\w)|"(?:[^"\\\n]|\\.)*\"""")
_STRING_START = re.compile(r"""(?<=\w)'(?=s\b)""")
_NAMES_CODE = (ImportError, AttributeError, NameError, pickle.PickleError)


def reason_for(error: BaseException) -> str:
    """The message of an unexpected error may hold a value of the program's, so only its place is given."""
    first_line = next(iter(str(error).strip().splitlines()), "")
    if isinstance(error, Bypass | GraphPickleError):
        return without_strings(first_line)
    if isinstance(error, _NAMES_CODE):
        return f"{type(error).__name__}: {first_line}"
    places = traceback.extract_tb(error.__traceback__)[-1:]
    return type(error).__name__ + "".join(
        f" in {os.path.basename(place.filename)}, line {place.lineno}" for place in places
    )


def without_strings(text: str) -> str:
    hidden = _QUOTED.sub(lambda found: found[1] or "'…'", _STRING_START.sub("\0", text))
    return hidden.replace("\0", "'")
