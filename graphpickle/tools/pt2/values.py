"""A program's weights, constants and example inputs: raw records, and pickles that may name only what is trusted."""

import functools
import io
import json
import posixpath
import zipfile
from typing import Any

import torch

from graphpickle._format.validate.tensors import elements_reached
from graphpickle._targets.table import Name
from graphpickle._targets.trust import Trust
from graphpickle._torch import pytrees
from graphpickle._torch.fakes import FakeTensorMode
from graphpickle.errors import UntrustedError
from graphpickle.tools.pt2 import torch_private
from graphpickle.tools.pt2.archive import Archive, needs_running, require_modest_size


class _Record:
    """Takes the place of an instance of an input class that has become a dict or a tuple."""

    class_name: str
    items: tuple[object, ...]
    fields: dict[str, object]

    def __new__(cls, *items: object) -> "_Record":
        record = super().__new__(cls)
        record.items, record.fields = items, {}
        return record

    def __setstate__(self, state: Any) -> None:
        for part in state if type(state) is tuple else (state,):  # a class with slots has a pair of dicts
            self.fields.update(part or {})


class Values:
    def __init__(self, archive: Archive, trust: Trust, *, runs_code: bool) -> None:
        self._archive, self._trust, self._runs_code = archive, trust, runs_code
        self._storages: dict[tuple[str, torch.device], torch.UntypedStorage] = {}

    def tensors(self, record: str) -> dict[str, Any]:
        """A state_dict, or the constants."""
        if not record.endswith("_config.json"):
            return self._unpickle(record) or {}
        entries = self._archive.read_json(record)["config"].items()
        return {key: self._entry(posixpath.join(posixpath.dirname(record), e["path_name"]), e) for key, e in entries}

    def _entry(self, record: str, entry: dict[str, Any]) -> object:
        if not entry["use_pickle"]:
            return self._raw_tensor(record, entry["tensor_meta"], entry["is_param"])
        if entry["tensor_meta"] is not None:
            return self._unpickle(record)
        if not self._runs_code:
            raise needs_running(f"the constant {record!r:.100} is a pickled script object")
        return torch_private.unpickle_object(posixpath.basename(record), self._archive.read(record))

    def _raw_tensor(self, record: str, meta: dict[str, Any], is_parameter: bool) -> torch.Tensor:
        dtype, device, shape, stride, offset = torch_private.geometry(meta)
        if (record, device) not in self._storages:
            self._storages[record, device] = self._archive.read_storage(record)
        storage = self._storages[record, device]
        needed = elements_reached(shape, stride, offset) * dtype.itemsize
        if device.type == "meta" or (needed and not storage.nbytes()):  # torch would make up zeros for a fake weight
            return self._without_data(json.dumps(meta), is_parameter)
        if needed > storage.nbytes() or min(*shape, *stride, offset, 0, 0) < 0:
            raise ValueError(f"a tensor reaches outside the record {record}")
        if storage.device != device:
            storage = self._storages[record, device] = storage.to(device=device)
        tensor = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, stride)  # type: ignore[call-overload]
        return _with_role(tensor, meta, is_parameter)

    @functools.cached_property
    def _fake_mode(self) -> FakeTensorMode:
        return FakeTensorMode()

    def _without_data(self, description: str | bytes, is_parameter: bool) -> torch.Tensor:
        meta = json.loads(description)
        dtype, device, shape, stride, _ = torch_private.geometry(meta)
        if device.type == "meta":
            return _with_role(torch.empty_strided(shape, stride, dtype=dtype, device=device), meta, is_parameter)
        with self._fake_mode:
            return _with_role(torch.empty_strided(shape, stride, dtype=dtype, device=device), meta, is_parameter)

    def example_inputs(self, record: str, plain_spec: pytrees.TreeSpec | None) -> object:
        """`plain_spec` is the structure that they are to get, if some of their classes have become plain."""
        inputs = self._unpickle(record, keeps_records=plain_spec is not None)
        if inputs is None or plain_spec is None:
            return inputs
        return pytrees.unflatten(_leaves(inputs, plain_spec), plain_spec)

    def _unpickle(self, record: str, *, keeps_records: bool = False) -> Any:
        data = self._archive.read(record)
        if not data:
            return None
        if not data.startswith(b"PK\x03\x04"):  # torch.load would take it for an older format
            raise needs_running(f"the record {record!r:.100} is a bare pickle")
        require_modest_size(zipfile.ZipFile(io.BytesIO(data)), len(data), self._archive.limits)
        if self._runs_code and not keeps_records:
            with torch_private.making_fakes_with(self._without_data):
                return torch.load(io.BytesIO(data), weights_only=False)
        try:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
            with torch.serialization.safe_globals(self._globals(names, keeps_records)):
                return torch.load(io.BytesIO(data), weights_only=True)
        except torch_private.UNPICKLING_REFUSALS:
            raise needs_running(f"the pickle {record!r:.100} holds more than tensors and trusted classes") from None

    def _globals(self, names: list[str], keeps_records: bool) -> list[Any]:
        """A pickle can call whatever it names, so the built-in table does not count here."""
        found: dict[str, object] = {}
        for dotted in sorted(names):
            name = Name(*dotted.rpartition(".")[::2])
            if dotted == torch_private.FAKE_TENSOR_MAKER:
                found[dotted] = self._without_data
            elif self._trust.names_explicitly(name) or (self._runs_code and torch_private.is_registered_name(dotted)):
                found[dotted] = self._trust.resolve(name)
            elif keeps_records:
                found[dotted] = type("Record", (_Record,), {"class_name": dotted})
        if untrusted := sorted(set(names) - found.keys()):
            raise UntrustedError(untrusted)
        return [(value, dotted) for dotted, value in found.items()]


def _with_role(tensor: torch.Tensor, meta: dict[str, Any], is_parameter: bool) -> torch.Tensor:
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad=meta["requires_grad"])
    return tensor.requires_grad_(meta["requires_grad"])


def _leaves(value: Any, spec: pytrees.TreeSpec) -> list[object]:
    kind, context, children = pytrees.spec_parts(spec)
    if not isinstance(value, _Record):
        if kind is None:
            return [value]
        parts = [value[key] for key in context] if kind is dict else pytrees.flatten_once(value)[0]
    elif kind is dict and value.fields.keys() >= set(context):
        parts = [value.fields[key] for key in context]
    elif kind is tuple and len(value.items) == len(children):
        parts = list(value.items)
    else:
        raise UntrustedError([value.class_name])
    return [leaf for part, child in zip(parts, children, strict=True) for leaf in _leaves(part, child)]
