"""Which C functions a trace may call without leaving anything for a key to cover."""

import sys
from types import ModuleType
from typing import Any

_PURE_MODULES = frozenset(
    "builtins sys math cmath itertools collections functools operator abc sre re struct json codecs weakref hashlib "
    "heapq bisect contextvars warnings unicodedata binascii zlib string locale decimal statistics typing ast thread "
    "array pickle types md5 sha1 sha2 sha256 sha512 sha3 blake2 datetime gc imp marshal opcode stat csv "
    "weakrefset lzma bz2 zoneinfo".split()
)
_IMPURE_FUNCTIONS = frozenset(
    "input __subclasses__ get_ident get_native_id now today utcnow start_new_thread start_joinable_thread "
    "get_objects get_referrers isenabled getcontext localeconv setlocale getrecursionlimit getswitchinterval "
    "get_int_max_str_digits".split()
)
_PURE_FUNCTIONS = frozenset({"fspath", "_path_normpath", "_path_splitroot_ex", "sleep", "strerror", "text_encoding"})
OPENS_UNSEEN = frozenset({"fromfile", "from_file"})
_OWNERS = (type, ModuleType)


def home_of(function: Any) -> str:
    """The module of a C function, or of the class of a C method."""
    owner = getattr(function, "__self__", None)
    if function.__module__ or owner is None or isinstance(owner, ModuleType):
        return str(function.__module__ or getattr(owner, "__name__", "builtins"))
    kind = owner if isinstance(owner, type) else type(owner)
    return str(next((base for base in kind.__mro__ if function.__name__ in vars(base)), object).__module__)


def is_pure(function: Any, module: str) -> bool:
    """Whether a C function gives only what Python's objects and the versions of packages settle."""
    name = function.__name__
    if module.partition(".")[0] not in sys.stdlib_module_names:  # Its build id is in the key.
        return name not in OPENS_UNSEEN and "safe_open" not in function.__qualname__
    if "safe_open" in function.__qualname__ or (module == "_pickle" and name.startswith("load")):
        return False
    return name in _PURE_FUNCTIONS or (module.lstrip("_") in _PURE_MODULES and name not in _IMPURE_FUNCTIONS)


class Purity:
    """`is_pure`, for the standard library's calls, of which a trace makes hundreds of thousands."""

    def __init__(self) -> None:
        self._answers: dict[tuple[int, str], tuple[bool, object]] = {}

    def __call__(self, function: Any) -> bool:
        owner = function.__self__
        if owner is None:
            return is_pure(function, home_of(function))
        # A method is bound anew at each call, so it goes by its class. The answer keeps that alive, and its id in use.
        home = owner if issubclass(type(owner), _OWNERS) else type(owner)
        key = (id(home), function.__name__)
        if key not in self._answers:
            self._answers[key] = (is_pure(function, home_of(function)), home)
        return self._answers[key][0]
