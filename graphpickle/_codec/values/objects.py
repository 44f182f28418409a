"""Enums, named tuples, dataclasses, pytrees and plain instances. No constructor runs when they load."""

import collections
import copyreg
import dataclasses
import enum
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.immutable_collections import immutable_dict
from torch.fx.passes.shape_prop import TensorMetadata

from graphpickle._codec.decoder import Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs, Encode
from graphpickle._codec.torch_private import groups
from graphpickle._codec.values.containers import as_pairs
from graphpickle._codec.values.dunders import require_newer_reader, reserved_dunder
from graphpickle._codec.values.references import encode_by_name, encode_nameless, expect_class
from graphpickle._format.schema import Operand, Row
from graphpickle._format.text import is_identifier
from graphpickle._targets.names import name_of
from graphpickle._targets.table import ANNOTATIONS, builtin_names
from graphpickle._torch import pytrees
from graphpickle._torch.tensors import CUSTOM_REPR
from graphpickle.errors import InvalidPayloadError, MissingNameError, UnsupportedValueError

codecs = Codecs()

_LABELS = ("__module__", "__doc__")  # dunders that nothing calls
_DEFINED_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_SIZE_METHODS = ("size", "stride", "storage_offset")


@codecs.encodes_instances(object)
def encode_object(encoder: Encoder, value: object) -> Operand:
    """For a class that has no encoder of its own."""
    kind = type(value)
    if (encoder.reducer is not None or callable(value)) and not (_is_enum(kind) or _is_builtin(kind)):
        operand = None if callable(value) and name_of(value) else encode_nameless(encoder, value)
        if operand is not None:
            return operand
    return encoder.part(ObjectForms)[kind](encoder, value)


class ObjectForms(dict[type, Encode]):
    """By class: the first form that fits it."""

    def __init__(self, _: Encoder) -> None:
        super().__init__()

    def __missing__(self, kind: type) -> Encode:
        forms: list[tuple[Callable[[type], bool], Encode]] = [
            (_is_enum, _encode_enum),
            (_is_named_tuple, _encode_named_tuple),
            (_is_record, _encode_record),
            (pytrees.is_registered, _encode_tree),
            (_is_tuple_subclass, _encode_tuple_subclass),
        ]
        self[kind] = next((encode for fits, encode in forms if fits(kind)), _encode_instance)
        return self[kind]


def _is_enum(kind: type) -> bool:
    # pybind11's enums, such as SDPBackend, are not enum.Enum.
    return issubclass(kind, enum.Enum) or (type(kind).__name__ == "pybind11_type" and hasattr(kind, "__members__"))


def _encode_enum(encoder: Encoder, member: Any) -> Operand:
    named = member.name in type(member).__members__  # a combination of flags has only its value
    return encoder.intern(("enum", encoder.value(type(member)), member.name if named else encoder.value(member.value)))


@codecs.decodes("enum")
def _decode_enum(_: Decoder, kind: Any, key: str | int) -> Any:
    if not _is_enum(expect_class(kind, object, "an enum")):
        raise InvalidPayloadError("the class of an enum is of the wrong kind")
    if type(key) is not str:
        with refusal_of("a combination of flags", ValueError, TypeError):
            return kind(key)
    if key not in kind.__members__:
        raise MissingNameError(
            f"{kind.__qualname__} has no member {key!r:.200}", remedy="Load it with the code that saved it."
        )
    return kind.__members__[key]


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_sequence_fields"))


def _encode_named_tuple(encoder: Encoder, value: Any) -> Operand:
    if getattr(value, "__dict__", None):
        raise UnsupportedValueError("this named tuple has attributes besides its fields", remedy="Remove them.")
    return encoder.by_content(value, lambda: ("named_tuple", encoder.value(type(value)), *encoder.items(value)))


@codecs.decodes("named_tuple")
def _decode_named_tuple(_: Decoder, kind: Any, *items: Any) -> Any:
    if not _is_named_tuple(expect_class(kind, tuple, "a named tuple")):
        raise InvalidPayloadError("the class of a named tuple is of the wrong kind")
    if not hasattr(kind, "_fields"):
        with refusal_of("a struct sequence", TypeError):
            return kind(items)  # such as the result of torch.max
    if len(items) != len(kind._fields):
        raise InvalidPayloadError(f"{kind.__qualname__} has other fields than it had when it was saved")
    # FX prints this shape into a signature.
    if kind is TensorMetadata and not (
        isinstance(items[0], tuple | list) and all(isinstance(size, int | torch.SymInt) for size in items[0])
    ):
        raise InvalidPayloadError("the shape of a tensor_meta is not made of sizes")
    return tuple.__new__(kind, items)


