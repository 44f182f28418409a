"""`graphpickle diff`."""

import argparse
import warnings

from graphpickle._format.redaction import without_secrets
from graphpickle.cli import terminal
from graphpickle.cli.loading import payload_file
from graphpickle.errors import MetadataWarning, Phrase, UsageError
from graphpickle.tools.compare.comparison import differences


def run(arguments: argparse.Namespace) -> int:
    with payload_file(arguments.a, arguments) as a, payload_file(arguments.b, arguments) as b:
        lines = []
        if a.lacks_weights != b.lacks_weights and not arguments.fake:
            without, other = (without_secrets(file.name) for file in ((a, b) if a.lacks_weights else (b, a)))
            lines.append(f"weights: {without} leaves them out, and {other} does not")
        with warnings.catch_warnings(record=True) as caught:
            loaded = [file.load(meta=arguments.meta, fake=arguments.fake or bool(lines)) for file in (a, b)]
    lines += differences(*loaded, meta=arguments.meta)
    left_out = [warning.message for warning in caught if isinstance(warning.message, MetadataWarning)]
    if left_out and arguments.meta and not lines:
        reason = left_out[0].args[0]
        raise UsageError(
            Phrase("cannot tell if they are the same, since ", reason, " To compare the rest, pass --no-meta.")
        )
    for message in {str(message): message for message in left_out}.values():
        warnings.warn(message, stacklevel=1)
    for line in lines:
        terminal.say(line)
    return 1 if lines else 0
