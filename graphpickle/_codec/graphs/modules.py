"""Modules and GraphModules: first an empty instance, so that cycles can reach it, and then its state."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx.immutable_collections import immutable_dict

from graphpickle._codec.decoder import Decoder, expect
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.graphs.hooks import encode_hooks
from graphpickle._codec.graphs.module_paths import path_problem
from graphpickle._codec.graphs.state import StateWriter
from graphpickle._codec.native import COMPILE_AHEAD
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors.symbols import SymbolWriter
from graphpickle._codec.values.containers import as_pairs
from graphpickle._codec.values.dunders import require_newer_reader, reserved_dunder
from graphpickle._codec.values.objects import set_state
from graphpickle._codec.values.references import expect_class
from graphpickle._format import text
from graphpickle._format.schema import BUFFERS, CHILDREN, PARAMETERS, Operand, Row
from graphpickle._torch import closures, codegen, modules, programs
from graphpickle._torch.hooks import HOOK_TABLES
from graphpickle._torch.transient import DERIVED_MODULE_ATTRIBUTES
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()

_MEMBER_TYPES = {PARAMETERS: torch.Tensor, BUFFERS: torch.Tensor, CHILDREN: nn.Module}
_INTEGER = frozenset([int])
_NO_NAMES: frozenset[str] = frozenset()
_PLAIN_DUNDERS = ("__name__", "__doc__", "__constants__", "__annotations__", "__orig_class__")


class _Class(NamedTuple):
    """What a save has found out about the modules of one type."""

    declared: type
    shell: Row
    parametrized: list[str]
    has_own_getstate: bool
    has_slots: bool


class ModuleWriter:
    def __init__(self, _: Encoder) -> None:
        self.graph_modules: list[tuple[int, fx.GraphModule]] = []
        self.owner: fx.GraphModule | None = None  # the nearest GraphModule above what is being written
        self.classes: dict[type, _Class] = {}
        self.attributes: dict[tuple[object, ...], int] = {}  # by _attributes_key()

    def class_name(self, module: fx.GraphModule) -> str:
        return modules.instance_class(module).__name__

    def in_order(self, cls: type, table: str | None, members: dict[str, Any]) -> dict[str, Any]:
        """A table of members, or with None the plain attributes, in the order to write them."""
        return members


@codecs.encodes_instances(modules.COMPILED_MODULE, "graphpickle._compiler.dynamo.module.CompiledModule")
def _refuse_just_in_time(_: Encoder, module: nn.Module) -> Operand:
    raise UnsupportedValueError(f"a {type(module).__name__} holds compiled code", remedy=COMPILE_AHEAD)


@codecs.encodes_instances(torch.jit.ScriptModule)
def _refuse_compiled(_: Encoder, module: nn.Module) -> Operand:
    raise UnsupportedValueError(
        f"a {type(module).__name__} holds compiled code", remedy="Save the module that it was made from."
    )


@codecs.encodes_instances(nn.Module)
def _encode_module(encoder: Encoder, module: nn.Module) -> Operand:
    if id(module) in encoder.operands:
        return encoder.operands[id(module)]
    if encoder.in_provenance:
        return encoder.value(modules.declared_class(module))
    if encoder.in_metadata:
        raise UnsupportedValueError("a module in metadata is not saved", remedy="Make it a child module.")
    writer = encoder.part(ModuleWriter)
    if isinstance(module, fx.GraphModule):
        return _encode_graph_module(encoder, writer, module)
    cls = writer.classes.get(type(module)) or writer.classes.setdefault(type(module), _class_of(encoder, module))
    shell = _encode_shell(encoder, module, cls)
    encoder.add(("module_state", shell, None, *_encode_state(encoder, writer, module, cls, ())))
    return shell


def _class_of(encoder: Encoder, module: nn.Module, *class_name: str) -> _Class:
    cls: type = modules.declared_class(module)
    shell = ("graph_module" if class_name else "module", encoder.value(cls), *class_name)
    return _Class(cls, shell, modules.parametrized_names(module), modules.has_own_getstate(cls), modules.has_slots(cls))


def _encode_graph_module(encoder: Encoder, writer: ModuleWriter, module: fx.GraphModule) -> int:
    symbols, class_name = encoder.part(SymbolWriter), writer.class_name(module)
    if (name := _unprintable_name(module, class_name)) is not None:
        raise UnsupportedValueError(f"print_readable would write the name {name!r} as code", remedy="Rename it.")
    cls = _class_of(encoder, module, class_name)
    shell = _encode_shell(encoder, module, cls)
    writer.graph_modules.append((shell, module))
    if problem := path_problem(module, module.graph, set()):
        raise UnsupportedValueError(
            f"{problem[1]}", f".graph[{problem[0]!r}].target", remedy="Add it, or remove the node."
        )
    graph = encoder.at(".graph", module.graph)
    encoder.tables.needs_fake_values |= programs.checks_inputs_by_metadata(module)
    outer, writer.owner, symbols.graph = writer.owner, module, module.graph
    try:
        derived = (*DERIVED_MODULE_ATTRIBUTES, *codegen.tree_specs(module.graph))
        encoder.add(("module_state", shell, graph, *_encode_state(encoder, writer, module, cls, derived)))
        encoder.part(StateWriter).write_module(shell, module)
    finally:
        writer.owner, symbols.graph = outer, module.graph if outer is None else outer.graph
    return shell


def _encode_shell(encoder: Encoder, module: nn.Module, cls: _Class) -> int:
    shell = encoder.remember(module, encoder.add(cls.shell))
    if cls.parametrized:
        encoder.add(("parametrized", shell, *cls.parametrized))
    return shell


def _encode_state(
    encoder: Encoder, writer: ModuleWriter, module: nn.Module, known: _Class, derived: tuple[str, ...]
) -> list[Operand]:
    """The plain attributes, which like layers share, and then each table of members or hooks after its name."""
    cls: Any = known.declared
    state = cls.__getstate__(module) if known.has_own_getstate else vars(module)
    if known.has_slots and state is vars(module):
        raise UnsupportedValueError(
            f"{cls.__qualname__} has __slots__", remedy="Give it __getstate__ and __setstate__."
        )
    if type(state) is not dict:
        if not modules.has_own_setstate(cls):
            raise UnsupportedValueError(
                f"{cls.__qualname__}.__getstate__ returns no dict", remedy="Give it __setstate__."
            )
        return [encoder.intern(("tuple", encoder.at(".__getstate__()", state)))]
    attributes, tables = modules.split_state(state, cls, derived)
    operands: list[Operand] = [None]
    for name, table in tables:
        if name in _MEMBER_TYPES:
            if "__" in "".join(map(str, table)) and any(text.is_dunder(str(key)) for key in table):
                raise UnsupportedValueError("a child or tensor has a name that Python reserves", remedy="Rename it.")
            operands += name, encoder.add(("dict", *_members(encoder, writer.in_order(cls, name, table))))
        else:
            try:
                operands += name, encode_hooks(encoder, table) if name in HOOK_TABLES else encoder.value(table)
            except UnsupportedValueError as error:
                raise error.inside(f".{name}") from None
    key = _attributes_key(cls, attributes)
    if (operand := writer.attributes.get(key)) is None:
        operand = writer.attributes[key] = _encode_attributes(encoder, cls, writer.in_order(cls, None, attributes))
    operands[0] = operand
    return operands


def _attributes_key(cls: type, attributes: dict[str, object]) -> tuple[object, ...]:
    """Equal for layers that hold the same objects, or tuples of the same integers, such as a kernel's size."""
    key: list[object] = [cls, *attributes]
    for value in attributes.values():
        key.append(value if type(value) is tuple and _INTEGER.issuperset(map(type, value)) else id(value))
    return tuple(key)


