"""Moving a payload's tables to other devices, before any tensor is made."""

import warnings
from collections.abc import Callable

import torch

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.saving import own_frames
from graphpickle._devices import presence
from graphpickle._format.payload import Payload, read_payload
from graphpickle._format.tables import FAKE, NOT_LEAF, REQUIRES_GRAD, Tables
from graphpickle._torch.fakes import autograd_works_on
from graphpickle.errors import GraphPickleWarning
from graphpickle.options import Limits

_GRADIENT_FLAGS = REQUIRES_GRAD | NOT_LEAF


def retarget(
    payload: Payload, device: object, limits: Limits, *, fake: bool
) -> tuple[Payload, Callable[[Decoder], None]]:
    """The payload as it is to be decoded, and what remains to be done to the decoded graphs."""
    tables = payload.tables
    if device is None:
        _check_devices(tables, fake=fake, moved=False)
        return payload, lambda decoder: None

    # Imported here, so that a load which moves nothing does not wait for them.
    from graphpickle._devices.moves import requested
    from graphpickle._devices.relocation import Relocation

    request = requested(device)
    described = tables if payload.has_metadata else read_payload(payload.container.source, limits, meta=True).tables
    relocation = Relocation(tables, described, request, limits, fake=fake)
    relocation.move_tables()
    _check_devices(tables, fake=fake, moved=True)
    return payload, relocation.finish


def _check_devices(tables: Tables, *, fake: bool, moved: bool) -> None:
    if all(kind.device == "cpu" for kind in tables.storage_kinds):
        return
    kinds = [tables.storage_kinds[index] for index in set(tables.storages)]
    for device in sorted({kind.device for kind in kinds if kind.source != FAKE and not fake}):
        presence.require_present(device)
    devices = sorted({kind.device for kind in kinds})
    for device in devices:
        presence.require_known(device)
    if fake or moved:
        _drop_gradients(tables, {device for device in devices if not autograd_works_on(torch.device(device))})


def _drop_gradients(tables: Tables, devices: set[str]) -> None:
    """On these devices, torch aborts the process when an operator meets a fake tensor that requires grad."""
    plain: dict[int, int] = {}
    for tensor, layout in enumerate(tables.tensor_layouts if devices else ()):
        flags = tables.layouts[layout].flags
        if flags & _GRADIENT_FLAGS and tables.tensor_storage_kind(~tensor).device in devices:
            if layout not in plain:
                plain[layout] = len(tables.layouts)
                tables.layouts.append(tables.layouts[layout]._replace(flags=flags & ~_GRADIENT_FLAGS))
            tables.tensor_layouts[tensor] = plain[layout]
    if plain:
        warnings.warn(
            f"the fake tensors on {', '.join(sorted(devices))} are loaded with requires_grad=False: "
            "autograd would abort the process, since this torch has no support for that device here.",
            GraphPickleWarning,
            stacklevel=own_frames(),
        )
