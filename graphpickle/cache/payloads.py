"""Graph payloads inside entries whose signature has been checked."""

from typing import Any

import torch

from graphpickle.options import Options
from graphpickle.pickler import dumps, loads, untrusted_names


def load_trusting(payload: bytes, **arguments: Any) -> Any:
    """`loads`, for a writer who may use any name."""
    return loads(payload, trusted=untrusted_names(payload), **arguments)


def dump_bare_graph(graph: torch.fx.GraphModule) -> bytes:
    """A graph that will only be run, so its nodes need no metadata."""
    return dumps(graph, Options(node_metadata_key_filter=lambda key: False))


def load_bare_graph(payload: bytes) -> torch.fx.GraphModule:
    return load_trusting(payload, meta=False)
