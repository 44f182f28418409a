"""The built-in table of what any payload may name, and which names in a payload lie outside it. Imports no torch."""

import collections
import functools
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import NamedTuple

from graphpickle._format import schema
from graphpickle._format.schema import Operand, Row
from graphpickle._format.tables import Call, Graph, Tables
from graphpickle._torch.names import APPLIED_CLASSES, APPLY_BY_NAME, APPLY_BY_NAME_KIND, NUMPY_GETATTR

OPERATORS = "torch.ops"
ANY_RECEIVER = "*"
"""The module of a method's or attribute's name, which may be looked up on any object: `*.numpy`."""

ANNOTATIONS = "annotations"
"""The section of classes that a payload may mention, and needs trust to call or to make an instance of."""

_USING_TAGS = frozenset(("partial", "method", "default_dict", "new", "instance", "wrapper", "cast"))
NAMING_TAGS = _USING_TAGS | {"name", "operator", "script_object", "reduced", "registered"}
"""The rows that the functions below look at. The others need no trust."""
_EXAMPLE_KEYS = ("val", "example_value", "eager_input_vals", "_checkpoint_context_fn")
_CLASS = schema.Module.position_of("cls")
_TENSOR_TYPE = re.compile(r"torch\.((cuda|npu|xpu)\.)?(sparse\.)?[A-Z][A-Za-z0-9]*Tensor")
_REFUSED_OPERATORS = frozenset(("aten.save", "aten.from_file", "aten.execute"))
_REFUSED_NAMESPACES = frozenset(("debugprims", "prim", "static_runtime", "onnx", "cuda"))
_COMPUTING_MODULES = frozenset(
    """math torch.nn.functional torch.linalg torch.fft torch.special torch.nn.init torch.nn.modules.lazy
    torch.utils.checkpoint""".split()
)
_FACTORIES = frozenset(f"builtins.{name}" for name in ("list", "dict", "set", "int", "float"))


class Name(NamedTuple):
    """Where an object is found: a module to import, and a dotted path inside it."""

    module: str
    path: str

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"


_GETATTR, _GETITEM = Name("builtins", "getattr"), Name("operator", "getitem")
_CHECKED = (_GETATTR, Name(*NUMPY_GETATTR))


@functools.cache
def builtin_names() -> dict[str, str]:
    """The section of builtin_names.txt in which each dotted name stands."""
    sections: dict[str, str] = {}
    listing = resources.files(__package__).joinpath("builtin_names.txt").read_text()
    for section, module, names in re.findall(r"^\[(\w+) (\S+)\]\n([^[]*)", listing, re.MULTILINE):
        sections.update(dict.fromkeys([f"{module}.{name}" for name in names.split()], section))
    return sections


def is_listed(name: Name) -> bool:
    """Whether any payload may use this name, if this process has something of that name."""
    section = builtin_names().get(str(name))
    if section is not None or name.module != OPERATORS:
        return section not in (None, "refused")
    namespace, operator, *_ = [*name.path.split("."), ""]
    return (
        namespace not in (*_REFUSED_NAMESPACES, "higher_order") and f"{namespace}.{operator}" not in _REFUSED_OPERATORS
    )


def is_bindable(name: Name) -> bool:
    """Whether a listed function may be given arguments ahead of time, to be called by whoever meets the result.

    That holds for those that only compute, and not for those that switch modes or take other objects apart.
    """
    if name.module == "torch":
        return not name.path.startswith(("_", "set_", "autocast_", "clear_"))
    is_layer = builtin_names().get(str(name)) == "layers" and not name.module.startswith(("torch.fx", "torch.export"))
    return is_layer or name.module in _COMPUTING_MODULES or str(name) in _FACTORIES


def _name_of(tables: Tables, operand: Operand) -> Name | None:
    view = tables.view(operand)
    if isinstance(view, schema.Name):
        return Name(view.module, view.path)
    return Name(OPERATORS, view.name) if isinstance(view, schema.Operator) else None


def unlisted_names(tables: Tables) -> list[Name]:
    """What the structure names beyond the table, or uses in a way that the table does not cover."""
    names = unlisted_in(tables, tables.structure_rows(NAMING_TAGS))
    targets = (
        _name_of(tables, target) for target in {call.target for call in tables.calls if call.op == "call_function"}
    )
    names += [name for name in targets if name and builtin_names().get(str(name)) in ("records", "layers", ANNOTATIONS)]
    names += _checked_functions_as_values(tables)
    if _applies_other_functions(tables):
        names.append(Name(*APPLY_BY_NAME))
    classes = (
        _name_of(tables, operand) for operand in {row[_CLASS] for row in tables.structure_rows(schema.Module.tags)}
    )
    has_users_modules = any(str(name) not in builtin_names() for name in classes)
    for graph in tables.graphs:
        names.extend(_unlisted_members(tables, graph, has_users_modules))
    return sorted(set(names))


def unlisted_in(tables: Tables, rows: list[Row]) -> list[Name]:
    """What these rows name beyond the table, or beyond what it lists them for."""
    names = [name for name in _named_objects(rows) if not is_listed(name)]
    for row in rows:
        if row[0] in _USING_TAGS:
            names += _beyond_its_listing(tables, row)
    return names


def _named_objects(rows: Iterable[Row]) -> Iterator[Name]:
    for row in rows:
        if row[0] == "name":
            yield Name(*row[1:])
        elif row[0] == "operator":
            yield Name(OPERATORS, row[1])
        elif row[0] == "script_object":
            module, _, path = str(schema.ScriptObject(row).class_name).rpartition(".")
            yield Name(module, path)


