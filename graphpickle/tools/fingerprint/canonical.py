"""An encoder that leaves out, or sorts, whatever does not bear on what a graph does. Its tables cannot be loaded.

Each class below takes the place of one of the codec's writers, and overrides the steps in which it differs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import fx, nn
from torch.export import ExportedProgram

from graphpickle._codec.encoder import Encoder
from graphpickle._codec.graphs.compiled import CompiledWriter
from graphpickle._codec.graphs.metadata import MetadataWriter
from graphpickle._codec.graphs.modules import ModuleWriter
from graphpickle._codec.graphs.nodes import GraphWriter
from graphpickle._codec.graphs.programs import ProgramWriter
from graphpickle._codec.tensors.symbols import SymbolWriter
from graphpickle._format.schema import CHILDREN, Operand
from graphpickle._torch.programs import PART_NAMES
from graphpickle.compiled.kernels import KernelSet
from graphpickle.compiled.program import CompiledProgram

T = TypeVar("T")


class _Graphs(GraphWriter):
    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.lifted_inputs: dict[fx.Graph, dict[fx.Node, str]] = {}  # of programs: the weight that each stands for

    def _in_order(self, graph: fx.Graph) -> list[fx.Node]:
        """Export reads weights in the order of their registration. Reading has no effect, so any order will do."""
        reads = {node: str(node.target) for node in graph.find_nodes(op="get_attr")}
        reads.update(self.lifted_inputs.get(graph, {}))
        return [*sorted(reads, key=reads.__getitem__), *(node for node in graph.nodes if node not in reads)]

    def pin(self, operand: int, graph: fx.Graph) -> None:
        """It depends on the process, and the constants that it is about count anyway."""

    def _public_form(self, node: fx.Node) -> Operand:
        return None


class _Modules(ModuleWriter):
    def class_name(self, module: fx.GraphModule) -> str:
        return "GraphModule"

    def in_order(self, cls: type, table: str | None, members: dict[str, Any]) -> dict[str, Any]:
        # Other classes, such as Sequential, may run their children in order.
        is_mere_holder = cls is nn.Module or issubclass(cls, fx.GraphModule)
        return dict(sorted(members.items())) if table != CHILDREN or is_mere_holder else members


class _Programs(ProgramWriter):
    def parts(self, program: ExportedProgram) -> list[object]:
        """Weights sorted by name, and neither the names of nodes nor the example inputs."""
        specs, placeholders = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
        lifted = {node: spec.target for node, spec in zip(placeholders, specs, strict=True) if spec.target is not None}
        self._encoder.part(_Graphs).lifted_inputs[program.graph] = lifted
        inputs = [(spec.target or "", spec.kind, spec.persistent, getattr(spec.arg, "value", None)) for spec in specs]
        outputs = [(spec.kind, spec.target) for spec in program.graph_signature.output_specs]
        parts = dict(zip(PART_NAMES, super().parts(program), strict=True))
        parts.update(
            graph_signature=(sorted(inputs, key=lambda row: row[0]), outputs),
            state_dict=dict(sorted(program.state_dict.items())),
            constants=dict(sorted(program.constants.items())),
            module_call_graph=tuple(program.call_spec),
            example_inputs=None,
        )
        return list(parts.values())


class _Compiled(CompiledWriter):
    def kernel_sets(self, compiled: CompiledProgram) -> list[KernelSet]:
        return []


class _Metadata(MetadataWriter):
    """Only what the graph assumes of its inputs bears on its behaviour."""

    def _metas(self, nodes: list[fx.Node]) -> list[dict[Any, Any]]:
        return [node.meta if node.op == "placeholder" else {} for node in nodes]

    def _is_wanted(self, key: object) -> bool:
        return key in ("val", "example_value")

    def _write_modules(self) -> None:
        return


class _Symbols(SymbolWriter):
    # What the example inputs happened to be, and what follows from other facts.
    omitted_facts = ("hint", "hint_override", "source", "axiom")


_WRITERS: dict[object, Any] = {
    GraphWriter: _Graphs,
    ModuleWriter: _Modules,
    ProgramWriter: _Programs,
    CompiledWriter: _Compiled,
    MetadataWriter: _Metadata,
    SymbolWriter: _Symbols,
}


class CanonicalEncoder(Encoder):
    checked_tags = frozenset()

    def part(self, kind: Callable[[Encoder], T]) -> T:
        return super().part(_WRITERS.get(kind, kind))
