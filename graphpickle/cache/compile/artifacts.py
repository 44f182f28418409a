"""What the entries of graphs and frames hold. These are pickles, so only authentic entries may reach `unpack`."""

import dataclasses
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
import zstandard

import graphpickle
from graphpickle.cache.compile.torch_private.backends import Backend, Bundle, CustomResult
from graphpickle.cache.compile.torch_private.bytecode import Bytecode
from graphpickle.cache.compile.torch_private.hooking import Skip
from graphpickle.cache.keys.indexes import Parts
from graphpickle.cache.keys.torch_private import values
from graphpickle.cache.payloads import dump_bare_graph, load_bare_graph, load_trusting

KIND = "compiled"


@dataclasses.dataclass
class StoredGraph:
    result: bytes
    """Apart, since it is not loaded if the graph is in use already."""
    conditions: str
    """What the result assumes of the symbolic sizes."""
    probes: Parts
    mutates_inputs: bool
    lines: list[str]
    aten_lines: list[str] | None
    """Only where the backend ran code of the user's that is in the graph."""
    seconds: float


@dataclasses.dataclass
class StoredFrame:
    code: Bytecode | Skip
    graph: str | None
    """The name of the graph's entry."""
    live_tensors: list[str]
    """The paths of the tensors that the graph takes after its other inputs."""
    is_whole_call: bool
    sizes_seen: dict[str, Any]
    seconds: float

    @property
    def is_counted(self) -> bool:
        """Hits and misses are those of graphs and of whole calls. A frame that only leads to others does not count."""
        return self.graph is not None or self.is_whole_call


def pack(stored: object) -> bytes:
    return zstandard.compress(pickle.dumps(stored))


def unpack(body: bytes) -> Any:
    return pickle.loads(zstandard.decompress(body))


class _ResultPickler(pickle.Pickler):
    """Pickle would bring a mesh back with the rank of the process that saved it. A payload binds it to the loader's."""

    def persistent_id(self, obj: object) -> bytes | None:
        return graphpickle.dumps(obj) if values.is_mesh_or_group(obj) else None


class _ResultUnpickler(pickle.Unpickler):
    def persistent_load(self, pid: bytes) -> object:
        return load_trusting(pid)


def pack_result(form: Bundle | CustomResult | torch.fx.GraphModule) -> bytes:
    file = io.BytesIO()
    _ResultPickler(file).dump(dump_bare_graph(form) if isinstance(form, torch.fx.GraphModule) else form)
    return file.getvalue()


def unpack_result(result: bytes, backend: Backend) -> Callable[..., Any]:
    form = _ResultUnpickler(io.BytesIO(result)).load()
    compiled = load_bare_graph(form).forward if isinstance(form, bytes) else backend.restore(form)
    return lambda *args: compiled(*args)  # A function, which can be referred to weakly.
