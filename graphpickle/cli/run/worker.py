"""The cache of one process under `graphpickle run`."""

import json
import os
from collections.abc import Mapping
from typing import Any

from graphpickle.cache.graph_cache import GraphCache


def activate(settings: Mapping[str, Any]) -> None:
    on_miss: Any = "raise" if settings["strict"] else "build"
    cache = GraphCache(settings["location"], verify=settings["verify"], on_miss=on_miss)

    def note(hits: int, misses: int, seconds_saved: float) -> None:
        """At once, since a worker may end without running its exit handlers."""
        if os.path.exists(settings["counts"]):  # Otherwise the worker has outlived the program.
            with open(settings["counts"], "a") as file:
                file.write(json.dumps([hits, misses, seconds_saved]) + "\n")

    cache.activate().report_to(note)
