"""The public cache. Torch is imported only by the calls that handle graphs."""

import contextlib
import functools
import logging
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast, get_args

from graphpickle._collector import without_collector
from graphpickle.cache import packs
from graphpickle.cache.entry import Entry
from graphpickle.cache.policy import OnMiss, Policy, Stats
from graphpickle.cache.saved import ABSENT, SavedObject
from graphpickle.cache.stores.folder import Folder, is_full
from graphpickle.cache.stores.location import open_location
from graphpickle.cache.stores.store import Store
from graphpickle.errors import CacheError, GraphPickleError, UnsupportedValueError, UsageError
from graphpickle.options import Options
from graphpickle.switches import is_on

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram

    from graphpickle.cache.compile.activation import Activation
    from graphpickle.cache.fit import Fit

log = logging.getLogger("graphpickle.cache")

DEFAULT_MAX_BYTES = 10 << 30


class GraphCache:
    """Keeps graphs, exported programs and compiled functions for later processes and other machines.

    Args:
        location: A folder, a `redis://` URL or an object-storage URL such as `s3://`. The default is
            `$GRAPHPICKLE_CACHE`, or else the user's cache folder.
        max_bytes: The most that the local folder may hold. The least recently used entries make room.
        secret: Entries are signed with it, and only signed ones are read. The default is `$GRAPHPICKLE_CACHE_SECRET`.
        ttl: The life of new entries in seconds. None is for ever.
        timeout: The seconds to wait for a silent server.
        local: For a URL, the folder that keeps local copies.
        storage_options: Passed to the server's client.
        verify: Build every hit of `export` and `compile` afresh, and replace an entry that differs.
        on_miss: "build" builds and stores. "eager" runs a compiled function's call uncompiled. "raise" raises
            CacheMissError wherever anything would be traced or built.

    Raises:
        UsageError: An argument, or a switch in the environment, is not valid.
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
        on_miss: OnMiss = "build",
    ) -> None:
        max_bytes, timeout = _size(max_bytes), _seconds("timeout", timeout)
        ttl = None if ttl is None else _seconds("ttl", ttl)
        signing_key = _secret(secret)
        folder, shared = open_location(location, local, timeout, storage_options)
        self._store = Store(Folder(folder, max_bytes), shared, signing_key, ttl)
        self._policy = Policy(self._store, _verify(verify), _on_miss(on_miss))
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
        """Store an object, replacing what the key held.

        Args:
            key: A string, which listings show as the entry's label, or anything that `fingerprint` takes, such as a
                graph or `(graph, "lowered")`. The values of a graph's weights are part of the key.
            obj: Anything that `dumps` saves.
            options: How to save it, as for `dumps`.
            ttl: Seconds until the entry expires. The default is the cache's own `ttl`.

        Raises:
            UnsupportedValueError: `obj` cannot be saved, or `key` has no fingerprint.
            UsageError: `options` or `ttl` is not valid.
        """
        from graphpickle.pickler import dumps

        ttl = None if ttl is None else _seconds("ttl", ttl)
        if not self._policy.is_disabled:
            SavedObject(self._store, key).replace(dumps(obj, options), ttl)

    def get(self, key: object, fake_mode: Any = None, *, default: Any = None, **load_arguments: Any) -> Any:
        """Load what is stored under a key. A server that answers is asked whether the local copy is still current.

        Args:
            key: As for `put`, or an item of `entries()`.
            fake_mode: As for `loads`.
            default: What a miss returns. A damaged or expired entry is a miss.
            **load_arguments: The keyword arguments of `loads`.

        Returns:
            The object, or `default`.

        Raises:
            GraphPickleError: `loads` refuses a whole entry, as for an untrusted name or an absent device.
        """
        if self._policy.is_disabled:
            return default
        saved = SavedObject(self._store, key)
        value = saved.read({"fake_mode": fake_mode, **load_arguments})
        self._count(saved, value)
        return default if value is ABSENT else value

    def get_or_create(
        self,
        key: object,
        build: Callable[[], Any],
        options: Options | None = None,
        *,
        ttl: float | None = None,
        **load_arguments: Any,
    ) -> Any:
        """`get`, but a miss stores and returns `build()`. Of those who share a folder or Redis, one builds.

        Args:
            key: As for `put`.
            build: Makes the object, and takes no arguments.
            options: As for `put`.
            ttl: As for `put`.
            **load_arguments: The keyword arguments of `loads`. They apply to a new object too.

        Returns:
            The stored object or the new one. One that cannot be saved is returned with a warning.

        Raises:
            CacheMissError: The key is missing, and the cache has `on_miss="raise"`.
            GraphPickleError: As for `put` and `get`.
        """
        from graphpickle.pickler import dumps, loads

        if not callable(build):
            raise UsageError(
                f"build is a {type(build).__name__}", remedy="Pass a function that makes the object to store."
            )
        ttl = None if ttl is None else _seconds("ttl", ttl)
        if self._policy.is_disabled:
            return loads(dumps(build(), options), **load_arguments) if load_arguments else build()
        saved = SavedObject(self._store, key)
        with contextlib.ExitStack() as stack:
            value = saved.read(load_arguments)
            if value is ABSENT:
                stack.enter_context(self._store.building(saved.name))
                value = saved.read(load_arguments)
            self._count(saved, value)
            if value is not ABSENT:
                return value
            self._policy.raise_if_strict(str(saved), self._policy.reasons)
            value = build()
            try:
                payload = dumps(value, options)
            except UnsupportedValueError as error:
                if load_arguments:  # They take effect only through a payload.
                    raise
                log.warning("%s is not cached: %s", saved, error)
                return value
            saved.write(payload, ttl)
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
        """`torch.export.export`, skipped on a hit. No weights or inputs are stored: a hit binds the live ones.

        Args:
            model: The module to export.
            args: Its example inputs.
            kwargs: Its example keyword inputs.
            trusted: As for `loads`. It applies only to a shared entry that is not signed.
            **options: The other arguments of `torch.export.export`.

        Returns:
            The exported program.

        Raises:
            UsageError: `model` is no module, or `args` no tuple.
            CacheMissError: There is no entry, and the cache has `on_miss="raise"`.
        """
        from graphpickle.cache.export import cached_export

        return cached_export(self._policy, model, args, kwargs, trusted, options)

    def compile(self, model: Any = None, **options: Any) -> Any:
        """`torch.compile`, whose work is skipped on a hit.

        Args:
            model: A module or a function. Without one, the result is a decorator.
            **options: The other arguments of `torch.compile`.

        Returns:
            A function, or a module that shares the original's state and has the same `state_dict` keys. Calling it
            raises CacheMissError if there is no entry and the cache has `on_miss="raise"`.

        Raises:
            UsageError: `model` is not callable, or torch.compile refuses the options.
            CacheMissError: The cache cannot be used for this call at all, and has `on_miss="raise"`.
        """
        if model is None:
            return lambda model: self.compile(model, **options)

        def wrap() -> Any:
            from graphpickle.cache.compile.wrappers import cached_compile

            return cached_compile(self._policy, model, options)

        return without_collector(wrap)  # The first call imports much of torch, which would start a full collection.

    def activate(self) -> "Activation":
        """Send every later `torch.compile` and `Module.compile` through this cache.

        Returns:
            An object whose `close()` undoes this. It is also a context manager.
        """
        from graphpickle.cache.compile.activation import Activation

        return Activation(self._policy)

    def explain_miss(self) -> list[str]:
        """Why this object's latest miss was one.

        Returns:
            A line for each part of the key that differed from the nearest entry. Empty before the first miss.
        """
        return list(self._policy.reasons)

    def check(self, *, local_only: bool = False) -> "list[Fit]":
        """Compare the compiled entries with this machine and what is installed on it, without running a program.

        Args:
            local_only: Leave out the server's entries.

        Returns:
            For each compiled function or model, its `label` and its `problems`, which are empty if it fits.

        Raises:
            CacheError: The folder cannot be read, or the server fails or refuses.
        """
        from graphpickle.cache.fit import check

        with self._maintaining():
            return check(self._store, local_only)

    def stats(self) -> Stats:
        """This object's hits, misses and seconds saved, and the number and size of the local folder's entries."""
        entries, folder = self.entries(local_only=True), self._store.folder
        size = sum(entry.size for entry in entries)
        counts = self._policy.hits, self._policy.misses, self._policy.seconds_saved
        return Stats(self.location, str(folder.path), len(entries), size, folder.max_bytes, *counts)

    def entries(self, *, local_only: bool = False) -> list[Entry]:
        """List the folder's entries, most recently used first, and then the server's unless `local_only`.

        Raises:
            CacheError: The folder cannot be read, or the server fails or refuses.
        """
        with self._maintaining():
            return self._store.entries(local_only)

    def prune(self, max_bytes: int | None = None, *, local_only: bool = False) -> int:
        """Remove expired and damaged entries, and then the least recently used until the folder fits.

        Args:
            max_bytes: The size to shrink the folder to. The default is the cache's own `max_bytes`.
            local_only: Leave the server alone.

        Returns:
            How many entries were removed.

        Raises:
            CacheError: An entry cannot be removed, or the server fails.
        """
        folder = self._store.folder
        max_bytes = folder.max_bytes if max_bytes is None else _size(max_bytes)
        with self._maintaining():
            useless = [entry for entry in self._store.entries(local_only) if entry.expired or entry.kind == "damaged"]
            for entry in useless:
                self._store.delete(entry)
            return len({entry.name for entry in useless}.union(folder.evict(max_bytes)))

    def clear(self, *, local_only: bool = False) -> int:
        """Remove every entry, from the server too unless `local_only`. Returns how many were removed.

        Raises:
            CacheError: An entry cannot be removed, or the server fails.
        """
        with self._maintaining():
            entries = self._store.entries(local_only)
            for entry in entries:
                self._store.delete(entry)
            self._store.folder.remove_leftovers(older_than=0)
        return len({entry.name for entry in entries})

    def pack(self, path: str | os.PathLike[str], *, local_only: bool = False) -> int:
        """Write every live entry to one file, with its signature, for `unpack`.

        Args:
            path: The file or URL to write.
            local_only: Leave out the server's entries.

        Returns:
            How many entries were written. A GraphPickleWarning counts any that were left out.

        Raises:
            FileError: The file cannot be written.
            CacheError: The folder cannot be read, or the server fails or refuses.
        """
        with self._maintaining():
            return packs.pack(self._store, path, local_only)

    def unpack(self, path: str | os.PathLike[str], *, trust: bool = False, local_only: bool = False) -> int:
        """Add the entries of a pack.

        Args:
            path: The file or URL that `pack` wrote.
            trust: Sign the entries as this cache's own, which lets whoever wrote the pack run code here.
            local_only: Send nothing to the server.

        Returns:
            How many entries were added. A GraphPickleWarning counts any that were left out.

        Raises:
            FileError: The file cannot be read.
            CacheError: The pack is damaged or larger than `max_bytes`, or its entries cannot be stored.
        """
        if not isinstance(trust, bool):
            raise UsageError(f"trust={trust!r} is neither True nor False", remedy="Pass one of those.")
        with self._maintaining():
            return packs.unpack(self._store, path, trust, local_only)

    def _count(self, saved: SavedObject, value: object) -> None:
        if value is ABSENT:
            self._policy.miss(str(saved), ["no valid entry has this key"])
        else:
            self._policy.hit(str(saved))

    @contextlib.contextmanager
    def _maintaining(self) -> Iterator[None]:
        try:
            yield
        except GraphPickleError:
            raise
        except OSError as error:
            remedy = "Free some space." if is_full(error) else "Check its owner and permissions."
            raise CacheError(f"cannot use the cache folder: {error}", remedy=remedy) from error


def _verify(verify: object) -> bool:
    if not isinstance(verify, bool):
        raise UsageError(f"verify={verify!r} is neither True nor False", remedy="Pass one of those.")
    return is_on("GRAPHPICKLE_CACHE_VERIFY") or verify


def _on_miss(on_miss: object) -> OnMiss:
    choice = on_miss.strip().lower() if isinstance(on_miss, str) else on_miss
    if choice not in get_args(OnMiss):
        raise UsageError(f"on_miss={on_miss!r} is unknown", remedy='Pass "build", "eager" or "raise".')
    return cast(OnMiss, choice)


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
