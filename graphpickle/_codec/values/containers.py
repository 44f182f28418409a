"""Tuples, lists, dicts, sets and their kin. Mutable ones are shared by identity, the others by content."""

import collections
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch
from torch.fx.immutable_collections import immutable_dict, immutable_list

from graphpickle._codec.decoder import Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.values.dunders import require_newer_reader, reserved_dunder
from graphpickle._codec.values.references import bindable
from graphpickle._format.schema import Operand
from graphpickle._targets.names import stable_name
from graphpickle._torch.tensors import CUSTOM_REPR, is_torchs_attribute
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()

T = TypeVar("T")

_MAX_EQUAL_HASHES = 200


def _collide(keys: Collection[object]) -> bool:
    """Numbers hash alike in every process, so keys could be chosen to make filling a table quadratic."""
    return len(keys) > _MAX_EQUAL_HASHES and max(collections.Counter(map(hash, keys)).values()) > _MAX_EQUAL_HASHES


def _spread(keys: tuple[Any, ...]) -> tuple[Any, ...]:
    if _collide(keys):
        raise InvalidPayloadError("the keys of a dict or set have been chosen to collide")
    return keys


def as_pairs(flat: tuple[Any, ...]) -> Iterable[tuple[Any, Any]]:
    if len(flat) > 2 * _MAX_EQUAL_HASHES:
        _spread(flat[::2])
    items = iter(flat)
    return zip(items, items)  # noqa: B905  (the keyword makes the call several times slower)


def _set_order(item: Any) -> tuple[str, str]:
    """An order that neither hashes nor addresses decide."""
    if isinstance(item, frozenset | tuple):
        parts = list(map(_set_order, item))
        return type(item).__name__, repr(parts if isinstance(item, tuple) else sorted(parts))
    return type(item).__name__, stable_name(item) if callable(item) else repr(item)


def _contents(encoder: Encoder, value: Any) -> list[Operand]:
    if len(value) > _MAX_EQUAL_HASHES and isinstance(value, dict | set | frozenset) and _collide(value):
        raise UnsupportedValueError(
            f"over {_MAX_EQUAL_HASHES} of its keys have the same hash, which no load accepts",
            remedy="Hold its entries in a list, or give them other keys.",
        )
    if type(value) in (immutable_dict, immutable_list) and vars(value):
        raise UnsupportedValueError(f"this {type(value).__name__} has attributes", remedy="Keep them beside it.")
    if isinstance(value, dict):
        return encoder.pairs(value)
    return encoder.items(
        sorted(value, key=_set_order) if isinstance(value, set | frozenset) and len(value) > 1 else value
    )


def _decoder_of(kind: Callable[[Any], T]) -> Callable[..., T]:
    """For a dict or a set. It does all in one call, since most of a payload's rows are such or tuples."""
    step = 2 if isinstance(kind, type) and issubclass(kind, dict) else 1

    def decode(_: Decoder, *flat: Any) -> T:
        try:
            if len(flat) > step * _MAX_EQUAL_HASHES:
                _spread(flat[::step])
            items = iter(flat)
            return kind(zip(items, items) if step == 2 else items)  # noqa: B905  (the keyword is slow)
        except TypeError as error:
            if "unhashable" not in str(error):  # a user's __hash__ or __eq__ raised it
                raise
            raise InvalidPayloadError("a key of a dict or set cannot be hashed") from None

    return decode


def _define(tag: str, kind: Any, *, mutable: bool) -> None:
    if mutable:
        codecs.encodes(kind)(lambda encoder, value: encoder.shared(value, lambda: (tag, *_contents(encoder, value))))
    else:
        codecs.encodes(kind)(
            lambda encoder, value: encoder.by_content(value, lambda: (tag, *_contents(encoder, value)))
        )
    codecs.decodes(tag)(
        _decoder_of(kind) if issubclass(kind, dict | set | frozenset) else lambda _, *items: kind(items)
    )


