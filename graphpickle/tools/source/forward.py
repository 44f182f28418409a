"""A graph as a `forward` method."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import fx, nn

from graphpickle._torch.codegen import describe_codegen
from graphpickle._torch.modules import declared_class
from graphpickle._torch.pytrees import TreeSpec
from graphpickle.tools.source import trees
from graphpickle.tools.source.checks import guard_lines, structure_lines
from graphpickle.tools.source.text import Code, Names, Text, Unwritable, bracketed, indented, tuple_of
from graphpickle.tools.source.torch_private.higher_order import higher_order_lines
from graphpickle.tools.source.torch_private.modules import has_input_checks, input_checks, is_input_check
from graphpickle.tools.source.torch_private.regions import (
    Region,
    Step,
    batched_inputs,
    batched_outputs,
    entering,
    is_made_by_vmap,
    leaving,
    nodes_of,
    randomness_of,
    structure,
)

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@"},
    **{"and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_BINARY = {id(getattr(operator, name)): sign for name, sign in _INFIX.items()}
_UNARY = {id(operator.neg): "-", id(operator.pos): "+", id(operator.invert): "~"}

Report = Callable[[str, Exception], None]


class Convention(NamedTuple):
    """How `forward` takes the graph's inputs and returns its outputs."""

    kind: str = "plain"  # or "boxed", in one list; or "pytree", in nested containers
    names: tuple[str, ...] = ("args_list",)
    in_spec: TreeSpec | None = None
    out_spec: TreeSpec | None = None


class Variables:
    """The identifiers of one `forward`. Parameters keep their names, since callers may pass keywords."""

    def __init__(self, graph: fx.Graph, convention: Convention) -> None:
        self.names = Names({"self", "torch"})
        placeholders = graph.find_nodes(op="placeholder")
        declared = [str(node.target) for node in placeholders] if convention.kind == "plain" else convention.names
        self.parameters = [self._parameter(name, first=not index) for index, name in enumerate(declared)]
        self.of: dict[fx.Node, str] = {}
        if convention.kind == "plain":
            self.of.update((node, name.lstrip("*")) for node, name in zip(placeholders, self.parameters, strict=True))
        for node in graph.nodes:
            if node not in self.of:  # A node named after a private function would read like a call of it.
                self.of[node] = self.names.new(re.sub(r"^_+(?=[a-zA-Z])", "", node.name))

    def all(self) -> list[str]:
        return [*(name.lstrip("*") for name in self.parameters), *self.of.values()]

    def _parameter(self, declared: str, first: bool) -> str:
        stars = "**" if declared.startswith("**") else "*" if declared.startswith("*") else ""
        return declared if first and declared == "self" else stars + self.names.new(declared.removeprefix(stars))


def _convention_of(graph: fx.Graph) -> Convention:
    try:
        kind, *fields = describe_codegen(graph) or ("plain",)
    except ValueError as error:
        raise Unwritable(str(error)) from error
    if kind not in ("plain", "boxed", "pytree"):
        raise Unwritable("its inputs are rearranged by a code generator that holds graphs of its own")
    return Convention(kind, *fields)


