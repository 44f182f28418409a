"""A backend's result as bytes. These are pickles, so only authentic entries may reach `unpack`."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import torch
import zstandard

from graphpickle._torch.compile_backends import Backend, graph_nodes, storable_form
from graphpickle._torch.compile_values import operator_definition
from graphpickle.cache.origins import is_toolchain
from graphpickle.cache.reads import Reads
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
        return load_trusting(form, meta=False).forward, companion
    return None if form is None else backend.restore(form), companion


def load_trusting(payload: bytes, **arguments: Any) -> Any:
    """`loads` for a payload whose signature has been checked: it may use any name."""
    from graphpickle.errors import UntrustedError
    from graphpickle.pickler import loads

    try:
        return loads(payload, **arguments)
    except UntrustedError as error:
        return loads(payload, **{**arguments, "trusted": error.names})


def compile_watched(backend: Backend, graph: torch.fx.GraphModule, inputs: list[Any], reads: Reads) -> Any:
    """Run the backend, noting the devices that it builds for and any user code that it traces in its turn."""
    note_devices(graph, reads)
    subclasses = any(not is_toolchain(type(value).__module__) for value in inputs)
    # Watching slows a compiler down, so it is left out where only torch's own code can run.
    watch = subclasses or foreign_targets(graph) or not isinstance(backend.choice, str)
    with reads.watching() if watch else contextlib.nullcontext():
        return backend.compile_storable(graph, inputs)


def note_devices(graph: torch.fx.GraphModule, reads: Reads) -> None:
    for node in graph_nodes(graph):
        value = node.meta.get("example_value", node.meta.get("val"))
        for item in value if isinstance(value, tuple | list) else [value]:
            if isinstance(item, torch.Tensor) and item.device.type not in ("cpu", "meta"):
                reads.add(("device", str(item.device)))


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