def _reduces_plainly(kind: type) -> bool:
    return kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


def _is_tuple_subclass(kind: type) -> bool:
    """Of a user's, and nothing but its items and attributes, as e3nn's Irreps is."""
    if not (issubclass(kind, tuple) and _reduces_plainly(kind)) or hasattr(kind, "__setstate__") or _is_builtin(kind):
        return False
    return all(base in (tuple, object) or base.__flags__ & _DEFINED_IN_PYTHON for base in kind.__mro__)


def _encode_tuple_subclass(encoder: Encoder, value: tuple[object, ...]) -> Operand:
    attributes = getattr(value, "__dict__", {})
    if not _is_plain_state(type(value), attributes):
        raise UnsupportedValueError("this object has an attribute with a reserved name", remedy="Remove it.")

    def describe() -> Row:
        held = encoder.intern(("fixed_dict", *encoder.pairs(attributes, ".{}"))) if attributes else None
        # Its class may count and iterate in a way of its own.
        return "tuple_subclass", encoder.value(type(value)), held, *encoder.items(tuple.__iter__(value))

    return encoder.shared(value, describe)


@codecs.decodes("tuple_subclass")
def _decode_tuple_subclass(_: Decoder, kind: Any, attributes: dict[str, object] | None, *items: object) -> object:
    attributes = dict(attributes or {})
    if not (_is_tuple_subclass(expect_class(kind, tuple, "a tuple")) and _is_plain_state(kind, attributes)):
        raise InvalidPayloadError("the class of a tuple is of the wrong kind, or it has a reserved attribute")
    with refusal_of("a tuple of a subclass", TypeError):  # it has slots, and so no place for attributes
        made = tuple.__new__(kind, items)
        if attributes:
            vars(made).update(attributes)
    return made


def _is_record(kind: type) -> bool:
    custom_state = getattr(getattr(kind, "__setstate__", None), "__module__", "dataclasses") != "dataclasses"
    return (
        dataclasses.is_dataclass(kind)
        and _reduces_plainly(kind)
        and kind.__new__ is object.__new__
        and not custom_state
    )


def filled_slots(value: object) -> dict[str, object]:
    """What it holds in the __slots__ of its classes."""
    members = (vars(base).items() for base in type(value).__mro__ if vars(base).get("__slots__"))
    names = [name for items in members for name, member in items if isinstance(member, types.MemberDescriptorType)]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _encode_record(encoder: Encoder, record: Any) -> Operand:
    fields = {
        field.name: getattr(record, field.name) for field in dataclasses.fields(record) if hasattr(record, field.name)
    }
    if not _is_builtin(type(record)):  # torch's own hold nothing else but caches
        fields.update(getattr(record, "__dict__", {}), **filled_slots(record))
    if not all(map(is_identifier, fields)) or reserved_dunder(fields):
        raise UnsupportedValueError("this dataclass has an attribute with a reserved name", remedy="Remove it.")
    require_newer_reader(encoder, fields)
    return encoder.shared(record, lambda: ("record", encoder.value(type(record)), *encoder.pairs(fields, ".{}")))


@codecs.decodes("record")
def _decode_record(_: Decoder, kind: Any, *flat: Any) -> Any:
    if not _is_record(expect_class(kind, object, "a dataclass")):
        raise InvalidPayloadError("the class of a dataclass is of the wrong kind")
    record = object.__new__(kind)
    for name, value in as_pairs(flat):
        if not is_identifier(name) or reserved_dunder({name: value}) or name == CUSTOM_REPR:
            raise InvalidPayloadError("a dataclass has a field with a reserved name")
        with refusal_of("a dataclass", AttributeError):  # it has no such slot
            object.__setattr__(record, name, value)
    # Inductor follows meta["unbacked_bindings"] by calling the method that such a key names.
    if kind.__name__ == "CallMethodKey" and getattr(record, "name", None) not in _SIZE_METHODS:
        raise InvalidPayloadError("a symbol is bound through the method of another name than size, stride or offset")
    return record


def _is_builtin(kind: Any) -> bool:
    return builtin_names().get(str(name_of(kind)), ANNOTATIONS) != ANNOTATIONS


