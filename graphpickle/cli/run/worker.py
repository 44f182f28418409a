"""The cache of one process under `graphpickle run`."""

import logging
from collections.abc import Callable

from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cli import remedies
from graphpickle.cli.run.startup.graphpickle_hook import Settings, say
from graphpickle.cli.terminal import harmless
from graphpickle.errors import CacheMissError, GraphPickleError


def activate(settings: Settings, count: Callable[[int, int, float], None]) -> None:
    """Send this process's torch.compile through the cache. If that fails, only --strict stops the program."""
    is_strict = settings["on_miss"] == "raise"
    if is_strict:
        CacheMissError.reword_remedy = _remedy_for_strict
    if settings["explain"]:
        _print_misses(logging.getLogger("graphpickle.cache"))
    try:
        cache = GraphCache(settings["location"], verify=settings["verify"], on_miss=settings["on_miss"])
        cache.activate().report_to(count)
    except Exception as error:
        if is_strict:
            raise
        cause = " ".join(remedies.explain(error)) if isinstance(error, GraphPickleError) else remedies.first_line(error)
        say(harmless(f"warning: this process runs without the cache: {cause}"))


def _remedy_for_strict(remedy: str) -> str:
    flags = "Leave out --strict to compile on a miss, or pass --on-miss eager to run the call uncompiled."
    return f"{remedies.with_flags(remedy)} {flags}"


def _print_misses(logger: logging.Logger) -> None:
    """Print the logger's records from info level up.

    A handler would not do: a server's logging configuration often disables the loggers that exist, and lowering this
    one's level would add lines to the program's own logs.
    """
    is_enabled_for, handle = logger.isEnabledFor, logger.handle

    def print_and_handle(record: logging.LogRecord) -> None:
        if record.levelno >= logging.INFO:
            say(harmless(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()))
        if is_enabled_for(record.levelno) and logger.hasHandlers():  # Without any, logging would print it again.
            handle(record)

    logger.isEnabledFor = lambda level: level >= logging.INFO or is_enabled_for(level)  # type: ignore[method-assign]
    logger.handle = print_and_handle  # type: ignore[method-assign]
