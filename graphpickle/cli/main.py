"""Runs one command, and turns whatever stops it into a message and an exit status."""

import contextlib
import importlib
import io
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence

from graphpickle.cli import terminal
from graphpickle.cli.arguments import parse
from graphpickle.cli.remedies import explain, is_debugging
from graphpickle.errors import GraphPickleWarning

ERROR = 2
_CLOSED_PIPE = 141  # what a shell reports for SIGPIPE, which not every platform has


def main(argv: Sequence[str] | None = None) -> int:
    """The `graphpickle` command. Returns its exit status. `argv` defaults to the process's arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with _without_closed_streams(), terminal.hiding_secrets_of(sys.argv[1:] if argv is None else argv):
        return _run_and_report(argv)


def _run_and_report(argv: Sequence[str] | None) -> int:
    try:
        with _ending_cleanly(), _warnings_as_lines():
            status = _run(argv)
            sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        terminal.report("interrupted")
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, OSError):
            _drop_unwritable_output()
        if isinstance(error, BrokenPipeError) or isinstance(error.__cause__, BrokenPipeError):
            return _CLOSED_PIPE
        if is_debugging():
            for line in traceback.format_exc().splitlines():
                print(terminal.harmless(line), file=sys.stderr)
        terminal.report("error", *explain(error))
        return ERROR


def _run(argv: Sequence[str] | None) -> int:
    try:
        arguments = parse(argv)
    except SystemExit:  # after --help or --version
        return 0
    # Imported only now, so that no command waits for what another needs.
    return importlib.import_module(f"graphpickle.cli.{arguments.command}").run(arguments)


@contextlib.contextmanager
def _without_closed_streams() -> Iterator[None]:
    """A stream that was closed at the start is None, and `print(file=None)` would send errors to standard output."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in ((sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr)):
            if stream is None:
                stack.enter_context(redirect(stack.enter_context(open(os.devnull, "w", errors="ignore"))))
        yield


@contextlib.contextmanager
def _ending_cleanly() -> Iterator[None]:
    """`kill` unwinds as Ctrl-C does, so that no temporary file stays behind."""
    with contextlib.ExitStack() as stack:
        is_ignored = signal.getsignal(signal.SIGTERM) is signal.SIG_IGN  # The program of `run` inherits that.
        if threading.current_thread() is threading.main_thread() and not is_ignored:
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if isinstance(message, GraphPickleWarning):  # torch's are about code that the user did not write
            terminal.report("warning", *explain(message))

    # The cache logs a failure before it raises it, which would say it twice.
    handler, logger = logging.NullHandler(), logging.getLogger("graphpickle")
    with warnings.catch_warnings():
        warnings.simplefilter("always", GraphPickleWarning)
        warnings.showwarning = show
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


def _drop_unwritable_output() -> None:
    """Python would flush it again as it exits, and print a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
