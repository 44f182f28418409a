"""NumPy scalars and arrays, with the layout of an array and the memory that it shares.

An array in C order that is no view of another is its bytes. Any other is a view of such an array: of the one that
owns its memory, or of a run of bytes that stands for that one.
"""

import ctypes
import itertools
from typing import Any

import numpy as np
import torch

from graphpickle._codec.decoder import Decoder, refusal_of
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.values.extensions import encode_reduced
from graphpickle._format.schema import Operand, Row
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

codecs = Codecs()

_NUMPY_KINDS = "biufc"


def _dtype_name(value: np.ndarray | np.generic) -> str:
    if value.dtype.kind not in _NUMPY_KINDS:
        raise UnsupportedValueError(f"it holds NumPy values of dtype {value.dtype}", remedy="Use numbers or booleans.")
    if value.dtype.metadata:
        raise UnsupportedValueError("its NumPy dtype has metadata", remedy="View it as the plain dtype.")
    return value.dtype.str


def _reduced(encoder: Encoder, value: np.ndarray | np.generic) -> int | None:
    """Text, dates and records have no encoder here, so the pickler's hook may take them."""
    return None if value.dtype.kind in _NUMPY_KINDS else encode_reduced(encoder, value)


def _checked_dtype(name: str) -> str:
    if not (type(name) is str and name[1:2] in _NUMPY_KINDS and name[2:].isdigit()):
        raise InvalidPayloadError(f"{name!r} is no numeric NumPy dtype")
    return name


def _numpy_values(dtype: str, data: bytes) -> np.ndarray:
    with refusal_of("NumPy data", TypeError, ValueError):
        return np.frombuffer(data, _checked_dtype(dtype))


@codecs.encodes_instances(np.generic)
def _encode_numpy_scalar(encoder: Encoder, value: np.generic) -> Operand:
    if (reduced := _reduced(encoder, value)) is not None:
        return reduced
    if type(value) is not value.dtype.type:
        raise UnsupportedValueError(
            f"a {type(value).__qualname__} would load as its base, {value.dtype}",
            remedy="Teach it to graphpickle.register_type, or convert it.",
        )
    return encoder.intern(("numpy_scalar", _dtype_name(value), encoder.value(value.tobytes())))


@codecs.decodes("numpy_scalar")
def _decode_numpy_scalar(_: Decoder, dtype: str, data: bytes) -> np.generic:
    values = _numpy_values(dtype, data)
    if len(values) != 1:
        raise InvalidPayloadError("a NumPy scalar has not one value")
    return values[0]


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _extent(array: np.ndarray) -> tuple[int, int]:
    """The first address that a non-empty array reaches, and the one after its last."""
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    start = _address(array) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def _owner(array: np.ndarray) -> np.ndarray:
    while type(array.base) is np.ndarray and array.base.dtype.kind in _NUMPY_KINDS:
        array = array.base
    return array


def _is_plain(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.flags.writeable


class ArrayWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._memories: dict[int, tuple[int, np.ndarray]] = {}  # by id() of an owner: its bytes' operand, and itself

    def array(self, array: np.ndarray) -> int:
        if array.size and _is_plain(array) and _owner(array) is array:
            return self._memory(array)
        if (
            self._encoder.in_metadata
            and id(_owner(array)) not in self._memories
            and _owner(array).nbytes > array.nbytes
        ):
            return self._encoder.shared(array, lambda: self._whole(array))  # without the rest of what it was cut from
        return self._encoder.shared(array, lambda: self._view(array) if array.size else self._whole(array))

    def _whole(self, array: np.ndarray) -> Row:
        return "numpy_array", _dtype_name(array), *self._encoder.items((array.tobytes(), array.shape))

    def _memory(self, owner: np.ndarray) -> int:
        if id(owner) not in self._memories:
            start, end = _extent(owner)
            content = owner if _is_plain(owner) else np.frombuffer(ctypes.string_at(start, end - start), np.uint8)
            self._memories[id(owner)] = self._encoder.add(self._whole(content)), owner
        return self._memories[id(owner)][0]

    def _view(self, array: np.ndarray) -> Row:
        dtype, owner = _dtype_name(array), _owner(array)
        layout = array.shape, array.strides, _address(array) - _extent(owner)[0], array.flags.writeable
        return "numpy_view", self._memory(owner), dtype, *self._encoder.items(layout)

    def refuse_other_sharing(self, storages: list[list[torch.Tensor]]) -> None:
        """`storages` has the tensors that view each. What NumPy does not know to be shared would load as two."""
        if not self._memories:
            return
        extents = [(*_extent(owner), True) for _, owner in self._memories.values()]
        for first, *_ in storages:
            if type(first) in (torch.Tensor, torch.nn.Parameter) and first.is_cpu:
                storage = first.untyped_storage()
                extents.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes(), False))
        for (_, end, is_array), (start, _, next_is_array) in itertools.pairwise(sorted(extents)):
            if start < end and (is_array or next_is_array):
                raise UnsupportedValueError(
                    "a NumPy array in it shares its memory with a tensor, or with an array that it is no view of",
                    remedy="Keep one of the two, or replace the array by its copy().",
                )


@codecs.encodes(np.ndarray)
def _encode_array(encoder: Encoder, array: np.ndarray) -> Operand:
    reduced = _reduced(encoder, array)
    return encoder.part(ArrayWriter).array(array) if reduced is None else reduced


def _sizes(numbers: tuple[Any, ...], least: int) -> tuple[int, ...]:
    if not all(type(number) is int and number >= least for number in numbers):
        raise InvalidPayloadError("an array's shape is not made of sizes")
    return numbers


@codecs.decodes("numpy_array")
def _decode_array(_: Decoder, dtype: str, data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    values = _numpy_values(dtype, data)
    with refusal_of("the shape of an array", ValueError):
        return values.reshape(_sizes(shape, 0)).copy()


@codecs.decodes("numpy_view")
def _decode_view(
    _: Decoder, memory: np.ndarray, dtype: str, shape: Any, strides: Any, offset: int, is_writeable: bool
) -> np.ndarray:
    with refusal_of("a view of an array", TypeError, ValueError, OverflowError):
        view = np.ndarray(_sizes(shape, 1), _checked_dtype(dtype), memory, offset, _sizes(strides, -memory.nbytes))
    # NumPy's own check lets an empty buffer pass, and its arithmetic can wrap around.
    start, end = _extent(view)
    if not _address(memory) <= start <= end <= _address(memory) + memory.nbytes:
        raise InvalidPayloadError("a view of an array reaches outside it")
    view.flags.writeable = is_writeable
    return view
