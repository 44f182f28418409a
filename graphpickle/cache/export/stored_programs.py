"""An exported program as an entry. It holds no tensor that the program took from the live process, only its place."""

import copy
import warnings
from collections.abc import Iterable, Sequence

import msgpack
import numpy
import torch
from torch.export import ExportedProgram

from graphpickle._compiler import Bypass
from graphpickle._compiler.dependency import Dependency
from graphpickle._compiler.export import set_constants
from graphpickle._compiler.introspect import values
from graphpickle.cache.export.request import Request
from graphpickle.cache.keys.observer import Given, Observer
from graphpickle.cache.stores.store import Found
from graphpickle.errors import MetadataWarning
from graphpickle.options import Options
from graphpickle.pickler import Trusted, dumps, loads, untrusted_names

Place = tuple[int, bool]
"""A position in `live_objects`, and whether the constant is another tensor on the memory of what stands there."""


def live_objects(observer: Observer, dependencies: Iterable[Dependency]) -> list[object]:
    """The objects that the descriptions of a key met, in the same order in every process that has this key."""
    holders = [*(holder for holder in observer.reaches if isinstance(holder, Given)), *dependencies]
    return [item for holder in holders for item in observer.reach_of(holder).objects]


def pack(program: ExportedProgram, request: Request, objects: Sequence[object], seconds: float) -> bytes:
    live = _LiveValues(objects)
    bound = {name: live.place_of(name, value) for name, value in program.constants.items()}
    made_by_trace = {name: value for name, value in program.constants.items() if not bound[name]}
    values.refuse_live_objects(program.graph_module)
    if unknown := program.state_dict.keys() - request.tensors.keys():
        raise Bypass(f"the model has no tensor named {min(unknown)}")
    bare = copy.copy(program)
    bare.example_inputs = None
    set_constants(bare, made_by_trace)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", MetadataWarning)
            payload = dumps(bare, Options(tensors="external"))
            body = msgpack.packb([list(program.state_dict), bound, payload, seconds])
            unpack(Found(body, authentic=True), request, objects, ())  # An entry must load.
    except MetadataWarning as warning:
        raise Bypass(f"a hit would lack some of its metadata ({warning})") from None
    return body


def unpack(
    found: Found, request: Request, objects: Sequence[object], trusted: Trusted
) -> tuple[ExportedProgram, float]:
    """Also the seconds that the export took."""
    names, bound, payload, seconds = msgpack.unpackb(found.body)
    trusted = untrusted_names(payload) if found.authentic else trusted  # A signed entry may use any name.
    # The key has said which ranks may share the entry.
    program = loads(payload, trusted=trusted, any_rank=True, state_dict={name: request.tensors[name] for name in names})
    if not isinstance(program, ExportedProgram):
        raise TypeError("it holds no exported program")
    constants = {
        name: _live_value(objects[place[0]], place[1]) if place else program.constants[name]
        for name, place in dict(bound).items()
    }
    set_constants(program, constants)
    program.example_inputs = (request.args, request.kwargs)
    return program, float(seconds)


class _LiveValues:
    """Finds the tensors and arrays among `live_objects`."""

    def __init__(self, objects: Sequence[object]) -> None:
        self._by_identity: dict[int, Place] = {}
        self._by_view: dict[tuple[object, ...], Place] = {}
        self._storages: set[int] = set()
        self._arrays: list[numpy.ndarray] = []
        for position, item in enumerate(objects):
            if isinstance(item, torch.Tensor):
                self._by_identity.setdefault(id(item), (position, False))
                self._storages.add(id(item.untyped_storage()))
                if type(item) in (torch.Tensor, torch.nn.Parameter):
                    self._by_view.setdefault(_view_of(item), (position, True))
            elif type(item) is numpy.ndarray and item.dtype.kind in "biufc":
                self._arrays.append(item)
                strides = tuple(stride // item.itemsize for stride in item.strides)
                self._by_view.setdefault(
                    (item.ctypes.data, item.shape, strides, f"torch.{item.dtype}"), (position, True)
                )

    def place_of(self, name: str, constant: object) -> Place | None:
        """None for a tensor that the trace made."""
        if not isinstance(constant, torch.Tensor):
            raise Bypass(f"its constant {name} is a live {type(constant).__name__}, which a hit could only copy")
        if id(constant) in self._by_identity:
            return self._by_identity[id(constant)]
        if type(constant) is not torch.Tensor or not constant.numel() or constant.is_meta:
            return None
        if _view_of(constant) in self._by_view:
            return self._by_view[_view_of(constant)]
        memory = numpy.empty(0)
        if constant.is_cpu:
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(constant.untyped_storage()).numpy()
        is_in_array = any(numpy.may_share_memory(memory, array) for array in self._arrays)
        if is_in_array or id(constant.untyped_storage()) in self._storages:
            raise Bypass(f"its constant {name} is a view of a live tensor or array")
        return None


def _view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), str(tensor.dtype)


def _live_value(value: object, is_alias: bool) -> torch.Tensor:
    if isinstance(value, numpy.ndarray):
        return torch.from_numpy(value)
    if not isinstance(value, torch.Tensor):
        raise TypeError("it binds a constant to something that is no tensor")
    return value.data if is_alias else value


def value_differences(stored: ExportedProgram, fresh: ExportedProgram) -> list[str]:
    """Where two programs with the same nodes expect other dtypes, shapes or strides."""

    def outline(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return (
                value.dtype,
                value.device,
                str(tuple(value.shape)),
                value.layout is torch.strided and str(value.stride()),
            )
        return [outline(item) for item in value] if isinstance(value, tuple | list) else type(value).__name__

    pairs = zip(values.graph_nodes(stored.graph_module), values.graph_nodes(fresh.graph_module), strict=True)
    outlines = [(new.name, outline(old.meta.get("val")), outline(new.meta.get("val"))) for old, new in pairs]
    return [f"the value of {name}: was {old}, is {new}" for name, old, new in outlines if old != new]
