"""From what a user gives as a cache's location to a folder, and the server behind it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from graphpickle._format.files import clean_path
from graphpickle.cache.entry import entry_name
from graphpickle.cache.stores.shared import SharedStore
from graphpickle.errors import UsageError

Location = str | os.PathLike[str]


def open_location(
    location: Location | None, local: Location | None, timeout: float, options: Mapping[str, Any] | None
) -> tuple[Path, SharedStore | None]:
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
        return clean_path(local), shared
    # Two servers may hold different things under one key, so each has its own folder.
    identity = entry_name(shared.address, *re.findall(r"[?&]db=(\d+)", place))[:16]
    return (default if isinstance(default, Path) else users_folder) / f"shared-{identity}", shared


def _folder_or_url(location: object) -> Path | str:
    if not isinstance(location, str | os.PathLike) or not str(location).strip():
        shown = "empty" if isinstance(location, str) else f"of type {type(location).__name__}"
        raise UsageError(f"the cache's location is {shown}", remedy="Pass a folder, a URL, or None for the default.")
    if isinstance(location, str):
        location = location.strip()
        if location.lower().startswith("file://"):
            from urllib.request import url2pathname  # slow to import

            return clean_path(url2pathname(urlsplit(location).path))
        if url := re.match(r"((?:[A-Za-z][\w+.-]*::)*)[A-Za-z][\w+.-]*://", location):
            if url[1]:
                problem = f"the cache's location is a chain of fsspec layers, {url[0]!r}"
                remedy = f"Leave out {url[1]!r}: the cache keeps its own local copies, in the folder local=."
                raise UsageError(problem, remedy=remedy)
            return location
    return clean_path(location)