_define("list", list, mutable=True)
_define("set", set, mutable=True)
_define("dict", dict, mutable=True)
_define("frozenset", frozenset, mutable=False)
_define("size", torch.Size, mutable=False)
_define("fixed_list", immutable_list, mutable=False)
_define("fixed_dict", immutable_dict, mutable=False)


@codecs.encodes(tuple)
def _encode_tuple(encoder: Encoder, value: tuple[Any, ...]) -> Operand:
    if len(value) == 2 and type(value[0]) is type(value[1]) is str:  # most nodes have such a pair in their metadata
        return encoder.intern(("tuple", *value))
    return encoder.by_content(value, lambda: ("tuple", *encoder.items(value)))


codecs.decodes("tuple")(lambda _, *items: items)


@codecs.encodes(collections.OrderedDict)
def _encode_ordered_dict(encoder: Encoder, value: Any) -> Operand:
    is_new = id(value) not in encoder.operands
    operand = encoder.shared(value, lambda: ("ordered_dict", *_contents(encoder, value)))
    if is_new:  # a state_dict carries the versions of its layers as an attribute
        encode_attributes(encoder, operand, value, vars(value))
    return operand


codecs.decodes("ordered_dict")(_decoder_of(collections.OrderedDict))


def encode_attributes(encoder: Encoder, operand: int, owner: Any, attributes: dict[str, Any]) -> None:
    """The Python attributes of a tensor or an OrderedDict."""
    if reserved := _reserved_names(owner, attributes):
        raise UnsupportedValueError(f"its attribute {reserved[0]!r} hides one of its class", remedy="Remove it.")
    if attributes:
        require_newer_reader(encoder, attributes)
        encoder.add(("attributes", operand, encoder.intern(("fixed_dict", *encoder.pairs(attributes, ".{}")))))


def _reserved_names(owner: object, attributes: dict[str, object]) -> list[str]:
    base = torch.Tensor if isinstance(owner, torch.Tensor) else collections.OrderedDict
    return [
        name
        for name, value in attributes.items()
        if type(name) is not str
        or is_torchs_attribute(name)
        or reserved_dunder({name: value})
        or name == CUSTOM_REPR
        or hasattr(base, name)
    ]


@codecs.decodes("attributes")
def _decode_attributes(_: Decoder, owner: Any, attributes: dict[str, Any]) -> None:
    if _reserved_names(owner, attributes):
        raise InvalidPayloadError("a value has an attribute that hides one of its class")
    for name, value in attributes.items():
        vars(owner).setdefault(name, value)  # a tensor from state_dict= keeps its own


@codecs.encodes(slice, range)
def _encode_bounds(encoder: Encoder, value: slice | range) -> Operand:
    bounds = encoder.items((value.start, value.stop, value.step), (".start", ".stop", ".step").__getitem__)
    return encoder.intern((type(value).__name__, *bounds))


codecs.decodes("slice")(lambda _, *bounds: slice(*bounds))


@codecs.decodes("range")
def _decode_range(_: Decoder, start: int, stop: int, step: int) -> range:
    if not step:
        raise InvalidPayloadError("a range has no step")
    return range(start, stop, step)


@codecs.encodes(collections.defaultdict)
def _encode_default_dict(encoder: Encoder, value: Any) -> Operand:
    return encoder.shared(
        value,
        lambda: ("default_dict", encoder.at(".default_factory", value.default_factory), *_contents(encoder, value)),
    )


@codecs.decodes("default_dict")
def _decode_default_dict(decoder: Decoder, factory: Callable[[], Any] | None, *flat: Any) -> dict[Any, Any]:
    return collections.defaultdict(bindable(decoder, factory), _decoder_of(dict)(decoder, *flat))


@codecs.encodes(collections.deque)
def _encode_deque(encoder: Encoder, value: Any) -> Operand:
    return encoder.shared(value, lambda: ("deque", encoder.value(value.maxlen), *encoder.items(value)))


@codecs.decodes("deque")
def _decode_deque(_: Decoder, greatest_length: int | None, *items: object) -> collections.deque[object]:
    with refusal_of("a deque", ValueError, OverflowError):
        return collections.deque(items, greatest_length)
