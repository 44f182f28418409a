"""Type annotations, as a tree of named types."""

import functools
import operator
import types
import typing
from typing import Any

from torch.fx.tensor_type import Dyn, TensorType

from graphpickle._codec.decoder import Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.values.references import encode_by_name
from graphpickle._format.schema import Operand
from graphpickle._format.text import is_annotation
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()

codecs.encodes_instances("typing._SpecialForm", "typing._SpecialGenericAlias")(encode_by_name)


@codecs.encodes_instances(types.GenericAlias, "typing._GenericAlias")
def _encode_generic(encoder: Encoder, alias: Any) -> Operand:
    origin, arguments = typing.get_origin(alias), typing.get_args(alias)
    # get_origin gives `list` for typing.List[int] too, which FX prints differently.
    spelled = getattr(typing, getattr(alias, "_name", None) or "", origin)
    if not isinstance(alias, types.GenericAlias) and origin is not typing.Union and origin is not typing.Annotated:
        origin = spelled
    if _subscript(origin, arguments) != alias:
        raise UnsupportedValueError(f"the annotation {alias!r} cannot be rebuilt", remedy="Use a simpler one.")
    return encoder.intern(("generic", *encoder.items((origin, *arguments))))


def _subscript(origin: Any, arguments: tuple[Any, ...]) -> Any:
    return origin[arguments[0] if len(arguments) == 1 else arguments]


@codecs.decodes("generic")
def _decode_generic(_: Decoder, origin: Any, *arguments: Any) -> Any:
    if not (isinstance(origin, type) or type(origin).__module__ == "typing"):
        raise InvalidPayloadError("a generic annotation has no type as its origin")
    with refusal_of("an annotation", TypeError, SyntaxError, LookupError):
        return _subscript(origin, arguments)


codecs.encodes(types.UnionType)(lambda encoder, union: encoder.intern(("union", *encoder.items(union.__args__))))


@codecs.decodes("union")
def _decode_union(_: Decoder, *members: Any) -> Any:
    kinds = (type, types.GenericAlias, typing.ForwardRef)
    if not all(isinstance(member, kinds) or type(member).__module__ == "typing" for member in members):
        raise InvalidPayloadError("a union has a member that is no type")
    with refusal_of("a union", TypeError):
        return functools.reduce(operator.or_, members)


@codecs.encodes(typing.ForwardRef)
def _encode_forward_reference(encoder: Encoder, reference: typing.ForwardRef) -> Operand:
    if not is_annotation(reference.__forward_arg__):
        raise UnsupportedValueError(f"the annotation {reference!r} is more than a name", remedy="Use the type itself.")
    return encoder.intern(("forward_reference", reference.__forward_arg__))


@codecs.decodes("forward_reference")
def _decode_forward_reference(_: Decoder, text: str) -> typing.ForwardRef:
    if not is_annotation(text):
        raise InvalidPayloadError("a forward reference is more than a name")
    with refusal_of("a forward reference", SyntaxError, RecursionError):
        return typing.ForwardRef(text)


@codecs.encodes(TensorType)
def _encode_tensor_type(encoder: Encoder, annotation: Any) -> Operand:
    return encoder.intern(("tensor_type", *encoder.items([None if dim is Dyn else dim for dim in annotation.__args__])))


@codecs.decodes("tensor_type")
def _decode_tensor_type(_: Decoder, *dims: int | None) -> TensorType:
    return TensorType(tuple(Dyn if dim is None else operator.index(dim) for dim in dims))
