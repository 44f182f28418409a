"""The `_guards_fn` child of ExportedProgram.module(), whose forward torch compiles from text that it does not keep."""

import ast
import dis
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from graphpickle._torch import pytrees
from graphpickle._torch.codegen import argument_names, tree_specs

_MESSAGE = "Guard failed: "
Guard = tuple[str, str]
"""An expression over `args`, and the message to fail with."""


def make_guards_module(guards: list[Guard]) -> nn.Module:
    """The caller has checked that each expression is in the language of guards."""
    from torch.export._unlift import GuardsFn

    module = GuardsFn()
    vars(module).update(forward=_compile(guards), _is_impure=True)
    return module


def guard_function(module: nn.Module) -> Any:
    # dont_skip_tracing wraps the function in a closure, without functools.wraps.
    return inspect.getclosurevars(module.forward).nonlocals.get("func", module.forward)


def recover_guards(module: nn.Module, owner: fx.GraphModule | None) -> list[Guard]:
    """Each message spells its guard in the inputs' own names. What is read from them must compile to the same code."""
    function = guard_function(module)
    if hasattr(function, "guards"):
        return function.guards
    constants = [
        instruction.argval for instruction in dis.get_instructions(function) if instruction.opcode in dis.hasconst
    ]
    messages = [constant for constant in constants if isinstance(constant, str) and constant.startswith(_MESSAGE)]
    renamer = _InputRenamer(_input_texts(owner) if owner is not None and tree_specs(owner.graph) else [])
    guards = [
        (ast.unparse(renamer.visit(ast.parse(text.removeprefix(_MESSAGE), mode="eval"))), text) for text in messages
    ]
    if instructions(_compile(guards)) != instructions(function):
        raise ValueError("its input guards cannot be read back")
    return guards


def guards_from_metadata(module: fx.GraphModule) -> list[Guard]:
    """What .module() checks with a hook where it has no `_guards_fn`: fixed sizes and values, ranges and equalities."""
    from torch.export._unlift import _get_input_guards_for_graph

    inputs = module.graph.find_nodes(op="placeholder")
    paths: Any = [(pytrees.SequenceKey(position),) for position in range(len(inputs))]
    guards = _get_input_guards_for_graph(inputs, module.range_constraints, paths)  # type: ignore[arg-type]

    def spelled(guard: str, name: Callable[[int], str]) -> str:
        return re.sub(r"'[^']*'|\bL\[(\d+)\]", lambda found: name(int(found[1])) if found[1] else found[0], guard)

    return [(spelled(g, "args[{}]".format), _MESSAGE + spelled(g, lambda i: inputs[i].name)) for g in guards]


def _compile(guards: list[Guard]) -> Any:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    checks = "".join(f"  torch._assert(({expression}), {message!r})\n" for expression, message in guards)
    namespace: dict[str, Any] = {**SYMPY_INTERP, "math": math, "inf": math.inf}
    exec(f"def _(*args):\n{checks}  return\n", namespace)
    namespace["_"].guards = guards
    return namespace["_"]


def instructions(function: Any) -> list[tuple[str, str]]:
    return [(step.opname, repr(step.argval)) for step in dis.get_instructions(function)]


def _input_texts(owner: fx.GraphModule) -> list[str]:
    """How a guard's message spells each flattened input, such as "batch['ids']"."""
    spec = tree_specs(owner.graph)["_in_spec"]
    args, kwargs = pytrees.unflatten([object() for _ in range(spec.num_leaves)], spec)
    named = dict(zip(argument_names(owner.graph), [*args, *kwargs.values()], strict=True))
    return [path[0].key + pytrees.path_text(path[1:]) for path, _ in pytrees.leaves_with_paths(named)]  # type: ignore[attr-defined]


class _InputRenamer(ast.NodeTransformer):
    def __init__(self, inputs: list[str]) -> None:
        self._positions = {ast.unparse(ast.parse(text)): position for position, text in enumerate(inputs)}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Subscript | ast.Attribute) and ast.unparse(node) in self._positions:
            return ast.parse(f"args[{self._positions[ast.unparse(node)]}]", mode="eval").body
        return self.generic_visit(node)


def is_input_check(node: fx.Node) -> bool:
    """Whether export added this node only to check its assumptions about the inputs."""
    if node.op == "call_module":
        return node.target == "_guards_fn"
    return node.op == "call_function" and str(node.target) == "aten._assert_tensor_metadata.default"
