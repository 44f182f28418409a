"""`graphpickle verify`."""

import argparse

from graphpickle._format.redaction import without_secrets
from graphpickle.cli import terminal
from graphpickle.cli.files import open_input
from graphpickle.cli.remedies import explain
from graphpickle.errors import DamagedPayloadError, ForeignPayloadError, GraphPickleError, InvalidPayloadError
from graphpickle.options import Limits
from graphpickle.tools.conversion.repacking import verify

_WHOLE, _BAD, _UNCHECKED = 0, 1, 2


def run(arguments: argparse.Namespace) -> int:
    return max([_verify(name, arguments.limits) for name in arguments.files])


def _verify(name: str, limits: Limits) -> int:
    try:
        with open_input(name) as file, terminal.progress_bar(name) as progress:
            verify(file, limits, progress)
    except GraphPickleError as error:
        terminal.report("error", *explain(error))
        is_bad = isinstance(error, DamagedPayloadError | InvalidPayloadError | ForeignPayloadError)
        return _BAD if is_bad else _UNCHECKED
    terminal.say(f"{without_secrets(name)}: ok")
    return _WHOLE
