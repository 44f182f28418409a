"""Graph payloads inside entries whose signature has been checked.

The package imports the codec on first use, and a hit on Inductor's code never needs it.
"""

from typing import Any

import torch

import graphpickle


def load_trusting(payload: bytes, **arguments: Any) -> Any:
    """`loads`, for a writer who may use any name."""
    return graphpickle.loads(payload, trusted=graphpickle.untrusted_names(payload), **arguments)


def dump_bare_graph(graph: torch.fx.GraphModule) -> bytes:
    """A graph that will only be run, so its nodes need no metadata."""
    return graphpickle.dumps(graph, graphpickle.Options(node_metadata_key_filter=lambda key: False))


def load_bare_graph(payload: bytes) -> torch.fx.GraphModule:
    return load_trusting(payload, meta=False)
