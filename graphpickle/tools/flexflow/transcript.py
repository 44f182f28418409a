"""Choosing a line for each node of a graph, and noting where the reader would compute something else."""

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx, nn

from graphpickle._targets.names import stable_name
from graphpickle._torch.hooks import hooks_of
from graphpickle._torch.input_guards import is_input_check
from graphpickle.tools.compare.torch_private.tensor_parts import plain_number
from graphpickle.tools.flexflow import arithmetic, layers, layout, rules, sizes
from graphpickle.tools.flexflow.lines import Line, NoLine, TensorOperand, operand
from graphpickle.tools.flexflow.shapes import Shape, Size, Unknown, ranked

_FORMS = rules.forms_of(arithmetic.RULES, layers.RULES, layout.RULES)
_NAME_BYTES = 127
_BATCH_NORMS = (torch.nn.functional.batch_norm, torch.batch_norm)
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


class Transcript:
    """`lines` by name, in order. `impossible` holds the nodes that have none, `inexact` those with the nearest."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.gm = gm
        self.lines: dict[str, Line] = {}
        self.impossible: dict[fx.Node, str] = {}
        self._values: dict[fx.Node, Any] = {}
        self._size_steps: dict[fx.Node, tuple[Line, ...]] = {}
        self._weight_owners: dict[int, str] = {}
        self._positions = {node: position for position, node in enumerate(gm.graph.nodes)}
        # For each tensor, the last node so far that reads its memory, in a list that its views share.
        self._last_readers: dict[str, list[fx.Node]] = {}
        for node in gm.graph.nodes:
            try:
                self._translate(node)
            except NoLine as error:
                self.impossible[node] = str(error)
                self._values[node] = _result(node, Shape(), torch.float32)
        self.users = self._find_users()
        self._check_batch_norms()
        self.inexact = {
            node: "; ".join(dict.fromkeys(line.problems))
            for node in gm.graph.nodes
            if (line := self.lines.get(node.name)) and line.problems
        }

    def _translate(self, node: fx.Node) -> None:
        if is_input_check(node):
            return
        if node.op == "get_attr":
            self._values[node] = operator.attrgetter(str(node.target))(self.gm)
        elif node.op == "placeholder":
            self._take_input(node)
        elif node.op == "output":
            self._give_outputs(node)
        elif node.target is operator.getitem and node.args[0] in self.impossible:
            self._values[node] = _result(node, Shape(), torch.float32)  # One complaint is enough.
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)  # type: ignore[misc]
            worked = None if node.op == "call_module" else sizes.work_out(node.target, args, kwargs)
            if worked:
                self._values[node], self._size_steps[node] = worked
            else:
                self._add(node, self._line_for(node, args, kwargs))

    def _take_input(self, node: fx.Node) -> None:
        recorded = _recorded(node)
        if str(node.target).startswith("*"):
            raise NoLine("FlexFlow's inputs are single tensors; give forward one argument for each")
        if isinstance(recorded, (*_SYMBOLIC, int, float)):
            self._values[node] = _size(recorded)
        elif isinstance(recorded, nn.Parameter) or (recorded is not None and _holds_running_statistics(node)):
            self._values[node] = recorded  # Dynamo passes a model's weights as inputs.
        else:
            dtype = torch.int64 if any(self._looks_up(user, node) for user in node.users) else torch.float32
            self._add(node, Line("INPUT", shape=Shape(), dtype=dtype))

    def _looks_up(self, user: fx.Node, indices: fx.Node) -> bool:
        if user.op == "call_module":
            return isinstance(self.gm.get_submodule(str(user.target)), nn.Embedding)
        return user.target is torch.nn.functional.embedding and user.args[:1] == (indices,)

    def _give_outputs(self, node: fx.Node) -> None:
        results: list[object] = []
        fx.node.map_aggregate(node.args, results.append)
        outputs = [self._output(result) for result in results if isinstance(result, fx.Node)]
        if not outputs:
            raise NoLine("FlexFlow needs at least one tensor as output")
        self.lines[node.name] = (
            Line("OUTPUT", outputs)
            .unless(len(outputs) < len(results), "FlexFlow cannot return constants")
            .unless(_has_forward_hooks(self.gm), "the module has forward hooks, which FlexFlow would not run")
        )

    def _output(self, node: fx.Node) -> TensorOperand:
        """Sizes get lines only when they are returned, since nothing else can use them."""
        if node not in self._size_steps:
            return operand(self._values[node])
        steps, source = self._size_steps[node], node.args[0] if node.args else None
        if not steps or not isinstance(source, fx.Node):
            raise NoLine(f"FlexFlow can only read, pick and floor-divide sizes, so it cannot return {node.name}")
        result = self._output(source)
        for step in steps:
            step.inputs = [result]
            result = TensorOperand(node.name if step is steps[-1] else f"{node.name}.shape", Shape(), torch.int64)
            self.lines[result.name] = step
        return result

    def _line_for(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Line:
        if node.op != "call_module":
            target = getattr(node.target, "overloadpacket", node.target)
            form = _FORMS.get(target) if isinstance(target, Hashable) else None
            if form is None:
                raise NoLine("FlexFlow's reader has no such operation")
            return rules.apply(form, args, kwargs)
        module = self.gm.get_submodule(str(node.target))
        if type(module) not in layers.MODULES or len(args) + len(kwargs) != 1:
            raise NoLine("FlexFlow's reader has no such layer")
        line = layers.MODULES[type(module)](module, *args, *kwargs.values())
        return line.unless(_has_forward_hooks(module), "it has forward hooks, which FlexFlow would not run")

    def _add(self, node: fx.Node, line: Line) -> None:
        if not node.name.isprintable() or set(node.name) & set(";, "):
            raise NoLine("FlexFlow's names cannot hold commas, semicolons or spaces; rename the node")
        line.unless(len(node.name.encode()) > _NAME_BYTES, f"FlexFlow's names hold at most {_NAME_BYTES} bytes")
        shape, dtype = line.shape or line.inputs[0].shape, line.dtype or line.inputs[0].dtype
        result = self._values[node] = _result(node, shape, dtype, line.parts)
        if line.op != "EMBEDDING":
            for source in line.inputs:
                line.unless(source.dtype != result.dtype, f"FlexFlow would not cast {source.dtype} to {result.dtype}")
        for weight in line.weights:
            owner = node.name if weight is None else self._weight_owners.setdefault(id(weight), node.name)
            line.unless(owner != node.name, f"it shares weights with {owner}, and FlexFlow gives each line its own")
        self._check_mutation(node, line)
        self.lines[node.name] = line

    def _check_mutation(self, node: fx.Node, line: Line) -> None:
        """FlexFlow changes nothing in place, so whatever reads the memory afterwards would see the old values."""
        shares = line.is_view or line.in_place
        last = self._last_readers.get(line.inputs[0].name, [node]) if shares else [node]
        if line.in_place and self._positions[last[0]] > self._positions[node]:
            line.unless(True, f"it changes in place a tensor that {last[0].name} reads afterwards")
        last[0] = max(last[0], node, *node.users, key=self._positions.__getitem__)
        self._last_readers[node.name] = last

    def _find_users(self) -> dict[str, list[str]]:
        users: dict[str, list[str]] = defaultdict(list)
        for name, line in self.lines.items():
            for source in dict.fromkeys(source.name for source in line.inputs):
                users[source].append(name)
        for name, line in self.lines.items():
            if line.parts:  # The reader takes the number of parts from the number of users.
                pickers = {self.lines[user].fields[0]: user for user in reversed(users[name])}
                users[name] = [pickers.get(part, f"{name}.unused_{part}") for part in range(line.parts)]
        return users

    def _check_batch_norms(self) -> None:
        for name, line in self.lines.items():
            if line.op == "BATCH_NORM":
                bare = any(self.lines[user].op != "RELU" for user in self.users[name])
                line.unless(bare, "FlexFlow's batch norm includes a ReLU, and no ReLU follows this one on every path")

    def describe(self, node: fx.Node) -> str:
        called = type(self.gm.get_submodule(str(node.target))) if node.op == "call_module" else node.target
        text = node.name if node.op in ("placeholder", "output") else f"{node.name} ({stable_name(called)})"
        return text if text.isprintable() else repr(text)


def _has_forward_hooks(module: nn.Module) -> bool:
    """The hooks with which an exported module checks its inputs do not count."""
    functions = [hook.function for hook in hooks_of(module) if hook.kind.runs_on == "forward"]
    return any(not str(getattr(function, "__module__", "")).startswith("torch.export") for function in functions)


def _recorded(node: fx.Node) -> object:
    return next((node.meta[key] for key in ("val", "example_value", "tensor_meta") if key in node.meta), None)


def _result(node: fx.Node, shape: Shape, dtype: torch.dtype, parts: int = 0) -> TensorOperand:
    """What the graph records of a node's tensor, or else what was inferred."""
    recorded = _recorded(node)
    if hasattr(recorded, "shape") and hasattr(recorded, "dtype"):
        shape, dtype = ranked(*map(_size, recorded.shape)), recorded.dtype
    return TensorOperand(node.name, shape, dtype, parts)


def _size(size: Any) -> Size:
    size = plain_number(size)
    return Unknown(str(size)) if isinstance(size, _SYMBOLIC) else size


def _holds_running_statistics(node: fx.Node) -> bool:
    return bool(node.users) and all(user.target in _BATCH_NORMS and node in user.args[1:] for user in node.users)
