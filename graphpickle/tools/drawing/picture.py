"""A picture of a saved graph, made from its tables by Graphviz. It needs no trust and imports no torch."""

import collections
import subprocess
from collections.abc import Iterable
from typing import Any

from graphpickle._format.redaction import printable
from graphpickle.errors import ConversionError
from graphpickle.tools.drawing.folding import Box, Folding, Group
from graphpickle.tools.drawing.scopes import Scope, drawn_nodes, nest
from graphpickle.tools.summary.graphs import SavedGraph
from graphpickle.tools.summary.text import counted
from graphpickle.tools.summary.types import Type, shortened

_MOST_BOXES = 2000  # Graphviz takes minutes to lay out more
_MOST_EDGE_LINES = 4
_FONT = "Helvetica"
_GROUP_COLORS = ("#f4f6fa", "#e9edf5")


def draw(graph: SavedGraph, image_format: str, *, depth: int | None = None, everything: bool = False) -> bytes:
    """Without a `depth`, the deepest that stays readable. `everything` hides no node and folds no repeats."""
    try:
        import graphviz
    except ImportError:
        raise ConversionError(
            "drawing needs the graphviz package", remedy="Run: pip install 'graphpickle[draw]'"
        ) from None
    root = nest(graph, drawn_nodes(graph, everything=everything))
    folding = Folding(graph, root, repeats=not everything)
    if depth is None and everything:
        depth = root.height
    depth, group = folding.readable() if depth is None else (depth, folding.at(depth))
    count = len(list(group.boxes()))
    if count > _MOST_BOXES and image_format != "dot":
        raise ConversionError(
            f"the picture would have {count:,} boxes, and at most {_MOST_BOXES:,} can be laid out",
            remedy="Choose a smaller --depth, or write a .dot file for another viewer.",
        )
    picture = graphviz.Digraph("graph")
    _Painter(graph, group).paint(picture, min(depth, root.height))
    if image_format == "dot":
        return picture.source.encode()
    try:
        return picture.pipe(format=image_format, quiet=True)
    except graphviz.ExecutableNotFound:
        raise ConversionError(
            "Graphviz's dot program is not on the PATH",
            remedy="Install it (apt install graphviz, brew install graphviz), or write a .dot file.",
        ) from None
    except subprocess.CalledProcessError as error:
        reason = shortened(error.stderr.decode(errors="replace").strip())
        raise ConversionError(
            f"Graphviz failed: {reason!r}", remedy="Choose a smaller --depth, or write a .dot file."
        ) from None


def _label(*lines: str) -> str:
    """Graphviz reads backslashes, entities and a leading "<" as markup, even between quotes."""
    plain = (shortened(printable(line), 120).replace("\\", "\\\\") for line in lines if line)
    return "\\n".join(plain).replace("&", "&amp;").replace("<", "&lt;")


