"""Functions, classes and operators, which are saved by name and never by their code."""

import functools
import types
import weakref
from typing import Any

import torch
from torch.export import ExportedProgram

from graphpickle._codec.decoder import Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.native import COMPILE_AHEAD, encode_compiled_region
from graphpickle._codec.registry import Codecs
from graphpickle._codec.values.dunders import require_newer_reader, reserved_dunder
from graphpickle._codec.values.extensions import encode_reduced
from graphpickle._format import schema
from graphpickle._format.schema import COMPILER_VALUES, LITERAL_TAGS, Operand, Row
from graphpickle._format.tables import Tables
from graphpickle._format.validate.values import is_importable_name
from graphpickle._targets.names import REGISTRATIONS, described_name, name_of, registered_name
from graphpickle._targets.table import OPERATORS, Name
from graphpickle._torch import closures, made_targets, operators, programs
from graphpickle._torch.names import APPLY_BY_NAME, APPLY_BY_NAME_KIND
from graphpickle._torch.tensors import CUSTOM_REPR, is_torchs_attribute
from graphpickle.errors import InvalidPayloadError, MissingNameError, UnsupportedValueError, UntrustedError

codecs = Codecs()

# What update_wrapper sets in any version of Python, since a payload may come from another.
_WRAPPER_ATTRIBUTES = frozenset(
    f"__{name}__" for name in ("module", "name", "qualname", "doc", "annotations", "annotate", "type_params", "wrapped")
)
_CACHED_FUNCTIONS_HOME = "graphpickle._compiler.dynamo."
FUNCTION_TYPES = (
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    type(functools.cache(abs)),
)


class KeptByName(str):
    """The dotted name of a function or class that metadata mentions, and that was not imported."""

    entry: Row

    @classmethod
    def of(cls, entry: Row) -> "KeptByName":
        kept = cls(_name_in(entry))
        kept.entry = entry
        # Passes that read provenance ask a class or function for these.
        kept.__module__, kept.__qualname__ = _name_in(entry)  # type: ignore[attr-defined]
        kept.__name__ = kept.rpartition(".")[2]  # type: ignore[attr-defined]
        return kept


def _name_in(entry: Row) -> Name:
    return Name(OPERATORS, entry[1]) if entry[0] == "operator" else Name(*entry[1:])


@codecs.encodes(KeptByName)
def _encode_kept(encoder: Encoder, kept: KeptByName) -> Operand:
    return encoder.intern(kept.entry) if encoder.in_metadata else str(kept)


def encode_by_name(encoder: Encoder, target: Any) -> int:
    if id(target) in encoder.operands:
        return encoder.operands[id(target)]
    name = name_of(target)
    if name is None or not all(map(is_importable_name, name)):
        if encoder.in_provenance:
            return encoder.intern(("description", *described_name(target)))
        raise _nameless(target)
    if name.module != OPERATORS:
        return encoder.remember(target, encoder.intern(("name", *name)))
    accepts = encoder.options.ops_filter
    if accepts and not encoder.in_metadata and not name.path.startswith("higher_order.") and not accepts(str(name)):
        raise UnsupportedValueError(f"ops_filter refuses {name}", remedy="Remove the operator, or widen the filter.")
    return encoder.remember(target, encoder.intern(("operator", name.path)))


def encode_target(encoder: Encoder, target: object) -> int:
    """What a node calls."""
    if id(target) in encoder.operands or name_of(target) is not None:
        return encode_by_name(encoder, target)
    if registered_name(type(target)) in REGISTRATIONS:
        return encoder.as_reference(encoder.value(target))
    operand = encode_nameless(encoder, target)
    if operand is None:
        raise _nameless(target)
    return operand


def encode_nameless(encoder: Encoder, value: object) -> int | None:
    """A callable that a compiler has made, or whatever the pickler's hook takes. None for anything else."""
    description = None if encoder.in_provenance else made_targets.describe_target(value)
    if description is not None:
        return encoder.shared(value, lambda: ("made_target", *encoder.items(description, lambda _: "")))
    region = encode_compiled_region(encoder, value)
    return encode_reduced(encoder, value) if region is None else region


@codecs.decodes("made_target")
def _decode_made_target(_: Decoder, kind: str, *parts: object) -> object:
    with refusal_of("a node's target", ValueError, TypeError):
        return made_targets.make_target(kind, *parts)


