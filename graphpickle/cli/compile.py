"""`graphpickle compile`."""

import argparse
import warnings

from torch.export import ExportedProgram

from graphpickle.cli import terminal
from graphpickle.cli.convert.objects import read_object
from graphpickle.cli.files import ending, is_same_file, open_output, require_other_file, require_other_weights
from graphpickle.compiled import compiling
from graphpickle.compiled.program import CompiledProgram
from graphpickle.compiled.torch_private.lowering import inductor_settings
from graphpickle.errors import ConversionError, MetadataWarning, Phrase, UsageError
from graphpickle.options import Options
from graphpickle.pickler import dump


def run(arguments: argparse.Namespace) -> int:
    source = "pt2" if ending(arguments.input) == "pt2" else "gpk"
    options = dict(arguments.option)
    inductor_settings(options)  # a mistake is reported before anything is read
    if ending(arguments.output) in ("pt2", "safetensors", "ff", "so"):
        raise UsageError(
            f"compile writes a payload, and {arguments.output!r} would hide that", remedy="End it in .gpk."
        )
    require_other_weights(arguments.output, arguments.weights)
    if source == "pt2" or arguments.plain_containers:
        require_other_file(arguments.output, arguments.input)
    # Opened first, so that a folder that is missing costs no compilation.
    with open_output(arguments.output) as out, warnings.catch_warnings():
        if is_same_file(arguments.input, arguments.output):
            warnings.simplefilter("error", MetadataWarning)
        try:
            terminal.report("[1/3] reading", arguments.input)
            root, tensors = read_object(arguments, source, "gpk")
            terminal.report("[2/3] compiling", "this can take some minutes")
            with terminal.clock("compiling"):
                root = _compiled(root, options, arguments.input)
            terminal.report("[3/3] writing", arguments.output)
            saving = Options(tensors=tensors, compress_weights=arguments.compress is not False)
            with terminal.progress_bar(f"writing {arguments.output}") as progress:
                dump(root, out, saving, progress=progress)
        except MetadataWarning as warning:
            problem = Phrase("the file was not replaced, since ", warning.args[0], " Or write to another file.")
            raise ConversionError(problem) from None
    return 0


def _compiled(root: object, options: dict[str, object], name: str) -> object:
    """A program is often saved beside its example inputs, which stay."""
    done: dict[int, CompiledProgram] = {}

    def replaced(value: object) -> object:
        if isinstance(value, ExportedProgram | CompiledProgram):
            if id(value) not in done:
                done[id(value)] = compiling.compile(value, **options)
            return done[id(value)]
        return value

    result = replaced(root)
    if type(root) is dict:
        result = {key: replaced(value) for key, value in root.items()}
    elif type(root) is list or type(root) is tuple:
        result = type(root)(map(replaced, root))
    if not done:
        raise ConversionError(
            f"{name} holds a {type(root).__name__}, and no ExportedProgram",
            remedy="Save the result of torch.export.export(model, example_inputs).",
        )
    return result
