"""Moving a payload's tables to other devices, before any tensor is made."""

from collections.abc import Callable
from typing import Any

import torch

from graphpickle._codec.decoder import Decoder
from graphpickle._format.payload import Payload
from graphpickle.options import Limits


def retarget(payload: Payload, device: Any, limits: Limits, *, fake: bool) -> tuple[Payload, Callable[[Decoder], None]]:
    """The payload as it is to be decoded, and what remains to be done to the decoded graphs."""
    if device is not None:
        kinds = payload.tables.storage_kinds
        kinds[:] = [kind._replace(device=str(torch.device(device))) for kind in kinds]
    return payload, lambda decoder: None
