"""Comparing graphs, their nodes and metadata, and the modules that hold them."""

from collections.abc import Mapping

from torch import fx

from graphpickle._targets.names import stable_name
from graphpickle.tools.compare.alignment import Alignment, align
from graphpickle.tools.compare.torch_private import ignored, parts
from graphpickle.tools.compare.walk import Finding, Pair, Place, Steps, Walk, by_key, item, key_order, show, unequal

_VALUE_KEYS = ("val", "example_value")
_MODULE_STACK_KEYS = ("nn_module_stack", "fwd_nn_module_stack")


def compare_modules(walk: Walk, pair: Pair) -> Steps:
    place, a, b = Place(pair.place, ""), pair.a, pair.b
    if isinstance(a, fx.GraphModule):
        yield Pair(place.at(".graph"), a.graph, b.graph)
    registered = parts.children(b)
    for what, members in parts.children(a).items():
        yield from key_order(place, what, members, registered[what])
        yield from by_key(place, members, registered[what], Place.member)
    yield from by_key(place, parts.module_parts(a), parts.module_parts(b))
    yield from by_key(place, parts.module_attributes(a), parts.module_attributes(b), Place.member)
    if walk.meta and isinstance(a, fx.GraphModule):
        yield Pair(place.at(".shape_env is None"), parts.lacks_shape_env(a), parts.lacks_shape_env(b))
        yield from _compare_metadata(place, a.meta, b.meta, ignored.MODULE_META)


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
    yield Pair(place.at(".codegen"), parts.code_generator(a), parts.code_generator(b))
    if walk.meta:
        yield from _compare_attributes(place, a, b, ignored.graph_attributes())
    # After the structure, because a changed node explains the changed metadata of all that follow it.
    if walk.meta:
        passed_over = ignored.node_meta(a) | ignored.node_meta(b)
        for node, partner in partners.items():
            yield from _compare_metadata(item(place, node.name), node.meta, partner.meta, passed_over)
            yield from _compare_attributes(item(place, node.name), node, partner, ignored.NODE_ATTRIBUTES)


def _compare_attributes(place: Place, a: object, b: object, passed_over: frozenset[str]) -> Steps:
    first = {name: value for name, value in vars(a).items() if name not in passed_over}
    second = {name: value for name, value in vars(b).items() if name not in passed_over}
    return by_key(place, first, second, Place.member)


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
    is_same = partners[a] is b if a in partners else a.name == b.name
    if not is_same:
        yield unequal(place, a, b)


def compare_node_sources(walk: Walk, pair: Pair) -> Steps:
    """A graph's id is its address, so what counts is which sources name the same graph."""
    place, a, b = pair
    yield from by_key(place.value_at(""), parts.node_source_parts(a), parts.node_source_parts(b))
    if walk.graph_id_partners.setdefault(a.graph_id, b.graph_id) != b.graph_id:
        yield Finding(place.at(".graph_id"), "is that of an earlier source only in the first")


def _compare_metadata(
    place: Place, a: Mapping[str, object], b: Mapping[str, object], passed_over: frozenset[str]
) -> Steps:
    return by_key(place.metadata_at(".meta"), _lasting(a, passed_over), _lasting(b, passed_over), item)


def _lasting(meta: Mapping[str, object], passed_over: frozenset[str]) -> dict[str, object]:
    # Values come first, so that a symbol is first met where its ShapeEnv is known.
    kept = {key: meta[key] for key in (*_VALUE_KEYS, *meta) if key in meta and key not in passed_over}
    for key in _MODULE_STACK_KEYS:
        stack = kept.get(key)
        if isinstance(stack, dict):
            kept[key] = {_without_id(name, depth): entry for depth, (name, entry) in enumerate(stack.items())}
    return kept


def _without_id(key: object, depth: int) -> object:
    """A key of a module stack may be the id() of its module, with the number of the call after an @."""
    if not isinstance(key, str):
        return key
    module, at, call = key.partition("@")
    return f"<id {depth}>{at}{call}" if module.isdigit() else key
