"""The serializers, each behind one interface: save(graph module, inputs) -> bytes, and load(bytes) -> a module."""

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import _graph_pickler
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import graphpickle

OURS, GRAPH_PICKLER, TORCH_SAVE, EXPORT_SAVE = "graphpickle", "torch's GraphPickler", "torch.save", "torch.export.save"


class Serializer(NamedTuple):
    save: Callable[[Any], bytes]
    load: Callable[[bytes], Any]


def new_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv())


def _through_file(save: Callable[[Any, io.BytesIO], object]) -> Callable[[Any], bytes]:
    def to_bytes(obj: Any) -> bytes:
        file = io.BytesIO()
        save(obj, file)
        return file.getvalue()

    return to_bytes


SERIALIZERS = {
    OURS: Serializer(graphpickle.dumps, lambda data: graphpickle.loads(data, new_mode(), trusted=["tests"])),
    GRAPH_PICKLER: Serializer(
        lambda gm: _graph_pickler.GraphPickler.dumps(gm, _graph_pickler.Options(ops_filter=None)),
        lambda data: _graph_pickler.GraphPickler.loads(data, new_mode()),
    ),
    TORCH_SAVE: Serializer(_through_file(torch.save), lambda data: torch.load(io.BytesIO(data), weights_only=False)),
    # It takes an ExportedProgram, and not a GraphModule.
    EXPORT_SAVE: Serializer(_through_file(torch.export.save), lambda data: torch.export.load(io.BytesIO(data))),
}


def ready_to_call(name: str, loaded: Any) -> Any:
    """The loaded object as a module whose code has been generated."""
    if name == GRAPH_PICKLER:
        loaded.recompile()
    module = loaded.module() if name == EXPORT_SAVE else loaded
    assert module.code
    return module
