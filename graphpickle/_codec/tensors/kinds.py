"""Tensors of every kind. Whatever is not one strided view is an entry whose operands are such views."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from graphpickle._codec.decoder import TORCH_REFUSALS, Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors import wrappers
from graphpickle._codec.tensors.fake_world import FakeWorld
from graphpickle._codec.tensors.storages import allocate
from graphpickle._codec.tensors.tensor_loader import View
from graphpickle._codec.tensors.tensor_saver import TensorWriter
from graphpickle._codec.torch_private import dtensors
from graphpickle._codec.values.constants import torch_name
from graphpickle._codec.values.containers import encode_attributes
from graphpickle._codec.values.extensions import encode_reduced
from graphpickle._codec.values.objects import filled_slots
from graphpickle._codec.values.references import encode_set_attributes, expect_class
from graphpickle._format.schema import Operand, Row
from graphpickle._format.tables import CONJUGATE, ITEM_SIZES, NEGATIVE, PARAMETER, QUANTIZED_DTYPES, REQUIRES_GRAD
from graphpickle._format.validate.tensors import elements_reached
from graphpickle._torch import exotic, tensors
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()

_PACKED_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_checked_by_torch = refusal_of("a tensor", *TORCH_REFUSALS)
_UNINITIALIZED: tuple[Any, Any] = (torch.nn.UninitializedBuffer, torch.nn.UninitializedParameter)


class TensorKinds(dict[tuple[type, int], tuple[str, bool, int]]):
    """By class and dispatch signature: the kind of tensor, whether it is fake, and its flags."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.add = encoder.part(TensorWriter).add
        self.ragged_sources: set[Operand] = set()  # the fake offsets or lengths whose ragged size has been written
        self.external_keys: dict[int, str] = {}  # by id(): the tensors that are left to state_dict=

    def learn(self, key: tuple[type, int], tensor: torch.Tensor) -> tuple[str, bool, int]:
        flags = CONJUGATE * tensor.is_conj() | NEGATIVE * tensor.is_neg()
        self[key] = (
            "dtensor" if dtensors.dotted_name(key[0]) == dtensors.DTENSOR else tensors.classify(tensor),
            tensors.is_fake(tensor),
            flags | PARAMETER * (key[0] is torch.nn.Parameter),
        )
        return self[key]


@codecs.encodes_instances(torch.Tensor)
def encode_tensor(encoder: Encoder, tensor: torch.Tensor) -> Operand:
    operand = encoder.operands.get(id(tensor))
    if type(operand) is int:
        return operand
    kinds, attributes = encoder.part(TensorKinds), tensor.__dict__
    key = (type(tensor), tensors.dispatch_signature(tensor, attributes))
    kind, fake, flags = kinds.get(key) or kinds.learn(key, tensor)
    if kind == "dense":
        base = tensors.base_of(tensor) if fake else None
        # The parts of a sparse tensor are views of it, and it is described by them.
        base_operand = None if base is None or base.layout != torch.strided else encode_tensor(encoder, base)
        if tensors.PARAMETER_MARK in attributes and tensors.is_parameter(tensor):
            flags |= PARAMETER
        is_strided = type(base_operand) is int and base_operand < 0
        operand = encoder.operands[id(tensor)] = kinds.add(tensor, fake, flags, base_operand if is_strided else None)  # type: ignore[arg-type]
    elif id(tensor) in kinds.external_keys and kind != "uninitialized":
        parts = (kinds.external_keys[id(tensor)], tuple(tensor.shape), tensor.dtype, tensor.device, _flags(tensor))
        return encoder.shared(tensor, lambda: ("external", *encoder.items(parts)))
    elif kind in _PARTS:
        operand = encoder.shared(tensor, lambda: _describe(encoder, kind, tensor))
    elif (reduced := encode_reduced(encoder, tensor)) is not None:
        return reduced
    else:
        raise UnsupportedValueError(
            f"a {kind} tensor of type {type(tensor).__qualname__} cannot be taken apart",
            remedy="Use an ordinary tensor, or give the class __tensor_flatten__ and __tensor_unflatten__.",
        )
    if not fake and (hooks := tensors.gradient_hooks(tensor)):
        encoder.add(("tensor_hooks", operand, *encoder.items(hooks, lambda _: ".hooks")))
    if (not fake or tensor.requires_grad) and kind != "functional" and _has_own_grad_dtype(tensor):
        encoder.add(("grad_dtype", operand, tensor.grad_dtype and torch_name(tensor.grad_dtype)))
    if attributes and not tensors.OWN_ATTRIBUTES.issuperset(attributes):
        _encode_attributes(encoder, operand, kind, tensor)
    return operand


