"""A backend's result as bytes. These are pickles, so only authentic entries may reach `unpack`."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import torch
import zstandard

from graphpickle.cache.compile.torch_private.backends import Backend, storable_form
from graphpickle.cache.keys.origins import is_toolchain
from graphpickle.cache.keys.reads import Reads
from graphpickle.cache.keys.torch_private.values import graph_nodes, operator_definition
from graphpickle.options import Options


def pack(compiled: Callable[..., Any] | None, companion: object) -> bytes:
    form: Any = None if compiled is None else storable_form(compiled)
    if isinstance(form, torch.fx.GraphModule):
        from graphpickle.pickler import dumps

        form = dumps(form, Options(node_metadata_key_filter=lambda key: False))
    return zstandard.compress(pickle.dumps((form, companion)))


def unpack(body: bytes, backend: Backend) -> tuple[Callable[..., Any] | None, Any]:
    form, companion = pickle.loads(zstandard.decompress(body))
    if isinstance(form, bytes):
        from graphpickle.cache.payloads import load_trusting

        return load_trusting(form, meta=False).forward, companion
    return None if form is None else backend.restore(form), companion


def compile_watched(backend: Backend, graph: torch.fx.GraphModule, inputs: list[Any], reads: Reads) -> Any:
    """Run the backend, noting the devices that it builds for and any user code that it traces in its turn."""
    reads.add_devices(graph)
    subclasses = any(not is_toolchain(type(value).__module__) for value in inputs)
    # Watching slows a compiler down, so it is left out where only torch's own code can run.
    watch = subclasses or foreign_targets(graph) or not isinstance(backend.choice, str)
    with reads.watching() if watch else contextlib.nullcontext():
        return backend.compile_storable(graph, inputs)


def foreign_targets(graph: torch.fx.GraphModule) -> list[Any]:
    """The custom operators and the functions outside torch that the graph calls."""
    found = []
    for target in dict.fromkeys(node.target for node in graph_nodes(graph) if node.op == "call_function"):
        definition = operator_definition(target)
        if definition is None:
            foreign = not is_toolchain(getattr(target, "__module__", None) or "torch")
        else:
            foreign = "::" in definition[0] and not definition[0].startswith(("aten::", "prims::"))
        if foreign:
            found.append(target)
    return found
