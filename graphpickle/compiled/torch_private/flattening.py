"""An ExportedProgram as a graph with the flat calling convention of signature.py."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram, _unlift
from torch.export.graph_signature import InputKind

from graphpickle._compiler.inductor.layouts import dimension_order, is_dense
from graphpickle._format.guards import is_guard
from graphpickle._torch import programs, pytrees
from graphpickle.compiled.signature import CONSTANT, SIZE, TENSOR, InputForm, Signature
from graphpickle.errors import UsageError


def flatten_program(program: ExportedProgram) -> tuple[fx.GraphModule, Signature]:
    """The placeholders have the program's own example values."""
    module = program.module(check_guards=False)  # it turns mutations that are outputs into copies
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    paths = _input_paths(program, module, len(placeholders))
    forms = [_form(_spelled(path), node.meta.get("val")) for path, node in zip(paths, placeholders, strict=True)]
    guards = list(_guards(program, module, placeholders, paths))

    graph, weights = fx.Graph(), _weight_nodes(program, module)
    copies: dict[fx.Node, Any] = {node: None for node in module.graph.find_nodes(op="get_attr") if not node.users}
    for position, nodes in enumerate(weights.values()):
        copies.update(dict.fromkeys(nodes, graph.placeholder(f"weight_{position}")))
    for position, (form, node) in enumerate(zip(forms, placeholders, strict=True)):
        copies[node] = form.expected if form.kind == CONSTANT else graph.placeholder(f"input_{position}")
        if form.kind != CONSTANT:
            copies[node].meta["val"] = node.meta["val"]
    outputs = pytrees.flatten(graph.graph_copy(module.graph, copies))[0]
    graph.output(tuple(output for output in outputs if isinstance(output, fx.Node)))
    constants = {position: output for position, output in enumerate(outputs) if not isinstance(output, fx.Node)}
    return fx.GraphModule(module, graph), Signature(list(weights), forms, guards, constants)


def dense_orders(module: fx.GraphModule) -> list[tuple[int, ...] | None]:
    """By placeholder: the order of its example's dimensions, if that says all about its layout."""
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    return [dimension_order(example) if is_dense(example) else None for example in examples]


def may_write(module: fx.GraphModule) -> bool:
    graphs = [child.graph for child in module.modules() if isinstance(child, fx.GraphModule)]
    targets = [node.target for graph in graphs for node in graph.nodes]
    return any(isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable for target in targets)


def _weight_nodes(program: ExportedProgram, module: fx.GraphModule) -> dict[str, list[fx.Node]]:
    """By key: the nodes that read a weight. Tied weights are one input, so that an update reaches each use."""
    lifted = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
    keys = {spec.target for spec in program.graph_signature.input_specs if spec.kind in lifted}
    held = {**program.constants, **program.state_dict}
    first_keys: dict[int, str] = {}
    nodes: dict[str, list[fx.Node]] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in keys and node.users:
            nodes.setdefault(first_keys.setdefault(id(held[node.target]), node.target), []).append(node)
    return nodes


def _form(name: str, example: object) -> InputForm:
    if isinstance(example, torch.Tensor):
        return InputForm(name, TENSOR, (example.dtype, example.device, example.dim()))
    if isinstance(example, torch.SymInt):
        return InputForm(name, SIZE, None)
    if isinstance(example, int | float | str | None):
        return InputForm(name, CONSTANT, example)
    raise UsageError(
        f"the input {name} is a {type(example).__name__}, which a compiled program cannot check",
        remedy="Export it with tensors, numbers and strings as inputs.",
    )


def _input_paths(program: ExportedProgram, module: fx.GraphModule, count: int) -> list[Any]:
    stand_ins = pytrees.unflatten([object() for _ in range(count)], program.call_spec.in_spec)
    args, kwargs = stand_ins
    named = dict(zip(inspect.signature(module.forward).parameters, [*args, *kwargs.values()], strict=True))
    return [path for path, _ in pytrees.leaves_with_paths(named)]


def _spelled(path: Any) -> str:
    return path[0].key + pytrees.path_text(path[1:])


def _guards(
    program: ExportedProgram, module: fx.GraphModule, placeholders: list[fx.Node], paths: list[Any]
) -> Iterator[tuple[str, str]]:
    """Those of .module(), which makes none for a program without example inputs, or for callers in certain folders."""
    varies = [isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt) for node in placeholders]
    of_sizes = _unlift._get_input_guards_for_graph(
        list(itertools.compress(placeholders, varies)),
        program.range_constraints,
        list(itertools.compress(paths, varies)),
    )
    traced = _unlift._force_ep_signature_match(programs.guards_code(program), paths)
    traced = _unlift._force_gm_signature_match(traced, inspect.signature(module.forward))
    for guard in dict.fromkeys([*of_sizes, *traced]):
        expression = message = guard
        for position, path in sorted(enumerate(paths), key=lambda pair: -len(_spelled(pair[1]))):
            expression = expression.replace(f"L{pytrees.path_text(path)}", f"args[{position}]")
            message = message.replace(f"L{pytrees.path_text(path)}", _spelled(path))
        if not is_guard(expression) or "L[" in expression:
            raise UsageError(
                f"the program's guard {guard!r:.200} is not arithmetic on its inputs",
                remedy="Export it with plain containers as inputs, or use the ExportedProgram itself.",
            )
        yield expression, message