def _nameless(target: object) -> UnsupportedValueError:
    if isinstance(target, type):
        return UnsupportedValueError(
            f"the class {target.__qualname__} has no importable name", remedy="Define it at module level."
        )
    home = str(getattr(target, "__globals__", {}).get("__name__"))
    if home.startswith((closures.COMPILED_FUNCTIONS_HOME, _CACHED_FUNCTIONS_HOME)):
        return UnsupportedValueError("this function holds compiled code", remedy=COMPILE_AHEAD)
    own_name = getattr(target, "__qualname__", None) or f"this {type(target).__name__}"
    what = "a lambda" if own_name.endswith("<lambda>") else own_name
    remedy = "Define it at module level, or register it as a custom operator with torch.library."
    if str(getattr(target, "__module__", "")).startswith("torch."):
        what, remedy = f"{what}, which {target.__module__} made,", "Save the graph at an earlier or a later stage."
    return UnsupportedValueError(f"{what} has no importable name", remedy=remedy)


@codecs.encodes_instances(type, *FUNCTION_TYPES, *operators.OPERATOR_TYPES)
def _encode_named(encoder: Encoder, target: Any) -> Operand:
    operand = None if isinstance(target, type) else _encode_closure(encoder, target)
    if operand is None and id(target) not in encoder.operands and not encoder.in_provenance and not name_of(target):
        operand = encode_nameless(encoder, target)
    return encode_by_name(encoder, target) if operand is None else operand


class Absent:
    """Stands for a private function that this torch lacks, until its calls are replaced by their public form."""

    def __call__(self) -> None:
        raise NotImplementedError


class ResolvedNames(dict[Row, Any]):
    def __init__(self, _: Decoder) -> None:
        super().__init__()


def resolve_names(decoder: Decoder, saved_with: str) -> None:
    """Find all that the structure names before anything is built, so that one error can list what is missing."""
    resolved, missing = decoder.part(ResolvedNames), {}
    named = [(i, view.row) for kind in (schema.Name, schema.Operator) for i, view in decoder.tables.each(kind)]
    # Functions and classes first: importing their packages is what registers custom operators.
    for index, entry in named:
        try:
            resolved[entry] = decoder.trust.resolve(_name_in(entry))
        except MissingNameError as error:
            resolved[entry] = Absent()
            missing[index] = str(error)
    indispensable = _indispensable(decoder.tables) if missing else set()
    if needed := [problem for index, problem in missing.items() if index in indispensable]:
        raise MissingNameError(
            f"{'; '.join(needed)}. "
            f"The payload was saved with torch {saved_with}, and this is torch {torch.__version__}",
            remedy="Import or install the package that provides what is missing, or load with the torch that saved it.",
        )


def _indispensable(tables: Tables) -> set[Operand]:
    """Every operand in use, but for the targets that have a public form."""
    used = {tables.root, *(call.annotation for call in tables.calls)}
    used.update(call.target for call in tables.calls if call.public_form is None)
    return used.union(*(row for row in tables.structure_values() if row[0] not in LITERAL_TAGS))


def _decode_named(decoder: Decoder, entry: Row) -> Any:
    if not decoder.in_metadata:
        return decoder.part(ResolvedNames)[entry]
    try:
        return decoder.trust.resolve(_name_in(entry)) if decoder.trust.allows(_name_in(entry)) else KeptByName.of(entry)
    except (MissingNameError, UntrustedError):
        return KeptByName.of(entry)


codecs.decodes("name")(lambda decoder, *fields: _decode_named(decoder, ("name", *fields)))
codecs.decodes("operator")(lambda decoder, name: _decode_named(decoder, ("operator", name)))
codecs.decodes("description")(lambda _, *fields: KeptByName.of(("description", *fields)))


def expect_class(candidate: Any, base: Any, what: str) -> Any:
    if isinstance(candidate, KeptByName):
        raise UntrustedError([str(candidate)])
    if not (isinstance(candidate, type) and issubclass(candidate, base)):
        raise InvalidPayloadError(f"the class of {what} is of the wrong kind")
    return candidate


@codecs.encodes(types.MethodType)
def _encode_method(encoder: Encoder, method: Any) -> Operand:
    if isinstance(method.__self__, type) or encoder.in_provenance:
        return encode_by_name(encoder, method)
    return _encode_closure(encoder, method) or encoder.intern(
        ("method", encoder.at(".__func__", method.__func__), encoder.at(".__self__", method.__self__))
    )


