"""A graph as lines of text, for its key and to say where two graphs differ.

All of a node counts except the metadata in `_ORIGINS`, which says only where the node came from. `fingerprint` cannot
serve here: it names a function where a key has to hash its code, and it refuses what Dynamo keeps in a graph.
"""

import dataclasses
import re
import weakref
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.utils._pytree import tree_leaves

from graphpickle._compiler import Bypass
from graphpickle._compiler.introspect import state, values

Describe = Callable[[object], str]

_ORIGINS = frozenset(
    "stack_trace user_stack seq_nr creation_timestamp grapharg from_node original_aten torch_fn ac_graph_id "
    "dynamo_compile_id backend_id dynamo_flat_name_to_original_fqn".split()
)
_DYNAMOS_NOTES = ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason")
_STACKS = ("nn_module_stack", "source_fn_stack")
_TRITON_CALL = "triton_kernel_wrapper"
# Their nodes refer to kernels and functions by position in a table of this process.
_SIDE_TABLE_OPERATORS = (_TRITON_CALL, "flat_apply", "invoke_leaf_function", "inductor_compiled_code")


@dataclasses.dataclass
class LiveTensor:
    """A tensor that Dynamo made an attribute of the graph, such as an optimizer's state or a static address."""

    tensor: torch.Tensor
    source: Any


def with_live_tensors_as_inputs(graph: fx.GraphModule) -> tuple[fx.GraphModule, list[LiveTensor]]:
    """A copy of `graph` that takes its live tensors as its last inputs, so that its kernels hold no copy of them."""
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
    """Pass `tensors` after the other arguments. One with a guarded address is not kept alive, as in Dynamo."""
    if not tensors:
        return compiled
    kept = [tensor for tensor in tensors if vars(tensor).get(values.STATIC_ADDRESS) != "guarded"]
    references = [weakref.ref(tensor) for tensor in tensors]

    def call(*args: Any) -> Any:
        return compiled(*args, *[reference() for reference in references])

    call.kept = kept  # type: ignore[attr-defined]
    return call


def graph_lines(graph: fx.GraphModule, describe: Describe, with_stacks: bool) -> list[str]:
    """`with_stacks` adds the modules that nodes came from, which only the user's own passes act on."""
    lines: list[str] = []
    for path, module in graph.named_modules():
        if not isinstance(module, fx.GraphModule):
            raise Bypass(f"Dynamo keeps the module {path} inside the graph")
        lister = _Lister(module, describe, with_stacks)
        lines.append(f"graph {path}: {lister.metadata(module.meta)}")
        lines += map(lister.line, module.graph.nodes)
    return lines


def input_lines(inputs: list[Any], describe: Describe) -> list[str]:
    """The inputs as they are now. The example values in the graph show them after any change in place."""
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


def call_lines(graph: fx.GraphModule) -> list[str]:
    """The calls of a graph that a backend has made, with their plain arguments."""
    lister = _Lister(
        graph, lambda value: repr(value) if values.is_scalar(value) else getattr(value, "__name__", ""), False
    )
    return [lister.call(node) for node in graph.graph.nodes]


def example_tensors(graph: fx.GraphModule) -> list[torch.Tensor]:
    examples = [node.meta.get("example_value", node.meta.get("val")) for node in values.graph_nodes(graph)]
    return [item for item in tree_leaves(examples) if isinstance(item, torch.Tensor)]


def is_on_current_gpu(graph: fx.GraphModule) -> bool:
    """Whether a graph uses the current CUDA device and no other, and neither names it by number nor communicates."""
    tensors = example_tensors(graph)
    devices = {tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")}
    if not devices or devices != {torch.device("cuda", state.current_index("cuda"))}:
        return False
    for node in values.graph_nodes(graph):
        given = [node.kwargs.get("device"), *(node.args[1:2] if node.target in ("to", "cuda") else ())]
        if any(isinstance(value, int) or (isinstance(value, str) and ":" in value) for value in given):
            return False
        if re.search(
            r"c10d|stream|triton_kernel_wrapper|torch\.distributed",
            f"{node.target} {getattr(node.target, '__module__', '')}",
        ):
            return False
    return not any(values.inner_tensors(tensor)[0] for tensor in tensors)


def refuse_side_tables(graph: fx.GraphModule, except_triton: bool) -> None:
    """Inductor copies the source of a Triton kernel into its result, which then no longer needs the table."""
    for node in values.graph_nodes(graph):
        operator = node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else ""
        if operator.startswith(_SIDE_TABLE_OPERATORS) and not (except_triton and operator.startswith(_TRITON_CALL)):
            raise Bypass(f"{operator} refers to code by a number of this process")


class _Lister:
    def __init__(self, module: fx.GraphModule, describe: Describe, with_stacks: bool) -> None:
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
        kwargs = dict(node.kwargs)
        if _TRITON_CALL in str(node.target):
            kwargs["kernel_idx"] = kernel_side_table.get_kernel(kwargs["kernel_idx"])  # type: ignore[arg-type, assignment]
            kwargs["constant_args_idx"] = kernel_side_table.get_constant_args(kwargs["constant_args_idx"])  # type: ignore[arg-type]
        keywords = ", ".join(f"{name}={self._text(value)}" for name, value in kwargs.items())
        return f"%{self._numbers[node]} = {target}{self._text(node.args)} {keywords}"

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
        return self._describe(getattr(value, "real_obj", value) if kind.__name__ == "FakeScriptObject" else value)

    def _tensor(self, tensor: torch.Tensor) -> str:
        inner, metadata = values.inner_tensors(tensor)
        geometry = (
            ""
            if tensor.layout not in (torch.strided, torch.jagged)
            else self._text((*tensor.stride(), tensor.storage_offset()))
        )
        parts = (
            tensor.dtype,
            self._describe(tensor.device),
            tensor.layout,
            tensor.requires_grad,
            self._text(tuple(tensor.shape)),
            geometry,
        )
        return f"tensor({', '.join(map(str, parts))}{self._text((inner, metadata)) if inner else ''})"


def _symbolic(value: Any) -> str:
    if value.node.is_nested_int():  # Its number counts the jagged tensors of this process.
        return "ragged"
    expression, shape_env = value.node.expr, value.node.shape_env
    ranges = [str(shape_env.var_to_range.get(symbol)) for symbol in sorted(expression.free_symbols, key=str)]
    return f"{expression} in {' '.join(ranges)}"
