"""The built-in table of what any payload may name, and which names in a payload lie outside it. Imports no torch."""

import functools
import re
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

from graphpickle._format.grammar import LITERAL_TAGS
from graphpickle._format.tables import Call, Graph, Tables

OPERATORS = "torch.ops"
ANY_RECEIVER = "*"
"""The module of a method's or attribute's name, which may be looked up on any object: `*.numpy`."""

_GETATTR = ("name", "builtins", "getattr")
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


def _bound_functions(tables: Tables) -> Iterator[Name]:
    for entry in tables.structure_values():
        if entry[0] in ("partial", "method", "default_dict") and tables.tag(entry[1]) in ("name", "operator"):
            yield Name(*(OPERATORS, *tables.items(entry[1]))[-2:])


def unlisted_names(tables: Tables) -> list[Name]:
    """What the structure names beyond the table. Metadata never needs trust."""
    names = [name for name in _named_objects(tables) if not is_listed(name)]
    names += [name for name in _bound_functions(tables) if is_listed(name) and not is_bindable(name)]
    targets = (Name(*tables.items(call.target)) for call in tables.calls if tables.tag(call.target) == "name")
    names += [name for name in targets if builtin_names().get(str(name)) in ("records", "layers")]
    if _passes_getattr_around(tables):
        names.append(Name(*_GETATTR[1:]))
    for graph in tables.graphs:
        names.extend(_unlisted_members(tables, graph))
    return sorted(set(names))


def _named_objects(tables: Tables) -> Iterator[Name]:
    for entry in tables.structure_values():
        if entry[0] == "name":
            yield Name(*entry[1:])
        elif entry[0] == "operator":
            yield Name(OPERATORS, entry[1])
        elif entry[0] == "script_object":
            module, _, path = str(entry[1]).rpartition(".")
            yield Name(module, path)


def _passes_getattr_around(tables: Tables) -> bool:
    """getattr is safe only as a target, where its second argument is checked. As a value it could be given any."""
    values = tables.structure_values()
    if _GETATTR not in values:
        return False
    operands = {operand for entry in values if entry[0] not in LITERAL_TAGS for operand in entry[1:]}
    operands |= {tables.root, *(call.annotation for call in tables.calls)}
    return any(entry == _GETATTR and index in operands for index, entry in enumerate(values))


def _unlisted_members(tables: Tables, graph: Graph) -> Iterator[Name]:
    unlisted = {index: name for index in set(graph.calls) if (name := _unlisted_member(tables, tables.calls[index]))}
    if not unlisted:
        return
    # The fields of what the caller passes in, or of what trusted code returns, are in no table.
    users_own: list[bool] = []
    classes = (tables.items(entry[1]) for entry in tables.structure_values() if entry[0] == "module")
    has_users_modules = any(".".join(name) not in builtin_names() for name in classes)
    for index, (_, call, inputs) in zip(graph.calls, tables.nodes(graph), strict=True):
        first = tables.items(call.args)[:1]
        on_users_own = bool(first) and tables.tag(first[0]) == "input" and users_own[inputs[tables.items(first[0])[0]]]
        target = tables.items(call.target)
        reads_part = target in (_GETATTR[1:], ("operator", "getitem"))
        if index in unlisted and not (reads_part and on_users_own and _is_field(unlisted[index])):
            yield unlisted[index]
        users_own.append(
            (call.op == "placeholder" and not first)
            or (call.op == "call_module" and has_users_modules)
            or (reads_part and on_users_own)
            or (
                tables.tag(call.target) == "name" and not reads_part and builtin_names().get(str(Name(*target))) is None
            )
        )


def _unlisted_member(tables: Tables, call: Call) -> Name | None:
    """The method or attribute that the call uses, unless it is in the table."""
    if call.op == "call_method":
        member = call.target
        arguments = [*tables.items(call.args)[1:], *tables.items(call.kwargs)[1::2]]
        texts = [text for text in map(tables.constant, arguments) if isinstance(text, str)]
        if member == "type" and not all(map(_TENSOR_TYPE.fullmatch, texts)):
            return Name(ANY_RECEIVER, "type")
    elif call.op == "call_function" and tables.items(call.target) == _GETATTR[1:]:
        member = tables.constant(tables.items(call.args)[1]) if len(tables.items(call.args)) > 1 else None
        if not (isinstance(member, str) and member.isidentifier()):
            return Name(*_GETATTR[1:])
    else:
        return None
    name = Name(ANY_RECEIVER, str(member))
    return None if is_listed(name) else name


def _is_field(name: Name) -> bool:
    is_plain = name.module == ANY_RECEIVER and name.path.isascii() and not name.path.startswith("_")
    return is_plain and builtin_names().get(str(name)) != "refused"