@codecs.decodes("method")
def _decode_method(decoder: Decoder, function: object, owner: object) -> types.MethodType:
    if owner is None:
        raise InvalidPayloadError("a method is bound to nothing")
    return types.MethodType(bindable(decoder, function), owner)


@codecs.encodes(functools.partial)
def _encode_partial(encoder: Encoder, partial: Any) -> Operand:
    if type(encoder.operands.get(id(partial))) is int:
        return encoder.operands[id(partial)]
    if (closure := _encode_closure(encoder, partial)) is not None:
        return closure
    parts, steps = (partial.func, partial.args, partial.keywords), (".func", ".args", ".keywords")
    operand = encoder.shared(partial, lambda: ("partial", *encoder.items(parts, steps.__getitem__)))
    encode_set_attributes(encoder, operand, partial, vars(partial))
    return operand


def encode_set_attributes(encoder: Encoder, operand: int, owner: object, attributes: dict[str, object]) -> None:
    if reserved := [name for name, value in attributes.items() if _is_reserved(owner, name, value)]:
        raise UnsupportedValueError(f"its attribute {reserved[0]!r} hides one of its class", remedy="Remove it.")
    if attributes:
        require_newer_reader(encoder, attributes, tuple(_WRAPPER_ATTRIBUTES))
        encoder.add(("set_attributes", operand, encoder.intern(("fixed_dict", *encoder.pairs(attributes, ".{}")))))


def _is_reserved(owner: object, name: object, value: object) -> bool:
    if isinstance(owner, functools.partial) and name in _WRAPPER_ATTRIBUTES:
        return False
    if type(name) is not str or reserved_dunder({name: value}) or name == CUSTOM_REPR:
        return True
    if isinstance(owner, ExportedProgram):
        return programs.is_own_attribute(name)
    if isinstance(owner, functools.partial):
        return hasattr(functools.partial, name)
    return is_torchs_attribute(name) or hasattr(torch.Tensor, name)


@codecs.decodes("set_attributes")
def _decode_set_attributes(_: Decoder, owner: object, attributes: dict[str, object]) -> None:
    if any(_is_reserved(owner, name, value) for name, value in attributes.items()):
        raise InvalidPayloadError("a value has an attribute that hides one of its class")
    vars(owner).update(attributes)


@codecs.decodes("partial")
def _decode_partial(decoder: Decoder, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not set(map(type, keywords)) <= {str}:
        raise InvalidPayloadError("the keywords of a partial are not strings")
    return functools.partial(bindable(decoder, function), *args, **keywords)


def bindable(decoder: Decoder, function: Any) -> Any:
    if isinstance(function, KeptByName):
        raise UntrustedError([str(function)])
    if decoder.in_metadata and function is not None:  # the structure has been checked as a whole
        decoder.trust.require_bindable(function)
    if function is not None and not callable(function):
        raise InvalidPayloadError("a value that cannot be called stands for a function")
    return function


def _encode_closure(encoder: Encoder, value: Any) -> int | None:
    closure = closures.describe_closure(value)
    if closure is None or (encoder.in_provenance and closure[0] in closures.NEWER_KINDS):
        return None
    if closure[0] in closures.NEWER_KINDS:
        encoder.features.add(COMPILER_VALUES)
    return encoder.intern(("closure", *encoder.items(closure)))


@codecs.decodes("closure")
def _decode_closure(decoder: Decoder, kind: str, subject: object) -> object:
    if kind == APPLY_BY_NAME_KIND and decoder.trust.names_explicitly(Name(*APPLY_BY_NAME)):
        return closures.apply_by_name()
    with refusal_of("a closure", KeyError, TypeError):  # an unknown kind, or a method of None
        return closures.make_closure(kind, subject)


@codecs.encodes(weakref.ReferenceType)
def _encode_weak_reference(encoder: Encoder, reference: Any) -> Operand:
    return encoder.intern(("weak_reference", encoder.at("()", reference())))


@codecs.decodes("weak_reference")
def _decode_weak_reference(_: Decoder, referent: object) -> weakref.ReferenceType[Any]:
    # A reference that was dead refers to a set that dies at once.
    with refusal_of("a weak reference", TypeError):
        return weakref.ref(set() if referent is None else referent)
