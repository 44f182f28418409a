"""Advice to Linux about pages. A fault for every 4 KiB of fresh memory takes longer than filling it does."""

import ctypes
import io
import mmap
import sys

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23
_SYNC_FILE_RANGE_WRITE = 2
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def prefer_huge_pages(address: int, length: int) -> None:
    if length >= 2 * _HUGE_PAGE:
        _advise(address, length, _MADV_HUGEPAGE)


def prepare_for_writing(address: int, length: int) -> None:
    """Take all the faults in one call."""
    _advise(address, length, _MADV_POPULATE_WRITE)


def _advise(address: int, length: int, advice: int) -> None:
    """A kernel that does not know the advice refuses it, which changes nothing."""
    skipped = -address % mmap.PAGESIZE
    if _libc is not None and length > skipped:
        _libc.madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length - skipped), advice)


def start_writing_back(descriptor: int) -> None:
    """Let the disk work while the rest is being written, so that little is left for fsync to wait for."""
    if _libc is not None:
        _libc.sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def roomy_buffer(length: int) -> io.BytesIO:
    """A BytesIO that need not grow up to this length. Pages that are never written cost nothing; truncate() it."""
    buffer = io.BytesIO(bytes(length + 1))
    with buffer.getbuffer() as view:
        prefer_huge_pages(ctypes.addressof(ctypes.c_char.from_buffer(view)), length)
    return buffer
