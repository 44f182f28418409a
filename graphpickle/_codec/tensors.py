"""Tensors of every kind. Whatever is not one strided view is an entry whose operands are such views."""

from collections.abc import Callable
from typing import Any

import torch

from graphpickle._codec.containers import encode_attributes
from graphpickle._codec.decoder import Decoder, decodes, expect
from graphpickle._codec.encoder import Encoder, encodes_instances
from graphpickle._codec.fake_modes import FakeWorld
from graphpickle._codec.references import expect_class
from graphpickle._codec.tensor_writer import TensorWriter
from graphpickle._format import tables as rows
from graphpickle._format.dtypes import QUANTIZED_DTYPES
from graphpickle._format.tables import Entry, Operand
from graphpickle._format.validate_tensors import elements_reached
from graphpickle._torch import exotic, script_objects, tensors
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

_PACKED_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_UNINITIALIZED = (torch.nn.UninitializedBuffer, torch.nn.UninitializedParameter)


class TensorKinds(dict[tuple[type, int], tuple[str, bool, int]]):
    """By class and dispatch signature: the kind of tensor, whether it is fake, and its flags."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.add = encoder.part(TensorWriter).add
        self.external_keys: dict[int, str] = {}  # by id(): the tensors that are left to state_dict=

    def learn(self, key: tuple[type, int], tensor: torch.Tensor) -> tuple[str, bool, int]:
        flags = rows.CONJUGATE * tensor.is_conj() | rows.NEGATIVE * tensor.is_neg()
        self[key] = (
            tensors.classify(tensor),
            tensors.is_fake(tensor),
            flags | rows.PARAMETER * (key[0] is torch.nn.Parameter),
        )
        return self[key]


@encodes_instances(torch.Tensor)
def encode_tensor(encoder: Encoder, tensor: torch.Tensor) -> Operand:
    operand = encoder.operands.get(id(tensor))
    if type(operand) is int:
        return operand
    kinds = encoder.part(TensorKinds)
    key = (type(tensor), tensors.dispatch_signature(tensor))
    kind, fake, flags = kinds.get(key) or kinds.learn(key, tensor)
    attributes = tensor.__dict__
    if kind == "dense":
        base = tensors.base_of(tensor) if fake else None
        # The parts of a sparse tensor are views of it, and it is described by them.
        base_operand = None if base is None or base.layout != torch.strided else encode_tensor(encoder, base)
        if "_is_param" in attributes and tensors.is_parameter(tensor):
            flags |= rows.PARAMETER
        is_strided = type(base_operand) is int and base_operand < 0
        operand = encoder.operands[id(tensor)] = kinds.add(tensor, fake, flags, base_operand if is_strided else None)  # type: ignore[arg-type]
    elif kind == "functional":
        return encoder.value(tensors.unwrapped(tensor))
    elif id(tensor) in kinds.external_keys and kind != "uninitialized":
        parts = (kinds.external_keys[id(tensor)], tuple(tensor.shape), tensor.dtype, tensor.device, _flags(tensor))
        return encoder.shared(tensor, lambda: ("external", *encoder.items(parts)))
    elif kind in _PARTS:
        operand = encoder.shared(tensor, lambda: _describe(encoder, kind, tensor))
    else:
        raise UnsupportedValueError(
            f"a {kind} tensor of type {type(tensor).__qualname__} cannot be taken apart. "
            "Use an ordinary tensor, or give the class __tensor_flatten__ and __tensor_unflatten__."
        )
    if kind not in ("wrapper", "jagged") and not attributes.keys() <= tensors.OWN_ATTRIBUTES:
        kept = {name: value for name, value in attributes.items() if not tensors.is_torchs_attribute(name)}
        encode_attributes(encoder, operand, tensor, kept)
    return operand


def _flags(tensor: torch.Tensor) -> int:
    return rows.REQUIRES_GRAD * tensor.requires_grad | rows.PARAMETER * tensors.is_parameter(tensor)


def with_grad_flags(tensor: torch.Tensor, flags: int) -> torch.Tensor:
    requires_grad = bool(flags & rows.REQUIRES_GRAD)
    if flags & rows.PARAMETER:
        return tensors.as_parameter(tensor, requires_grad)
    return tensor if tensor.requires_grad == requires_grad else tensor.requires_grad_(requires_grad)


def _describe(encoder: Encoder, kind: str, tensor: torch.Tensor) -> Entry:
    return (kind, *encoder.items(_PARTS[kind](tensor), lambda _: ""))


def _strided(*parts: Any) -> tuple[torch.Tensor, ...]:
    for part in parts:
        if expect(part, torch.Tensor, "a part of a tensor").layout != torch.strided or part.is_nested:
            raise InvalidPayloadError("a part of a tensor is not strided")
    return parts


def _sizes(values: Any) -> Any:
    if not all(type(value) is torch.SymInt or (type(value) is int and value >= 0) for value in values):
        raise InvalidPayloadError("a size, stride or offset is out of range")
    return values


def _sparse_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
    return _flags(tensor), tensor.layout, tuple(tensor.shape), coalesced, *exotic.sparse_parts(tensor)


@decodes("sparse")
def _decode_sparse(_: Decoder, flags: int, layout: torch.layout, shape: Any, coalesced: bool, *parts: Any) -> Any:
    return with_grad_flags(exotic.make_sparse(layout, _sizes(shape), coalesced, _strided(*parts)), flags)


def _quantized_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return _flags(tensor), tensor.dtype, *geometry, *exotic.quantized_parts(tensor)


@decodes("quantized")
def _decode_quantized(_: Decoder, flags: int, dtype: Any, shape: Any, stride: Any, offset: int, *parts: Any) -> Any:
    memory, *quantizer = parts
    _sizes((*shape, *stride, offset))
    available = _strided(memory)[0].untyped_storage().nbytes() * _PACKED_PER_BYTE.get(dtype, 1)
    if str(dtype).removeprefix("torch.") not in QUANTIZED_DTYPES:
        raise InvalidPayloadError("a quantized tensor has a dtype that is not quantized")
    if elements_reached(shape, stride, offset) * dtype.itemsize > available:
        raise InvalidPayloadError("a quantized tensor reaches outside its storage")
    return with_grad_flags(exotic.make_quantized(memory, dtype, (shape, stride, offset), tuple(quantizer)), flags)


def _wrapper_parts(tensor: Any) -> tuple[Any, ...]:
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    return _flags(tensor), type(tensor), inner, context, tuple(tensor.shape), tensor.stride()


def _users_class(kind: Any) -> Any:
    if expect_class(kind, torch.Tensor, "a tensor") in (torch.Tensor, torch.nn.Parameter) or tensors.is_fake_class(
        kind
    ):
        raise InvalidPayloadError("the class of a tensor is no subclass")
    return kind


@decodes("wrapper")
def _decode_wrapper(_: Decoder, flags: int, kind: Any, inner: Any, context: Any, shape: Any, stride: Any) -> Any:
    made = _users_class(kind).__tensor_unflatten__(dict(inner), context, torch.Size(_sizes(shape)), _sizes(stride))
    return with_grad_flags(made, flags)


def _cast_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    return _flags(tensor), type(tensor), tensors.make_subclass(torch.Tensor, tensor)


@decodes("cast")
def _decode_cast(_: Decoder, flags: int, kind: Any, plain: torch.Tensor) -> torch.Tensor:
    if tensors.is_fake(plain):  # a fake tensor cannot be of another class
        return with_grad_flags(plain, flags | rows.PARAMETER * issubclass(_users_class(kind), torch.nn.Parameter))
    return with_grad_flags(tensors.make_subclass(_users_class(kind), *_strided(plain)), flags)


@decodes("nested")
def _decode_nested(_: Decoder, flags: int, buffer: torch.Tensor, sizes: Any, strides: Any, offsets: Any) -> Any:
    if not (_strided(buffer)[0].dim() == 1 and buffer.is_contiguous() and not buffer.storage_offset() and sizes):
        raise InvalidPayloadError("the buffer of a nested tensor is malformed")
    for shape, stride, offset in zip(sizes, strides, offsets, strict=True):
        if elements_reached(_sizes(shape), _sizes(stride), *_sizes((offset,))) > buffer.numel():
            raise InvalidPayloadError("a nested tensor reaches outside its buffer")
    return with_grad_flags(exotic.make_nested(buffer, sizes, strides, offsets), flags)


@decodes("jagged")
def _decode_jagged(decoder: Decoder, flags: int, values: Any, offsets: Any, lengths: Any, *rest: Any) -> torch.Tensor:
    _strided(values, offsets, *([] if lengths is None else [lengths]))
    if tensors.is_fake(values):
        decoder.part(FakeWorld).shape_env()  # the ragged size is a symbol
    return with_grad_flags(exotic.make_jagged(values, offsets, lengths, *rest), flags)


@decodes("mkldnn")
def _decode_mkldnn(_: Decoder, flags: int, dense: torch.Tensor) -> torch.Tensor:
    exotic.require_own_memory(*_strided(dense))
    return with_grad_flags(dense if tensors.is_fake(dense) else dense.to_mkldnn(), flags)


decodes("batched")(
    lambda _, inner, dim, level: tensors.make_batched(expect(inner, torch.Tensor, "a batch"), dim, level)
)


@decodes("tracked")
def _decode_tracked(_: Decoder, flags: int, inner: torch.Tensor) -> torch.Tensor:
    return with_grad_flags(tensors.make_tracked(expect(inner, torch.Tensor, "a tracked tensor")), flags)


@decodes("uninitialized")
def _decode_uninitialized(_: Decoder, is_parameter: bool, requires_grad: bool, device: Any, dtype: Any) -> Any:
    return _UNINITIALIZED[is_parameter](requires_grad, expect(device, torch.device, "a device"), dtype)


_PARTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "sparse": _sparse_parts,
    "quantized": _quantized_parts,
    "wrapper": _wrapper_parts,
    "cast": _cast_parts,
    "nested": lambda tensor: (_flags(tensor), *exotic.nested_parts(tensor)),
    "jagged": lambda tensor: (_flags(tensor), *exotic.jagged_parts(tensor)),
    "mkldnn": lambda tensor: (_flags(tensor), tensor.detach().to_dense()),
    "batched": tensors.batched_parts,
    "tracked": lambda tensor: (_flags(tensor), tensors.unwrapped(tensor)),
    "uninitialized": lambda tensor: (
        isinstance(tensor, _UNINITIALIZED[1]),
        tensor.requires_grad,
        tensor.device,
        tensor.dtype,
    ),
}


@encodes_instances(torch.ScriptObject, script_objects.ScriptObjectWithoutData)
def _encode_script_object(encoder: Encoder, value: Any) -> Operand:
    try:
        return encoder.shared(
            value, lambda: ("script_object", *encoder.items(script_objects.script_object_parts(value)))
        )
    except ValueError as error:
        raise UnsupportedValueError(f"{error}. Give the class def_pickle, or remove the object.") from None


@decodes("script_object")
def _decode_script_object(decoder: Decoder, class_name: str, state: Any) -> Any:
    decoder.trust.require_class(expect(class_name, str, "the name of a class"))
    return script_objects.make_script_object(class_name, state)
