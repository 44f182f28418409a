"""Making results share memory exactly where they do in the graph.

Inductor keeps values, not aliasing: it returns `x` for `x * 1`, and may copy a view. So a result that views an argument
or another result is taken out of the graph, and its view operators run after the kernels. Every tensor that the kernels
return is then a new one, and their caller copies any that is not.
"""

import collections
import operator
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import fx

from graphpickle._torch import pytrees
from graphpickle._torch.tensors import storage_identity


def split_off_views(module: fx.GraphModule, arguments: Sequence[object]) -> str | None:
    """Make the graph return only new tensors, none of which views another. `arguments` are fake, with fixed sizes.

    Returns the source of `forward(self, arguments, results)`, which gives the graph's former results, or None if the
    graph is unchanged.
    """
    aliases = _Aliases(module)
    aliases.run(*arguments)
    output = module.graph.output_node()
    results: list[fx.Node] = pytrees.flatten(output.args)[0]
    bases = [aliases.base_of(result) for result in results]
    shared = {base for base, count in collections.Counter(bases).items() if count > 1 or base.op == "placeholder"}
    if not shared:
        return None

    views, kept = fx.Graph(), list[fx.Node]()
    given, computed = views.placeholder("arguments"), views.placeholder("results")
    positions = {node: position for position, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    replayed: dict[fx.Node, fx.Node] = {}

    def from_kernels(node: fx.Node) -> fx.Node:
        kept.append(node)
        return views.call_function(operator.getitem, (computed, len(kept) - 1))

    def replay(node: fx.Node) -> fx.Node:
        node = aliases.same_tensor.get(node, node)
        if node not in replayed:
            if node in positions:
                replayed[node] = views.call_function(operator.getitem, (given, positions[node]))
            else:
                replayed[node] = views.node_copy(node, replay) if aliases.viewed_by(node) else from_kernels(node)
        return replayed[node]

    pairs = zip(results, bases, strict=True)
    views.output(tuple(replay(result) if base in shared else from_kernels(result) for result, base in pairs))
    output.args = (tuple(kept),)
    module.recompile()
    return views.python_code("self").src


class _Aliases(fx.Interpreter):
    """Runs a graph on fake tensors, which alias as real ones do."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._first: dict[int, tuple[fx.Node, str]] = {}  # by id(): the node that made a tensor, and its layout then
        self.same_tensor: dict[fx.Node, fx.Node] = {}  # that node, for each that returns the tensor again, like add_()
        self._reshaped: set[int] = set()  # storages under an operator such as t_(), whose views depend on their order

    def run_node(self, n: fx.Node) -> object:
        value = super().run_node(n)
        if _is_strided(value) and (first := self._first.setdefault(id(value), (n, _layout(value)))[0]) is not n:
            self.same_tensor[n] = first
        for tensor in (self.env[source] for source in n.all_input_nodes):
            if _is_strided(tensor) and _layout(tensor) != self._first[id(tensor)][1]:
                self._reshaped.add(storage_identity(tensor))
        return value

    def viewed_by(self, node: fx.Node) -> fx.Node | None:
        """The input of which this node's value is a view, if running the node again later gives the same view."""
        storages = _storages(self.env[node])
        if not storages or storages & self._reshaped:
            return None
        if node.target is operator.getitem:  # one of several views, as from split()
            return node.all_input_nodes[0] if self.viewed_by(node.all_input_nodes[0]) else None
        if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
            return None
        return next((source for source in node.all_input_nodes if storages == _storages(self.env[source])), None)

    def base_of(self, node: fx.Node) -> fx.Node:
        while viewed := self.viewed_by(node := self.same_tensor.get(node, node)):
            node = viewed
        return node


def _is_strided(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def _layout(tensor: torch.Tensor) -> str:
    """As text, since comparing sizes that depend on data would raise."""
    return repr((storage_identity(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()))


def _storages(value: object) -> set[int]:
    return {storage_identity(leaf) for leaf in pytrees.flatten(value)[0] if _is_strided(leaf)}


def copy_results_before_updates(module: fx.GraphModule) -> None:
    """For AOTAutograd's graph of a program that updates arguments.

    Where Inductor returns such an argument for an equal result, a copy after the call would hold the updated value.
    """
    graph, output = module.graph, module.graph.output_node()
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for result in output.all_input_nodes:
        if _is_strided(example := result.meta.get("val")):
            with graph.inserting_before(first_call if result.op == "placeholder" else result.next):
                # Unlike clone, no pass of Inductor's removes it.
                copy = graph.call_function(torch.ops.aten.lift_fresh_copy.default, (result,))
            copy.meta["val"] = example.clone()
            output.replace_input_with(result, copy)
    module.recompile()
