"""Comparing tensors and NumPy arrays: their description, the memory that they share, and their bits."""

import numpy as np
import torch

from graphpickle._torch.tensors import is_fake
from graphpickle.tools.compare.torch_private.tensor_parts import (
    readable_storage,
    storage_of,
    tensor_attributes,
    tensor_parts,
)
from graphpickle.tools.compare.walk import Finding, Pair, Place, Steps, Walk, by_key

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def compare_tensors(walk: Walk, pair: Pair) -> Steps:
    place, a, b = pair
    first, second = tensor_parts(a), tensor_parts(b)
    if place.is_trimmed and not is_fake(a):
        first[".storage_offset()"] = second[".storage_offset()"] = None
    yield from by_key(place.value_at(""), first, second)
    yield from by_key(place, tensor_attributes(a), tensor_attributes(b), Place.member)
    storages = storage_of(a), storage_of(b)
    if None not in storages:
        yield from walk.sharing(Pair(place, *storages), "shares its storage with")
    if a is not b and a.dtype == b.dtype:
        yield from _compare_elements(place, a, b)


def compare_storages(walk: Walk, pair: Pair) -> Steps:
    yield Pair(pair.place, _as_bytes(pair.a), _as_bytes(pair.b))


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _compare_elements(place: Place, a: torch.Tensor, b: torch.Tensor) -> Steps:
    first, second = _words(a), _words(b)
    if first is None or second is None:
        if first is not second and (a.device, a.layout) == (b.device, b.layout) and a.numel() and b.numel():
            yield Finding(place, f"only the {'second' if first is None else 'first'} has data")
        return
    if first.shape != second.shape:
        return
    for axis in range(a.dim()):
        # An expanded tensor can be far larger than its storage.
        if first.stride(axis) == second.stride(axis) == 0:
            first, second = first.narrow(axis, 0, 1), second.narrow(axis, 0, 1)
    second = second.to(first.device)
    if torch.equal(first, second):
        return
    changed = (first != second).any(-1)
    position = changed.flatten().to(torch.uint8).argmax()
    index = tuple(int(part) for part in torch.unravel_index(position, changed.shape)) if a.dim() else ()
    values = f"{_element(a, first, index)} != {_element(b, second, index)}"
    count = f"{int(changed.sum()):,} of {changed.numel():,}"
    yield Finding(place, f"{count} elements differ, the first at {list(index)}: {values}")


def _words(tensor: torch.Tensor) -> torch.Tensor | None:
    """The bits of each element, as integers along one more axis. Many dtypes have no comparison of their own."""
    storage = readable_storage(tensor)
    if storage is None or tensor.numel() == 0:
        return None
    size, offset = tensor.element_size(), int(tensor.storage_offset())
    last = offset + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if (last + 1) * size > storage.nbytes():  # The storage was shrunk, and set_() would grow it again.
        return None
    word = min(size, max(_WORDS))
    count = size // word
    strides = [stride * count for stride in tensor.stride()]
    words = torch.empty(0, dtype=_WORDS[word], device=storage.device)
    return words.set_(storage, offset * count, (*tensor.shape, count), (*strides, 1))


def _element(tensor: torch.Tensor, words: torch.Tensor, index: tuple[int, ...]) -> str:
    element = words[index].cpu().contiguous()
    bits = f"0x{bytes(element.view(torch.uint8).tolist())[::-1].hex()}"
    try:
        value = element.view(tensor.dtype).item()
    except RuntimeError:  # Packed and sub-byte dtypes have no Python number.
        return bits
    return repr(value) if value == value else f"{value} ({bits})"


def compare_arrays(walk: Walk, pair: Pair) -> Steps:
    place, a, b = pair
    first, second = _array_parts(a), _array_parts(b)
    is_copied = place.in_metadata and any(_owner(array).nbytes > array.nbytes for array in (a, b))
    for name in (".strides", ".flags.writeable") if is_copied else ():
        first[name] = second[name] = None
    yield from by_key(place.value_at(""), first, second)
    if a.size and b.size and not is_copied:
        yield from walk.sharing(Pair(place, _owner(a), _owner(b)), "shares its memory with")


def _array_parts(array: np.ndarray) -> dict[str, object]:
    # The stride of an axis with one element, or of an empty array, is never used.
    strides = [stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1 and array.size]
    return {
        ".dtype": array.dtype,
        ".shape": array.shape,
        ".strides": strides,
        ".flags.writeable": array.flags.writeable,
        ".tobytes()": array.tolist() if array.dtype.hasobject else array.tobytes(),
        ".__dict__": getattr(array, "__dict__", None),
    }


def _owner(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
