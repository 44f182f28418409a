"""What commands print: rich tables and progress bars on a terminal, plain text elsewhere. No text is markup."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator

from graphpickle.options import Progress
from graphpickle.tools.summary.text import Section, plain_text, printable


def say(line: str) -> None:
    print(printable(line))


def report(kind: str, *lines: str) -> None:
    """An error, a warning or a note, on stderr."""
    text = "\n".join(map(printable, lines))
    print(f"graphpickle: {kind}: {text}" if lines else f"graphpickle: {kind}", file=sys.stderr)


def show_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def show_tables(sections: Iterable[Section]) -> None:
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
        task = bar.add_task(printable(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
