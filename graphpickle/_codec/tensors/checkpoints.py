"""Weights where people keep them: a safetensors file, the index of its shards, or a model's folder."""

import contextlib
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch

from graphpickle._format.files import clean_path, file_errors, missing_content
from graphpickle._format.redaction import without_secrets
from graphpickle._format.sources import file_source
from graphpickle._format.tables import DATA, EXTERNAL, Tables
from graphpickle._format.urls import as_url, download, list_folder
from graphpickle.errors import StateDictError, UsageError

_ENDING, _INDEX_ENDING = ".safetensors", ".safetensors.index.json"
_USUAL_NAMES = ("model", "diffusion_pytorch_model")
_HEAD_BYTES = 256
_SHARD = re.compile(r"-\d+-of-\d+\.safetensors$")


class Checkpoint:
    def __init__(self, location: str | os.PathLike[str], rename: Callable[[str], str] = str) -> None:
        self._library, self._rename = safetensors_library(), rename
        place = as_url(location) or str(clean_path(location))
        if (names := _listing(place)) is not None:
            chosen = [_inside(place, name) for name in _choose(without_secrets(place), names)]
        else:
            chosen = [place]
        is_index = without_secrets(chosen[0]).lower().endswith(".json")
        self._index = {rename(key): shard for key, shard in _read_index(chosen[0]).items()} if is_index else None
        self.shards = chosen if self._index is None else list(dict.fromkeys(self._index.values()))
        self._names: set[str] = set()  # of the shards that have been opened

    def names(self) -> set[str]:
        """The keys of all its tensors."""
        if self._index is None and not self._names:
            self.read({})
        return set(self._index or self._names)

    def read(self, devices: Mapping[str, str | None], *, mapped: bool = False) -> dict[str, torch.Tensor]:
        """These keys, each on its device, if any. One shard is open at a time, and one that has none is not opened."""
        state: dict[str, torch.Tensor] = {}
        index = self._index
        needed = {shard for key, shard in index.items() if key in devices} if index else set(self.shards)
        for shard in filter(needed.__contains__, self.shards):
            with _local_copy(shard) as path, self._opened(path, shard) as file:
                for stored in file.keys():  # noqa: SIM118  (it is no dict)
                    self._names.add(key := self._rename(stored))
                    if key in devices and (index is None or index.get(key) == shard):
                        tensor = file.get_tensor(stored)  # it lies in a mapping of the file
                        state[key] = tensor.to(devices[key] or tensor.device, copy=not mapped)
        return state

    @contextlib.contextmanager
    def _opened(self, path: str, shard: str) -> Iterator[Any]:
        name = without_secrets(shard)
        # The library's own error says nothing of these causes.
        with file_errors("read", shard), open(path, "rb") as raw:
            _require_content(raw.read(_HEAD_BYTES), f"{name} cannot be read as safetensors")
        try:
            with self._library.safe_open(path, framework="pt", device="cpu") as file:
                yield file
        except (self._library.SafetensorError, OSError) as error:
            raise StateDictError(
                f"{name} cannot be read as safetensors ({error!s:.200})", remedy="Check that it is one, and whole."
            ) from error


def read_checkpoint(checkpoint: Checkpoint, tables: Tables, *, fake: bool, mapped: bool) -> dict[str, torch.Tensor]:
    """What the payload leaves out. Each tensor goes straight to its device, so the host never holds them all."""
    devices: dict[str, str | None] = {}
    for key, operand in tables.externals or ():
        kind = tables.tensor_storage_kind(operand) if isinstance(operand, int) and operand < 0 and not fake else None
        devices[key] = kind.device if kind is not None and kind.source in (DATA, EXTERNAL) else None
    return checkpoint.read(devices, mapped=mapped or fake)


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
    return list_folder(place)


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
    problem = f"{without_secrets(place)} is not an index of safetensors shards"
    _require_content(text, problem)
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StateDictError(
            f"{problem}: it is not valid JSON ({error!s:.200})", remedy="Repair it, or download it again."
        ) from None
    if not isinstance(index, dict) or "weight_map" not in index:
        raise StateDictError(
            f"{problem}: it has no weight_map",
            remedy=f"Name the index that was saved with the shards, or a file that ends in {_ENDING}.",
        )
    names = index["weight_map"]
    if not (isinstance(names, dict) and names and all(type(name) is str for name in names.values())):
        cause = "does not map keys to the names of files" if names else "is empty"
        raise StateDictError(f"{problem}: its weight_map {cause}", remedy="Save the model again, or download it again.")
    for name in set(names.values()):
        if name.startswith("/") or ".." in name.split("/") or ":" in name:
            raise StateDictError(
                f"{without_secrets(place)} names the shard {name!r:.200}, which is outside its folder",
                remedy="Keep the shards beside their index.",
            )
    return {key: _beside(place, name) for key, name in names.items()}


def _require_content(head: bytes, problem: str) -> None:
    if found := missing_content(head):
        raise StateDictError(f"{problem}: {found[0]}", remedy=found[1])


def _split_query(place: str) -> tuple[str, str]:
    path, mark, query = place.partition("?") if as_url(place) else (place, "", "")
    return path, mark + query


def _inside(folder: str, name: str) -> str:
    path, query = _split_query(folder)
    return posixpath.join(path, name) + query


def _beside(place: str, name: str) -> str:
    path, query = _split_query(place)
    return posixpath.join(posixpath.dirname(path), name) + query


@contextlib.contextmanager
def _local_copy(place: str) -> Iterator[str]:
    if not as_url(place):
        yield place
        return
    with tempfile.TemporaryDirectory(prefix="graphpickle-") as folder:
        copy = os.path.join(folder, "shard")
        download(place, copy)
        yield copy
