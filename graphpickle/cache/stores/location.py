"""Turns a cache's `location` into a local folder and, for a URL, a server."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from graphpickle._format.files import clean_path
from graphpickle.cache.entry import entry_name
from graphpickle.cache.stores.shared import SharedStore
from graphpickle.errors import UsageError

Location = str | os.PathLike[str]

# A URL that has lost a slash, as in a pathlib.Path, or its scheme, or that is still in quotes.
_BROKEN_URL = re.compile(r"[^/]{2,}:/|[^/]*:[^/]*@|[^/]*//[^/]*:[^/]*@")


def open_location(
    location: Location | None, local: Location | None, timeout: float, options: Mapping[str, Any] | None
) -> tuple[Path, SharedStore | None]:
    """The arguments are those of GraphCache. Raises UsageError or CacheError if they name no folder or server."""
    users_folder = platformdirs.user_cache_path("graphpickle")
    default = _folder_or_url(os.environ.get("GRAPHPICKLE_CACHE", "").strip() or users_folder)
    place = default if location is None else _folder_or_url(location)
    if isinstance(place, Path):
        if local is not None or options:
            problem = "local= and storage_options= apply to a URL, and this cache is a folder"
            raise UsageError(problem, remedy="Leave them out.")
        return place, None
    shared = SharedStore(place, timeout, options or {})
    if local is not None:
        folder = _folder_or_url(local, "local=")
        if not isinstance(folder, Path):
            raise UsageError("local= is a URL", remedy="Pass the folder that is to stand in front of the server.")
        return folder, shared
    # Two servers may hold different things under one key, so each has its own folder.
    identity = entry_name(shared.address, *re.findall(r"[?&]db=(\d+)", place))[:16]
    return (default if isinstance(default, Path) else users_folder) / f"shared-{identity}", shared


def _folder_or_url(location: object, subject: str = "the cache's location") -> Path | str:
    """No error quotes the location, which may hold a password."""
    if not isinstance(location, str | os.PathLike) or not str(location).strip():
        shown = "empty" if isinstance(location, str) else f"of type {type(location).__name__}"
        raise UsageError(f"{subject} is {shown}", remedy="Pass a folder or a URL, or leave it out for the default.")
    text = location.strip() if isinstance(location, str) else os.fsdecode(location)
    if text.lower().startswith("file://"):
        return clean_path(text)
    if url := re.match(r"((?:[A-Za-z][\w+.-]*::)*)[A-Za-z][\w+.-]*://", text):
        if url[1]:
            remedy = f"Leave out {url[1]!r}: the cache keeps its own local copies."
            raise UsageError(f"{subject} is a chain of fsspec layers, {url[0]!r}", remedy=remedy)
        return text
    if _BROKEN_URL.match(text):
        remedy = "Write a URL as a plain string, such as redis://host:6379/0, and such a folder by its absolute path."
        raise UsageError(f"{subject} looks like a URL, but is not one", remedy=remedy)
    return clean_path(text)
