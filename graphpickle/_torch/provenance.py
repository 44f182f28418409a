"""The entries of meta["from_node"]."""

import re
from typing import Any

from torch.fx.traceback import NodeSource, NodeSourceAction


def source_parts(source: Any) -> tuple[str, str, Any, list[Any]]:
    """The pass, the actions joined by "+", the node's description or None, and the earlier sources."""
    return source.pass_name, "+".join([action.name for action in source.action]), source.node_info, source.from_node


def first_graph_id(sources: object) -> int | None:
    """The id of the earliest graph in a node's history."""
    source = None
    while type(sources) is list and sources and type(sources[-1]) is NodeSource:
        source = sources[-1]
        sources = source.from_node
    return None if source is None or source.node_info is None else source.graph_id


def without_address(target: str) -> str:
    """A source describes its node's target by str(), which for a function holds its address."""
    return re.sub(r" at 0x[0-9a-f]+", "", target) if " at 0x" in target else target


def make_source(pass_name: str, actions: str, node: tuple[str, str, int] | None, earlier: list[Any]) -> NodeSource:
    source = NodeSource(None, pass_name, [NodeSourceAction[name] for name in actions.split("+") if name])
    if node is not None:
        source.node_info = NodeSource.NodeInfo(*node)
    source.from_node = earlier
    return source
