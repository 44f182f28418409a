"""Graphs: a column of names, a column of shared calls, and the inputs of each node."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from graphpickle._codec.decoder import Decoder, expect
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.graphs.ranks import write_pin
from graphpickle._codec.graphs.state import StateWriter, set_state
from graphpickle._codec.registry import Codecs
from graphpickle._codec.torch_private import groups, nodes, triton_kernels
from graphpickle._codec.torch_private.nodes import Recipe, Slot
from graphpickle._codec.values.constants import float_bits
from graphpickle._codec.values.distributed import with_group_described
from graphpickle._codec.values.opaque import as_argument
from graphpickle._codec.values.references import Absent, encode_target
from graphpickle._format.schema import Codegen, MetaState, Operand, Row
from graphpickle._format.tables import Call, Graph
from graphpickle._format.validate.graphs import GraphValidator
from graphpickle._rewrites.calls import has_rule, public_form
from graphpickle._rewrites.printing import keep_mode_switches, print_public_names
from graphpickle._torch import codegen, pytrees
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()

_SELF_KEYED = frozenset((int, str, type(None), type(...), torch.dtype, torch.layout, torch.memory_format))
_NO_KWARGS: dict[str, Any] = immutable_dict()


class GraphWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._calls: dict[tuple[Any, ...], int] = {}
        self._validator = GraphValidator(encoder.tables)
        self._slots: dict[fx.Node, int] | None = None  # the inputs of the node whose arguments are being written
        self._printed: dict[int, Any] = {}  # by id(): what stands for the arguments that print themselves
        self._has_groups = groups.is_initialized()
        self.graphs: list[tuple[fx.Graph, list[fx.Node]]] = []
        self.positions: dict[fx.Graph, tuple[int, dict[fx.Node, int]]] = {}
        self.meta_keys: dict[fx.Graph, set[object]] = {}  # that any of its nodes has
        self.nodes_met_early: list[fx.Node] = []  # before their graph, which may yet turn up
        self.knows_every_graph = False  # the graphs of such nodes have been written first

    def graph(self, graph: fx.Graph) -> Row:
        encoder, tables = self._encoder, self._encoder.tables
        if encoder.in_metadata:
            raise UnsupportedValueError("a graph in metadata is not saved", remedy="Make it a child module.")
        members = self._in_order(graph)
        positions = dict(zip(members, itertools.count()))
        keys = self.meta_keys[graph] = set().union(*[node.meta for node in members])
        row = self._columns(members, positions, "is_wrapped" in keys)
        row.prints_public_names = codegen.shows_public_names(graph)
        row.codegen = self._codegen(graph)
        try:
            self._validator.validate_text(row, len(tables.values))
        except InvalidPayloadError as error:
            raise UnsupportedValueError(f"{error.problem}.", error.where) from None
        self.positions[graph] = len(tables.graphs), positions
        self.graphs.append((graph, members))
        tables.graphs.append(row)
        return "graph", len(tables.graphs) - 1

    def pin(self, operand: int, graph: fx.Graph) -> None:
        write_pin(self._encoder, operand, graph)

    def _in_order(self, graph: fx.Graph) -> list[fx.Node]:
        return list(graph.nodes)

    def _public_form(self, node: fx.Node) -> Operand:
        return self._encoder.value(public_form(node))

    def _columns(self, members: list[fx.Node], positions: dict[fx.Node, int], has_wrapped: bool) -> Graph:
        names, calls, distances = [], [], []
        known, fields, key_of = self._calls, nodes.node_fields, self._key
        for position, node in enumerate(members):
            name, op, target, args, kwargs, annotation = fields(node)
            names.append(name)
            inputs: dict[fx.Node, int] = {}
            if op == "call_function":
                identity: Any = id(target)  # hashing an operator would run Python code
            else:
                identity = None if op == "placeholder" and target == name else target
            try:
                key = (
                    op,
                    identity,
                    key_of(args, inputs, position, positions),
                    key_of(kwargs, inputs, position, positions) if kwargs else None,
                    id(annotation),
                    has_wrapped and bool(node.meta.get("is_wrapped")),
                )
                call = known.get(key)
                if call is None:
                    call = known[key] = self._add_like(node, inputs, key)
            except UnsupportedValueError as error:
                raise error.inside(f"[{node.name!r}]") from error.__cause__
            calls.append(call)
            for used in inputs:
                distances.append(position - positions[used])
        return Graph(names, calls, distances, None)

    def _key(
        self, values: Any, inputs: dict[fx.Node, int], user: int, positions: dict[fx.Node, int]
    ) -> tuple[Any, ...]:
        """Equal for arguments that are the same in type and bits, but for which nodes they use. Collects those."""
        key: list[Any] = [type(values)]
        if key[0] is not tuple and isinstance(values, dict):
            values = [part for pair in values.items() for part in pair]
        for value in values:
            kind = type(value)
            if kind is fx.Node and positions.get(value, user) < user:
                key.append((inputs.setdefault(value, len(inputs)),))
            elif kind in _SELF_KEYED:
                key.append(value)
            elif kind is float:
                key.append(float_bits(value))
            elif kind is bool or kind is torch.device:
                key.append((kind, value))
            elif kind is immutable_list or kind is immutable_dict or isinstance(value, tuple):
                key.append(self._key(value, inputs, user, positions))
            elif kind is slice:
                key.append((slice, self._key((value.start, value.stop, value.step), inputs, user, positions)))
            elif kind is fx.Node and (value in positions or not self._encoder.options.ignore_raw_node):
                raise UnsupportedValueError(
                    f"it uses {value.name!r}, which is not an earlier node of its graph", remedy="Run graph.lint()."
                )
            else:
                key.append((object, self._rare_key(value)))
        return tuple(key)

    def _rare_key(self, value: Any) -> Any:
        try:
            operand = None if type(value) is fx.Node else self._with_slots({}, lambda: self._encoder.value(value))
        except UnsupportedValueError:
            return object()  # _add_call meets it again, and knows its path
        if (argument := as_argument(self._encoder, value, operand)) is not value:
            self._printed[id(value)] = argument
        return operand

    def _with_slots(self, slots: dict[fx.Node, int], encode: Callable[[], Any]) -> Any:
        outer = self._slots, self._encoder.recent
        self._slots, self._encoder.recent = slots, {}
        try:
            return encode()
        finally:
            self._slots, self._encoder.recent = outer

    def _add_like(self, node: fx.Node, inputs: dict[fx.Node, int], key: tuple[Any, ...]) -> int:
        """Each call of a child has a target of its own, and most have the rest in common."""
        if node.op not in ("call_module", "get_attr") or type(node.target) is not str:
            return self._add_call(node, inputs, key[-1])
        calls, rest = self._encoder.tables.calls, (node.op, *key[2:])
        if rest not in self._calls:
            return self._calls.setdefault(rest, self._add_call(node, inputs, key[-1]))
        calls.append(Call(node.op, node.target, *calls[self._calls[rest]][2:]))
        return len(calls) - 1

    def _add_call(self, node: fx.Node, inputs: dict[fx.Node, int], wrapped: bool) -> int:
        encoder, given, kwargs = self._encoder, node.args, dict(node.kwargs)
        if self._printed:
            given, kwargs = fx.node.map_aggregate((given, kwargs), lambda value: self._printed.get(id(value), value))
        target: Any = node.target
        stars = 0
        form: Any = None
        if node.op == "call_function":
            if triton_kernels.launches_kernel(target):
                kwargs = triton_kernels.with_table_entries(kwargs)
            if self._has_groups:
                given, kwargs = with_group_described(target, given, kwargs)
            try:
                target = encode_target(encoder, target)
            except UnsupportedValueError as error:
                raise error.inside(".target") from None
            if has_rule(node.target) and len(inputs) == len(node.all_input_nodes):
                form = self._public_form(node)
        elif type(target) is not str:
            raise UnsupportedValueError(f"the target of a {node.op} node must be a string.", ".target")
        elif node.op == "placeholder":
            bare = target.lstrip("*")
            stars, target = len(target) - len(bare), None if target == node.name else bare
        args = self._with_slots(inputs, lambda: encoder.at(".args", given))
        keywords = self._with_slots(inputs, lambda: encoder.at(".kwargs", immutable_dict(kwargs)))
        annotation = encoder.at(".type", node.type)
        encoder.keep_alive += (node.target, node.type)
        encoder.tables.calls.append(
            Call(node.op, target, args, keywords, annotation, len(inputs), stars, wrapped, form)
        )  # type: ignore[arg-type]
        return len(encoder.tables.calls) - 1

    def _codegen(self, graph: fx.Graph) -> int | None:
        try:
            described = codegen.describe_codegen(graph)
        except ValueError as error:
            raise UnsupportedValueError(
                f"{error}, and code is never saved", remedy="Apply that again after loading."
            ) from None
        return described and self._encoder.intern(("codegen", *self._encoder.items(described, lambda _: "._codegen")))  # type: ignore[return-value]

    def node(self, node: fx.Node) -> Operand:
        encoder = self._encoder
        if self._slots is not None and node in self._slots:
            return encoder.intern(("input", self._slots[node]))
        index, positions = self.positions.get(node.graph, (0, {}))
        if self._slots is None and node in positions:
            return encoder.intern(("node", index, positions[node]))
        if self._slots is None and not encoder.in_metadata and not self.knows_every_graph:
            self.nodes_met_early.append(node)
        elif not encoder.options.ignore_raw_node:
            raise UnsupportedValueError(
                f"the node {node.name!r} belongs to no graph that is saved with it",
                remedy="Save its graph too, or pass Options(ignore_raw_node=True) to save None in its place.",
            )
        return None


@codecs.encodes(fx.Graph)
def _encode_graph(encoder: Encoder, graph: fx.Graph) -> Operand:
    writer = encoder.part(GraphWriter)
    is_new = graph not in writer.positions
    operand = encoder.shared(graph, lambda: writer.graph(graph))
    if is_new:
        index, _ = writer.positions[graph]
        encoder.part(StateWriter).write_nodes(operand, *writer.graphs[index], writer.meta_keys[graph])
        writer.pin(operand, graph)
    return operand


codecs.encodes(fx.Node)(lambda encoder, node: encoder.part(GraphWriter).node(node))


class GraphReader:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._shared: dict[tuple[Operand, ...], tuple[Any, ...]] = {}  # what follows the target in a recipe
        self.graphs: list[tuple[fx.Graph, list[fx.Node]]] = []

    def graph(self, index: int) -> fx.Graph:
        decoder, row = self._decoder, self._decoder.tables.graphs[index]
        calls, graph = decoder.tables.calls, fx.Graph()
        recipes = {call: self._recipe(calls[call]) for call in dict.fromkeys(row.calls)}
        members = nodes.add_nodes(graph, row, recipes)
        if any(calls[call].wrapped or type(recipe.target) is Absent for call, recipe in recipes.items()):
            members = [self._finish(node, calls[call]) for node, call in zip(members, row.calls, strict=True)]
        if row.codegen is not None:
            codegen.set_codegen(graph, *decoder.value(row.codegen))
        if row.prints_public_names:
            print_public_names(graph)
        self.graphs.append((graph, members))
        return graph

    def _recipe(self, call: Call) -> Recipe:
        value = self._decoder.value
        op, target, args, kwargs, annotation, arity, stars, _, _ = call
        found = value(target)
        if stars:
            found = "*" * stars + expect(found, str, "a starred parameter")
        elif op == "call_function" and not callable(found):
            raise InvalidPayloadError("a node's target cannot be called")
        if (shared := self._shared.get((args, kwargs, annotation))) is None:
            shared = value(annotation), arity, *_argument_recipe(value(args), value(kwargs), arity)
            self._shared[args, kwargs, annotation] = shared
        return Recipe._make((op, found, *shared))

    def _finish(self, node: fx.Node, call: Call) -> fx.Node:
        if call.wrapped and codegen.may_be_wrapped(node.target):
            node.meta["is_wrapped"] = True
        return _inline(node, self._decoder.value(call.public_form)) if isinstance(node.target, Absent) else node


@codecs.decodes("meta_state")
def _decode_meta_state(decoder: Decoder, owner: fx.Graph | fx.GraphModule, *entries: tuple[Any, ...]) -> None:
    if isinstance(owner, fx.GraphModule):
        set_state({None: owner}, entries)
        return
    (index,) = decoder.tables.items(MetaState(decoder.tables.values[decoder.position]).subject)
    graph, members = decoder.part(GraphReader).graphs[index]
    set_state(dict(enumerate(members)), entries)
    codegen.guard_printed_metadata(graph)


def _argument_recipe(args: tuple[Any, ...], kwargs: dict[str, Any], arity: int) -> tuple[Any, Any, Any]:
    leading = [item.k if type(item) is Slot else None for item in args[:arity]]
    if leading == list(range(arity)) and not _has_slots((args[arity:], kwargs)):
        return args[arity:], kwargs, None
    return None, _NO_KWARGS, functools.partial(_fill, (args, kwargs))


def _has_slots(template: Any) -> bool:
    found: list[bool] = []
    fx.node.map_aggregate(template, lambda item: found.append(type(item) is Slot))
    return any(found)


def _fill(template: Any, inputs: list[fx.Node]) -> Any:
    return fx.node.map_aggregate(template, lambda item: inputs[item.k] if type(item) is Slot else item)


def _inline(node: fx.Node, form: fx.Graph) -> fx.Node:
    """Replace a call of a private function that this torch lacks. Returns the node that is to take its metadata."""
    graph = node.graph
    keep_mode_switches()
    inputs = node.all_input_nodes
    if len(form.find_nodes(op="placeholder")) != len(inputs):
        raise InvalidPayloadError("a call's public form takes other inputs than the call")
    with graph.inserting_before(node):
        result = graph.graph_copy(form, dict(zip(form.find_nodes(op="placeholder"), inputs, strict=True)))
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda used: result if used is node else used)
    graph.erase_node(node)
    if not isinstance(result, fx.Node) or result in inputs:
        return node
    result.name = node.name
    return result


codecs.decodes("graph")(lambda decoder, index: decoder.part(GraphReader).graph(index))
codecs.decodes("node")(lambda decoder, graph, position: decoder.part(GraphReader).graphs[graph][1][position])
codecs.decodes("input")(lambda _, k: Slot(k))


@codecs.decodes("codegen")
def _decode_codegen(_: Decoder, kind: str, *fields: Any) -> tuple[Any, ...]:
    if len(fields) != Codegen.PART_COUNTS.get(kind):
        raise InvalidPayloadError("a graph's code generator is malformed")
    if kind != "boxed":
        expect(fields[2], pytrees.TreeSpec | None, "the output specification")
    if kind == "export":
        for shuffle in fields[4:6]:
            expect(shuffle, fx.GraphModule, "a graph that shuffles inputs or outputs")
    return kind, *fields


@codecs.encodes(triton_kernels.TableEntry)
def _encode_triton(encoder: Encoder, entry: triton_kernels.TableEntry) -> Operand:
    if entry.kind == "constants":
        return encoder.intern(("triton", entry.kind, encoder.value(immutable_dict(entry.content))))
    name = triton_kernels.kernel_name(entry.content)
    if name is None:
        raise UnsupportedValueError("this Triton kernel has no importable name", remedy="Define it at module level.")
    return encoder.intern(("triton", entry.kind, encoder.intern(("name", *name))))


@codecs.decodes("triton")
def _decode_triton(_: Decoder, kind: str, content: object) -> int:
    if kind != ("constants" if isinstance(content, dict) else "kernel"):
        raise InvalidPayloadError("an entry of Triton's table is malformed")
    return triton_kernels.add_to_table(kind, dict(content) if isinstance(content, dict) else content)
