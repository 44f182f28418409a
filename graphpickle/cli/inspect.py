"""`graphpickle inspect`."""

import argparse

from graphpickle.cli import terminal
from graphpickle.cli.files import open_input
from graphpickle.tools.summary.inspection import inspect
from graphpickle.tools.summary.text import sections


def run(arguments: argparse.Namespace) -> int:
    with open_input(arguments.file) as file:
        summary = inspect(file, limits=arguments.limits)
    if arguments.json:
        terminal.show_json(summary.to_dict())
    else:
        terminal.show_tables(sections(summary))
    return 0
