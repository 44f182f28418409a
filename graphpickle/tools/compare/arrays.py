"""Comparing NumPy arrays: their layout, the memory that they share, and their bytes."""

import numpy as np

from graphpickle.tools.compare.walk import Pair, Steps, Walk, by_key


def compare_arrays(walk: Walk, pair: Pair) -> Steps:
    place, a, b = pair
    yield from by_key(place.value_at(""), _array_parts(a), _array_parts(b))
    if a.size and b.size:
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