@codecs.encodes_instances(pytrees.TreeSpec)
def _encode_tree_spec(encoder: Encoder, spec: Any) -> Operand:
    return encoder.by_content(spec, lambda: _describe_tree_spec(encoder, spec))


def _describe_tree_spec(encoder: Encoder, spec: Any) -> Row:
    kind, context, children = pytrees.spec_parts(spec)
    word = next((word for word, builtin in pytrees.BUILTIN_NODE_TYPES.items() if builtin is kind), None)
    # A context is never changed, so equal ones are one entry, however torch happened to share them.
    keys = (
        encoder.intern(("list", *encoder.items(context))) if type(context) is list else encoder.at(".context", context)
    )
    return "tree_spec", word or encoder.at(".type", kind), keys, *encoder.items(children)


@codecs.decodes("tree_spec")
def _decode_tree_spec(_: Decoder, kind: Any, context: Any, *children: Any) -> Any:
    if type(kind) is str:
        if kind not in pytrees.BUILTIN_NODE_TYPES:
            raise InvalidPayloadError(f"{kind!r:.200} is no built-in pytree node")
        kind = pytrees.BUILTIN_NODE_TYPES[kind]
    elif kind is not None and expect_class(kind, object, "a pytree node") in pytrees.BUILTIN_NODE_TYPES.values():
        raise InvalidPayloadError("a built-in pytree node is named by its class")
    if not _fits(kind, context, len(children)):
        raise InvalidPayloadError("the context of a pytree node does not fit its type")
    return pytrees.make_spec(kind, context, list(children))


def _fits(kind: Any, context: Any, children: int) -> bool:
    """torch calls a named tuple's context, and iterates over a dict's."""
    if kind is collections.namedtuple:
        fields = getattr(expect_class(context, tuple, "a named tuple"), "_fields", None)
        return fields is not None and len(fields) == children
    if kind is collections.defaultdict:
        return type(context) is list and len(context) == 2 and _fits(dict, context[1], children)
    if kind in (dict, collections.OrderedDict, immutable_dict):
        return type(context) is list and len(context) == children
    if kind is collections.deque:
        return context is None or type(context) is int
    if kind is None:
        return context is None and not children
    return context is None or kind not in (tuple, list)


def _encode_tree(encoder: Encoder, value: Any) -> Operand:
    if not encoder.in_metadata and _instance_state(value) is not NotImplemented:
        return _encode_instance(encoder, value)  # flattening may leave attributes out
    children, spec = pytrees.flatten_once(value)
    return encoder.shared(value, lambda: ("tree", encoder.value(spec), *encoder.items(children)))


@codecs.decodes("tree")
def _decode_tree(_: Decoder, spec: Any, *children: Any) -> Any:
    kind, _context, subtrees = pytrees.spec_parts(spec)
    is_builtin = kind in pytrees.BUILTIN_NODE_TYPES.values() or _is_builtin(kind)
    if kind is None or is_builtin or not all(subtree.is_leaf() for subtree in subtrees):
        raise InvalidPayloadError("a tree is not one node of a registered type")
    if len(children) != len(subtrees) or not pytrees.is_registered(kind):
        raise InvalidPayloadError("a tree is not one node of a registered type")
    return pytrees.unflatten(children, spec)


def _instance_state(value: Any) -> Any:
    """The state of an object that is nothing but its class and its state; otherwise NotImplemented."""
    if type(value) is types.SimpleNamespace:
        return vars(value)
    if not _reduces_plainly(type(value)):
        return NotImplemented
    try:
        make, arguments, state, items, pairs = value.__reduce_ex__(2)
    except (TypeError, RuntimeError):  # it holds state in C
        return NotImplemented
    is_plain = make is copyreg.__newobj__ and len(arguments) == 1 and items is None and pairs is None  # type: ignore[attr-defined]
    return state if is_plain else NotImplemented


