"""The `device=` argument, as a map from saved devices to new ones. Devices are text, as torch may not know them."""

import numbers
import re
from collections.abc import Mapping

import torch

from graphpickle._devices import presence
from graphpickle._devices.backends import is_accelerator, kind_of
from graphpickle._format.validate.values import DEVICE
from graphpickle.errors import Argument, DeviceError, Phrase, UsageError


def device_name(device: object) -> str:
    """The clean form of what a caller wrote for one device."""
    if isinstance(device, bool) or not isinstance(device, str | numbers.Integral | torch.device):
        raise UsageError(
            f"{device!r} is not a device",
            remedy='Pass a name such as "cuda:0", an index, a torch.device, or a map of those.',
        )
    text = re.sub(r"\s*:\s*", ":", str(device).strip().lower())
    if re.fullmatch(r"-?\d+", text):
        text = f"{presence.accelerator_kind()}:{text}"
    presence.require_name(kind_of(text))
    if not DEVICE.fullmatch(text):
        raise DeviceError(
            f"the index of the device {text!r} is not a number from 0 to 127", remedy='Write it as in "cuda:0".'
        )
    return text if is_accelerator(text) else kind_of(text)


def requested(device: object) -> str | dict[str, str]:
    if not isinstance(device, Mapping):
        return device_name(device)
    pairs: dict[str, str] = {}
    for key, value in device.items():
        source, destination = device_name(key), device_name(value)
        if pairs.setdefault(source, destination) != destination:
            problem = Phrase(Argument("device"), f" sends {source} both to {pairs[source]} and to {destination}")
            raise UsageError(problem, remedy="Keep one.")
    return pairs


def numbered(device: str) -> str:
    """Equal for two spellings of one saved device."""
    kind, _, index = device.partition(":")
    return f"{kind}:{index or 0}" if is_accelerator(kind) else kind


class Moves:
    """Where each saved device goes. `saved` holds those that the payload uses."""

    def __init__(self, pairs: dict[str, str], saved: set[str], *, keeps_indices: bool) -> None:
        self._pairs, self._saved, self._keeps_indices = pairs, saved, keeps_indices
        self.named_kinds = set(map(kind_of, pairs))
        # The moves that change the type of device, as (saved type, new type).
        self.crossings = {(kind_of(old), kind_of(self(old))) for old in saved if self.crosses(old)}

    def __call__(self, device: str) -> str:
        kind, _, index = device.partition(":")
        exact = self._pairs.get(numbered(device))
        destination = exact or self._pairs.get(kind)
        if destination is None:
            return device
        if ":" in destination or not is_accelerator(destination) or destination == device:
            return destination
        if self._keeps_indices and not exact and index:
            return f"{destination}:{index}"
        return f"{destination}:{presence.current_index(destination)}"

    def crosses(self, device: str) -> bool:
        return kind_of(self(device)) != kind_of(device)

    def new_kinds(self, kind: str) -> set[str]:
        """The types that saved devices of this type have afterwards."""
        devices = [device for device in self._saved if kind_of(device) == kind]
        return {kind_of(self(device)) for device in devices or [kind]}
