"""The two pipelines: objects to bytes, and bytes to objects."""

import os
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import torch

from graphpickle._codec.collector import collector_paused
from graphpickle._codec.decoder import Decoder
from graphpickle._codec.loading import Request, decode
from graphpickle._codec.saving import Encoded, encode, warn_left_out
from graphpickle._devices.retarget import retarget
from graphpickle._format.files import atomic_write, file_errors, write_fully
from graphpickle._format.pages import roomy_buffer
from graphpickle._format.payload import CallbackError, malformed_as_invalid, read_payload, write_payload
from graphpickle._format.sources import Source, any_source, file_source, memory_source, require_binary_file
from graphpickle._targets.trust import Trust
from graphpickle._torch.fakes import FAKE_MODE_TYPES
from graphpickle._torch.modes import active_fake_mode, neutral_modes
from graphpickle.errors import UnsupportedValueError, UsageError
from graphpickle.options import Limits, Options, Progress, as_limits

Buffer = bytes | bytearray | memoryview
File = str | os.PathLike | BinaryIO
Device = str | int | torch.device | Mapping[Any, Any] | None
AnyLimits = Limits | Mapping[str, int] | None


def dumps(obj: Any, options: Options | None = None, *, progress: Progress | None = None) -> bytes:
    """Save a GraphModule, Graph, ExportedProgram or tensor, or ordinary containers of those and plain values."""
    options = _as_options(options)
    encoded = _encode(obj, options)
    buffer = roomy_buffer(encoded.data_bytes() * 101 // 100)
    _write(buffer.write, encoded, options, progress)
    buffer.truncate()
    return buffer.getvalue()


def dump(obj: Any, file: File, options: Options | None = None, *, progress: Progress | None = None) -> None:
    """Like dumps, into a binary file or to a path. A path is replaced atomically."""
    options = _as_options(options)
    is_path = isinstance(file, str | bytes | os.PathLike)
    if not is_path:
        require_binary_file(file, "write", "The object comes first: dump(obj, file).")
    encoded = _encode(obj, options)
    with atomic_write(file) if is_path else file_errors("write", getattr(file, "name", "the file")) as opened:  # type: ignore[arg-type]
        _write(lambda part: write_fully(opened or file, part), encoded, options, progress)


def debug_dumps(obj: Any, options: Options | None = None, **_: Any) -> str | None:
    """The path of the first value that cannot be saved, or None. Further keywords, which torch's takes, are ignored."""
    try:
        with neutral_modes():
            encode(obj, _as_options(options))
    except UnsupportedValueError as error:
        return error.path
    return None


def _encode(obj: Any, options: Options) -> Encoded:
    with neutral_modes(), collector_paused():
        encoded = encode(obj, options)
    warn_left_out(encoded.left_out, stacklevel=3)
    return encoded


def _write(
    write: Callable[[bytes | memoryview], object], encoded: Encoded, options: Options, progress: Progress | None
) -> None:
    with neutral_modes():
        chunks = encoded.chunks(options.compress_weights, _checked(progress))
        write_payload(write, encoded.tables, chunks, str(torch.__version__), options.compression_level)


def loads(
    data: Buffer,
    fake_mode: Any = None,
    *,
    device: Device = None,
    fake: bool = False,
    meta: bool = True,
    state_dict: Mapping[str, Any] | None = None,
    trusted: Any = (),
    limits: AnyLimits = None,
    progress: Progress | None = None,
) -> Any:
    """Load what dumps saved. docs/api.md describes the arguments."""
    request = _request(trusted, fake_mode, fake, meta, state_dict, False, progress)
    return _load(memory_source(data), request, device, as_limits(limits))


def load(
    file: File,
    fake_mode: Any = None,
    *,
    mmap: bool = False,
    device: Device = None,
    fake: bool = False,
    meta: bool = True,
    state_dict: Mapping[str, Any] | None = None,
    trusted: Any = (),
    limits: AnyLimits = None,
    progress: Progress | None = None,
) -> Any:
    """Like loads, from a path or a binary file. `mmap=True` maps raw weights, and does not check their checksums."""
    request = _request(trusted, fake_mode, fake, meta, state_dict, mmap, progress)
    with file_source(file) as source:
        return _load(source, request, device, as_limits(limits))


def _load(source: Source, request: Request, device: Device, limits: Limits) -> Any:
    try:
        with neutral_modes(), collector_paused():
            return _read(source, request, device, limits)  # its tables are freed before the collector could scan them
    except CallbackError as carried:
        raise carried.args[0] from None


def _read(source: Source, request: Request, device: Device, limits: Limits) -> Any:
    payload = read_payload(source, limits, meta=request.meta)
    with malformed_as_invalid():
        request.trust.require(payload.tables)
    payload, move = retarget(payload, device, limits, fake=request.fake)

    def finish(decoder: Decoder, left_out: dict[str, str]) -> None:
        move(decoder)
        warn_left_out(left_out, stacklevel=6)

    return decode(payload, request, finish)


def untrusted_names(data_or_path: Buffer | File, *, limits: AnyLimits = None) -> list[str]:
    """What `trusted=` would have to allow for the payload to load here. Nothing that it names is imported."""
    with any_source(data_or_path) as source, malformed_as_invalid():
        return Trust().untrusted_names(read_payload(source, as_limits(limits), meta=False).tables)


def _as_options(options: Any) -> Options:
    if options is not None and not isinstance(options, Options):
        kind = f"{type(options).__module__}.{type(options).__qualname__}"
        raise UsageError(f"options must be a graphpickle.Options, not a {kind}. Import Options from graphpickle.")
    return options or Options()


def _checked(progress: Any) -> Progress | None:
    if progress is not None and not callable(progress):
        raise UsageError(f"progress={progress!r} cannot be called. Pass a function of (bytes done, bytes in all).")
    return progress


def _carrying_errors(progress: Progress | None) -> Progress | None:
    def report(done: int, total: int) -> None:
        try:
            progress(done, total)  # type: ignore[misc]
        except Exception as error:
            raise CallbackError(error) from None

    return progress and report


def _request(
    trusted: Any, fake_mode: Any, fake: bool, meta: bool, state_dict: Any, mmap: bool, progress: Any
) -> Request:
    if fake_mode is not None and not isinstance(fake_mode, FAKE_MODE_TYPES):
        raise UsageError(
            f"fake_mode must be a FakeTensorMode, not {type(fake_mode).__name__}. Pass the others by keyword."
        )
    if state_dict is not None and not isinstance(state_dict, Mapping):
        raise UsageError(f"state_dict must be a mapping, not {type(state_dict).__name__}. Pass model.state_dict().")
    for name, flag in (("fake", fake), ("meta", meta), ("mmap", mmap)):
        if flag not in (True, False):
            raise UsageError(f"{name}={flag!r} is not a boolean. Pass True or False.")
    active = active_fake_mode()
    mode = active if fake_mode is None else fake_mode
    return Request(
        Trust(trusted), mode, fake or active is not None, meta, state_dict, mmap, _carrying_errors(_checked(progress))
    )


class GraphPickler:
    """The same calls as static methods, as torch's own GraphPickler has them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args or kwargs:
            raise UsageError("GraphPickler is no pickle.Pickler. Call GraphPickler.dump(obj, file, options).")

    dumps = staticmethod(dumps)
    dump = staticmethod(dump)
    loads = staticmethod(loads)
    load = staticmethod(load)
    debug_dumps = staticmethod(debug_dumps)
