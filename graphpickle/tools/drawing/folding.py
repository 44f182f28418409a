"""Scopes folded to a depth: the boxes of a picture, and the frames around them."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from graphpickle._format.tables import Call
from graphpickle.tools.drawing.scopes import Scope
from graphpickle.tools.summary.graphs import SavedGraph

_READABLE_BOXES = 48
_LONGEST_RUN = 8


@dataclasses.dataclass(eq=False)
class Box:
    """One node, a run of nodes, or every node of its scopes. Several scopes are repeats of one another."""

    nodes: list[int]
    scopes: list[Scope]


@dataclasses.dataclass(eq=False)
class Group:
    scope: Scope
    members: list["Box | Group"]

    def boxes(self) -> Iterator[Box]:
        for member in self.members:
            yield from member.boxes() if isinstance(member, Group) else [member]


class Folding:
    def __init__(self, graph: SavedGraph, root: Scope, *, repeats: bool) -> None:
        """With `repeats`, like neighbours such as the layers of a transformer are drawn once."""
        self._graph, self._root, self._repeats = graph, root, repeats
        self._ends = {*graph.positions("placeholder"), *graph.positions("output")}
        self._signatures: dict[Scope, Hashable] = {}

    def at(self, depth: int) -> Group:
        """Modules nested `depth` deep are one box each. At depth 0, so is all between the inputs and the output."""
        if depth:
            return self._open(self._root, depth)
        inner = [node for node in self._root.nodes if node not in self._ends]
        boxes = [Box([node], []) for node in self._root.nodes if node in self._ends]
        return Group(self._root, [*boxes, *([Box(inner, [self._root])] if inner else [])])

    def readable(self) -> tuple[int, Group]:
        """The deepest picture of few boxes. Long runs of nodes between modules are folded to make room."""
        best = 1, self._open(self._root, 1, runs=True)
        for depth in range(1, self._root.height + 1):
            choices = (self._open(self._root, depth, runs=runs) for runs in (False, True))
            group = next((choice for choice in choices if len(list(choice.boxes())) <= _READABLE_BOXES), None)
            if group is None:
                break
            best = depth, group
        return best

    def _open(self, scope: Scope, depth: int, *, runs: bool = False) -> Group:
        members: list[Box | Group] = []
        for _, like in itertools.groupby(scope.members, self._signature):
            run: list[Any] = list(like)
            if isinstance(run[0], int):
                is_long = runs and scope.children and len(run) > _LONGEST_RUN
                members += [Box(run, [])] if is_long else [Box([node], []) for node in run]
            elif depth > 1 and len(run[0].nodes) > 1:
                members += [self._open(run[0], depth - 1, runs=runs), *([_folded(run[1:])] if run[1:] else [])]
            else:
                members.append(_folded(run))
        return Group(scope, members)

    def _signature(self, member: int | Scope) -> Hashable:
        """Equal for modules of one class that make the same calls, wired alike, with results of the same shapes."""
        if isinstance(member, int):
            return member if member in self._ends else None
        if not self._repeats or len(member.nodes) == 1:
            return member
        if member not in self._signatures:
            graph, steps = self._graph, []
            order = {node: index for index, node in enumerate(member.nodes)}
            for node in member.nodes:
                call, wiring = graph.call(node), tuple(map(order.get, graph.inputs(node)))
                steps.append((graph.operator(call), call.args, call.kwargs, wiring, graph.type(node), self._held(call)))
            self._signatures[member] = member.path.rpartition(".")[0], member.kind, tuple(steps)
        return self._signatures[member]

    def _held(self, call: Call) -> Hashable:
        """The settings and weight shapes of a called layer, which tell layers apart where no shapes were recorded."""
        contents = self._graph.contents
        child = contents.attribute(self._graph.owner, str(call.target)) if call.op == "call_module" else None
        return tuple(map(contents.types.of, contents.members(child).values()))


def _folded(scopes: list[Scope]) -> Box:
    nodes = [node for scope in scopes for node in scope.nodes]
    while len(nodes) == 1 and scopes[0].children:  # the innermost module says most about a lone node
        scopes = list(scopes[0].children.values())
    return Box(nodes, scopes)
