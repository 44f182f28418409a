"""An exported program as an entry. It holds no tensor that the program took from the live process, only its place."""

import copy
import functools
import warnings
from collections.abc import Iterable

import msgpack
import torch
from torch.export import ExportedProgram

from graphpickle.cache.export.request import Request
from graphpickle.cache.export.torch_private import set_constants
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.indexes import Probe
from graphpickle.cache.keys.torch_private import values
from graphpickle.cache.payloads import load_trusting
from graphpickle.cache.stores.store import Found
from graphpickle.errors import MetadataWarning
from graphpickle.options import Options
from graphpickle.pickler import Trusted, dumps, loads


def pack(program: ExportedProgram, request: Request, holders: Iterable[Probe], seconds: float) -> bytes:
    """A constant's place is a probe that met it, and its position among what that probe's descriptions left out."""
    met = [(item, [*holder, at]) for holder in holders for at, item in enumerate(request.prober.left_out(holder))]
    live = [(item, place) for item, place in met if isinstance(item, torch.Tensor)]
    places = {id(tensor): place for tensor, place in reversed(live)}
    bound = {name: places.get(id(value)) for name, value in program.constants.items()}
    made_by_trace = {name: value for name, value in program.constants.items() if not bound[name]}
    storages = {id(tensor.untyped_storage()) for tensor, _ in live}
    for name, value in made_by_trace.items():
        if not isinstance(value, torch.Tensor):
            raise Uncacheable(f"its constant {name} is a live {type(value).__name__}, which a hit could only copy")
        if id(value.untyped_storage()) in storages:
            raise Uncacheable(f"its constant {name} is a view of a live tensor")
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
        name: request.prober.left_out((place[0], place[1]))[place[2]] if place else program.constants[name]
        for name, place in dict(bound).items()
    }
    set_constants(program, constants)
    program.example_inputs = (request.args, request.kwargs)
    return program, float(seconds)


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
