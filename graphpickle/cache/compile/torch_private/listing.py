"""A graph as lines of text, for its key and to say where two graphs differ.

Every attribute and entry of metadata counts, but for those named here, which say only where a node came from.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.describe import Describer
from graphpickle.cache.keys.torch_private import values

_ORIGINS = frozenset(
    "stack_trace user_stack seq_nr creation_timestamp grapharg from_node original_aten torch_fn ac_graph_id "
    "dynamo_compile_id backend_id dynamo_flat_name_to_original_fqn".split()
)
_DYNAMOS_NOTES = ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason")
_STACKS = ("nn_module_stack", "source_fn_stack")


@dataclasses.dataclass
class LiveTensor:
    """A tensor that Dynamo made an attribute of the graph, such as an optimizer's state or a static address."""

    tensor: torch.Tensor
    source: Any


def with_live_tensors_as_inputs(graph: fx.GraphModule) -> tuple[fx.GraphModule, list[LiveTensor]]:
    """They become the last inputs, so that what is compiled holds no copy of them. Dynamo still needs `graph`."""
    held = {str(node.target): node for node in graph.graph.find_nodes(op="get_attr")}
    held = {target: node for target, node in held.items() if torch.is_tensor(attrgetter(target)(graph))}
    if not held:
        return graph, []
    sources = getattr(graph, "_param_name_to_source", None) or {}
    lifted = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.graph.find_nodes(op="placeholder"):
        copies[node] = lifted.node_copy(node)
        copies[node]._dynamo_source = getattr(node, "_dynamo_source", None)  # type: ignore[attr-defined]
    for number, (target, node) in enumerate(held.items()):
        copies[node] = lifted.placeholder(f"live_{number}")
        copies[node].meta = dict(node.meta)
        copies[node]._dynamo_source = sources.get(target)  # type: ignore[attr-defined]
    for node in graph.graph.nodes:
        if node.op == "get_attr" and node.target in held:
            copies[node] = copies[held[node.target]]
        elif node not in copies:
            copies[node] = lifted.node_copy(node, copies.__getitem__)
    result = fx.GraphModule(graph, lifted)
    result.meta = dict(graph.meta)
    vars(result).update({name: vars(graph)[name] for name in _DYNAMOS_NOTES if name in vars(graph)})
    return result, [LiveTensor(attrgetter(target)(graph), sources.get(target)) for target in held]


def bound_to(compiled: Callable[..., Any], tensors: list[torch.Tensor]) -> Callable[..., Any]:
    """A guard on its identity vouches for a tensor with a guarded address, so it is not kept alive."""
    if not tensors:
        return compiled
    kept = [tensor for tensor in tensors if vars(tensor).get(values.STATIC_ADDRESS) != "guarded"]
    references = [weakref.ref(tensor) for tensor in tensors]

    def call(*args: Any) -> Any:
        return compiled(*args, *[reference() for reference in references])

    call.kept = kept  # type: ignore[attr-defined]
    return call


def graph_lines(graph: fx.GraphModule, describe: Describer, with_stacks: bool) -> list[str]:
    """`with_stacks` adds the modules that nodes came from, which only the user's own passes act on."""
    lines: list[str] = []
    for path, module in graph.named_modules():
        if not isinstance(module, fx.GraphModule):
            raise Uncacheable(f"Dynamo keeps the module {path} inside the graph")
        lister = _Lister(module, describe, with_stacks)
        lines.append(f"graph {path}: {lister.metadata(module.meta)}")
        lines += map(lister.line, module.graph.nodes)
    return lines


def input_lines(inputs: list[Any], describe: Describer) -> list[str]:
    """What the example values do not show. Dynamo's own may have changed in place since."""
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    outlines = [(type(tensor), values.tensor_kind(tensor), tensor.is_leaf) for tensor in tensors]
    sharing = (values.first_of_each(*tensors), values.shared_memory(*tensors))
    others = [value for value in inputs if not isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat)]
    hints = sorted(map(str, getattr(TracingContext.get().fake_mode.shape_env, "var_to_hint_override", {}).items()))  # type: ignore[union-attr]
    return [
        f"inputs: {describe(outlines)} {describe(others)}",
        f"overlap of inputs: {describe(sharing)}",
        f"hints: {hints}",
    ]


