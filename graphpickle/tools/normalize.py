"""Graph modules that call public APIs, and the private names that remain."""

from torch import fx
from torch.export import ExportedProgram

from graphpickle._rewrites.graphs import private_name, public_graph
from graphpickle._rewrites.printing import print_public_names
from graphpickle._rewrites.torch_private.copies import copy_module
from graphpickle.errors import UsageError


def normalize(gm: fx.GraphModule | ExportedProgram) -> fx.GraphModule:
    """Rewrite a graph and its subgraphs to call the public form of each private function of torch.

    Args:
        gm: A GraphModule, or an ExportedProgram, which stands for its `.module()`. It is not changed.

    Returns:
        A copy whose `.code` shows public names. Calls with no public form stay; `unstable_targets` lists them.

    Raises:
        UsageError: `gm` is neither of those.
    """
    return copy_module(graph_module_of(gm, "normalize"), _normal_graph)


def unstable_targets(gm: fx.GraphModule | ExportedProgram) -> list[str]:
    """List the private functions of torch that a graph or its subgraphs call, and that have no public form.

    Args:
        gm: A GraphModule or an ExportedProgram.

    Returns:
        Their dotted names, sorted.

    Raises:
        UsageError: `gm` is neither of those.
    """
    module = gm.graph_module if isinstance(gm, ExportedProgram) else graph_module_of(gm, "unstable_targets")
    graphs = [public_graph(part.graph) for part in module.modules() if isinstance(part, fx.GraphModule)]
    return sorted({name for graph in graphs for name in map(private_name, graph.nodes) if name})


def graph_module_of(gm: object, caller: str) -> fx.GraphModule:
    if isinstance(gm, ExportedProgram):
        return gm.module()
    if not isinstance(gm, fx.GraphModule):
        raise UsageError(
            f"{caller} takes a GraphModule or an ExportedProgram, not {type(gm).__name__}",
            remedy="Capture a model with torch.fx.symbolic_trace or torch.export.export first.",
        )
    return gm


def _normal_graph(graph: fx.Graph) -> fx.Graph:
    result = public_graph(graph)
    print_public_names(result)
    return result
