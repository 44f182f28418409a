"""Which of a payload's graphs `--graph` means."""

from collections.abc import Mapping
from typing import TypeVar

from graphpickle.errors import UsageError

T = TypeVar("T")

_MOST_PATHS_SHOWN = 5


def choose_graph(graphs: Mapping[str, T], path: str | None) -> T:
    """Without a path, the only graph that is not inside another."""
    if not graphs:
        raise UsageError(
            "the payload holds no graph that this can use", remedy="Run `graphpickle inspect` to see what it holds."
        )
    if path is None:
        first, *others = graphs
        if all(other.startswith(f"{first}.") for other in others):
            return graphs[first]
    for spelling in (path, f"root.{path}", f"root{path}") if path is not None else ():
        if spelling in graphs:
            return graphs[spelling]
    problem = "the payload holds several graphs" if path is None else f"the payload has no graph {path!r}"
    paths = ", ".join(list(graphs)[:_MOST_PATHS_SHOWN])
    more = ", or another that `graphpickle inspect` lists" if len(graphs) > _MOST_PATHS_SHOWN else ""
    raise UsageError(problem, remedy=f"Pass --graph with one of {paths}{more}.")
