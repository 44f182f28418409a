"""The nodes of a graph that are worth drawing, nested by the modules that they came from."""

import dataclasses
import functools
import re

from graphpickle._format import schema
from graphpickle._format.schema import Operand
from graphpickle.tools.summary.graphs import INPUT, SavedGraph
from graphpickle.tools.summary.types import class_name

_READS_SIZE = re.compile(r"torch\.(ops\.aten\.sym_\w+\.\w+|Tensor\.(size|dim|numel|stride))")
_SIZE_ATTRIBUTES = ("shape", "ndim", "dtype", "device")
_BOOKKEEPING = re.compile(
    r"torch\.(.*\.)?(_assert\w*|sym_constrain_range\w*|_check\w*|_set_grad_enabled|_log_api\w*)\b"
)
_DEEPEST = 100
_PYTHON_ARITHMETIC = ("operator.", "math.", "builtins.", "torch.sym_")


@dataclasses.dataclass(eq=False)
class Scope:
    """One call of a module. Its members are nodes, by position, and the calls inside it."""

    path: str
    kind: str
    members: list["int | Scope"] = dataclasses.field(default_factory=list)
    nodes: list[int] = dataclasses.field(default_factory=list)  # at any depth
    children: dict[tuple[Operand, str], "Scope"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def height(self) -> int:
        return 1 + max((child.height for child in self.children.values()), default=0)


def drawn_nodes(graph: SavedGraph, *, everything: bool) -> list[int]:
    """Weights, size arithmetic and assertions reach into every layer, and would bury the flow of tensors."""
    if everything:
        return list(range(len(graph.row.names)))
    tables = graph.tables
    operators = {index: graph.operator(tables.calls[index]) or "" for index in set(graph.row.calls)}
    sizes: set[int] = set()
    drawn = []
    for position, (_, call, inputs) in enumerate(tables.nodes(graph.row)):
        operator = operators[graph.row.calls[position]]
        if call.op == "placeholder":
            is_size = tables.tag(graph.example(position)) == "symbolic"
        elif operator == "builtins.getattr":
            is_size = any(name in _SIZE_ATTRIBUTES for name in tables.items(call.args)[1:2])
        else:
            of_sizes = bool(inputs) and sizes.issuperset(inputs) and operator.startswith(_PYTHON_ARITHMETIC)
            is_size = of_sizes or bool(_READS_SIZE.fullmatch(operator))
            is_size = is_size and tables.tag(graph.example(position)) != "tensor"
        is_weight = call.op == "get_attr" or (call.op == "placeholder" and graph.role(position) != INPUT)
        if is_size:
            sizes.add(position)
        elif not (is_weight or _BOOKKEEPING.match(operator)):
            drawn.append(position)
    return drawn


def nest(graph: SavedGraph, positions: list[int]) -> Scope:
    root = Scope("", "graph")
    stacks, read = graph.meta("nn_module_stack"), functools.cache(functools.partial(_frames, graph))
    for position in positions:
        call, scope = graph.call(position), root
        frames = [] if call.op in ("placeholder", "output") else read(stacks.get(position))
        if call.op == "call_module" and not frames:
            parts = str(call.target).split(".")
            frames = [(None, ".".join(parts[:end]), "") for end in range(1, len(parts))]
        root.nodes.append(position)
        for key, path, kind in frames:
            if (key, path) not in scope.children:
                scope.children[key, path] = Scope(path, kind)
                scope.members.append(scope.children[key, path])
            scope = scope.children[key, path]
            scope.nodes.append(position)
        scope.members.append(position)
    return root


def _frames(graph: SavedGraph, stack: Operand) -> list[tuple[Operand, str, str]]:
    """The key, path and class of each module. The key tells the calls of one module apart."""
    tables = graph.tables
    mapping = tables.view_as(stack, schema.Mapping)
    frames = []
    for key, frame in mapping.pairs.items() if mapping else ():
        match tables.items(frame) if tables.tag(frame) == "tuple" else ():
            case (str(source), kind) if (path := _module_path(source)) and not path.startswith("_empty_nn_module"):
                frames.append((key, path, class_name(tables, kind).rpartition(".")[2]))
    return frames[:_DEEPEST]


def _module_path(source: str) -> str:
    """Dynamo writes the expression that leads to a module, such as L['self'].layers[0]."""
    path = re.sub(r"^G\['__import_\w+'\]\.?|^L\['self'\]\.?|getattr\(|\[slice\([^)]*\)\]|\._modules\b", "", source)
    path = re.sub(r"^[LG]\['(\w+)'\]", r"\1", path.removeprefix("L['self']"))
    return re.sub(r"\['?([\w-]+)'?\]|, '(\w+)'\)", r".\1\2", path).strip(".")
