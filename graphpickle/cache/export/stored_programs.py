"""An exported program as an entry. It holds no tensor that the program took from the live process, only its place."""

import copy
import functools
import warnings
from collections.abc import Iterable

import msgpack
import numpy
import torch
from torch.export import ExportedProgram

from graphpickle.cache.export.request import Request
from graphpickle.cache.export.torch_private import set_constants
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.indexes import Probe
from graphpickle.cache.keys.probes import Prober
from graphpickle.cache.keys.torch_private import values
from graphpickle.cache.payloads import load_trusting
from graphpickle.cache.stores.store import Found
from graphpickle.errors import MetadataWarning
from graphpickle.options import Options
from graphpickle.pickler import Trusted, dumps, loads

Place = tuple[str, str, int, bool]
"""A probe, a position, and whether the constant is another tensor on the memory of what stands there."""


def pack(program: ExportedProgram, request: Request, holders: Iterable[Probe], seconds: float) -> bytes:
    live = _LiveValues(request.prober, holders)
    bound = {name: live.place_of(name, value) for name, value in program.constants.items()}
    made_by_trace = {name: value for name, value in program.constants.items() if not bound[name]}
    values.refuse_live_objects(program.graph_module)
    if unknown := program.state_dict.keys() - request.tensors.keys():
        raise Uncacheable(f"the model has no tensor named {min(unknown)}")
    bare = copy.copy(program)
    bare.example_inputs = None
    set_constants(bare, made_by_trace)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", MetadataWarning)
            payload = dumps(bare, Options(tensors="external"))
            body = msgpack.packb([list(program.state_dict), bound, payload, seconds])
            unpack(Found(body, authentic=True), request, ())  # An entry must load.
    except MetadataWarning as warning:
        raise Uncacheable(f"a hit would lack some of its metadata ({warning})") from None
    return body


def unpack(found: Found, request: Request, trusted: Trusted) -> tuple[ExportedProgram, float]:
    """Also the seconds that the export took."""
    names, bound, payload, seconds = msgpack.unpackb(found.body)
    load = load_trusting if found.authentic else functools.partial(loads, trusted=trusted)
    program = load(payload, state_dict={name: request.tensors[name] for name in names})
    if not isinstance(program, ExportedProgram):
        raise TypeError("it holds no exported program")
    constants = {
        name: _live_value(request.prober, *place) if place else program.constants[name]
        for name, place in dict(bound).items()
    }
    set_constants(program, constants)
    program.example_inputs = (request.args, request.kwargs)
    return program, float(seconds)


class _LiveValues:
    """The tensors and arrays that the key's descriptions met. A place is a probe and a position among its objects."""

    def __init__(self, prober: Prober, holders: Iterable[Probe]) -> None:
        self._by_identity: dict[int, Place] = {}
        self._by_view: dict[tuple[object, ...], Place] = {}
        self._storages: set[int] = set()
        self._arrays: list[numpy.ndarray] = []
        for holder in holders:
            for position, item in enumerate(prober.reach_of(holder).objects):
                if isinstance(item, torch.Tensor):
                    self._by_identity.setdefault(id(item), (*holder, position, False))
                    self._storages.add(id(item.untyped_storage()))
                    if type(item) in (torch.Tensor, torch.nn.Parameter):
                        self._by_view.setdefault(_view_of(item), (*holder, position, True))
                elif type(item) is numpy.ndarray and item.dtype.kind in "biufc":
                    self._arrays.append(item)
                    strides = tuple(stride // item.itemsize for stride in item.strides)
                    self._by_view.setdefault(
                        (item.ctypes.data, item.shape, strides, f"torch.{item.dtype}"), (*holder, position, True)
                    )

    def place_of(self, name: str, constant: object) -> Place | None:
        """None for a tensor that the trace made."""
        if not isinstance(constant, torch.Tensor):
            raise Uncacheable(f"its constant {name} is a live {type(constant).__name__}, which a hit could only copy")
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
            raise Uncacheable(f"its constant {name} is a view of a live tensor or array")
        return None


def _view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tuple(tensor.shape), tensor.stride(), str(tensor.dtype)


def _live_value(prober: Prober, kind: str, subject: str, position: int, is_alias: bool) -> torch.Tensor:
    value = prober.reach_of((kind, subject)).objects[position]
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
