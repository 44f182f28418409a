"""Data for a device that this machine lacks: a fake tensor on the device, saved with the data of one on the host."""

from typing import TypeVar

from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")

ON_HOST = WeakIdKeyDictionary()
"""By fake tensor: a real one of the same layout."""


def saved_as(tensor: T) -> T:
    """The tensor whose data a save writes for this one."""
    return ON_HOST[tensor] if tensor in ON_HOST else tensor  # noqa: SIM401  (get refuses what has no weak reference)