class _Painter:
    def __init__(self, graph: SavedGraph, root: Group) -> None:
        self._graph, self._root = graph, root
        self._names = {box: f"n{number}" for number, box in enumerate(root.boxes())}
        self._boxes = {node: box for box in self._names for node in box.nodes}
        self._edges = self._find_edges()
        dtypes = collections.Counter(found.dtype for found in self._types(self._boxes))
        self._usual_dtype = next((dtype for dtype, _ in dtypes.most_common() if dtype), None)
        self._clusters = 0

    def paint(self, picture: Any, depth: int) -> None:
        picture.attr(label=self._caption(depth), labelloc="t", fontname=_FONT, fontsize="11", fontcolor="#555555")
        picture.attr(ranksep="0.22", nodesep="0.3", pad="0.2", newrank="true")
        picture.attr("node", shape="box", style="rounded,filled", fontname=_FONT, fontsize="11", height="0.3")
        picture.attr("node", color="#6b7a90", margin="0.12,0.04")
        picture.attr("edge", fontname=_FONT, fontsize="9", color="#6b7a90", fontcolor="#333333", arrowsize="0.6")
        self._paint_members(picture, self._root, 0)
        for (tail, head), sources in self._edges.items():
            picture.edge(self._names[tail], self._names[head], label=self._edge_label(sources))

    def _find_edges(self) -> dict[tuple[Box, Box], dict[int, None]]:
        """For each pair of boxes, the nodes whose values pass between them."""
        edges: dict[tuple[Box, Box], dict[int, None]] = {}
        for node, head in self._boxes.items():
            for source in self._graph.inputs(node):
                if self._boxes.get(source, head) is not head:
                    edges.setdefault((self._boxes[source], head), {})[source] = None
        return edges

    def _caption(self, depth: int) -> str:
        graph, total = self._graph, len(self._graph.row.names)
        hidden = total - len(self._boxes)
        return _label(
            f"{graph.path}: {counted(total, 'node')}, depth {depth}",
            f"Not shown: {counted(hidden, 'node')} of weights, sizes and checks" if hidden else "",
            f"Tensors are {self._usual_dtype} unless marked" if self._usual_dtype else "No shapes were recorded",
        )

    def _paint_members(self, canvas: Any, group: Group, level: int) -> None:
        for member in group.members:
            if isinstance(member, Box):
                self._paint_box(canvas, member, group.scope)
                continue
            self._clusters += 1
            with canvas.subgraph(name=f"cluster{self._clusters}") as inner:
                kind = f" ({member.scope.kind})" if member.scope.kind else ""
                inner.attr(label=_label(_relative(member.scope, group.scope) + kind), labeljust="l", fontsize="10")
                inner.attr(style="rounded,filled", fillcolor=_GROUP_COLORS[level % 2], color="#b4bfd0")
                self._paint_members(inner, member, level + 1)

    def _paint_box(self, canvas: Any, box: Box, parent: Scope) -> None:
        name, is_end = self._names[box], self._graph.call(box.nodes[0]).op in ("placeholder", "output")
        if not box.scopes and len(box.nodes) > 1:
            operators = collections.Counter(self._node_lines(node)[0] for node in box.nodes)
            commonest = ", ".join(operator for operator, _ in operators.most_common(2))
            canvas.node(name, _label(counted(len(box.nodes), "node"), f"{commonest}, ..."), fillcolor="#eeeeee")
            return
        if not box.scopes:
            canvas.node(name, _label(*self._node_lines(box.nodes[0])), fillcolor="#fff2cc" if is_end else "white")
            return
        first, last = box.scopes[0], box.scopes[-1]
        title = _relative(first, parent)
        kind = first.kind or (self._node_lines(box.nodes[0])[-1] if len(box.nodes) == 1 else "")
        size = counted(len(first.nodes if first.path else box.nodes), "node") if len(box.nodes) > 1 else ""
        if last is first:
            canvas.node(name, _label(title, ", ".join(filter(None, (kind, size)))), fillcolor="#d6e4fa")
        else:
            lines = f"{title} to {_relative(last, parent)}", f"{len(box.scopes)} x {kind or 'module'}, {size} each"
            canvas.node(name, _label(*lines), fillcolor="#d6e4fa", peripheries="2")

    def _node_lines(self, node: int) -> list[str]:
        graph = self._graph
        call, operator = graph.call(node), graph.operator(graph.call(node))
        if operator is None:
            return [str(call.target) if call.op == "get_attr" else graph.row.names[node]]
        if call.op == "call_module":
            return [str(call.target), operator.rpartition(".")[2]]
        is_operator = operator.startswith("torch.ops.")
        short = operator.removeprefix("torch.ops.").removesuffix(".default") if is_operator else operator.split(".")[-1]
        unseen = [source for source in graph.inputs(node) if source not in self._boxes]
        subgraphs = [source for source in unseen if graph.tables.tag(graph.example(source)) == "graph_module"]
        return [short, *(f"{graph.path}.{graph.call(source).target}" for source in subgraphs)]

    def _types(self, sources: Iterable[int]) -> list[Type]:
        return [found for source in sources if (found := self._graph.type(source))]

    def _edge_label(self, sources: dict[int, None]) -> str:
        counts = collections.Counter(
            found.text.removeprefix(found.dtype) if found.dtype and found.dtype == self._usual_dtype else found.text
            for found in self._types(sources)
        )
        lines = [f" {count} x {text}" if count > 1 else f" {text}" for text, count in counts.items()]
        return _label(*lines[:_MOST_EDGE_LINES], " ..." if len(lines) > _MOST_EDGE_LINES else "")


def _relative(scope: Scope, parent: Scope) -> str:
    name = scope.path.removeprefix(f"{parent.path}.")
    return f"{parent.path.rpartition('.')[2]}.{name}" if name.isdigit() and name != scope.path else name