def _encode_instance(encoder: Encoder, value: Any) -> Operand:
    if type(encoder.operands.get(id(value))) is int:
        return encoder.operands[id(value)]
    if callable(value) and (encoder.in_provenance or name_of(value)):
        return encode_by_name(encoder, value)
    state = NotImplemented if encoder.in_provenance else _instance_state(value)
    if state is NotImplemented or not _may_be_made(type(value)):
        raise UnsupportedValueError(
            f"a {type(value).__module__}.{type(value).__qualname__} cannot be rebuilt without running its code",
            remedy="Teach it to graphpickle.register_type, replace it with plain values, or remove it.",
        )
    if not hasattr(type(value), "__setstate__") and not _is_plain_state(type(value), state):
        raise UnsupportedValueError("this object has an attribute with a reserved name", remedy="Remove it.")
    kind = type(value)
    if _loses_attributes(value, state):
        raise UnsupportedValueError(
            f"the __getstate__ of a {kind.__qualname__} leaves out its attributes {list(vars(value))}",
            remedy="Teach it to graphpickle.register_type, or remove them.",
        )
    if encoder.in_metadata:
        return encoder.shared(value, lambda: ("instance", encoder.value(kind), _encode_state(encoder, state)))
    shell = encoder.remember(value, encoder.add(("new", encoder.value(kind))))
    if state is not None:
        encoder.add(("state", shell, _encode_state(encoder, state)))
    return shell


def _encode_state(encoder: Encoder, state: object) -> Operand:
    if type(state) is dict:
        require_newer_reader(encoder, {name: state[name] for name in state if type(name) is str}, _LABELS)
        return encoder.add(("dict", *encoder.pairs(state, ".{}")))
    return encoder.at(".__getstate__()", state)


def _loses_attributes(value: object, state: object) -> bool:
    """A __getstate__ that is written in C++ knows nothing of what a Python subclass has added."""
    attributes = getattr(value, "__dict__", None)
    if not attributes or type(type(value)).__name__ != "pybind11_type":
        return False
    is_in_python = isinstance(inspect.getattr_static(value, "__getstate__", None), types.FunctionType)
    return not is_in_python and not any(part is attributes for part in (state if type(state) is tuple else [state]))


def _may_be_made(kind: type) -> bool:
    """Of the built-in table's classes, only those listed as records may have their state set by a payload."""
    return builtin_names().get(str(name_of(kind)), "records") in ("records", ANNOTATIONS) and kind is not object


@codecs.decodes("new")
def _decode_new(decoder: Decoder, kind: Any) -> Any:
    decoder.trust.require_makeable(kind)
    if not _may_be_made(expect_class(kind, object, "an object")) or (
        dataclasses.is_dataclass(kind) and _is_builtin(kind)
    ):
        raise InvalidPayloadError(f"an instance of {kind.__qualname__} may not be made from its state")
    with refusal_of("the class of an object", TypeError):  # it cannot be made without arguments
        return kind.__new__(kind)


@codecs.decodes("state")
def _decode_state(_: Decoder, instance: Any, state: Any) -> None:
    kind = type(instance)
    if hasattr(kind, "__setstate__") and not _is_builtin(kind):
        set_state(instance, state)
        groups.refuse_mesh_of_another_rank(instance)
        return
    if not _is_plain_state(kind, state):
        raise InvalidPayloadError(f"the state of a {kind.__qualname__} is malformed, or holds a reserved name")
    attributes, slots = state if type(state) is tuple else (state, None)
    if hasattr(kind, "__setstate__"):
        set_state(instance, dict(attributes or {}))
    elif attributes:
        if not hasattr(instance, "__dict__"):
            raise InvalidPayloadError(f"a {kind.__qualname__} has no attributes but its slots")
        vars(instance).update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(instance, name, value)


@codecs.decodes("instance")
def _decode_instance(decoder: Decoder, kind: Any, state: Any) -> Any:
    instance = _decode_new(decoder, kind)
    if state is not None:
        _decode_state(decoder, instance, state)
    return instance


def set_state(instance: Any, state: object) -> None:
    """torch's own __setstate__ methods only read their state, so what they miss is the payload's fault."""
    try:
        instance.__setstate__(state)
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        if getattr(type(instance).__setstate__, "__module__", "").partition(".")[0] != "torch":
            raise
        with refusal_of(f"the state of a {type(instance).__qualname__}", type(error)):
            raise


def _is_plain_state(kind: type, state: Any) -> bool:
    """Attributes and slots, none of which Python itself would call, as it does __deepcopy__ and __setstate__."""
    parts = state if type(state) is tuple and len(state) == 2 else (state, None)
    if not all(part is None or type(part) is dict for part in parts):
        return False
    attributes, slots = (part or {} for part in parts)
    return (
        all(type(name) is str and name != CUSTOM_REPR for name in (*attributes, *slots))
        and not (reserved_dunder(attributes, _LABELS) or reserved_dunder(slots, _LABELS))
        and all(isinstance(getattr(kind, name, None), types.MemberDescriptorType) for name in slots)
    )