def _beyond_its_listing(tables: Tables, row: Row) -> list[Name]:
    """A listed function that the row binds and may not, or a class for annotations that it makes an instance of."""
    view = schema.VIEWS[row[0]](row)
    if isinstance(view, schema.Instance | schema.Wrapper | schema.Cast):
        name = _name_of(tables, view.cls)
        return [name] if name and builtin_names().get(str(name)) == ANNOTATIONS else []
    name = _name_of(tables, view.factory if isinstance(view, schema.DefaultDict) else schema.Bound(row).function)
    return [name] if name and is_listed(name) and not is_bindable(name) else []


def called_names(tables: Tables, rows: Iterable[Row]) -> list[Name]:
    """The functions that a load would call, as reducer_override asked. None of them is allowed by the table."""
    return [Name(*tables.items(schema.Reduced(row).function)) for row in rows if row[0] == "reduced"]


def registered_names(rows: Iterable[Row]) -> list[str]:
    """The classes that the loading process must have given to register_type."""
    return [str(schema.Registered(row).class_name) for row in rows if row[0] == "registered"]


def example_rows(tables: Tables) -> list[Row]:
    """The rows that example values are made of, and the checkpoint policies of the first release."""
    waiting: list[Operand] = []
    for nodes in tables.node_metadata:
        waiting += [operand for key in _EXAMPLE_KEYS for operand in nodes.columns.get(key, ())]
    for module in tables.module_metadata:
        waiting += [operand for key, operand in zip(module.keys, module.operands, strict=True) if key in _EXAMPLE_KEYS]
    statements = collections.defaultdict(list)
    for index, row in enumerate(tables.values):
        if row[0] in schema.STATEMENTS:
            statements[row[1]].append(index)
    reached: set[int] = set()
    while waiting:
        operand = waiting.pop()
        if type(operand) is int and operand not in reached:
            reached.add(operand)
            waiting += statements.get(operand, ())
            waiting += tables.items(operand) if tables.tag(operand) in schema.COMPOSITE_TAGS else ()
    return [tables.values[operand] for operand in reached if operand >= 0]


def _checked_functions_as_values(tables: Tables) -> list[Name]:
    """These are safe only as targets, where an argument is checked. As values they could be given any."""
    present = {
        index: name for index, row in tables.each(schema.Name) if (name := Name(row.module, row.path)) in _CHECKED
    }
    if not present:
        return []
    rows = tables.structure_values()
    operands = {operand for row in rows if row[0] not in schema.LITERAL_TAGS for operand in row[1:]}
    operands |= {tables.root, *(call.annotation for call in tables.calls)}
    return [name for index, name in present.items() if index in operands]


def _applies_other_functions(tables: Tables) -> bool:
    """Whether the graph needs torch's own function. Without trust it gets a stand-in, which checks each call."""
    calls = [
        call
        for call in tables.calls
        if type(call.target) is int and tables.items(call.target) == ("higher_order.flat_apply",)
    ]
    if not calls or ("closure", APPLY_BY_NAME_KIND, None) not in tables.structure_values():
        return False
    class_names = [name for call in calls for name in tables.items(call.args)[2:3]]
    return any(type(name) is str and name not in APPLIED_CLASSES for name in class_names)


def _unlisted_members(tables: Tables, graph: Graph, has_users_modules: bool) -> Iterator[Name]:
    unlisted = {index: name for index in set(graph.calls) if (name := _unlisted_member(tables, tables.calls[index]))}
    if not unlisted:
        return
    # The fields of what the caller passes in, or of what trusted code returns, are in no table.
    users_own: list[bool] = []
    for index, (_, call, inputs) in zip(graph.calls, tables.nodes(graph), strict=True):
        args, target = tables.items(call.args), _name_of(tables, call.target)
        receiver = tables.view_as(args[0], schema.Input) if args else None
        reads_users_part = target in (_GETATTR, _GETITEM) and receiver is not None and users_own[inputs[receiver.slot]]
        if index in unlisted and not (reads_users_part and _is_field(unlisted[index])):
            yield unlisted[index]
        calls_users_function = tables.tag(call.target) == "name" and str(target) not in builtin_names()
        users_own.append(
            (call.op == "placeholder" and not args)
            or (call.op == "call_module" and has_users_modules)
            or reads_users_part
            or calls_users_function
        )


def _unlisted_member(tables: Tables, call: Call) -> Name | None:
    """The method or attribute that the call uses, unless it is in the table."""
    if call.op == "call_method":
        member = call.target
        arguments = [*tables.items(call.args)[1:], *tables.items(call.kwargs)[1::2]]
        texts = [text for text in map(tables.constant, arguments) if isinstance(text, str)]
        if member == "type" and not all(map(_TENSOR_TYPE.fullmatch, texts)):
            return Name(ANY_RECEIVER, "type")
    elif call.op == "call_function" and tables.items(call.target) in _CHECKED:
        target, args = Name(*tables.items(call.target)), tables.items(call.args)
        member = tables.constant(args[1]) if len(args) > 1 else None
        if not (isinstance(member, str) and member.isidentifier()):
            return target
    else:
        return None
    name = Name(ANY_RECEIVER, str(member))
    return None if is_listed(name) else name


def _is_field(name: Name) -> bool:
    is_plain = name.module == ANY_RECEIVER and name.path.isascii() and not name.path.startswith("_")
    return is_plain and builtin_names().get(str(name)) != "refused"