class Forward:
    """Writes one method. Whatever stops a node goes to `report`, so that one error can name them all."""

    def __init__(self, module: fx.GraphModule, graph: fx.Graph, report: Report) -> None:
        self._module, self._graph, self._report = module, graph, report
        if "forward" in vars(module) or declared_class(module).__call__ is not nn.Module.__call__:
            raise Unwritable("code of its own runs when it is called")
        self._convention = _convention_of(graph)
        self.variables = Variables(graph, self._convention)

    def lines(self, text: Text) -> list[str]:
        self._text = text
        nodes = [node for node in self._graph.nodes if node.op != "placeholder" and not self._is_omitted(node)]
        parameters, bindings = self._signature()
        body = self._block(structure(nodes), keep=())
        inputs = [self.variables.of[node] for node in self._graph.find_nodes(op="placeholder")]
        checks = [line for guard in input_checks(self._module) for line in guard_lines(text, guard, inputs)]
        return [*bracketed("def forward(", parameters, "):"), *indented([*bindings, *checks, *body])]

    def _is_omitted(self, node: fx.Node) -> bool:
        if node.op == "call_module" and not node.users:
            return is_input_check(self._module.get_submodule(str(node.target)))
        return False

    def _spell(self, value: object) -> str:
        return self._text.value(value, self.variables.of.__getitem__)

    def _signature(self) -> tuple[list[str], list[str]]:
        """The parameters, and the statements that take the graph's inputs out of them."""
        placeholders = self._graph.find_nodes(op="placeholder")
        parameters = self.variables.parameters
        inputs = [self.variables.of[node] for node in placeholders]
        bindings = []
        if self._convention.in_spec is not None:
            trees_given = self._tree_parameters(self._convention.in_spec)
            sources = [leaf for value, spec in trees_given for leaf in trees.leaves(self._text, value, spec)]
            for value, spec in trees_given if has_input_checks(self._module) else ():
                bindings += structure_lines(self._text, value, spec)
            sources = sources[1:] if parameters[:1] == ["self"] else sources
            bindings += [f"{name} = {source}" for name, source in zip(inputs, sources, strict=True)]
        elif self._convention.kind == "boxed":
            bindings = [*bracketed("[", inputs, f"] = {parameters[0]}"), f"{parameters[0]}.clear()"]
        else:
            defaults = [f"={self._spell(node.args[0])}" if node.args else "" for node in placeholders]
            parameters = [name + default for name, default in zip(parameters, defaults, strict=True)]
        return parameters if parameters[:1] == ["self"] else ["self", *parameters], bindings

    def _tree_parameters(self, spec: TreeSpec) -> list[tuple[str, TreeSpec]]:
        parameters = self.variables.parameters
        specs = spec.children()
        if spec.type is tuple and [child.type for child in specs] == [tuple, dict]:  # (args, kwargs)
            specs = [*specs[0].children(), *specs[1].children()]
        if len(parameters) != len(specs) or any(name.startswith("*") for name in parameters):
            raise Unwritable("its parameters do not match the structure of its inputs")
        return list(zip(parameters, specs, strict=True))

    def _block(self, steps: list[Step], keep: Iterable[object]) -> list[str]:
        """The statements of one function's body, in which each value is released after its last use."""
        last_use: dict[fx.Node, Step] = {}
        self._find_last_uses(steps, last_use)
        for value in keep:
            if isinstance(value, fx.Node):
                last_use.pop(value, None)
        released: dict[Step, list[str]] = {}
        for node, step in last_use.items():
            if node.op.startswith("call") and node.users:
                released.setdefault(step, []).append(self.variables.of[node])
        return self._statements(steps, released)

    def _find_last_uses(self, steps: list[Step], last_use: dict[fx.Node, Step]) -> None:
        """Only values made in this function are entered: a nested one cannot delete what it closes over."""
        for step in steps:
            if isinstance(step, Region) and step.kind != "vmap":
                for source in step.opener.all_input_nodes:
                    last_use.pop(source, None)
                self._find_last_uses(step.body, last_use)
                continue
            used = [source for node in nodes_of(step) for source in node.all_input_nodes]
            last_use.update((source, step) for source in used if source in last_use)
            last_use.update(dict.fromkeys(batched_outputs(step) if isinstance(step, Region) else [step], step))

    def _statements(self, steps: list[Step], released: dict[Step, list[str]]) -> list[str]:
        lines = []
        for step, following in zip(steps, [*steps[1:], None], strict=False):
            if is_made_by_vmap(step, following):
                continue
            try:
                written = self._region(step, released) if isinstance(step, Region) else self._node(step)
            except Unwritable as error:
                self._report(f"node {next(nodes_of(step)).name!a}", error)
                continue
            if step in released and getattr(step, "op", None) != "output":
                written[-1] += f"; del {', '.join(released[step])}"
            lines += written
        return lines

    def _region(self, region: Region, released: dict[Step, list[str]]) -> list[str]:
        if region.kind == "vmap":
            return self._vmap(region)
        args, kwargs = self._spelled(region.opener)
        if region.kind == "grad":
            manager = "torch.enable_grad()" if region.opener.args[0] else "torch.no_grad()"
        else:
            callee = "torch.autocast" if region.kind == "autocast" else "torch.inference_mode"
            manager = self._text.call(callee, *args, **kwargs)
        return [f"with {manager}:", *indented(self._statements(region.body, released))]

    def _vmap(self, region: Region) -> list[str]:
        entries, exits = batched_inputs(region), batched_outputs(region)
        function = self._text.globals.new("per_sample")
        results = [leaving(node).value for node in exits]
        body = [step for step in region.body if step not in (*entries, *exits)]
        mapped = self._text.call(
            "torch.vmap",
            Code(function),
            in_dims=tuple(Code(self._spell(entering(node).dim)) for node in entries),
            out_dims=tuple(Code(self._spell(leaving(node).dim)) for node in exits),
            randomness=Code(self._spell(randomness_of(region))),
        )
        inputs = ", ".join(self._spell(entering(node).value) for node in entries)
        return [
            f"def {function}({', '.join(map(self._spell, entries))}):",
            *indented([*self._block(body, keep=results), f"return {self._spell(tuple(results))}"]),
            f"{tuple_of([self._spell(node) for node in exits])} = {mapped}({inputs})",
        ]

    def _spelled(self, node: fx.Node) -> tuple[Sequence[object], dict[str, object]]:
        """The node's arguments, with its inputs replaced by their variables."""
        return fx.map_arg((node.args, node.kwargs), lambda source: Code(self.variables.of[source]))  # type: ignore[arg-type, return-value]

    def _node(self, node: fx.Node) -> list[str]:
        text, target = self._text, node.target
        args, kwargs = self._spelled(node)
        if node.op == "output":
            return self._return(args[0])
        result = f"{self.variables.of[node]} = " if node.users else ""
        if node.op == "get_attr":
            if isinstance(getattr(declared_class(self._module), str(target), None), property):
                raise Unwritable("it reads a property of a GraphModule subclass")
            return [result + member(text, str(target))]
        if node.op == "call_module":
            callee = member(text, str(target))
        elif node.op == "call_method":
            receiver, *args = args
            callee = text.attribute(self._operand(receiver, atom=True), str(target))
        else:
            special = higher_order_lines(text, self._module, node, result, args, kwargs)
            syntax = None if special or kwargs else self._syntax(node, args)
            if special or syntax:
                return special or [f"{result}{syntax}"]
            callee = text.reference(target)
        return bracketed(f"{result}{callee}(", text.arguments(args, kwargs), ")")

    def _syntax(self, node: fx.Node, args: Sequence[object]) -> str | None:
        """The call in Python's own notation, if it has one."""
        target = node.target
        if id(target) in _BINARY and len(args) == 2:
            return f"{self._operand(args[0])} {_BINARY[id(target)]} {self._operand(args[1])}"
        if id(target) in _UNARY and len(args) == 1:
            return _UNARY[id(target)] + self._operand(args[0])
        if target is operator.getitem and len(args) == 2:
            return self._subscript(*args)
        if target is operator.setitem and len(args) == 3 and not node.users:
            return f"{self._subscript(*args[:2])} = {self._text.value(args[2])}"
        if target is getattr and len(args) == 2 and type(args[1]) is str:
            return self._text.attribute(self._operand(args[0], atom=True), args[1])
        return None

    def _operand(self, value: object, atom: bool = False) -> str:
        """`-2 ** x` is not `(-2) ** x`, and `1.real` is no Python at all."""
        spelled = self._text.value(value)
        return f"({spelled})" if spelled.startswith("-") or (atom and spelled[0].isdigit()) else spelled

    def _subscript(self, container: object, index: object) -> str:
        def part(item: object) -> str:
            if type(item) is not slice:
                return self._text.value(item)
            bounds = ["" if bound is None else self._text.value(bound) for bound in (item.start, item.stop, item.step)]
            return ":".join(bounds if bounds[2] else bounds[:2])

        if type(index) is tuple and index:
            inside = ", ".join(map(part, index)) + ("," if len(index) == 1 else "")
        else:
            inside = part(index)
        return f"{self._operand(container, atom=True)}[{inside}]"

    def _return(self, value: object) -> list[str]:
        out_spec = self._convention.out_spec
        if out_spec is not None:
            value = trees.assembled(self._text, iter(value if isinstance(value, (list, tuple)) else [value]), out_spec)
        if type(value) is tuple and len(value) > 1:
            return bracketed("return (", self._text.arguments(value, {}), ")")
        return [f"return {self._text.value(value)}"]


def member(text: Text, path: str) -> str:
    """The expression for an attribute of `self`, such as "layer1.0.weight"."""
    *owners, name = path.split(".")
    if all(map(str.isidentifier, owners)):
        return text.attribute("self", *owners, name)
    return text.attribute(text.call("self.get_submodule", ".".join(owners)), name)
