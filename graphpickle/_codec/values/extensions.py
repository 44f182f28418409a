"""Values that the caller knows how to take apart: by register_type, or by a pickler's reducer_override."""

from collections.abc import Callable
from typing import Any

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._format.schema import Operand, Reduced, Row
from graphpickle._targets.names import REGISTRATIONS, registered_name
from graphpickle._targets.table import Name
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError, UntrustedError

codecs = Codecs()

_REDUCER_STEPS = (".reducer_override()[0]", ".reducer_override()[1]", ".reducer_override()[2]")


def encode_registered(encoder: Encoder, value: object) -> Operand:
    name = registered_name(type(value))
    return encoder.shared(value, lambda: ("registered", name, *_saved_values(encoder, name, value)))


def _saved_values(encoder: Encoder, name: str, value: object) -> list[Operand]:
    return encoder.items([REGISTRATIONS[name].save(value)], lambda _: ".save()")


@codecs.decodes("registered")
def _decode_registered(decoder: Decoder, name: str, values: object) -> object:
    return decoder.trust.registration(name).restore(values)


def encode_reduced(encoder: Encoder, value: object) -> int | None:
    """As pickle would have it rebuilt, if the pickler's hook takes the value."""
    if encoder.reducer is None or encoder.in_provenance:
        return None
    if type(encoder.operands.get(id(value))) is int:
        return encoder.operands[id(value)]
    reduced = encoder.reducer(value)
    return None if reduced is NotImplemented else encoder.shared(value, lambda: _describe_reduced(encoder, reduced))


def _describe_reduced(encoder: Encoder, reduced: Any) -> Row:
    if not (type(reduced) is tuple and 2 <= len(reduced) <= 5 and callable(reduced[0]) and type(reduced[1]) is tuple):
        raise UnsupportedValueError(
            f"reducer_override returned {reduced!r:.100}",
            remedy="Return NotImplemented, or a function and its arguments as a tuple, as __reduce__ does.",
        )
    function, args, state, items, pairs = (*reduced, None, None, None)[:5]
    reducer, encoder.reducer = encoder.reducer, None  # the function itself is saved by its name, or refused
    try:
        name = encoder.at(_REDUCER_STEPS[0], function)
    finally:
        encoder.reducer = reducer
    if encoder.tables.tag(name) != "name":
        raise UnsupportedValueError(
            f"reducer_override returned {function!r:.100}, which has no importable name",
            remedy="Return a function or class that is defined at module level.",
        )
    parts = (args, state, tuple(items or ()), tuple(tuple(pair) for pair in pairs or ()))
    return "reduced", name, *encoder.items(parts, lambda index: _REDUCER_STEPS[min(index + 1, 2)])


@codecs.decodes("reduced")
def _decode_reduced(
    decoder: Decoder, function: Callable[..., Any], args: tuple[object, ...], state: Any, items: Any, pairs: Any
) -> object:
    """This calls the function, so being in the built-in table is not enough."""
    name = Name(*decoder.tables.items(Reduced(decoder.tables.values[decoder.position]).function))
    if not (decoder.trust.names_explicitly(name) and callable(function)):
        raise UntrustedError([str(name)])
    if not all(type(pair) is tuple and len(pair) == 2 for pair in pairs):
        raise InvalidPayloadError("the entries of a reduced value are not pairs")
    made = function(*args)
    if state is not None:
        _set_state(made, state)
    for item in items:
        made.append(item)
    for key, item in pairs:
        made[key] = item
    return made


def _set_state(made: Any, state: Any) -> None:
    if hasattr(made, "__setstate__"):
        made.__setstate__(state)
        return
    attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
    if not all(isinstance(part, dict | None) for part in (attributes, slots)):
        raise InvalidPayloadError("the state of a reduced value is malformed")
    if attributes:
        vars(made).update(attributes)
    for name, value in (slots or {}).items():
        setattr(made, name, value)
