"""msgpack, and what unpacking it will cost. One byte of it can become seventy of Python objects."""

import msgpack
import numpy as np

from graphpickle._format.budget import BYTE, Budget
from graphpickle.errors import InvalidPayloadError

_ITEM = 42 * BYTE  # a place in an array, and in the copies through which it reaches its container
_NUMBER = _ITEM + 24 * BYTE
_TEXT = _ITEM + 48 * BYTE
_ROW = _ITEM + 900  # most arrays are rows, which are then checked and built
_CHARACTER = 5 * BYTE  # one wide character widens the whole string
_SLICE = 1 << 20


def _token(first: int) -> tuple[int, int, int, int]:
    """By a token's first byte: its fixed length, its cost, the width of its length field, and each byte's cost."""
    if 0x80 <= first <= 0x9F:
        return 1, _ROW, 0, 0
    if 0xA0 <= first <= 0xBF:
        length = first - 0xA0
        return 1 + length, _TEXT + length * BYTE * 2 if length else _ITEM, 0, 0
    if 0xC4 <= first <= 0xC6:  # bin
        return 1, _TEXT, 1 << first - 0xC4, BYTE
    if 0xD9 <= first <= 0xDB:  # str
        return 1, _TEXT, 1 << first - 0xD9, _CHARACTER
    if 0xC7 <= first <= 0xC9:  # ext
        return 2, _ROW, 1 << first - 0xC7, BYTE
    if 0xCA <= first <= 0xD3:  # floats, then unsigned and signed integers
        return 1 + (4, 8, 1, 2, 4, 8, 1, 2, 4, 8)[first - 0xCA], _NUMBER, 0, 0
    if 0xDC <= first <= 0xDF:  # the items of long arrays and maps follow as tokens of their own
        return 1 + (2, 4, 2, 4)[first - 0xDC], _ROW, 0, 0
    return 1, _NUMBER if first >= 0xE0 else _ITEM, 0, 0


_TOKENS = [_token(first) for first in range(256)]
_COSTS = np.array([cost for _, cost, _, _ in _TOKENS])


def pack(document: object) -> bytes:
    # A Python string may hold lone surrogates, as file names in stack traces do.
    return msgpack.packb(document, unicode_errors="surrogatepass")


def unpack(data: bytes) -> object:
    try:
        _require_whole(data)
        return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass", max_ext_len=0)
    except (ValueError, msgpack.UnpackException) as error:
        raise InvalidPayloadError(f"its msgpack is malformed ({type(error).__name__})") from None


def _require_whole(data: bytes) -> None:
    """msgpack allocates an array when it reads its length, so nested arrays that never end could claim gigabytes."""
    unpacker = msgpack.Unpacker(max_buffer_size=len(data) + 1, read_size=1)
    unpacker.feed(data)
    unpacker.skip()


def pay_for_unpacking(data: bytes, budget: Budget) -> None:
    """Both estimates take every byte for the start of a token, so they are never too low."""
    budget.spend_at_most(len(data) * _ROW, lambda _: _cost_of_bytes(data), lambda enough: _cost_of_tokens(data, enough))


def _cost_of_bytes(data: bytes) -> int:
    codes = np.frombuffer(data, np.uint8)
    slices = (codes[start : start + _SLICE] for start in range(0, len(codes), _SLICE))
    return sum(int(np.bincount(part, minlength=256) @ _COSTS) for part in slices)


def _cost_of_tokens(data: bytes, enough: int) -> int:
    total, position, end = 0, 0, len(data)
    while position < end and total <= enough:
        length, cost, width, cost_per_byte = _TOKENS[data[position]]
        if width:
            content = int.from_bytes(data[position + 1 : position + 1 + width], "big")
            length += width + content
            cost += min(content, end - position) * cost_per_byte
        position += length
        total += cost
    return total
