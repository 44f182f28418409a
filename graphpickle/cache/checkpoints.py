"""Whether a saved object has the same weights as a graph. `get` asks this of entries that release 0.1 stored."""

from collections.abc import Mapping
from typing import Any

import torch

from graphpickle._codec.saving import encode
from graphpickle._codec.tensors.externals import state_of
from graphpickle._format.payload import read_payload
from graphpickle._format.sources import memory_source
from graphpickle._format.tables import DATA, Tables
from graphpickle._torch.modes import run_undisturbed
from graphpickle.errors import StateDictError, UnsupportedValueError
from graphpickle.options import Limits, Options
from graphpickle.pickler import loads
from graphpickle.tools.fingerprint import fingerprint
from graphpickle.tools.fingerprint.canonical import CanonicalEncoder

_PERMISSIONS = ("trusted", "native", "plain_containers", "limits")


def holds_data(payload: bytes) -> bool:
    """Whether the payload has tensor data, arrays or bytes, any of which could be weights."""
    tables = _tables(payload)
    return bool(_byte_strings(tables)) or any(tables.storage_kinds[kind].source == DATA for kind in tables.storages)


def is_same_checkpoint(graph: object, payload: bytes, load_arguments: Mapping[str, Any]) -> bool:
    """True if weights of the same name are equal, and the tensors of one side are a subset of the other's."""
    arguments = {name: value for name, value in load_arguments.items() if name in _PERMISSIONS}
    if load_arguments.get("device") is not None:  # The device that it was saved on may be absent.
        arguments["device"] = "cpu"
    try:
        weights = _named_weights(graph)
        is_external = _tables(payload).externals is not None
        saved = loads(payload, state_dict=weights if is_external else None, **arguments)
        ours, theirs = (run_undisturbed(lambda obj=obj: _contents(obj)) for obj in (graph, saved))  # type: ignore[misc]
        saved_weights = _named_weights(saved)
    except (StateDictError, UnsupportedValueError):
        return False
    for name in weights.keys() & saved_weights.keys():
        pair = {ours.get(id(weights[name])), theirs.get(id(saved_weights[name]))}
        if len(pair - {None}) > 1:
            return False
    ours_all, theirs_all = set(ours.values()), set(theirs.values())
    # An external payload has just been given the graph's weights, so holding them proves nothing.
    return theirs_all <= ours_all or (ours_all <= theirs_all and not is_external)


def _tables(payload: bytes) -> Tables:
    return read_payload(memory_source(payload), Limits(), meta=False).tables


def _named_weights(obj: object) -> dict[str, Any]:
    """The `state_dict()` of the modules and programs in `obj`, which may also be a state dict itself."""
    return {**(obj if isinstance(obj, dict) else {}), **state_of(obj)}


def _contents(obj: object) -> dict[int | bytes, str | bytes]:
    """A digest of each real tensor by its id, and each byte string by itself. Example inputs are left out."""
    encoded = encode(obj, Options(), CanonicalEncoder)
    tables = encoded.tables
    contents: dict[int | bytes, str | bytes] = {data: data for data in _byte_strings(tables)}
    for kind, tensors in zip(tables.storages, encoded.views, strict=True):
        if tables.storage_kinds[kind].source == DATA:
            contents.update({id(tensor): _digest(tensor) for tensor in tensors})
    return contents


def _digest(tensor: torch.Tensor) -> str:
    return fingerprint(tensor.detach().to("cpu", copy=True).contiguous(), weights=True)


def _byte_strings(tables: Tables) -> list[bytes]:
    """The payload's `bytes` values, which include the data of NumPy arrays."""
    return [row[1] for row in tables.values if row[0] == "const" and isinstance(row[1], bytes)]
