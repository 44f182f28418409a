"""What ties Dynamo's graph to the frame that is being compiled.

AOTAutograd reads the sources of a graph's inputs to guard on their aliasing, and to tell which of them are static.
A source means something only inside its compilation, so it is never stored, and is handed back to a load there.
"""

from typing import NamedTuple

from torch import fx
from torch._guards import TracingContext

_MODULE_ATTRIBUTES = ("_param_name_to_source", "_source_to_user_stacks", "_backend_id", "compile_subgraph_reason")
_MODULE_META = ("dynamo_compile_id", "backend_id")

current_compilation = TracingContext.try_get


class Links(NamedTuple):
    attributes: dict[str, object]
    meta: dict[str, object]
    sources: dict[str, object]  # by the name of an input


def links_of(module: fx.GraphModule) -> Links:
    inputs = module.graph.find_nodes(op="placeholder")
    return Links(
        {name: vars(module)[name] for name in _MODULE_ATTRIBUTES if name in vars(module)},
        {key: module.meta[key] for key in _MODULE_META if key in module.meta},
        {node.name: node._dynamo_source for node in inputs if hasattr(node, "_dynamo_source")},
    )


def attach_links(module: fx.GraphModule, links: Links) -> None:
    vars(module).update(links.attributes)
    module.meta.update(links.meta)
    for node in module.graph.find_nodes(op="placeholder"):
        if node.name in links.sources:
            node._dynamo_source = links.sources[node.name]
