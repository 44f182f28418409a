"""A whole graph with each private call replaced by its public form."""

import operator
from typing import Any

from torch import fx

from graphpickle._rewrites.calls import public_form
from graphpickle._rewrites.torch_private.copies import empty_like, public_annotation
from graphpickle._targets.names import stable_name

# Dynamo records `a == b` as a call of the method in some places. Reflected methods are left: `b / a` may round
# differently from `a.__rtruediv__(b)`.
_OPERATORS = {
    f"__{name}__": getattr(operator, f"__{name}__")
    for name in (
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "invert", "lshift", "rshift", "neg"),
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "getitem", "setitem"),
    )
}


def public_graph(graph: fx.Graph) -> fx.Graph:
    """A new graph that computes the same through public calls, wherever there are any."""
    result = empty_like(graph)
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        form = public_form(node)
        values[node] = _copy(node, result, values) if form is None else _inline(node, form, result, values)
    for node in result.nodes:
        node.meta = {key: _repointed(entry, values) for key, entry in node.meta.items()}
    return result


def _copy(node: fx.Node, result: fx.Graph, values: dict[fx.Node, Any]) -> fx.Node:
    op, target = node.op, node.target
    if op == "call_method" and target in _OPERATORS and not node.kwargs:
        op, target = "call_function", _OPERATORS[target]
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    twin = result.create_node(op, target, args, kwargs, node.name, public_annotation(node))
    twin.name, twin.meta = node.name, node.meta
    return twin


def _inline(node: fx.Node, form: fx.Graph, result: fx.Graph, values: dict[fx.Node, Any]) -> Any:
    inputs = [values[source] for source in node.all_input_nodes]
    steps = dict(zip(form.find_nodes(op="placeholder"), inputs, strict=True))
    calls = [step for step in form.nodes if step.op.startswith("call")]
    value = result.graph_copy(form, steps)
    for step in calls:
        steps[step].meta = {key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta}
    if isinstance(value, fx.Node):
        value.meta, value.type = node.meta, node.type
        if not node.name.startswith("_"):  # Such a name is the private function's own.
            value.name = node.name
    return value


def _repointed(entry: Any, values: dict[fx.Node, Any]) -> Any:
    """Metadata in plain containers of its own, whose references to nodes lead into the new graph."""
    if isinstance(entry, fx.Node):
        return values.get(entry, entry)
    if type(entry) in (list, tuple, set):
        return type(entry)(_repointed(item, values) for item in entry)
    if type(entry) is dict:
        return {_repointed(key, values): _repointed(item, values) for key, item in entry.items()}
    return entry


def private_name(node: fx.Node) -> str | None:
    """The name of what the node calls, if that is a private part of torch."""
    if node.op not in ("call_function", "call_method"):
        return None
    name = stable_name(node.target) if node.op == "call_function" else f"torch.Tensor.{node.target}"
    package, *path = name.split(".")
    is_private = any(part.startswith("_") and not part.endswith("__") for part in path)
    return name if package == "torch" and is_private else None
