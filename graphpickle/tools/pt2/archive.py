"""The zip file: which programs it has, and where their parts lie in the three layouts that torch has written."""

import json
import zipfile
from typing import Any, BinaryIO, NamedTuple

import torch

from graphpickle.errors import Argument, ConversionError, Phrase
from graphpickle.options import Limits

_WHOLE = "Pass a file that torch.export.save wrote."
_SMALL_FILE = 1 << 26  # it may compress as well as it likes
_FLAT_PROGRAM = "serialized_exported_program.json"  # until torch 2.7
_READ_BYTES = 1 << 24


def needs_running(what: str) -> ConversionError:
    return ConversionError(
        f"{what}, and reading that could run code",
        remedy=Phrase("If you would run the file as a program, pass ", Argument("trust_pt2", True), "."),
    )


class Records(NamedTuple):
    """The names of a program's parts. Weights and constants are a config in JSON, or in older files one pickle."""

    graph: str
    weights: str
    constants: str
    example_inputs: str


class Archive:
    def __init__(self, file: BinaryIO, name: str, limits: Limits) -> None:
        if not zipfile.is_zipfile(file):
            raise ConversionError(f"{name} is not a whole .pt2 archive", remedy=_WHOLE)
        self._zip, self.limits = zipfile.ZipFile(file), limits
        entries = self._zip.infolist()
        is_flat = _FLAT_PROGRAM in self._zip.namelist()
        self._entries = {e.filename if is_flat else e.filename.partition("/")[2]: e for e in entries if not e.is_dir()}
        if not is_flat and "archive_format" not in self._entries:
            raise ConversionError(f"{name} is another kind of zip file", remedy=_WHOLE)
        require_modest_size(self._zip, file.seek(0, 2), limits)
        if "archive_version" in self._entries and (version := self.read("archive_version").strip()) != b"0":
            raise ConversionError(
                f"{name} has the archive version {version!r:.20}, and only 0 is known", remedy="Upgrade graphpickle."
            )
        if "byteorder" in self._entries and self.read("byteorder") != b"little":
            raise ConversionError(f"{name} holds big-endian weights", remedy="Export it on a little-endian machine.")

    def programs(self) -> dict[str, Records]:
        if _FLAT_PROGRAM in self._entries:
            parts = [
                self._either(f"serialized_{part}.pt", f"serialized_{part}.json") for part in ("state_dict", "constants")
            ]
            return {"model": Records(_FLAT_PROGRAM, parts[0], parts[1], "serialized_example_inputs.pt")}
        return {
            name: Records(
                f"models/{name}.json",
                self._either(f"data/weights/{name}.pt", f"data/weights/{name}_weights_config.json"),
                self._either(f"data/constants/{name}.pt", f"data/constants/{name}_constants_config.json"),
                f"data/sample_inputs/{name}.pt",
            )
            for name in (entry.removesuffix(".json") for entry in self._below("models/") if entry.endswith(".json"))
        }

    def aoti_models(self) -> list[str]:
        return sorted({entry.partition("/")[0] for entry in self._below("data/aotinductor/")})

    def other_files(self) -> list[str]:
        return sorted([*self._below("extra/"), *self._below("extra_files/"), *self._below("data/executorch/")])

    def _below(self, folder: str) -> list[str]:
        return [entry.removeprefix(folder) for entry in self._entries if entry.startswith(folder)]

    def _either(self, first: str, second: str) -> str:
        return first if first in self._entries else second

    def read(self, record: str) -> bytes:
        return self._zip.read(self._entries[record])

    def read_json(self, record: str) -> Any:
        self.limits.enforce("max_decompressed_bytes", self._entries[record].file_size)
        return json.loads(self.read(record))

    def read_storage(self, record: str) -> torch.UntypedStorage:
        memory = torch.empty(self._entries[record].file_size, dtype=torch.uint8, device="cpu")
        with self._zip.open(self._entries[record]) as file:
            for start in range(0, len(memory), _READ_BYTES):
                part = bytearray(file.read(_READ_BYTES))
                memory[start : start + _READ_BYTES] = torch.frombuffer(part, dtype=torch.uint8)
        return memory.untyped_storage()


def require_modest_size(archive: zipfile.ZipFile, stored_bytes: int, limits: Limits) -> None:
    """torch stores its records raw, so only a file that was packed again can grow as it is read."""
    total = sum(entry.file_size for entry in archive.infolist())
    limits.enforce("max_tensor_bytes", total)
    if total > _SMALL_FILE:
        limits.enforce("max_compression_ratio", total // stored_bytes)
