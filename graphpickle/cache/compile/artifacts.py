"""What the entries of graphs and frames hold. These are pickles, so only signed entries may reach `unpack`."""

import dataclasses
import io
import pickle
import pkgutil
import sys
from typing import Any

import zstandard

import graphpickle
from graphpickle._compiler.dynamo.bytecode import Bytecode
from graphpickle._compiler.dynamo.frames import SizeHistory, Skip
from graphpickle._compiler.inductor.backends import Backend
from graphpickle._compiler.inductor.forms import PlainGraph
from graphpickle._compiler.inductor.runtime import Libraries
from graphpickle._compiler.introspect import values
from graphpickle.cache.keys.environment import give_environment
from graphpickle.cache.keys.manifests import Key
from graphpickle.cache.keys.observer import Observer
from graphpickle.cache.policy import Policy

KIND = "compiled"


@dataclasses.dataclass
class Job:
    """What one call of `GraphCache.compile`, or of torch.compile under an active cache, was asked to do."""

    policy: Policy
    backend: Backend
    label: str | None
    """The name of the model. Without one, each frame goes by its own."""
    limit: int | None
    """Its own `recompile_limit`."""

    def give_environment(self, observer: Observer, bucket_bytes: int | None) -> None:
        self.backend.prepare()
        arguments = self.backend.arguments() | {"bucket size of DistributedDataParallel": bucket_bytes}
        give_environment(observer, arguments, compiled=True, lowers=self.backend.name != "eager")


@dataclasses.dataclass
class StoredGraph:
    form: bytes
    """Pickled separately, so that a graph which is already loaded skips unpickling it."""
    libraries: Libraries
    mutates_inputs: bool
    follows_device: bool
    """Whether it runs on whichever GPU is current when it is loaded."""
    ran_code: bool
    """Whether the backend ran code from outside the toolchain."""
    lines: list[str]
    """The graph, and what the backend made of it, for verification."""
    seconds: float


@dataclasses.dataclass
class StoredFrame:
    code: Bytecode | Skip
    graph: Key | None
    live_tensors: list[str]
    """The sources of the tensors that the graph takes after its other inputs."""
    is_whole_call: bool
    size_history: SizeHistory
    seconds: float

    @property
    def is_counted(self) -> bool:
        """Hits and misses are those of graphs and of whole calls. A frame that only leads to others does not count."""
        return self.graph is not None or self.is_whole_call


def pack(stored: StoredGraph | StoredFrame) -> bytes:
    return zstandard.compress(pickled(stored))


def unpack(body: bytes) -> Any:
    return unpickled(zstandard.decompress(body))


def pickled(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def unpickled(packed: bytes) -> Any:
    return _Unpickler(io.BytesIO(packed)).load()


class _Pickler(pickle.Pickler):
    """Graphs and meshes go as payloads. Pickle would retrace a graph, and give a mesh the rank that saved it.

    `graphpickle` imports its codec on first use, so a hit on Inductor's code never does.
    """

    def reducer_override(self, obj: Any) -> Any:
        """Some of torch's C++ classes, such as SDPBackend, are exported under another name than their own."""
        if isinstance(obj, type) and values.is_torch_type(obj) and obj.__module__ in sys.modules:
            members = vars(sys.modules[obj.__module__])
            if obj.__qualname__.partition(".")[0] not in members:
                for name in (name for name, member in members.items() if member is obj):
                    return pkgutil.resolve_name, (f"{obj.__module__}:{name}",)
        return NotImplemented

    def persistent_id(self, obj: object) -> tuple[bool, bytes] | None:
        if type(obj) is PlainGraph:  # It will only be run, so its nodes need no metadata.
            return True, graphpickle.dumps(obj.gm, graphpickle.Options(node_metadata_key_filter=lambda key: False))
        return (False, graphpickle.dumps(obj)) if values.is_mesh_or_group(obj) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: tuple[bool, bytes]) -> object:
        is_graph, payload = pid
        # The key has said which ranks may share the entry.
        value = graphpickle.loads(
            payload, trusted=graphpickle.untrusted_names(payload), meta=not is_graph, any_rank=True
        )
        return PlainGraph(value) if is_graph else value
