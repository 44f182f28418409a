"""Weights where people keep them: a safetensors file, the index of its shards, or a model's folder."""

import contextlib
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from graphpickle._codec.tensors.externals import has_its_weights
from graphpickle._format.files import clean_path, file_errors
from graphpickle._format.sources import file_source
from graphpickle._format.tables import DATA, EXTERNAL, Tables
from graphpickle._format.urls import as_url, file_system, url_errors, without_secrets
from graphpickle.errors import StateDictError, UsageError

_ENDING, _INDEX_ENDING = ".safetensors", ".safetensors.index.json"
_USUAL_NAMES = ("model", "diffusion_pytorch_model")
_HEADER_START = 8  # after its length
_SHARD = re.compile(r"-\d+-of-\d+\.safetensors$")


class Checkpoint:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._library = safetensors_library()
        place = as_url(location) or str(clean_path(location))
        if (names := _listing(place)) is not None:
            chosen = [_beside(f"{place.rstrip('/')}/", name) for name in _choose(without_secrets(place), names)]
        else:
            chosen = [place]
        self._index = _read_index(chosen[0]) if without_secrets(chosen[0]).lower().endswith(".json") else None
        self.shards = chosen if self._index is None else list(dict.fromkeys(self._index.values()))

    def names(self) -> set[str]:
        """The keys of all its tensors. Call it only once they have been read."""
        if self._index is not None:
            return set(self._index)
        return {key for shard in self.shards for key in _keys_in(shard)}

    def read(self, devices: Mapping[str, str | None], *, mapped: bool = False) -> dict[str, torch.Tensor]:
        """These keys, each on its device, if any. One shard is open at a time, and one that has none is not opened."""
        state: dict[str, torch.Tensor] = {}
        index = self._index
        needed = {shard for key, shard in index.items() if key in devices} if index else set(self.shards)
        for shard in filter(needed.__contains__, self.shards):
            with _local_copy(shard) as path, self._opened(path, without_secrets(shard)) as file:
                for key in file.keys():  # noqa: SIM118  (it is no dict)
                    if key in devices and (index is None or index.get(key) == shard):
                        tensor = file.get_tensor(key)  # it lies in a mapping of the file
                        state[key] = tensor.to(devices[key] or tensor.device, copy=not mapped)
        return state

    @contextlib.contextmanager
    def _opened(self, path: str, name: str) -> Iterator[Any]:
        with file_errors("read", name), open(path, "rb"):
            pass  # the library's own error says nothing of the cause
        try:
            with self._library.safe_open(path, framework="pt", device="cpu") as file:
                yield file
        except (self._library.SafetensorError, OSError) as error:
            raise StateDictError(
                f"{name} cannot be read as safetensors ({error!s:.200})", remedy="Check that it is one, and whole."
            ) from error


def read_checkpoint(
    location: str | os.PathLike[str], tables: Tables, *, fake: bool, mapped: bool
) -> dict[str, torch.Tensor]:
    """What the payload leaves out. Each tensor goes straight to its device, so the host never holds them all."""
    if tables.externals is None:
        raise has_its_weights()
    devices: dict[str, str | None] = {}
    for key, operand in tables.externals or ():
        kind = tables.tensor_storage_kind(operand) if isinstance(operand, int) and operand < 0 and not fake else None
        devices[key] = kind.device if kind is not None and kind.source in (DATA, EXTERNAL) else None
    return Checkpoint(location).read(devices, mapped=mapped or fake)


def safetensors_library() -> ModuleType:
    try:
        import safetensors.torch
    except ImportError:
        raise UsageError(
            "this needs the safetensors package", remedy="Run: pip install 'graphpickle[safetensors]'"
        ) from None
    return safetensors


def _listing(place: str) -> list[str] | None:
    """The names in a folder, or None for a file."""
    if not as_url(place):
        with file_errors("read", place):
            return sorted(os.listdir(place)) if os.path.isdir(place) else None
    if without_secrets(place).lower().endswith((_ENDING, ".json")):
        return None
    files, path = file_system(place)
    with url_errors("list", place):
        return sorted(posixpath.basename(name.rstrip("/")) for name in files.ls(path, detail=False))


def _choose(folder: str, names: list[str]) -> list[str]:
    """The one set of weights in a folder: an index, a file, or shards that have lost their index."""
    indexes = [name for name in names if name.endswith(_INDEX_ENDING)]
    shards = [name for name in names if _SHARD.search(name)]
    whole = indexes + [name for name in names if name.endswith(_ENDING) and name not in shards]
    usual = [name for name in whole if name.removesuffix(_INDEX_ENDING).removesuffix(_ENDING) in _USUAL_NAMES]
    if len(usual or whole) == 1:
        return usual or whole
    if not whole and len({re.sub(r"-\d+-of-", "-", name) for name in shards}) == 1:
        return shards
    if whole or shards:
        raise StateDictError(
            f"{folder} holds several sets of weights: {(whole or shards)[:6]}", remedy="Name one of them."
        )
    raise StateDictError(
        f"{folder} holds no safetensors file",
        remedy="Name the folder that does. Weights in a .bin or .pt file are a pickle: load those with torch.load.",
    )


def _read_index(place: str) -> dict[str, str]:
    """By key: where its shard is."""
    with file_source(place) as source:
        text = bytes(source.read(0, source.size))
    try:
        names = dict(json.loads(text)["weight_map"])
    except (ValueError, LookupError, TypeError, RecursionError):
        names = {}
    if not names or not all(type(name) is str for name in names.values()):
        raise StateDictError(
            f"{without_secrets(place)} is not an index of safetensors shards",
            remedy=f"Name the model's folder, or its file that ends in {_INDEX_ENDING} or {_ENDING}.",
        )
    for name in set(names.values()):
        if name.startswith("/") or ".." in name.split("/") or ":" in name:
            raise StateDictError(
                f"{without_secrets(place)} names the shard {name!r:.200}, which is outside its folder",
                remedy="Keep the shards beside their index.",
            )
    return {key: _beside(place, name) for key, name in names.items()}


def _keys_in(shard: str) -> set[str]:
    """From the header, which the library reads only in a local file. The shard is known to be sound."""
    with file_source(shard) as source:
        header = source.read(_HEADER_START, int.from_bytes(source.read(0, _HEADER_START), "little"))
        return json.loads(bytes(header)).keys() - {"__metadata__"}


def _beside(place: str, name: str) -> str:
    path, mark, query = place.partition("?") if as_url(place) else (place, "", "")
    return posixpath.join(posixpath.dirname(path), name) + mark + query


@contextlib.contextmanager
def _local_copy(place: str) -> Iterator[str]:
    if not as_url(place):
        yield place
        return
    files, path = file_system(place)
    with tempfile.TemporaryDirectory(prefix="graphpickle-") as folder:
        copy = os.path.join(folder, "shard")
        with url_errors("read", place):
            files.get_file(path, copy)
        yield copy