def _encode_attributes(encoder: Encoder, cls: type, attributes: dict[str, Any]) -> int:
    if not set(map(type, attributes)) <= {str}:
        raise UnsupportedValueError("the name of a module's member must be a string.")
    if reserved := _reserved_name(cls, attributes):
        raise UnsupportedValueError(
            "an attribute replaces a method of the module",
            f".{reserved}",
            remedy="Delete it, and set it again after loading.",
        )
    require_newer_reader(encoder, attributes, _PLAIN_DUNDERS)
    encoder.keep_alive.append(attributes)
    return encoder.intern(("fixed_dict", *_members(encoder, attributes)))


def _members(encoder: Encoder, members: dict[str, Any]) -> list[Operand]:
    """Like Encoder.pairs, but modules may nest deeper than containers, since each loads as an empty shell."""
    flat: list[Operand] = []
    known = encoder.operands
    for name, value in members.items():
        try:
            if type(name) is not str:
                raise UnsupportedValueError("the name of a module's member must be a string.")
            operand = known.get(id(value))
            flat += name, operand if type(operand) is int else encoder.value(value)
        except UnsupportedValueError as error:
            raise error.inside(f".{name}") from error.__cause__
    return flat


def _reserved_name(cls: type, state: dict[str, Any]) -> str | None:
    for name in modules.reserved_names(cls).intersection(state):
        closure = closures.describe_closure(state[name]) if name in closures.METHOD_STUBS else None
        if closure is None or closure[0] != closures.METHOD_STUBS[name]:
            return name
    return reserved_dunder(state, _PLAIN_DUNDERS)