def aten_lines(graph: fx.GraphModule, inputs: list[Any]) -> list[str]:
    """The forward and the backward that AOTAutograd makes of a graph, which runs the user's code that is in it."""
    lines: list[str] = []

    def note(traced: fx.GraphModule, _inputs: list[Any]) -> Callable[..., Any]:
        lister = _Lister(traced, Describer(), with_stacks=False)
        lines.extend(map(lister.call, traced.graph.nodes))

        def never_run(inputs: list[Any]) -> None:
            raise AssertionError

        never_run._boxed_call = True  # type: ignore[attr-defined]
        return never_run

    from torch._dynamo.backends.common import aot_autograd  # A hit has no use for the partitioner that this imports.

    settings = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
    with torch._functorch.config.patch({**settings, "force_non_lazy_backward_lowering": True}):
        aot_autograd(fw_compiler=note, keep_inference_input_mutations=True)(graph, inputs)
    return lines


class _Lister:
    def __init__(self, module: fx.GraphModule, describe: Describer, with_stacks: bool) -> None:
        self._module, self._describe, self._with_stacks = module, describe, with_stacks
        self._numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def line(self, node: fx.Node) -> str:
        return f"{self.call(node)} {self.metadata(node.meta)}"

    def call(self, node: fx.Node) -> str:
        if node.op == "placeholder":
            target = "input"
        elif node.op == "get_attr":
            held = attrgetter(str(node.target))(self._module)
            content = values.tensor_content(held).hex() if isinstance(held, torch.Tensor) else ""
            target = f"{node.target}" if isinstance(held, fx.GraphModule) else f"{self._text(held)} {content}"
        else:
            target = node.target if isinstance(node.target, str) else self._describe(node.target)
        return f"%{self._numbers[node]} = {target}{self._text(node.args)} {self._text(node.kwargs)}"

    def metadata(self, meta: dict[str, Any]) -> str:
        return " ".join(f"{key}={text}" for key, text in self._entries(meta))

    def _entries(self, meta: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for key, value in sorted(meta.items()):
            if key == "nn_module_stack" and self._with_stacks:
                yield key, str([(path, cls.__qualname__) for path, cls in value.values()])
            elif key not in _ORIGINS and key not in _STACKS:
                yield key, self._text(value)

    def _text(self, value: Any) -> str:
        kind = type(value)
        if kind is fx.Node:
            return f"%{self._numbers.get(value)}"
        if issubclass(kind, tuple | list):
            return f"{kind.__name__.removeprefix('immutable_')}({', '.join(map(self._text, value))})"
        if issubclass(kind, dict):
            return f"{{{', '.join(f'{self._text(key)}: {self._text(item)}' for key, item in value.items())}}}"
        if kind is slice:
            return f"slice{self._text((value.start, value.stop, value.step))}"
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if issubclass(kind, torch.SymInt | torch.SymFloat | torch.SymBool):
            return _symbolic(value)
        if kind is str and value.isidentifier():
            return repr(value)
        return self._describe(getattr(value, "real_obj", value) if kind.__name__ == "FakeScriptObject" else value)

    def _tensor(self, tensor: torch.Tensor) -> str:
        inner, metadata = values.inner_tensors(tensor)
        geometry = "" if tensor.layout is not torch.strided else self._text((*tensor.stride(), tensor.storage_offset()))
        parts = (
            tensor.dtype,
            tensor.device,
            tensor.layout,
            tensor.requires_grad,
            self._text(tuple(tensor.shape)),
            geometry,
        )
        return f"tensor({', '.join(map(str, parts))}{self._text((inner, metadata)) if inner else ''})"


def _symbolic(value: Any) -> str:
    expression, shape_env = value.node.expr, value.node.shape_env
    ranges = [str(shape_env.var_to_range.get(symbol)) for symbol in sorted(expression.free_symbols, key=str)]
    return f"{expression} in {' '.join(ranges)}"
