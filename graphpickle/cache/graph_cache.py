"""The public cache. Torch is imported only by the calls that handle graphs."""

import contextlib
import functools
import logging
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from graphpickle._collector import without_collector
from graphpickle.cache import packs
from graphpickle.cache.entry import LABEL_LENGTH, Entry, entry_name
from graphpickle.cache.policy import Policy
from graphpickle.cache.stores.folder import Folder
from graphpickle.cache.stores.location import open_location
from graphpickle.cache.stores.store import Store
from graphpickle.cache.tally import Stats
from graphpickle.errors import CacheError, GraphPickleError, LimitError, PayloadError, UnsupportedValueError, UsageError
from graphpickle.options import Options

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from graphpickle.cache.compile.activation import Activation

log = logging.getLogger("graphpickle.cache")

DEFAULT_MAX_BYTES = 10 << 30
_ABSENT = object()
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


class GraphCache:
    """Keeps graphs, exported programs and compiled functions for later processes and other machines.

    `location` is a folder, a `redis://` URL or an object-storage URL such as `s3://`. In front of a URL stands the
    folder `local`. `max_bytes` bounds the folder, `ttl` is the life of new entries in seconds, and `timeout` bounds
    a server's silence. Its client receives `storage_options`. With a `secret`, only signed entries are read.

    With `verify`, every hit of `export` and `compile` is compared with a fresh trace. `on_miss="raise"` raises
    `CacheMissError` where anything would be built.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        max_bytes: int = DEFAULT_MAX_BYTES,
        secret: str | bytes | None = None,
        ttl: float | None = None,
        timeout: float = 5.0,
        local: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        verify: bool = False,
        on_miss: Literal["build", "raise"] = "build",
    ) -> None:
        max_bytes, timeout = _size(max_bytes), _seconds("timeout", timeout)
        ttl = None if ttl is None else _seconds("ttl", ttl)
        signing_key = _secret(secret)
        folder, shared = open_location(location, local, timeout, storage_options)
        self._store = Store(Folder(folder, max_bytes), shared, signing_key, ttl)
        self._policy = Policy(self._store, _verify(verify), _may_build(on_miss))
        self._tally = self._policy.tally
        settings: dict[str, Any] = {"max_bytes": max_bytes, "secret": secret, "ttl": ttl, "timeout": timeout}
        settings |= {"verify": verify, "on_miss": on_miss}
        if shared:
            settings |= {"local": self._store.folder.path, "storage_options": storage_options}
        self._reopen = functools.partial(type(self), shared.url if shared else self._store.folder.path, **settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as sent to a worker process, opens the same cache anew."""
        return self._reopen, ()

    def __repr__(self) -> str:
        return f"GraphCache({self.location!r})"

    @property
    def location(self) -> str:
        """The folder, or the URL without its credentials."""
        return self._store.shared.address if self._store.shared else str(self._store.folder.path)

    def put(self, key: object, obj: object, options: Options | None = None, *, ttl: float | None = None) -> None:
        """Store `obj`, as `dumps(obj, options)` saves it, under a string or a graph."""
        from graphpickle.pickler import dumps

        ttl = None if ttl is None else _seconds("ttl", ttl)
        name, label = _identify(key)
        self._store.write(name, "graph", label, dumps(obj, options), ttl)

    def get(self, key: object, fake_mode: Any = None, *, default: Any = None, **load_arguments: Any) -> Any:
        """What is stored under `key`, or `default`. The other arguments are those of `loads`."""
        name, label = _identify(key)
        value = self._load(name, {"fake_mode": fake_mode, **load_arguments})
        self._count(label, value)
        return default if value is _ABSENT else value

    def get_or_create(
        self,
        key: object,
        build: Callable[[], Any],
        options: Options | None = None,
        *,
        ttl: float | None = None,
        **load_arguments: Any,
    ) -> Any:
        """`get`, but a miss stores and returns `build()`. Of those who share a folder or Redis, one builds."""
        from graphpickle.pickler import dumps, loads

        if not callable(build):
            raise UsageError(
                f"build is a {type(build).__name__}", remedy="Pass a function that makes the object to store."
            )
        ttl = None if ttl is None else _seconds("ttl", ttl)
        name, label = _identify(key)
        with contextlib.ExitStack() as stack:
            value = self._load(name, load_arguments)
            if value is _ABSENT:
                stack.enter_context(self._store.building(name))
                value = self._load(name, load_arguments)
            self._count(label, value)
            if value is not _ABSENT:
                return value
            self._policy.require_building(repr(label), self._tally.reasons)
            value = build()
            try:
                payload = dumps(value, options)
            except UnsupportedValueError as error:
                if load_arguments:  # They take effect only through a payload.
                    raise
                log.warning("%r is not cached: %s", label, error)
                return value
            self._store.write(name, "graph", label, payload, ttl)
        return loads(payload, **load_arguments) if load_arguments else value

    def export(
        self,
        model: "torch.nn.Module",
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        *,
        trusted: Any = (),
        **options: Any,
    ) -> "ExportedProgram":
        """`torch.export.export(model, args, kwargs, **options)`, skipped on a hit. No weights are stored."""
        from graphpickle.cache.export.exporting import cached_export

        return cached_export(self._policy, model, args, kwargs, trusted, options)

    def compile(self, model: Any = None, **options: Any) -> Any:
        """`torch.compile(model, **options)`, whose work is skipped on a hit. Also a decorator."""
        if model is None:
            return lambda model: self.compile(model, **options)

        def wrap() -> Any:
            from graphpickle.cache.compile.wrappers import cached_compile

            return cached_compile(self._policy, model, options)

        return without_collector(wrap)  # The first call imports much of torch, which would start a full collection.

    def activate(self) -> "Activation":
        """Send every later `torch.compile` and `Module.compile` through this cache, until the result is closed."""
        from graphpickle.cache.compile.activation import Activation

        return Activation(self._policy)

    def explain_miss(self) -> list[str]:
        """Why this object's latest miss was one: the parts of the key that differed from the nearest entry."""
        return list(self._tally.reasons)

    def stats(self) -> Stats:
        entries, folder = self.entries(local_only=True), self._store.folder
        size = sum(entry.size for entry in entries)
        counts = self._tally.hits, self._tally.misses, self._tally.seconds_saved
        return Stats(self.location, str(folder.path), len(entries), size, folder.max_bytes, *counts)

    def entries(self, *, local_only: bool = False) -> list[Entry]:
        """The folder's entries, most recently used first, and then the shared store's."""
        with self._maintaining():
            return self._store.entries(local_only)

    def prune(self, max_bytes: int | None = None, *, local_only: bool = False) -> int:
        """Remove expired and damaged entries, then shrink the folder to `max_bytes`. Returns how many went."""
        folder = self._store.folder
        max_bytes = folder.max_bytes if max_bytes is None else _size(max_bytes)
        with self._maintaining():
            useless = [entry for entry in self._store.entries(local_only) if entry.expired or entry.kind == "damaged"]
            for entry in useless:
                self._store.delete(entry)
            return len({entry.name for entry in useless}.union(folder.evict(max_bytes)))

    def clear(self, *, local_only: bool = False) -> int:
        """Remove every entry, from the shared store too unless `local_only`. Returns how many went."""
        with self._maintaining():
            entries = self._store.entries(local_only)
            for entry in entries:
                self._store.delete(entry)
            self._store.folder.remove_leftovers(older_than=0)
        return len({entry.name for entry in entries})

    def pack(self, path: str | os.PathLike[str], *, local_only: bool = False) -> int:
        """Write every live entry to one file, with its signature, for `unpack`. Returns how many."""
        with self._maintaining():
            return packs.pack(self._store, path, local_only)

    def unpack(self, path: str | os.PathLike[str], *, trust: bool = False, local_only: bool = False) -> int:
        """Add the entries of a pack. With `trust`, they are signed as this cache's own, and may run code here."""
        if not isinstance(trust, bool):
            raise UsageError(f"trust={trust!r} is neither True nor False", remedy="Pass one of those.")
        with self._maintaining():
            return packs.unpack(self._store, path, trust, local_only)

    def _load(self, name: str, arguments: Mapping[str, Any]) -> Any:
        from graphpickle.pickler import loads

        for found in self._store.copies(name, "graph"):
            try:
                return loads(found.body, **arguments)
            except LimitError:
                raise
            except PayloadError as error:
                log.warning("cache entry %s cannot be loaded and counts as a miss: %s", name[:12], error)
        return _ABSENT

    def _count(self, label: str, value: object) -> None:
        if value is _ABSENT:
            self._tally.miss(repr(label), ["no valid entry has this key"])
        else:
            self._tally.hit(repr(label))

    @contextlib.contextmanager
    def _maintaining(self) -> Iterator[None]:
        try:
            yield
        except GraphPickleError:
            raise
        except OSError as error:
            raise CacheError(
                f"cannot use the cache folder: {error}", remedy="Check its owner and permissions."
            ) from error


