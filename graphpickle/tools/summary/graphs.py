"""The graphs of a payload, where they lie, and what the tables say of their nodes."""

import functools
import itertools
from collections.abc import Iterator

from graphpickle._format.tables import PARAMETER, Call, Operand, Tables
from graphpickle.tools.summary.types import MAPPING_TAGS, SEQUENCE_TAGS, Type, Types, class_name

INPUT = "input"

_EXAMPLE_KEYS = ("val", "example_value", "tensor_meta")
_ROLES = {"PARAMETER": "parameter", "BUFFER": "buffer", "CONSTANT_TENSOR": "constant", "CUSTOM_OBJ": "constant"}
_MEMBER_TABLES = ("_modules", "_parameters", "_buffers")


class Contents:
    """The saved object, seen through its tables."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.types = Types(tables)
        states = (entry for entry in tables.structure_values() if entry[0] in ("module_state", "state"))
        self._states = {entry[1]: entry[2:] for entry in states}
        self._members: dict[Operand, dict[str, Operand]] = {}

    def graphs(self) -> list["SavedGraph"]:
        """Each graph once, parents before their subgraphs. Public forms are no part of the saved object."""
        tables, seen = self.tables, set()
        found: list[SavedGraph] = []
        waiting: list[tuple[str, Operand, Operand]] = [("root", tables.root, None)]
        while waiting and len(found) < len(tables.graphs):
            path, operand, signature = waiting.pop()
            if not isinstance(operand, int) or operand < 0 or operand in seen:
                continue
            seen.add(operand)
            tag = tables.tag(operand)
            graph = self._states[operand][0] if tag == "graph_module" else operand
            if tables.tag(graph) == "graph" and (graph == operand or graph not in seen):
                seen.add(graph)
                found.append(SavedGraph(self, path, tables.items(graph)[0], operand, signature))
            if tag == "program":
                waiting.append((path, tables.items(operand)[0], tables.items(operand)[1]))
            else:
                waiting += reversed([(path + step, part, None) for step, part in self._parts(operand)])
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
        if tables.tag(operand) == "record":
            return _named(tables.items(operand)[1:])
        if operand not in self._states:
            return {}
        if tables.tag(operand) == "new":
            return self._mapping(self._states[operand][0])
        _, attributes, *flat = self._states[operand]
        members = self._mapping(attributes)
        for name, table in zip(flat[::2], flat[1::2], strict=True):
            if name in _MEMBER_TABLES:
                members.update(self._mapping(table))
        return members

    def _mapping(self, operand: Operand) -> dict[str, Operand]:
        return _named(self.tables.items(operand)) if self.tables.tag(operand) in MAPPING_TAGS else {}

    def _parts(self, operand: int) -> list[tuple[str, Operand]]:
        tag, items = self.tables.tag(operand), self.tables.items(operand)
        if tag in ("named_tuple", "deque", "tree", "default_dict"):
            items = items[1:]
        if tag in SEQUENCE_TAGS or tag in ("named_tuple", "deque", "tree", "set", "frozenset"):
            return [(f"[{index}]", item) for index, item in enumerate(items)]
        if tag in MAPPING_TAGS or tag == "default_dict":
            return [(f"[{self.types.of(key).text}]", item) for key, item in zip(items[::2], items[1::2], strict=True)]
        return [(f".{name}", member) for name, member in self.members(operand).items()]


def _named(flat: tuple[Operand, ...]) -> dict[str, Operand]:
    return {name: value for name, value in zip(flat[::2], flat[1::2], strict=True) if isinstance(name, str)}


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
            is_operator = tables.tag(call.target) == "operator"
            return f"torch.ops.{tables.items(call.target)[0]}" if is_operator else class_name(tables, call.target)
        if call.op == "call_module":
            child = self.contents.attribute(self.owner, str(call.target))
            is_module = tables.tag(child) in ("module", "graph_module")
            return class_name(tables, tables.items(child)[0]) if is_module else f"self.{call.target}"
        return f"torch.Tensor.{call.target}" if call.op == "call_method" else None

    def role(self, position: int) -> str:
        """What a placeholder stands for. Dynamo and export pass a model's own tensors as inputs."""
        name = self.row.names[position]
        if self._signature is not None:
            return self._roles_by_name.get(name, INPUT)
        example = self.example(position)
        if isinstance(example, int) and example < 0:
            is_parameter = self.tables.layouts[self.tables.tensor_layouts[~example]].flags & PARAMETER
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
        for spec in tables.items(contents.attribute(self._signature, "input_specs")):
            kind = tables.items(contents.attribute(spec, "kind"))[-1]
            roles[contents.attribute(spec, "arg.name")] = _ROLES.get(kind, INPUT)
        return roles

    def results(self) -> Iterator[int | Type]:
        """The leaves of what the graph returns: a node's position, or the type of a constant."""
        tables = self.tables
        for position in self.positions("output"):
            inputs, waiting = self.inputs(position), [self.call(position).args]
            while waiting:
                operand = waiting.pop()
                tag, items = tables.tag(operand), tables.items(operand)
                if tag in SEQUENCE_TAGS or tag in MAPPING_TAGS or tag == "named_tuple":
                    waiting += reversed(items[1::2] if tag in MAPPING_TAGS else items[tag == "named_tuple" :])
                else:
                    yield inputs[items[0]] if tag == "input" else self.contents.types.of(operand)
