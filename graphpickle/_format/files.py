"""Paths, and writing a file so that no fault leaves half of it."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from graphpickle._format.pages import start_writing_back
from graphpickle._format.redaction import raise_unchained, without_secrets
from graphpickle._format.urls import as_url, local_path, upload
from graphpickle.errors import FileError, MissingFileError, UsageError

PathLike = str | bytes | os.PathLike
Write = Callable[[bytes | memoryview], object]

_WRITE_BACK_BYTES = 8 << 20
_REMEDIES = {
    errno.ENOENT: "Check the path, and that its folder exists.",
    errno.ENOSPC: "Free some space and try again.",
    errno.EDQUOT: "Free some space, or raise the quota.",
    errno.EFBIG: "Raise the limit on the size of files, which `ulimit -f` shows.",
    errno.EROFS: "Choose a place that can be written to.",
    errno.EISDIR: "Name a file, not a folder.",
    errno.EACCES: "Check the permissions of the file and its folder.",
}


def clean_path(path: PathLike) -> Path:
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{without_secrets(text)!r} is not a path", remedy="Name a file.")
    return Path(os.path.expanduser(local_path(text)))


@contextlib.contextmanager
def file_errors(action: str, name: object) -> Iterator[None]:
    """Turn the operating system's errors into ours."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check the file and try again.")
        kind = MissingFileError if error.errno == errno.ENOENT else FileError
        shown = without_secrets(str(name))  # a URL that was made a Path is looked for on the disk
        ours = kind(f"cannot {action} {shown!r}: {error.strerror or error}", remedy=remedy, path=shown)
        ours.errno = error.errno
        if shown != str(name):
            raise_unchained(ours)
        raise ours from error


def missing_content(head: bytes) -> tuple[str, str] | None:
    """If a file that starts so was never filled: what it is, and the remedy."""
    if not head.strip():
        return "it is empty", "Save it again, or check the copy or download that made it."
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer", "Run `git lfs pull` to fetch the real file."
    return None


class _EagerWriter(io.BufferedWriter):
    _waiting = 0

    def write(self, data: Any) -> int:
        count = super().write(data)
        self._waiting += count
        if self._waiting >= _WRITE_BACK_BYTES:
            self._waiting = 0
            start_writing_back(self.fileno())
        return count


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A file that replaces `path` whole, and durably, once the block ends without an error."""
    if url := as_url(path):
        with file_errors("write", url), upload(url) as file:
            yield file
        return
    named = clean_path(path)
    with file_errors("write", named):
        old_mode = _mode_of(named)  # read once, since another process may remove the file at any time
        if old_mode and not stat.S_ISREG(old_mode):  # a pipe or a device must not be replaced; a folder fails here
            with open(named, "wb") as file:
                yield file
            return
        target = Path(os.path.realpath(named))  # a link keeps pointing at the new content
        temporary = target.with_name(f".gpk-{os.urandom(8).hex()}.tmp")
        try:
            with _EagerWriter(io.FileIO(temporary, "x")) as file:
                if old_mode:  # a private file stays private
                    os.chmod(temporary, stat.S_IMODE(old_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
        _sync_folder(target.parent)


def _mode_of(path: Path) -> int | None:
    try:
        return os.stat(path).st_mode
    except FileNotFoundError:
        return None


def require_binary_file(file: object, method: str, remedy: str) -> None:
    reopen = f"Open it in mode '{method[0]}b'."
    if not hasattr(file, method):
        raise UsageError(f"expected a path or a binary file, not {type(file).__name__}", remedy=remedy)
    if isinstance(file, io.TextIOBase):
        raise UsageError("the file is open in text mode", remedy=reopen)
    if getattr(file, "closed", False):
        raise UsageError("the file is closed", remedy=reopen)
    # A subclass that defines only read() or write() inherits the answer "no", so only an open mode is believed.
    can = getattr(file, "readable" if method == "read" else "writable", None)
    if isinstance(getattr(file, "raw", file), io.FileIO) and can is not None and not can():
        raise UsageError(f"the file is not open to {method}", remedy=reopen)


def writer_to(file: PathLike | BinaryIO) -> contextlib.AbstractContextManager[Write]:
    """An open file is checked at once. A path is not touched until the block is entered."""
    if isinstance(file, str | bytes | os.PathLike):
        return _path_writer(file)
    require_binary_file(file, "write", "The object comes first: dump(obj, file).")

    def write(data: bytes | memoryview) -> None:
        with file_errors("write", getattr(file, "name", "the file")):
            _write_fully(file, data)

    return contextlib.nullcontext(write)


@contextlib.contextmanager
def _path_writer(path: PathLike) -> Iterator[Write]:
    with atomic_write(path) as file:
        yield lambda data: _write_fully(file, data)


def _write_fully(file: BinaryIO, data: bytes | memoryview) -> None:
    """A raw file may take less than it is given. An unknown one may keep it, so it gets a copy of tensor memory."""
    if not isinstance(file, io.RawIOBase):
        file.write(data if isinstance(file, io.BufferedWriter | io.BufferedRandom | io.BytesIO) else bytes(data))
        return
    rest = memoryview(data)
    while len(rest):
        rest = rest[file.write(rest) or 0 :]


def _sync_folder(folder: Path) -> None:
    # The file is already in place, and some file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
