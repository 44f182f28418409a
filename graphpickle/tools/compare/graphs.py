"""Comparing graphs, their nodes and metadata, and the modules that hold them."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from graphpickle._targets.names import stable_name
from graphpickle._torch.transient import TRANSIENT_MODULE_META, TRANSIENT_NODE_META
from graphpickle.tools.compare.alignment import Alignment, align
from graphpickle.tools.compare.torch_private import parts as comparable
from graphpickle.tools.compare.walk import Finding, Pair, Place, Steps, Walk, by_key, item, key_order, show, unequal

_VALUE_KEYS = ("val", "example_value")
_MODULE_STACK_KEYS = ("nn_module_stack", "fwd_nn_module_stack")


def compare_modules(walk: Walk, pair: Pair) -> Steps:
    place, a, b = Place(pair.place, ""), pair.a, pair.b
    if isinstance(a, fx.GraphModule):
        yield Pair(place.at(".graph"), a.graph, b.graph)
    registered = comparable.children(b)
    for what, members in comparable.children(a).items():
        yield from key_order(place, what, members, registered[what])
        yield from by_key(place, members, registered[what], Place.member)
    yield from by_key(place, comparable.module_parts(a), comparable.module_parts(b))
    yield from by_key(place, comparable.module_attributes(a), comparable.module_attributes(b), Place.member)
    if walk.meta and isinstance(a, fx.GraphModule):
        yield from _compare_metadata(place, a.meta, b.meta, TRANSIENT_MODULE_META)


def compare_graphs(walk: Walk, pair: Pair) -> Steps:
    place, a, b = Place(pair.place, "", by_value=True), pair.a, pair.b
    nodes_a, nodes_b = list(a.nodes), list(b.nodes)
    alignment = _align_nodes(nodes_a, nodes_b)
    partners = {nodes_a[i]: nodes_b[j] for i, j in alignment if i is not None and j is not None}
    walk.node_partners[a, b] = partners
    for i, j in alignment:
        if i is not None and j is not None:
            yield from _compare_nodes(item(place, nodes_a[i].name), nodes_a[i], nodes_b[j])
        elif i is not None:
            yield _lone_node(place, "first", nodes_a[i])
        elif j is not None:
            yield _lone_node(place, "second", nodes_b[j])
    yield Pair(place.at(".codegen"), comparable.code_generator(a), comparable.code_generator(b))
    # After the structure, because a changed node explains the changed metadata of all that follow it.
    if walk.meta:
        for node, partner in partners.items():
            yield from _compare_metadata(item(place, node.name), node.meta, partner.meta, TRANSIENT_NODE_META)


def _align_nodes(a: list[fx.Node], b: list[fx.Node]) -> Alignment:
    """Editing a graph keeps the other nodes' names; tracing edited code renumbers them. Take what fits better."""
    names = [node.name for node in a], [node.name for node in b]
    kinds = [_kind(node) for node in a], [_kind(node) for node in b]

    def matches(alignment: Alignment) -> int:
        return sum(kinds[0][i] == kinds[1][j] for i, j in alignment if i is not None and j is not None)

    return max(align(*names), align(*kinds), key=matches)


def _kind(node: fx.Node) -> tuple[str, object]:
    return node.op, node.target if isinstance(node.target, str) else id(node.target)


def _lone_node(place: Place, side: str, node: fx.Node) -> Finding:
    target = show(node.target) if isinstance(node.target, str) else stable_name(node.target)
    return Finding(item(place, node.name), f"only in the {side}: {node.op} {target}")


def _compare_nodes(place: Place, a: fx.Node, b: fx.Node) -> Steps:
    for name in ("op", "target", "name", "args", "kwargs", "type"):
        yield Pair(place.at(f".{name}"), getattr(a, name), getattr(b, name))


def compare_node_references(walk: Walk, pair: Pair) -> Steps:
    place, a, b = pair
    if (a.graph, b.graph) not in walk.node_partners:
        yield Pair(place.at(".graph"), a.graph, b.graph)
    partners = walk.node_partners[a.graph, b.graph]
    # An erased node has no partner, only its name.
    if partners[a] is not b if a in partners else a.name != b.name:
        yield unequal(place, a, b)


def _compare_metadata(place: Place, a: Mapping[Any, Any], b: Mapping[Any, Any], transient: frozenset[str]) -> Steps:
    return by_key(place.metadata_at(".meta"), _lasting(a, transient), _lasting(b, transient), item)


def _lasting(meta: Mapping[Any, Any], transient: frozenset[str]) -> dict[Any, Any]:
    # Values come first, so that a symbol is first met where its ShapeEnv is known.
    kept = {key: meta[key] for key in (*_VALUE_KEYS, *meta) if key in meta and key not in transient}
    for key in _MODULE_STACK_KEYS:
        if isinstance(kept.get(key), dict):
            kept[key] = {_without_id(name, depth): entry for depth, (name, entry) in enumerate(kept[key].items())}
    return kept


def _without_id(key: object, depth: int) -> object:
    """A key of a module stack may be the id() of its module, with the number of the call after an @."""
    if not isinstance(key, str):
        return key
    module, at, call = key.partition("@")
    return f"<id {depth}>{at}{call}" if module.isdigit() else key
