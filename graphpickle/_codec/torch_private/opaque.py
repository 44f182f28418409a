"""Objects that a compiler passes along without looking inside, their fakes, and the schemas of operators."""

import re
from typing import Any

import torch
from torch._library import opaque_object
from torch._library.fake_class_registry import FakeScriptObject, maybe_to_fake_obj

from graphpickle._codec.torch_private.script_objects import ScriptObjectWithoutData
from graphpickle.errors import MissingNameError

SCHEMA = torch._C.FunctionSchema
_HOP_SCHEMA = "torch._higher_order_ops.schema"
_DEEPEST_TYPE = 32  # torch's parser recurses on the C stack


def prints_itself(kind: type) -> bool:
    """Whether torch has been told to write instances of this class into code, by their __fx_repr__."""
    is_constant = getattr(opaque_object, "is_opaque_constant_type", None) or opaque_object.is_opaque_value_type
    return hasattr(kind, "__fx_repr__") and is_constant(kind)


def printed_form(value: Any) -> str:
    return value.__fx_repr__()[0] if prints_itself(type(value)) else repr(value)


def fake_object_parts(fake: FakeScriptObject) -> tuple[str, object, object]:
    """The class's name, the real object, and for a class of C++ the instance of its fake class."""
    is_opaque = isinstance(fake.wrapped_obj, opaque_object.FakeOpaqueObject)
    return fake.script_class_name, fake.real_obj, None if is_opaque else fake.wrapped_obj


def make_fake_object(mode: Any, class_name: str, real: object, stand_in: object) -> object:
    if real is None or isinstance(real, ScriptObjectWithoutData):
        return FakeScriptObject(opaque_object.FakeOpaqueObject() if stand_in is None else stand_in, class_name, real)  # type: ignore[arg-type]
    if not isinstance(real, torch.ScriptObject) and opaque_object.get_opaque_obj_info(type(real)) is None:
        raise MissingNameError(
            f"{type(real).__qualname__} is not registered with torch as an opaque type",
            remedy="Register it before loading, or load with the torch that saved it.",
        )
    fake = maybe_to_fake_obj(mode, real)
    if stand_in is not None:  # tracing may have changed it since it was made from the real one
        object.__setattr__(fake, "wrapped_obj", stand_in)
    return fake


def schema_parts(schema: Any) -> tuple[str, bool, object]:
    """Its text, whether it is that of a higher-order operator, and then its tree specification."""
    is_higher_order = type(schema).__module__ == _HOP_SCHEMA
    if type(schema) is not SCHEMA and not is_higher_order:
        raise ValueError("its class is not torch's")
    parts = str(schema), is_higher_order, getattr(schema, "tree_spec", None)
    if make_schema(*parts) != schema:
        raise ValueError("its text does not describe it whole")
    return parts


def make_schema(text: str, is_higher_order: bool, tree_spec: Any) -> object:
    depth = 0
    for bracket in re.findall(r"[()]|\[(?!\])|(?<!\[)\]", text):
        depth += 1 if bracket in "([" else -1
        if depth > _DEEPEST_TYPE:
            raise ValueError("a schema is nested too deeply")
    if re.search(rf"(\s*(\?|\[\s*\d*\s*\]|\([^()]*\))){{{_DEEPEST_TYPE}}}", text):
        raise ValueError("a schema is nested too deeply")
    parsed = torch._C.parse_schema(text)
    if not is_higher_order:
        return parsed
    from torch._higher_order_ops.schema import HopSchema

    arguments = list(map(_with_alias_info, parsed.arguments))
    return HopSchema(parsed.name, parsed.overload_name, arguments, parsed.returns, False, False, tree_spec)


def _with_alias_info(argument: Any) -> torch._C.Argument:
    """torch gives each argument of such an operator a set of aliases, which the text shows only if it is not empty."""
    aliases = argument.alias_info or torch._C._AliasInfo(False, set(), set())  # type: ignore[attr-defined]
    return torch._C.Argument(
        argument.name, argument.real_type, None, argument.default_value, argument.kwarg_only, aliases
    )
