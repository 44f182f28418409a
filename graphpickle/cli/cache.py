"""`graphpickle cache`."""

import argparse
import collections
import dataclasses
import os
import sys
import tempfile
import time
from typing import Any

from graphpickle._format.files import clean_path
from graphpickle._format.redaction import without_secrets
from graphpickle._format.urls import as_url
from graphpickle.cache.entry import Entry
from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cli import terminal
from graphpickle.errors import CacheError, UsageError
from graphpickle.tools.summary.text import Section, counted, size_text


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "check":
        return _check(_location(arguments), arguments.local_only)
    cache, local_only = _open(_location(arguments), may_be_new=arguments.action == "unpack"), arguments.local_only
    if arguments.action == "list":
        _list(cache, cache.entries(local_only=local_only), arguments.json)
    elif arguments.action == "stats":
        _stats(cache, cache.entries(local_only=local_only), arguments.json)
    elif arguments.action == "pack":
        is_output = _is_standard_output(arguments.file)
        count = cache.pack(arguments.file, local_only=local_only)
        if not is_output:
            terminal.say(f"Packed {_entries(count)} from {cache.location} into {without_secrets(arguments.file)}.")
    elif arguments.action == "unpack":
        count = cache.unpack(arguments.file, trust=arguments.trust, local_only=local_only)
        terminal.say(f"Unpacked {_entries(count)} into {cache.location}.")
    else:
        if arguments.action == "prune":
            removed = cache.prune(arguments.max_bytes, local_only=local_only)
        else:
            removed = cache.clear(local_only=local_only)
        terminal.say(f"Removed {_entries(removed)} from {cache.stats().folder if local_only else cache.location}.")
    return 0


def _location(arguments: argparse.Namespace) -> str | None:
    if arguments.location is not None and arguments.cache is not None:
        raise UsageError("the cache is named twice", remedy="Give either LOCATION or --cache.")
    return arguments.location if arguments.cache is None else arguments.cache


def _open(location: str | None, may_be_new: bool) -> GraphCache:
    """A folder that does not exist is an error here. GraphCache would make it, and report that it is empty."""
    folder = location.strip() if location and not as_url(location) else ""
    if folder and not may_be_new and not clean_path(folder).is_dir():
        remedy = "Check the path, or leave it out for the default."
        raise CacheError(f"there is no cache folder {without_secrets(folder)!r}", remedy=remedy)
    # The folder does not record its users' max_bytes, and the default could be far below it.
    return GraphCache(location, max_bytes=sys.maxsize)


def _check(location: str | None, local_only: bool) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        if location and _is_pack(location):
            cache = GraphCache(scratch, max_bytes=sys.maxsize)
            cache.unpack(location, trust=True)  # Nothing in it is run.
        else:
            cache = _open(location, may_be_new=False)
        fits = cache.check(local_only=local_only)
    rows = [(fit.label, "; ".join(fit.problems) or "fits") for fit in fits]
    count = sum(not fit.problems for fit in fits)
    title = f"{count} of {counted(len(fits), 'compiled function', 'compiled functions')} fit this machine"
    terminal.show_tables([Section(title if fits else "There are no compiled entries", ("function", "fit"), rows)])
    return 0 if count else 1


def _is_pack(location: str) -> bool:
    url = as_url(location)
    return (
        url.lower().startswith("http") or url.lower().endswith(".pack")
        if url
        else clean_path(location.strip()).is_file()
    )


def _is_standard_output(path: str) -> bool:
    try:
        return os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def _list(cache: GraphCache, entries: list[Entry], as_json: bool) -> None:
    if as_json:
        terminal.show_json([dataclasses.asdict(entry) for entry in entries])
        return
    rows = [
        (
            entry.name[:12],
            entry.kind,
            "shared" if entry.shared else "local",
            size_text(entry.size),
            _date(entry.last_used),
            "expired" if entry.expired else _date(entry.expires),
            entry.key,
        )
        for entry in entries
    ]
    headings = "name", "kind", "store", ">size", "last used", "expires", "key"
    terminal.show_tables([Section(f"{cache.location}: {_entries(len(entries))}", headings, rows)])


def _stats(cache: GraphCache, entries: list[Entry], as_json: bool) -> None:
    groups = collections.defaultdict(list)
    for entry in entries:
        groups["shared" if entry.shared else "local", entry.kind].append(entry)
    kinds = [{"store": store, "kind": kind, **_totals(group)} for (store, kind), group in sorted(groups.items())]
    stats = {"location": cache.location, "folder": cache.stats().folder, **_totals(entries), "kinds": kinds}
    if as_json:
        terminal.show_json(stats)
        return
    title = f"{cache.location}: {_entries(len(entries))}, {size_text(stats['bytes'])}"
    rows = [(k["store"], k["kind"], f"{k['entries']:,}", f"{k['expired']:,}", size_text(k["bytes"])) for k in kinds]
    note = "" if stats["folder"] == cache.location else f"The local folder is {stats['folder']}."
    terminal.show_tables([Section(title, ("store", "kind", ">entries", ">expired", ">size"), rows, note)])


def _totals(entries: list[Entry]) -> dict[str, Any]:
    expired, size = sum(entry.expired for entry in entries), sum(entry.size for entry in entries)
    return {"entries": len(entries), "expired": expired, "bytes": size}


def _entries(count: int) -> str:
    return counted(count, "entry", "entries")


def _date(seconds: float | None) -> str:
    try:
        return "-" if seconds is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):  # beyond the calendar
        return "-"