def _encode_attributes(encoder: Encoder, operand: int, kind: str, tensor: torch.Tensor) -> None:
    given = exotic.JAGGED_ATTRIBUTES if kind == "jagged" else ()
    kept = {
        name: value for name, value in vars(tensor).items() if not (tensors.is_torchs_attribute(name) or name in given)
    }
    if kind == "wrapper":
        encode_set_attributes(encoder, operand, tensor, wrappers.added_attributes(tensor, kept))
    else:
        encode_attributes(encoder, operand, tensor, kept)


@codecs.decodes("tensor_hooks")
@_checked_by_torch
def _decode_tensor_hooks(_: Decoder, tensor: torch.Tensor, on_gradient: Any, after_accumulation: Any) -> None:
    if not tensors.is_fake(tensor):
        for hook in on_gradient:
            tensor.register_hook(hook)
        for hook in after_accumulation:
            tensor.register_post_accumulate_grad_hook(hook)


def _has_own_grad_dtype(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf and tensor.grad_dtype is not tensor.dtype
    except RuntimeError:  # autograd cannot tell for a view from no_grad whose base has changed since
        return False


@codecs.decodes("grad_dtype")
@_checked_by_torch
def _decode_grad_dtype(_: Decoder, tensor: torch.Tensor, name: str | None) -> None:
    if name is not None and not (name in ITEM_SIZES and hasattr(torch, name)):
        raise InvalidPayloadError(f"{name!r:.100} is no dtype for gradients")
    tensor.grad_dtype = None if name is None else getattr(torch, name)


def _flags(tensor: torch.Tensor) -> int:
    return REQUIRES_GRAD * tensor.requires_grad | PARAMETER * tensors.is_parameter(tensor)


def with_grad_flags(tensor: torch.Tensor, flags: int) -> torch.Tensor:
    requires_grad = bool(flags & REQUIRES_GRAD)
    if flags & PARAMETER:
        return tensors.as_parameter(tensor, requires_grad)
    return tensor if tensor.requires_grad == requires_grad else tensor.requires_grad_(requires_grad)


def _describe(encoder: Encoder, kind: str, tensor: torch.Tensor) -> Row:
    if kind == "cast" and (slots := filled_slots(tensor)):
        raise UnsupportedValueError(
            f"this {type(tensor).__qualname__} holds {list(slots)} in __slots__",
            remedy="Make them ordinary attributes, or teach the class to graphpickle.register_type.",
        )
    if kind == "functional":
        wrappers.check_functional(encoder, tensor)
    elif kind == "jagged":
        _encode_ragged_size(encoder, *exotic.ragged_size(tensor))
    try:
        if encoder.in_metadata and kind in ("quantized", "nested") and not tensors.is_fake(tensor):
            tensor = tensor.clone()  # their parts are whole storages, and metadata carries only its own elements
        parts = _PARTS[kind](tensor)
    except RuntimeError as error:
        raise UnsupportedValueError(
            f"torch cannot take this {kind} tensor apart ({error!s:.200})", remedy="Use a dense one."
        ) from error
    return (kind, *encoder.items(parts, lambda _: ""))


def _encode_ragged_size(encoder: Encoder, source: torch.Tensor, size: torch.SymInt) -> None:
    """A real jagged tensor's ragged size follows from its offsets. A fake one's is a symbol, which others may use."""
    written = encoder.part(TensorKinds).ragged_sources
    if tensors.is_fake(source) and (operand := encoder.value(source)) not in written:
        written.add(operand)
        encoder.add(("ragged_size", operand, encoder.value(size)))


@codecs.decodes("ragged_size")
def _decode_ragged_size(_: Decoder, source: torch.Tensor, size: object) -> None:
    if not (tensors.is_fake(source) and type(size) is torch.SymInt and size.node.is_nested_int()):
        raise InvalidPayloadError("a ragged size is malformed")
    exotic.set_ragged_size(source, size)


def _sizes(values: Any) -> Any:
    if not isinstance(values, tuple | list) or not all(
        type(value) is torch.SymInt or (type(value) is int and value >= 0) for value in values
    ):
        raise InvalidPayloadError("a size, stride or offset is out of range")
    return values


def _sparse_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
    return _flags(tensor), tensor.layout, tuple(tensor.shape), coalesced, *exotic.sparse_parts(tensor)


@codecs.decodes("sparse")
@_checked_by_torch
def _decode_sparse(_: Decoder, flags: int, layout: torch.layout, shape: Any, coalesced: bool, *parts: Any) -> Any:
    return with_grad_flags(exotic.make_sparse(layout, _sizes(shape), coalesced, parts), flags)


def _quantized_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return _flags(tensor), tensor.dtype, *geometry, *exotic.quantized_parts(tensor)


@codecs.decodes("quantized")
@_checked_by_torch
def _decode_quantized(_: Decoder, flags: int, dtype: Any, shape: Any, stride: Any, offset: int, *parts: Any) -> Any:
    memory, *quantizer = parts
    _sizes((*shape, *stride, offset))
    per_tensor = [type(part) for part in quantizer] == [float, int]
    if not (per_tensor or (len(quantizer) == 3 and all(map(torch.is_tensor, quantizer[:2])))):
        raise InvalidPayloadError("a quantized tensor has a malformed quantizer")
    available = memory.untyped_storage().nbytes() * _PACKED_PER_BYTE.get(dtype, 1)
    if str(dtype).removeprefix("torch.") not in QUANTIZED_DTYPES:
        raise InvalidPayloadError("a quantized tensor has a dtype that is not quantized")
    if elements_reached(shape, stride, offset) * dtype.itemsize > available:
        raise InvalidPayloadError("a quantized tensor reaches outside its storage")
    return with_grad_flags(exotic.make_quantized(memory, dtype, (shape, stride, offset), tuple(quantizer)), flags)


def _wrapper_parts(tensor: Any) -> tuple[Any, ...]:
    return _flags(tensor), type(tensor), *wrappers.flattened(tensor), tuple(tensor.shape), tensor.stride()


def _users_class(kind: Any) -> Any:
    if expect_class(kind, torch.Tensor, "a tensor") in (torch.Tensor, torch.nn.Parameter) or tensors.is_fake_class(
        kind
    ):
        raise InvalidPayloadError("the class of a tensor is no subclass")
    return kind


@codecs.decodes("wrapper")
def _decode_wrapper(decoder: Decoder, flags: int, kind: Any, inner: Any, context: Any, shape: Any, stride: Any) -> Any:
    decoder.trust.require_makeable(kind)
    if not hasattr(_users_class(kind), "__tensor_unflatten__"):
        raise InvalidPayloadError("the class of a wrapper tensor cannot put one together")
    # What torch's own classes miss is the payload's fault. The errors of a user's class pass through.
    refusals = (*TORCH_REFUSALS, LookupError, TypeError, AttributeError, AssertionError)
    with refusal_of("a wrapper tensor", *(refusals if kind.__module__.startswith("torch.") else ())):
        made = kind.__tensor_unflatten__(dict(inner), context, torch.Size(_sizes(shape)), _sizes(stride))
    with refusal_of("a tensor's flags", RuntimeError):
        return with_grad_flags(made, flags)


@codecs.decodes("dtensor")
def _decode_dtensor(
    _: Decoder, flags: int, local: torch.Tensor, mesh: DeviceMesh, placements: Any, shape: Any, stride: Any, *rest: Any
) -> torch.Tensor:
    made = wrappers.own_dtensor(local, mesh, placements, _sizes(shape), _sizes(stride), *rest)
    with refusal_of("a tensor's flags", RuntimeError):
        return with_grad_flags(made, flags)


@codecs.decodes("functional")
@_checked_by_torch
def _decode_functional(_: Decoder, flags: int, inner: torch.Tensor) -> torch.Tensor:
    return with_grad_flags(tensors.make_functional(inner), flags)


def _cast_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    return _flags(tensor), type(tensor), tensors.make_subclass(torch.Tensor, tensor)


@codecs.decodes("cast")
@_checked_by_torch
def _decode_cast(decoder: Decoder, flags: int, kind: Any, plain: torch.Tensor) -> torch.Tensor:
    decoder.trust.require_makeable(kind)
    if tensors.is_fake(plain):  # a fake tensor cannot be of another class
        return with_grad_flags(plain, flags | PARAMETER * issubclass(_users_class(kind), torch.nn.Parameter))
    return with_grad_flags(tensors.make_subclass(_users_class(kind), plain), flags)


@codecs.decodes("nested")
@_checked_by_torch
def _decode_nested(_: Decoder, flags: int, buffer: torch.Tensor, sizes: Any, strides: Any, offsets: Any) -> Any:
    if not (buffer.dim() == 1 and buffer.is_contiguous() and not buffer.storage_offset() and sizes):
        raise InvalidPayloadError("the buffer of a nested tensor is malformed")
    for shape, stride, offset in zip(sizes, strides, offsets, strict=True):
        if elements_reached(_sizes(shape), _sizes(stride), *_sizes((offset,))) > buffer.numel():
            raise InvalidPayloadError("a nested tensor reaches outside its buffer")
    return with_grad_flags(exotic.make_nested(buffer, sizes, strides, offsets), flags)


@codecs.decodes("jagged")
@_checked_by_torch
def _decode_jagged(decoder: Decoder, flags: int, values: Any, offsets: Any, lengths: Any, *rest: Any) -> torch.Tensor:
    ragged_dimension, extremes = rest
    if not all(isinstance(extreme, torch.Tensor) for extreme in extremes.values()):
        raise InvalidPayloadError("the cached lengths of a jagged tensor are malformed")
    if not (
        offsets.dim() == 1 and (tensors.is_fake(offsets) or len(offsets)) and 1 <= ragged_dimension <= values.dim()
    ):
        raise InvalidPayloadError("the offsets of a jagged tensor are malformed")
    if values.device != offsets.device or (lengths is not None and lengths.shape != (len(offsets) - 1,)):
        raise InvalidPayloadError("the parts of a jagged tensor do not fit together")
    if tensors.is_fake(values):
        decoder.part(FakeWorld).shape_env()  # the ragged size is a symbol
    return with_grad_flags(exotic.make_jagged(values, offsets, lengths, *rest), flags)


@codecs.decodes("mkldnn")
@_checked_by_torch
def _decode_mkldnn(_: Decoder, flags: int, dense: torch.Tensor) -> torch.Tensor:
    return with_grad_flags(exotic.make_mkldnn(dense), flags)


@codecs.decodes("batched")
@_checked_by_torch
def _decode_batched(_: Decoder, inner: torch.Tensor, dimension: int, level: int) -> torch.Tensor:
    return tensors.make_batched(inner, dimension, level)


@codecs.decodes("tracked")
@_checked_by_torch
def _decode_tracked(_: Decoder, flags: int, inner: torch.Tensor) -> torch.Tensor:
    return with_grad_flags(tensors.make_tracked(inner), flags)


@codecs.decodes("uninitialized")
@_checked_by_torch
def _decode_uninitialized(decoder: Decoder, is_parameter: bool, requires_grad: bool, device: Any, dtype: Any) -> Any:
    """It holds no data and has no fake form, so in a fake load it waits on the meta device."""
    device = torch.device("meta") if decoder.fake else device
    allocate(0, View(torch.uint8, ((0,), (1,), 0), 0), device)  # names the device if it is absent
    return _UNINITIALIZED[is_parameter](requires_grad, device, dtype)


_PARTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "sparse": _sparse_parts,
    "quantized": _quantized_parts,
    "wrapper": _wrapper_parts,
    "cast": _cast_parts,
    "nested": lambda tensor: (_flags(tensor), *exotic.nested_parts(tensor)),
    "jagged": lambda tensor: (_flags(tensor), *exotic.jagged_parts(tensor)),
    "mkldnn": lambda tensor: (_flags(tensor), exotic.mkldnn_as_dense(tensor)),
    "batched": tensors.batched_parts,
    "dtensor": lambda tensor: (_flags(tensor), *dtensors.dtensor_parts(tensor)),
    "functional": lambda tensor: (_flags(tensor), tensors.unwrapped(tensor)),
    "tracked": lambda tensor: (_flags(tensor), tensors.unwrapped(tensor)),
    "uninitialized": lambda tensor: (
        isinstance(tensor, _UNINITIALIZED[1]),
        tensor.requires_grad,
        tensor.device,
        tensor.dtype,
    ),
}
