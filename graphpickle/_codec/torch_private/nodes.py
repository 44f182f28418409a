"""Reading FX nodes, and making them five times as fast as Graph.create_node does."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx
from torch._C import _NodeBase  # type: ignore[attr-defined]

from graphpickle._format.tables import Graph

# Node.args and Node.kwargs are Python properties over these.
node_fields = operator.attrgetter("name", "op", "target", "_args", "_kwargs", "type")


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a node's k-th input inside an argument template."""

    k: int


class Recipe(NamedTuple):
    """How to make every node of one call."""

    op: str
    target: Any  # None: the node's name
    annotation: Any
    arity: int
    constants: tuple[Any, ...] | None  # set if the arguments are just the inputs, in order, followed by these
    kwargs: dict[str, Any]
    fill: Callable[[list[fx.Node]], Any] | None  # otherwise: from the inputs to (args, kwargs)


def add_nodes(graph: fx.Graph, columns: Graph, recipes: dict[int, Recipe]) -> list[fx.Node]:
    """Fill an empty graph. `recipes` has one for each call that the columns use, in the order of first use."""
    return (add_nodes_directly if direct_route_works() else add_nodes_plainly)(graph, columns, recipes)


def add_nodes_plainly(graph: fx.Graph, columns: Graph, recipes: dict[int, Recipe]) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    distances = iter(columns.inputs)
    for name, call in zip(columns.names, columns.calls, strict=True):
        recipe = recipes[call]
        used = [nodes[-next(distances)] for _ in range(recipe.arity)]
        args, kwargs = recipe.fill(used) if recipe.fill else ((*used, *(recipe.constants or ())), recipe.kwargs)
        target = name if recipe.target is None else recipe.target
        node = graph.create_node(recipe.op, target, args, kwargs, name, recipe.annotation)
        node.name = name  # create_node avoids names such as `input`, which torch.export does give to nodes
        nodes.append(node)
    return nodes


def add_nodes_directly(graph: fx.Graph, columns: Graph, recipes: dict[int, Recipe]) -> list[fx.Node]:
    """What create_node does, less the checks that the validator has made and the search for a free name."""
    nodes: list[Any] = []
    node_type, allocate, initialize = fx.Node, _NodeBase.__new__, _NodeBase.__init__
    set_arguments, link = _NodeBase._update_args_kwargs, graph._root._prepend
    lookup = graph._find_nodes_lookup_table.table
    # Each recipe with its group of the lookup table, because hashing an operator runs Python code.
    plans = {
        call: (*recipe, lookup[recipe.op, recipe.target if recipe.op == "call_function" else None])
        for call, recipe in recipes.items()
    }
    names, distance = columns.names, iter(columns.inputs).__next__
    for name, call in zip(names, columns.calls, strict=True):
        op, target, annotation, arity, constants, kwargs, fill, group = plans[call]
        node = allocate(node_type)
        initialize(node, graph, name, op, name if target is None else target, annotation)
        if fill is not None:
            set_arguments(node, *fill([nodes[-distance()] for _ in range(arity)]))
        elif arity == 1:
            set_arguments(node, (nodes[-distance()],) + constants, kwargs)  # type: ignore[operator]  # noqa: RUF005
        elif arity == 2:
            set_arguments(node, (nodes[-distance()], nodes[-distance()]) + constants, kwargs)  # type: ignore[operator]  # noqa: RUF005
        else:
            set_arguments(node, (*[nodes[-distance()] for _ in range(arity)], *constants), kwargs)  # type: ignore[misc]
        link(node)
        group[node] = None
        nodes.append(node)
    graph._len = len(nodes)
    graph._graph_namespace._used_names.update(names)
    graph._graph_namespace._obj_to_name.update(zip(nodes, names, strict=True))
    return nodes


@functools.cache
def direct_route_works() -> bool:
    """Whether this torch builds the same small graph by both routes."""
    recipes = [Recipe("placeholder", None, None, 0, (), {}, None), Recipe("call_function", abs, int, 1, (2,), {}, None)]

    def outcome(route: Callable[..., list[fx.Node]]) -> object:
        graph = fx.Graph()
        x, y = route(graph, Graph(["x", "y"], [0, 1], [1], None), dict(enumerate(recipes)))
        found = graph.find_nodes(op="call_function", target=abs)
        later = graph.placeholder("x")
        return str(graph), len(graph.nodes), list(x.users) == found == [y], x < y < later, later.name, vars(y)

    try:
        return outcome(add_nodes_directly) == outcome(add_nodes_plainly)
    except (AttributeError, TypeError):
        return False
