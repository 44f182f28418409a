"""A machine to build for, read from what `graphpickle machine` printed on it."""

import json
import os
import re
from collections.abc import Collection, Mapping

import torch

from graphpickle._compiler import machine
from graphpickle._format.files import missing_content
from graphpickle._format.redaction import without_secrets
from graphpickle._format.sources import file_source
from graphpickle.errors import UsageError

Description = Mapping[str, str] | str | os.PathLike[str]

_DESCRIBE_AGAIN = "Run `graphpickle machine > FILE` on the machine that is to serve, and pass that file unchanged."
_LARGEST_FILE = 1 << 20
_OLDEST_GPU = 7  # Triton's, as a major compute capability
_GPU = re.compile(r"(?P<name>.+);(?P<properties>(?: \w+=\d{1,9})+)")


class Target:
    """Raises UsageError for a description that is damaged, or that this process cannot build for."""

    def __init__(self, description: Description) -> None:
        is_file = isinstance(description, str | os.PathLike)
        self.name = without_secrets(os.fspath(description)) if is_file else "the target"  # type: ignore[arg-type]
        found = self._read(description) if is_file else description  # type: ignore[arg-type]
        here = machine.describe_machine()
        if not isinstance(found, Mapping) or not all(type(text) is str for pair in found.items() for text in pair):
            raise self._damaged("it does not map names to text")
        if missing := [name for name in here if not found.get(name, "").strip() and name != machine.DEVICES]:
            raise self._damaged(f"it has no {missing[0]!r}")
        self._described = dict(found)
        for name in ("torch", "torch commit", "Python"):
            self._require_same(name, found[name], here[name])
        platform, _, self.capability = found["processor"].rpartition(" ")
        if not re.fullmatch(r"[\w. -]*", found[machine.PROCESSOR_FEATURES]) or not platform:
            raise self._damaged("its processor cannot be read")
        self._require_same("system", platform, here["processor"].rpartition(" ")[0])
        self.is_x86 = platform.endswith("x86_64")
        self.features = set(found[machine.PROCESSOR_FEATURES].split())
        self.has_cudnn_attention = found.get(machine.CUDNN_ATTENTION) == "on"
        self.gpus = [int(match[1]) for name in found if (match := re.fullmatch(r"GPU cuda:(\d{1,3})", name))]
        for index in self.gpus:
            self.gpu(index)

    def gpu(self, index: int) -> dict[str, object]:
        """The attributes of its torch.cuda.get_device_properties."""
        match = _GPU.fullmatch(self._described[f"GPU cuda:{index}"])
        numbers = dict(pair.split("=") for pair in match["properties"].split()) if match else {}
        if match is None or not all(int(numbers.get(name, -1)) >= (name != "minor") for name in machine.GPU_PROPERTIES):
            raise self._damaged(f"the properties of its GPU {index} cannot be read")
        return {"name": match["name"], **{name: int(numbers[name]) for name in machine.GPU_PROPERTIES}}

    def built_for(self, devices: Collection[torch.device]) -> dict[str, str]:
        """What describe_machine(devices) gives there. Raises UsageError if it cannot run a program on these devices."""
        names = list(machine.describe_machine())
        for device in sorted(devices, key=str):
            if device.type != "cpu":
                self._require_gpu(device)
                names += [f"GPU {device}", machine.TRITON]
        return {name: self._described.get(name, "") for name in names} | {machine.DEVICES: machine.names_of(devices)}

    def has_this_processor(self) -> bool:
        """Or one that can do more."""
        here = machine.describe_machine()["processor"]
        return self._described["processor"] == here and machine.processor_features() <= self.features

    def _require_gpu(self, device: torch.device) -> None:
        if device.type != "cuda" or torch.version.cuda is None:
            raise UsageError(
                f"kernels for {device} cannot be built for another machine, only those for the CPU and for CUDA",
                remedy="Compile on that machine, without a target.",
            )
        if device.index not in self.gpus:
            raise UsageError(
                f"the program is on {device}, and {self.name} has {f'the GPUs {self.gpus}' if self.gpus else 'no GPU'}",
                remedy="Choose another device, or describe a machine on which that one is visible.",
            )
        if self.gpu(device.index)["major"] < _OLDEST_GPU:  # type: ignore[operator]
            raise UsageError(f"the GPU of {self.name} is too old for Triton", remedy="Serve the graph itself there.")
        self._require_same(machine.TRITON, self._described.get(machine.TRITON, "absent"), machine.triton_version())

    def _require_same(self, name: str, there: str, here: str) -> None:
        if there != here:
            raise UsageError(
                f"{self.name} describes a machine whose {name} is {there!r:.100}, and here it is {here!r}",
                remedy="Compile with the same software as that machine has, best in its own container image.",
            )

    def _read(self, file: str | os.PathLike[str]) -> object:
        with file_source(file) as source:
            text = bytes(source.read(0, min(source.size, _LARGEST_FILE)))
        if found := missing_content(text):
            raise self._damaged(found[0])
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"it is not valid JSON ({error!s:.200})") from None

    def _damaged(self, cause: str) -> UsageError:
        return UsageError(f"{self.name} is not a machine's description: {cause}", remedy=_DESCRIBE_AGAIN)
