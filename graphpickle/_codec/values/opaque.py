"""Objects that pass through a compiler unopened: script and opaque objects, their fakes, and operators' schemas."""

import ast
from typing import Any, NamedTuple

import torch

from graphpickle._codec.decoder import TORCH_REFUSALS, Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors.fake_world import FakeWorld
from graphpickle._codec.torch_private import groups, opaque, script_objects
from graphpickle._format.schema import Operand, Printed
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()


@codecs.encodes_instances(torch.ScriptObject, script_objects.ScriptObjectWithoutData)
def _encode_script_object(encoder: Encoder, value: Any) -> Operand:
    try:
        return encoder.shared(
            value, lambda: ("script_object", *encoder.items(script_objects.script_object_parts(value)))
        )
    except ValueError as error:
        raise UnsupportedValueError(f"{error}", remedy="Give the class def_pickle, or remove the object.") from None


@codecs.decodes("script_object")
def _decode_script_object(decoder: Decoder, class_name: str, state: Any) -> Any:
    decoder.trust.require_class(class_name)
    with refusal_of(f"the state of a {class_name}", *TORCH_REFUSALS):
        return script_objects.make_script_object(class_name, state)


@codecs.encodes(opaque.FakeScriptObject)
def _encode_fake_object(encoder: Encoder, fake: Any) -> Operand:
    steps = ("", ".real_obj", ".wrapped_obj")
    return encoder.shared(
        fake, lambda: ("fake_object", *encoder.items(opaque.fake_object_parts(fake), steps.__getitem__))
    )


@codecs.decodes("fake_object")
def _decode_fake_object(decoder: Decoder, class_name: str, real: object, stand_in: object) -> object:
    if groups.is_initialized():
        groups.register_opaque_types()
    with refusal_of("a fake object", *TORCH_REFUSALS, AttributeError, TypeError):  # it has no fake class
        return opaque.make_fake_object(decoder.part(FakeWorld).mode(), class_name, real, stand_in)


@codecs.encodes_instances(opaque.SCHEMA)
def _encode_schema(encoder: Encoder, schema: Any) -> Operand:
    try:
        parts = opaque.schema_parts(schema)
    except (ValueError, RuntimeError) as error:
        raise UnsupportedValueError(
            f"the schema {schema} cannot be saved, since {error!s:.200}", remedy="Hold its operator instead."
        ) from None
    return encoder.shared(schema, lambda: ("schema", *encoder.items(parts, lambda _: "")))


@codecs.decodes("schema")
def _decode_schema(_: Decoder, text: str, is_higher_order: bool, tree_spec: object) -> object:
    with refusal_of("a schema", *TORCH_REFUSALS, TypeError):
        return opaque.make_schema(text, is_higher_order, tree_spec)


class PrintedArgument(NamedTuple):
    """Stands in a node's arguments for an object that its own class writes into the code."""

    value: object


def as_argument(encoder: Encoder, value: object, operand: Operand) -> object:
    """`value`, or a PrintedArgument if FX can write it into code though it is of none of the usual kinds."""
    tag = encoder.tables.tag(operand)
    prints_itself = tag in ("registered", "reduced") or (tag == "new" and opaque.prints_itself(type(value)))
    return PrintedArgument(value) if prints_itself and _prints_as_an_expression(value) else value


def _prints_as_an_expression(value: object) -> bool:
    text = opaque.printed_form(value)
    try:
        return text.isprintable() and "#" not in ast.unparse(ast.parse(text, mode="eval")) + text
    except (SyntaxError, ValueError, RecursionError):
        return False


codecs.encodes(PrintedArgument)(lambda encoder, argument: encoder.intern(("printed", encoder.value(argument.value))))


@codecs.decodes("printed")
def _decode_printed(decoder: Decoder, value: object) -> object:
    is_plain_instance = decoder.tables.tag(Printed(decoder.tables.values[decoder.position]).value) == "new"

    def check() -> None:  # once nothing can change its state any more
        if (is_plain_instance and not opaque.prints_itself(type(value))) or not _prints_as_an_expression(value):
            raise InvalidPayloadError(f"a {type(value).__qualname__} in a node's arguments prints as no expression")

    decoder.final_checks.append(check)
    return value
