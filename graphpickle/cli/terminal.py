"""What commands print: rich tables and progress bars on a terminal, plain text elsewhere. No text is markup."""

import contextlib
import contextvars
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from graphpickle._format.redaction import hide_secrets, printable
from graphpickle.options import Progress

if TYPE_CHECKING:
    from graphpickle.tools.summary.text import Section

_words: contextvars.ContextVar[Sequence[str]] = contextvars.ContextVar("words", default=())


@contextlib.contextmanager
def hiding_secrets_of(words: Sequence[str]) -> Iterator[None]:
    """The words of the command line. A message may quote part of a URL among them, or one that holds a space."""
    token = _words.set(words)
    try:
        yield
    finally:
        _words.reset(token)


def harmless(text: str) -> str:
    """For all that goes to stderr: no secret of a URL, and nothing that a terminal would act on."""
    return printable(hide_secrets(text, _words.get()))


def say(line: str) -> None:
    print(printable(line))


def report(kind: str, *lines: str) -> None:
    """An error, a warning or a note, on stderr."""
    text = "\n".join(map(harmless, lines))
    print(f"graphpickle: {kind}: {text}" if lines else f"graphpickle: {kind}", file=sys.stderr)


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def show_tables(sections: Iterable["Section"]) -> None:
    from graphpickle.tools.summary.text import plain_text  # It brings NumPy, which `run` should not wait for.

    if not sys.stdout.isatty():
        print(plain_text(sections))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()
    for number, section in enumerate(sections):
        table = Table(box=None, show_header=any(section.headings), header_style="dim", padding=(0, 0, 0, 2))
        for heading in section.headings:
            table.add_column(heading.lstrip(">"), justify="right" if heading[:1] == ">" else "left", overflow="fold")
        for row in section.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text("\n" * bool(number) + printable(section.title), "bold cyan"))
        if section.rows:
            console.print(table)
        if section.note:
            console.print(Text(f"  {printable(section.note)}", "dim"))


@contextlib.contextmanager
def clock(description: str) -> Iterator[None]:
    """A spinner and the time taken, on stderr if that is a terminal, for work whose length is not known."""
    from rich import progress
    from rich.console import Console

    columns = progress.SpinnerColumn(), progress.TextColumn(description, markup=False), progress.TimeElapsedColumn()
    console, is_hidden = Console(stderr=True), not sys.stderr.isatty()
    with progress.Progress(*columns, console=console, redirect_stdout=False, disable=is_hidden) as spinner:
        spinner.add_task(description, total=None)
        yield


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Progress | None]:
    """A callback that moves a bar on stderr, or None if that is no terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    columns = label, progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(harmless(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
