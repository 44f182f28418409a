"""Floats as planes of like bytes, and back.

numpy is several times faster on whole words of one width than on bytes with a stride or on mixed widths, and it
multiplies twice as fast as it shifts. The steps below are chosen for that.
"""

import threading
from typing import NamedTuple

import numpy as np

from graphpickle.errors import InvalidPayloadError

_WINDOW = 16  # exponents, so that two fit in a byte
_SAMPLES = 4096
_FLOATS_PER_OUTLIER = 512  # at least, since each costs five bytes
_NOTHING = np.empty(0, np.uint8)


class Planes(NamedTuple):
    """Arrays of bytes."""

    exponents: np.ndarray  # one to a byte, or two if there is a window
    rest: np.ndarray  # the sign and seven bits of mantissa
    low: np.ndarray  # the lower half of 32-bit floats
    window: np.ndarray  # the lowest exponent, then where the outliers are, then their exponents


class _Scratch(threading.local):
    """Fresh arrays of a chunk's size would cost a page fault for every 4 KiB."""

    _words = np.empty((2, 0), "<u2")

    def rows(self, count: int) -> np.ndarray:
        if self._words.shape[1] < count:
            self._words = np.empty((2, count), "<u2")
        return self._words[:, :count]


_scratch = _Scratch()


def split(raw: memoryview, width: int) -> Planes:
    high, shifted = _scratch.rows(len(raw) // width)
    if width == 2:
        high, low = np.frombuffer(raw, "<u2"), _NOTHING
    else:
        low = np.frombuffer(raw, "<u4").astype("<u2").view(np.uint8)
        np.copyto(high[:-1], np.frombuffer(raw[2:-2], "<u4"), casting="unsafe")  # narrowing keeps the first two bytes
        high[-1] = np.frombuffer(raw[-2:], "<u2")[0]
    exponents, window = _paired(np.right_shift(high, 7, out=shifted).astype(np.uint8))
    rest = high.astype(np.uint8)
    rest &= 0x7F
    rest |= (high > 0x7FFF).view(np.uint8) * np.uint8(0x80)
    return Planes(exponents, rest, low, window)


def _paired(exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Nearly all exponents of trained weights lie in a narrow window. Pairing them halves the entropy coder's work."""
    half, odd = divmod(len(exponents), 2)
    counts = np.bincount(exponents[:: len(exponents) // _SAMPLES | 1], minlength=256)
    lowest = np.convolve(counts, np.ones(_WINDOW, int), "valid").argmax().astype(np.uint8)
    digits = exponents - lowest  # those below the window wrap around to above it
    outside = digits >= _WINDOW
    if odd or np.count_nonzero(outside) * _FLOATS_PER_OUTLIER > len(exponents):
        return exponents, _NOTHING
    outliers = np.flatnonzero(outside)
    digits[outliers] = 0
    pairs = digits[half:] * np.uint8(_WINDOW)
    pairs |= digits[:half]
    return pairs, np.concatenate([[lowest], outliers.astype("<u4").view(np.uint8), exponents[outliers]])


def sizes(length: int, width: int, window_size: int) -> tuple[int, int, int, int]:
    """Of each plane, for floats that take `length` bytes."""
    count = length // width
    if window_size and (count % 2 or window_size % 5 != 1):
        raise InvalidPayloadError("the exponents of a chunk of tensor data cannot be paired")
    return count // 2 if window_size else count, count, length - 2 * count, window_size


def join(planes: Planes, out: memoryview) -> None:
    if not len(planes.low):
        _join_high(planes, np.frombuffer(out, "<u2"))
        return
    words = np.frombuffer(out, "<u4")
    spare, high = _scratch.rows(2 * len(words))
    _join_high(planes, high[: len(words)])
    np.copyto(words, high[: len(words)])
    words *= 1 << 16
    np.copyto(spare.view("<u4"), planes.low.view("<u2"))
    words |= spare.view("<u4")


def _join_high(planes: Planes, high: np.ndarray) -> None:
    shifted = _scratch.rows(len(high))[0]
    if len(planes.window):
        _unpair(planes.exponents, planes.window, shifted)
    else:
        np.copyto(shifted, planes.exponents)
        shifted *= 1 << 7
    np.copyto(high.view("<i2"), planes.rest.view(np.int8))  # widening a signed byte carries its sign to the top
    high &= 0x807F
    high |= shifted


def _unpair(pairs: np.ndarray, window: np.ndarray, shifted: np.ndarray) -> None:
    """Fills `shifted` with each exponent, at its place in a 16-bit float."""
    lowest, boundary = int(window[0]), 1 + len(window) // 5 * 4
    outliers = window[1:boundary].view("<u4")
    if lowest > 256 - _WINDOW or outliers.max(initial=0) >= len(shifted):
        raise InvalidPayloadError("an exponent of a chunk of tensor data is out of range")
    first, second = shifted[: len(pairs)], shifted[len(pairs) :]
    np.copyto(second, pairs)
    np.multiply(second, 1 << 7, out=first)
    second *= 1 << 3
    shifted &= 15 << 7
    shifted += lowest << 7
    shifted[outliers] = window[boundary:].astype("<u2") << 7
