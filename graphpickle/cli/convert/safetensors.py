"""Weights to and from safetensors."""

import io
import shutil
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from graphpickle._format.files import clean_path, missing_content
from graphpickle._format.urls import as_url
from graphpickle.cli.files import open_input, open_output
from graphpickle.cli.remedies import first_line
from graphpickle.errors import ConversionError
from graphpickle.tools.conversion.weights import is_plain_with_data, state_dict_in


def read(name: str) -> dict[str, torch.Tensor]:
    library = _library()
    with open_input(name) as file:
        if found := missing_content(file.read(256)):
            raise ConversionError(f"{name} cannot be read as safetensors: {found[0]}", remedy=found[1])
        file.seek(0)
        try:
            return library.load_file(file.name) if isinstance(file, io.BufferedReader) else library.load(file.read())
        except Exception as error:
            raise ConversionError(
                f"{name} cannot be read as safetensors ({first_line(error)})", remedy="Check that it is one, and whole."
            ) from error


def write(root: object, name: str) -> None:
    library = _library()
    state = state_dict_in(root)
    if not state:
        raise ConversionError(
            "the payload has no state_dict, so there are no weights to write",
            remedy="A graph from torch.compile takes them as inputs; save the model's own state_dict instead.",
        )
    used: set[int] = set()
    tensors = {key: _own_memory(key, value, used) for key, value in state.items()}
    # The library streams only to a path, and to one that it replaces, so its file is copied into the atomic one.
    with open_output(name) as out, tempfile.TemporaryDirectory(prefix=".gpk-", dir=_folder(name)) as scratch:
        path = Path(scratch, "weights")
        try:
            library.save_file(tensors, path, metadata={"format": "pt"})
        except Exception as error:
            raise ConversionError(
                f"safetensors cannot write the weights ({first_line(error)})", remedy="Keep them in a .gpk file."
            ) from error
        with path.open("rb") as written:
            shutil.copyfileobj(written, out, 1 << 20)


def _folder(name: str) -> Path | None:
    path = clean_path(name)
    return None if name == "-" or as_url(name) or (path.exists() and not path.is_file()) else path.parent


def _own_memory(key: object, value: object, used: set[int]) -> torch.Tensor:
    """safetensors cannot share memory, so tied weights are written under each key. A load ties them again."""
    if not (isinstance(key, str) and isinstance(value, torch.Tensor) and is_plain_with_data(value)):
        raise ConversionError(
            f"safetensors holds only ordinary tensors with data, and {key!r} is not one",
            remedy="Keep it in a .gpk file.",
        )
    tensor = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if tensor.untyped_storage().data_ptr() in used or tensor.untyped_storage().nbytes() != tensor.nbytes:
        tensor = tensor.clone()
    used.add(tensor.untyped_storage().data_ptr())
    return tensor


def _library() -> ModuleType:
    try:
        import safetensors.torch
    except ImportError:
        raise ConversionError(
            "this needs the safetensors package", remedy="Run: pip install 'graphpickle[safetensors]'"
        ) from None
    return safetensors.torch
