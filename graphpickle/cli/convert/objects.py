"""The conversions that load a file's objects and write them again."""

import argparse
import dataclasses
import io
import warnings

from graphpickle.cli import terminal
from graphpickle.cli.convert import pt2, safetensors
from graphpickle.cli.files import is_stream, open_output, require_other_file
from graphpickle.cli.loading import PayloadFile, payload_file, sole_graph
from graphpickle.errors import ConversionError, GraphPickleWarning
from graphpickle.options import Options
from graphpickle.pickler import dump, dumps, loads
from graphpickle.tools.conversion.weights import checkpoint_keys
from graphpickle.tools.flexflow import to_flexflow


def read_object(arguments: argparse.Namespace, source: str, target: str) -> tuple[object, str]:
    """What the input holds, and which of its tensor data a payload made from it is to hold."""
    tensors = arguments.tensors
    if source == "gpk":
        with payload_file(arguments.input, arguments) as file:
            if tensors is None and target == "gpk" and file.lacks_weights and arguments.weights is None:
                tensors = "external"
            root = _read_payload(file, arguments, target, tensors)
    else:
        root = _read_foreign(arguments, source)
    return root, tensors or "real"


def convert(arguments: argparse.Namespace, source: str, target: str, options: Options) -> None:
    root, tensors = read_object(arguments, source, target)
    if target == "gpk":
        with open_output(arguments.output) as out, terminal.progress_bar(f"writing {arguments.output}") as progress:
            dump(root, out, dataclasses.replace(options, tensors=tensors), progress=progress)
    elif target == "pt2":
        pt2.write(root, arguments.output)
    elif target == "safetensors":
        safetensors.write(root, arguments.output)
    else:
        text = to_flexflow(sole_graph(root), strict=not arguments.inexact)
        with open_output(arguments.output) as out:
            out.write(text.encode())


def _read_payload(file: PayloadFile, arguments: argparse.Namespace, target: str, tensors: str | None) -> object:
    meta = target != "safetensors"
    if target == "ff":
        return file.load_for_text(meta=True, fake=tensors == "fake" or file.lacks_weights)
    if tensors == "fake":
        return file.load(fake=True)
    needs_weights = target != "gpk" or tensors == "real" or arguments.weights is not None
    if needs_weights and file.weights.are_fake():
        raise _without_data(file.name)
    if arguments.weights is None:
        if needs_weights and file.lacks_weights:
            raise ConversionError(f"{file.name} leaves out its weights", remedy="Pass --weights FILE.safetensors.")
        return file.load(meta=meta)
    if not file.lacks_weights:
        require_other_file(arguments.output, file.name)
        return _with_weights(file.load(meta=meta), arguments)
    return _load_with(file, arguments, meta=meta)


def _without_data(name: str) -> ConversionError:
    return ConversionError(
        f"the weights of {name} are fake or on the meta device, so it has no data and cannot take any",
        remedy="Start from the original; to keep weights apart, use --drop-weights.",
    )


def _read_foreign(arguments: argparse.Namespace, source: str) -> object:
    root = pt2.read(arguments) if source == "pt2" else safetensors.read(arguments.input)
    if arguments.weights is not None:
        return _with_weights(root, arguments)
    if arguments.device is None:
        return root
    data = dumps(root, Options(compress_weights=False))
    return loads(data, device=arguments.device, trusted=arguments.trust, limits=arguments.limits)


def _with_weights(root: object, arguments: argparse.Namespace) -> object:
    """Through a payload without weights, whose load checks names, shapes and dtypes, and keeps what is tied."""
    file = PayloadFile(arguments.input, io.BytesIO(dumps(root, Options(tensors="external"))), arguments)
    if not file.lacks_weights:
        raise ConversionError(f"{file.name} holds no module with a state_dict", remedy="Leave out --weights.")
    return _load_with(file, arguments, meta=True)


def _load_with(file: PayloadFile, arguments: argparse.Namespace, *, meta: bool) -> object:
    name, ignored = arguments.weights, arguments.ignore_key
    if not file.weights.can_take_data():
        raise _without_data(file.name)
    piped = safetensors.read(name) if is_stream(name) else None
    root = file.load(meta=meta, state_dict=name if piped is None else piped, ignore_keys=ignored)
    if unused := sorted((checkpoint_keys(name) if piped is None else piped.keys()) - file.weights.left_out):
        message = f"the model has no place for {len(unused)} of the tensors in {name}, such as {unused[0]!r}."
        warnings.warn(message, GraphPickleWarning, stacklevel=1)
    return root