class ModuleReader:
    """Each class, and each pair of a class and its attributes, is checked once for all the layers that have it."""

    def __init__(self, _: Decoder) -> None:
        self.classes: set[type] = set()
        self.sets_own_state: dict[tuple[type, int], bool] = {}  # by class and the id() of the attributes
        self.harmless_values: set[int] = set()


@codecs.decodes("module")
def _decode_module(decoder: Decoder, cls: Any) -> nn.Module:
    checked = decoder.part(ModuleReader).classes
    if not (isinstance(cls, type) and cls in checked):
        if issubclass(expect_class(cls, nn.Module, "a module"), fx.GraphModule):
            raise InvalidPayloadError("a GraphModule has no graph")
        if inspect.isabstract(cls):
            raise InvalidPayloadError("the class of a module is abstract")
        checked.add(cls)
    module: nn.Module = object.__new__(cls)
    object.__setattr__(module, "__dict__", modules.blank_state())
    return module


@codecs.decodes("graph_module")
def _decode_graph_module(_: Decoder, cls: Any, class_name: str) -> fx.GraphModule:
    if not text.is_class_name(class_name):
        raise InvalidPayloadError("a GraphModule's name would become code when it is printed")
    return modules.new_graph_module(expect_class(cls, fx.GraphModule, "a GraphModule"), class_name)


@codecs.decodes("parametrized")
def _decode_parametrized(_: Decoder, module: nn.Module, *names: str) -> None:
    # A property of such a name would hand torch a stand-in for its own attribute, such as the graph.
    if any(text.is_dunder(name) or modules.is_internal(module, name) for name in names):
        raise InvalidPayloadError("a parametrized tensor has a reserved name")
    modules.parametrize_class(module, list(names))


@codecs.decodes("module_state")
def _decode_module_state(decoder: Decoder, module: Any, graph: fx.Graph | None, attributes: Any, *flat: Any) -> None:
    cls: Any = type(module)
    reader, derived = decoder.part(ModuleReader), _NO_NAMES
    if graph is not None:
        cls = modules.declared_class(expect(module, fx.GraphModule, "the owner of a graph"))
        modules.attach_graph(module, expect(graph, fx.Graph, "a graph"))
        vars(module).update(codegen.tree_specs(graph))
        derived = frozenset((*DERIVED_MODULE_ATTRIBUTES, *codegen.tree_specs(graph)))
        decoder.final_checks.append(lambda: _check_names(module, graph, reader.harmless_values))
    if type(attributes) is tuple and modules.has_users_setstate(cls):
        module.__setstate__(*attributes)
        return
    sets_own_state = reader.sets_own_state.get((cls, id(attributes)))
    if derived or sets_own_state is None:
        names = expect(attributes, immutable_dict, "a module's state").keys()
        if not set(map(type, names)) <= {str}:
            raise InvalidPayloadError("the name of a module's attribute is no string")
        if name := _reserved_name(cls, attributes) or min(
            names & (derived | modules.CONTAINER_TYPES.keys()), default=""
        ):
            raise InvalidPayloadError(f"a module's state holds the reserved name {name!r}")
        sets_own_state = reader.sets_own_state[cls, id(attributes)] = modules.has_own_setstate(cls)
    state = dict(vars(module)) if sets_own_state else vars(module)
    state.update(attributes)
    for name, table in as_pairs(flat):
        container: Any = modules.CONTAINER_TYPES.get(name, ()) if type(name) is str else ()
        if not isinstance(table, container):
            raise InvalidPayloadError(f"a module has a table of an unknown name, or of type {type(table).__name__}")
        state[name] = table
        kind: Any = _MEMBER_TYPES.get(name)
        for key, member in table.items() if kind else ():
            if (
                type(key) is not str
                or ("__" in key and text.is_dunder(key))
                or not (member is None or isinstance(member, kind))
            ):
                raise InvalidPayloadError(f"a module's {name} holds a {type(member).__name__}")
    if isinstance(module, nn.RNNBase) and not modules.names_recurrent_weights(state):
        raise InvalidPayloadError("a recurrent layer does not list its weights")
    if sets_own_state:
        set_state(module, state)


def _unprintable_name(module: nn.Module, class_name: str) -> str | None:
    """print_readable writes each of these names after the word `class`."""
    children = vars(module)[CHILDREN].items()
    names = [class_name, *(name for name, child in children if isinstance(child, fx.GraphModule))]
    return next((name for name in names if not text.is_class_name(name)), None)


def _check_names(module: nn.Module, graph: fx.Graph, harmless: set[int]) -> None:
    if _unprintable_name(module, type(module).__name__) is not None:
        raise InvalidPayloadError("a GraphModule's name would become code when it is printed")
    if problem := path_problem(module, graph, harmless):
        raise InvalidPayloadError(problem[1], f"[{problem[0]!r}].target")
