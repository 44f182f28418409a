"""`graphpickle convert`: what may be asked, and the one conversion that builds nothing."""

import argparse
import warnings

from graphpickle.cli import terminal
from graphpickle.cli.arguments import FILE_FORMATS, device_targets
from graphpickle.cli.files import (
    ending,
    is_same_file,
    open_input,
    open_output,
    output_format,
    require_other_file,
    require_other_weights,
)
from graphpickle.errors import ConversionError, MetadataWarning, Phrase, UsageError
from graphpickle.options import Options
from graphpickle.tools.conversion.repacking import recompress

# By the attribute of each flag that only some outputs take: its name, and those formats.
_FLAGS = {
    "tensors": ("--tensors, --fake or --drop-weights", ("gpk", "ff")),
    "compress": ("--compress or --no-compress", ("gpk",)),
    "level": ("--level", ("gpk",)),
    "inexact": ("--inexact", ("ff",)),
}


def run(arguments: argparse.Namespace) -> int:
    source = ending(arguments.input) if ending(arguments.input) in FILE_FORMATS else "gpk"
    in_place = is_same_file(arguments.input, arguments.output)
    default = source if in_place or arguments.output == "-" else None
    target = output_format(arguments.output, arguments.to or default, FILE_FORMATS)
    _check(arguments, source, target)
    level = Options.compression_level if arguments.level is None else arguments.level
    options = Options(compress_weights=arguments.compress is not False, compression_level=level)
    changes = arguments.device, arguments.tensors, arguments.weights
    if source == target == "gpk" and changes == (None, None, None) and not arguments.plain_containers:
        _recompress(arguments, options)
        return 0
    from graphpickle.cli.convert.objects import convert

    with warnings.catch_warnings():
        if in_place:
            warnings.simplefilter("error", MetadataWarning)
        try:
            convert(arguments, source, target, options)
        except MetadataWarning as warning:
            problem = Phrase("the file was not replaced, since ", warning.args[0], " Or write to another file.")
            raise ConversionError(problem) from None
    return 0


def _check(arguments: argparse.Namespace, source: str, target: str) -> None:
    if source == "ff":
        raise UsageError(
            "a .ff file has no weights or shapes, and cannot be read back", remedy="Convert the original payload."
        )
    for attribute, (flag, formats) in _FLAGS.items():
        is_given = arguments.inexact if attribute == "inexact" else getattr(arguments, attribute) is not None
        if is_given and target not in formats:
            raise UsageError(
                f"{flag} does not apply to a .{target} file", remedy=f"Leave it out, or write a .{formats[0]} file."
            )
    if source == "safetensors" and (target != "gpk" or arguments.weights is not None):
        raise UsageError(
            "a safetensors file holds no graph", remedy="Give it to a payload: convert IN.gpk OUT --weights FILE."
        )
    if arguments.weights is not None and arguments.tensors in ("fake", "external"):
        raise UsageError("--weights adds what --drop-weights and --fake leave out", remedy="Pass one of them.")
    require_other_weights(arguments.output, arguments.weights)
    devices = device_targets(arguments)
    drops_data = arguments.tensors in ("fake", "external") or any(device.startswith("meta") for device in devices)
    if drops_data or arguments.plain_containers or not source == target == "gpk":
        require_other_file(arguments.output, arguments.input)


def _recompress(arguments: argparse.Namespace, options: Options) -> None:
    with (
        open_input(arguments.input) as file,
        open_output(arguments.output) as out,
        terminal.progress_bar(f"writing {arguments.output}") as progress,
    ):
        recompress(file, out, options, arguments.limits, progress)
