"""`graphpickle compile`."""

import argparse
import copy
import functools
import warnings
from collections.abc import Callable

from torch.export import ExportedProgram

from graphpickle.cli import terminal
from graphpickle.cli.convert.objects import read_object
from graphpickle.cli.files import ending, is_same_file, open_output, require_other_file, require_other_weights
from graphpickle.cli.loading import payload_file
from graphpickle.compiled.program import CompiledProgram
from graphpickle.compiling import building, placing
from graphpickle.errors import ConversionError, MetadataWarning, Phrase, UsageError
from graphpickle.options import Options
from graphpickle.pickler import Placement, dump


def run(arguments: argparse.Namespace) -> int:
    source = "pt2" if ending(arguments.input) == "pt2" else "gpk"
    options = dict(arguments.option)
    # A mistake in these is reported before anything is read.
    targets = building.as_targets(arguments.target or None)
    building.inductor_settings(options, is_for_target=bool(targets))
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
            root, tensors, device = _read(arguments, source)
            terminal.report("[2/3] compiling", "this can take some minutes")
            with terminal.clock("compiling"):
                compile = functools.partial(building.compile, target=targets or None, device=device, **options)
                root = _compiled(root, compile, device, arguments.input)
            terminal.report("[3/3] writing", arguments.output)
            saving = Options(tensors=tensors, compress_weights=arguments.compress is not False)
            with terminal.progress_bar(f"writing {arguments.output}") as progress:
                dump(root, out, saving, progress=progress)
        except MetadataWarning as warning:
            problem = Phrase("the file was not replaced, since ", warning.args[0], " Or write to another file.")
            raise ConversionError(problem) from None
    return 0


def _read(arguments: argparse.Namespace, source: str) -> tuple[object, str, Placement]:
    """What IN holds, which tensor data OUT is to hold, and where `compile` has yet to move its programs.

    A target's device may be absent, so the file is then read onto the host. Weights that it leaves out become fake.
    """
    if source != "gpk" or arguments.weights is not None:
        if not arguments.target or arguments.device is None:
            return *read_object(arguments, source, "gpk"), None
        on_host = copy.copy(arguments)
        on_host.device = "cpu" if source == "gpk" else None
        return *read_object(on_host, source, "gpk"), arguments.device
    with payload_file(arguments.input, arguments) as file:
        tensors = "external" if file.lacks_weights else "real"
        accelerators = sorted(file.weights.devices - {"cpu", "meta"})
        device = arguments.device or (accelerators[0] if len(accelerators) == 1 else None)
        are_several = accelerators and not isinstance(device, str)  # on the host they could not be told apart
        if are_several or not (arguments.target or "meta" in file.weights.devices):
            return file.load(real_constants=True), tensors, None
        return file.load(device=dict.fromkeys(accelerators, "cpu") or None, real_constants=True), tensors, device


def _compiled(root: object, compile: Callable[..., CompiledProgram], device: Placement, name: str) -> object:
    """A program is often saved beside its example inputs, which stay."""
    done: dict[int, CompiledProgram] = {}

    def replaced(value: object) -> object:
        if isinstance(value, ExportedProgram | CompiledProgram):
            if id(value) not in done:
                done[id(value)] = compile(value)
            return done[id(value)]
        return value if device is None else placing.fake_copy(value, device)

    result: object
    if type(root) is dict:
        result = {key: replaced(value) for key, value in root.items()}
    elif type(root) is list or type(root) is tuple:
        result = type(root)(map(replaced, root))
    else:
        result = replaced(root)
    if not done:
        raise ConversionError(
            f"{name} holds a {type(root).__name__}, and no ExportedProgram",
            remedy="Save the result of torch.export.export(model, example_inputs).",
        )
    return result
