"""The graphs of a payload, where they lie, and what the tables say of their nodes."""

import functools
import itertools
from collections.abc import Iterator
from typing import BinaryIO

from graphpickle._format import schema
from graphpickle._format.payload import read_payload
from graphpickle._format.schema import Operand
from graphpickle._format.sources import file_source
from graphpickle._format.tables import PARAMETER, Call, Tables
from graphpickle._format.validate.graphs import NAMELESS_TARGETS
from graphpickle.options import Limits
from graphpickle.tools.summary.types import Type, Types, class_name, shortened

INPUT = "input"

_EXAMPLE_KEYS = ("val", "example_value", "tensor_meta")
_ROLES = {"PARAMETER": "parameter", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant", "CUSTOM_OBJ": "constant"}
_LONGEST_PATH = 2000


def saved_graphs(file: BinaryIO, limits: Limits) -> dict[str, "SavedGraph"]:
    """By path."""
    with file_source(file) as source:
        return {graph.path: graph for graph in Contents(read_payload(source, limits, meta=True).tables).graphs()}


class Contents:
    """The saved object, seen through its tables."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.types = Types(tables)
        self._module_states = {state.subject: state for _, state in tables.each(schema.ModuleState)}
        self._states = {state.subject: state.state for _, state in tables.each(schema.State)}
        self._members: dict[Operand, dict[str, Operand]] = {}

    def graphs(self) -> list["SavedGraph"]:
        """Each graph once, parents before their subgraphs. Public forms are no part of the saved object."""
        tables = self.tables
        seen: set[Operand] = set()
        found: list[SavedGraph] = []
        # The path is that of the holder, and a step from there. The signature is that of a program's module.
        waiting: list[tuple[str, str, Operand, Operand]] = [("root", "", tables.root, None)]
        while waiting and len(found) < len(tables.graphs):
            path, step, operand, signature = waiting.pop()
            if not isinstance(operand, int) or operand < 0 or operand in seen:
                continue
            seen.add(operand)
            path = shortened(path + step, _LONGEST_PATH)
            state = self._module_states.get(operand)
            held = operand if state is None else state.graph
            if (graph := tables.view_as(held, schema.GraphValue)) and (held == operand or held not in seen):
                seen.add(held)
                found.append(SavedGraph(self, path, graph.graph, operand, signature))
            if program := tables.view_as(operand, schema.Program):
                waiting.append((path, "", program.graph_module, program.signature))
            else:
                waiting += reversed([(path, step, part, None) for step, part in self._parts(operand)])
        return found

    def members(self, operand: Operand) -> dict[str, Operand]:
        """The attributes of a module, a dataclass or a plain instance."""
        if operand not in self._members:
            self._members[operand] = self._read_members(operand)
        return self._members[operand]

    def attribute(self, owner: Operand, path: str) -> Operand:
        for name in path.split("."):
            owner = self.members(owner).get(name)
        return owner

    def _read_members(self, operand: Operand) -> dict[str, Operand]:
        tables = self.tables
        if record := tables.view_as(operand, schema.Record):
            return {name: value for name, value in record.pairs.items() if isinstance(name, str)}
        if not isinstance(operand, int):
            return {}
        if operand not in self._module_states:
            return tables.named(self._states.get(operand))
        state = self._module_states[operand]
        members = tables.named(state.attributes)
        for name, table in state.tables.items():
            if name in schema.MEMBER_TABLES:
                members.update(tables.named(table))
        return members

    def _parts(self, operand: int) -> list[tuple[str, Operand]]:
        match view := self.tables.view(operand):
            case schema.Sequence() | schema.NamedTupleValue() | schema.Deque() | schema.Tree() | schema.AnySet():
                return [(f"[{index}]", item) for index, item in enumerate(view.items)]
            case schema.CompiledProgram():
                return [(".program", view.program)]
            case schema.Mapping() | schema.DefaultDict():
                return [(f"[{self.types.of(key).text}]", item) for key, item in view.pairs.items()]
        return [(f".{shortened(name)}", member) for name, member in self.members(operand).items()]


class SavedGraph:
    """Nodes are known by their positions."""

    def __init__(self, contents: Contents, path: str, index: int, owner: Operand, signature: Operand) -> None:
        self.contents, self.path, self.owner = contents, path, owner
        self.tables = contents.tables
        self.row = self.tables.graphs[index]
        self._index, self._signature = index, signature
        self._columns: dict[str, dict[int, int]] = {}

    def call(self, position: int) -> Call:
        return self.tables.calls[self.row.calls[position]]

    def positions(self, op: str) -> Iterator[int]:
        wanted = {index for index in set(self.row.calls) if self.tables.calls[index].op == op}
        return itertools.compress(itertools.count(), map(wanted.__contains__, self.row.calls))

    def inputs(self, position: int) -> list[int]:
        start, end = self._input_offsets[position : position + 2]
        return [position - back for back in self.row.inputs[start:end]]

    @functools.cached_property
    def _input_offsets(self) -> list[int]:
        calls = self.tables.calls
        return [0, *itertools.accumulate([calls[index].arity for index in self.row.calls])]

    def meta(self, key: str) -> dict[int, int]:
        """By position: the operand of `node.meta[key]`."""
        if key not in self._columns:
            self._columns[key] = {}
            if self.tables.node_metadata and key in (metadata := self.tables.node_metadata[self._index]).columns:
                has_key = [key in keys for keys in metadata.key_sets]
                holders = itertools.compress(itertools.count(), map(has_key.__getitem__, metadata.node_key_sets))
                self._columns[key] = dict(zip(holders, metadata.columns[key], strict=True))
        return self._columns[key]

    def example(self, position: int) -> Operand:
        """The value that the node was recorded to have, if any."""
        for key in _EXAMPLE_KEYS:
            operand = self.meta(key).get(position)
            if self.tables.constant(operand) is not None:
                return operand
        call = self.call(position)
        return self.contents.attribute(self.owner, str(call.target)) if call.op == "get_attr" else None

    def type(self, position: int) -> Type | None:
        example = self.example(position)
        return None if example is None else self.contents.types.of(example)

    def operator(self, call: Call) -> str | None:
        """The stable name of what is called; for a child module, that of its class."""
        tables = self.tables
        if call.op == "call_function":
            operator = tables.view_as(call.target, schema.Operator)
            if tables.tag(call.target) in NAMELESS_TARGETS:
                return f"({tables.tag(call.target)})".replace("_", " ")
            return f"torch.ops.{operator.name}" if operator else class_name(tables, call.target)
        if call.op == "call_module":
            child = tables.view_as(self.contents.attribute(self.owner, str(call.target)), schema.Shell)
            return class_name(tables, child.cls) if child else f"self.{call.target}"
        return f"torch.Tensor.{call.target}" if call.op == "call_method" else None

    def role(self, position: int) -> str:
        """What a placeholder stands for. Dynamo and export pass a model's own tensors as inputs."""
        name = self.row.names[position]
        if self._signature is not None:
            return self._roles_by_name.get(name, INPUT)
        example = self.example(position)
        if isinstance(example, int) and example < 0:
            is_parameter = self.tables.tensor_layout(example).flags & PARAMETER
            if is_parameter or (position not in self.meta("example_value") and self._is_lifted(position, "p_")):
                return "parameter"
            if (position in self.meta("example_value") and "_buffers_" in name) or self._is_lifted(position, "b_"):
                return "buffer"
        return INPUT

    def _is_lifted(self, position: int, prefix: str) -> bool:
        """For a program's graph without its signature. Only export records both `torch_fn` and module stacks."""
        is_exported = bool(self.meta("torch_fn") and self.meta("nn_module_stack")) and self.row.codegen is None
        return is_exported and self.row.names[position].startswith(prefix)

    @functools.cached_property
    def _roles_by_name(self) -> dict[Operand, str]:
        contents, tables = self.contents, self.tables
        roles = {}
        specs = tables.view_as(contents.attribute(self._signature, "input_specs"), schema.Sequence)
        for spec in specs.items if specs else ():
            if kind := tables.view_as(contents.attribute(spec, "kind"), schema.EnumMember):
                roles[contents.attribute(spec, "arg.name")] = _ROLES.get(str(kind.key), INPUT)
        return roles

    def results(self) -> Iterator[int | Type]:
        """The leaves of what the graph returns: a node's position, or the type of a constant."""
        tables = self.tables
        for position in self.positions("output"):
            inputs = self.inputs(position)
            waiting: list[Operand] = [self.call(position).args]
            while waiting:
                operand = waiting.pop()
                match view := tables.view(operand):
                    case schema.Sequence() | schema.NamedTupleValue():
                        waiting += reversed(view.items)
                    case schema.Mapping():
                        waiting += reversed(view.pairs.values())
                    case schema.Input():
                        yield inputs[view.slot]
                    case _:
                        yield self.contents.types.of(operand)