def _identify(key: object) -> tuple[str, str]:
    """The entry's name, and the text that stands for the key in listings."""
    if isinstance(key, str):
        return entry_name("text", key), key[:LABEL_LENGTH]
    from graphpickle.tools.fingerprint import fingerprint

    digest = fingerprint(key)
    return entry_name("fingerprint", digest), f"{type(key).__name__} {digest}"


def _verify(verify: object) -> bool:
    if not isinstance(verify, bool):
        raise UsageError(f"verify={verify!r} is neither True nor False", remedy="Pass one of those.")
    setting = os.environ.get("GRAPHPICKLE_CACHE_VERIFY", "").strip().lower()
    if setting not in (*_YES, *_NO):
        raise UsageError(f"GRAPHPICKLE_CACHE_VERIFY is {setting!r}", remedy="Set it to 1 or 0.")
    return verify or setting in _YES


def _may_build(on_miss: object) -> bool:
    choice = on_miss.strip().lower() if isinstance(on_miss, str) else on_miss
    if choice not in ("build", "raise"):
        raise UsageError(f"on_miss={on_miss!r} is unknown", remedy='Pass "build" or "raise".')
    return choice == "build"


def _secret(secret: object) -> bytes | None:
    if secret is None:
        secret = os.environ.get("GRAPHPICKLE_CACHE_SECRET", "").strip() or None
        if secret is None:
            return None
    if isinstance(secret, str):
        secret = os.fsencode(secret.strip())
    if not isinstance(secret, bytes) or not secret:
        raise UsageError(
            "secret= is empty or is not text", remedy="Pass a long random string, or None to sign nothing."
        )
    return secret


def _size(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise UsageError(f"max_bytes={value!r} is not a size", remedy="Pass a number of bytes, such as 10 * 2**30.")
    return int(float(value))


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name}={value!r} is not a duration", remedy="Pass a number of seconds above zero.")
    return float(value)
