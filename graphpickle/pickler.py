"""The two pipelines: objects to bytes, and bytes to objects."""

import os
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, BinaryIO

import torch

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.loading import Request, decode
from graphpickle._codec.saving import Encoded, encode, warn_left_out
from graphpickle._devices.retarget import retarget
from graphpickle._format.files import Write, writer_to
from graphpickle._format.pages import roomy_buffer
from graphpickle._format.payload import Frames, make_frames, read_payload, write_payload
from graphpickle._format.sources import Source, any_source, file_source, memory_source
from graphpickle._targets.trust import Trust
from graphpickle._torch.fakes import FAKE_MODE_TYPES, FakeTensorMode
from graphpickle._torch.modes import active_fake_mode, neutral_modes, run_undisturbed
from graphpickle.errors import UnsupportedValueError, UsageError
from graphpickle.options import Limits, Options, Progress, as_limits

Buffer = bytes | bytearray | memoryview
File = str | os.PathLike[str] | BinaryIO
Device = str | int | torch.device
Placement = Device | Mapping[Any, Device] | None
AnyLimits = Limits | Mapping[str, int] | None
Trustable = str | ModuleType | Callable[..., object]
Trusted = Trustable | Iterable[Trustable] | None


def dumps(obj: object, options: Options | None = None, *, progress: Progress | None = None) -> bytes:
    """Save a GraphModule, Graph, ExportedProgram or tensor, or ordinary containers of those and plain values."""
    options = _as_options(options)
    encoded, frames = _encode(obj, options)
    buffer = roomy_buffer(encoded.data_bytes() * 101 // 100)
    _write(buffer.write, encoded, frames, options, progress)
    buffer.truncate()
    return buffer.getvalue()


def dump(obj: object, file: File, options: Options | None = None, *, progress: Progress | None = None) -> None:
    """Like dumps, into a binary file or to a path. A path is replaced atomically."""
    options = _as_options(options)
    destination = writer_to(file)
    encoded, frames = _encode(obj, options)
    with destination as write:
        _write(write, encoded, frames, options, progress)


def debug_dumps(obj: object, options: Options | None = None, **_: object) -> str | None:
    """The path of the first value that cannot be saved, or None. Further keywords, which torch's takes, are ignored."""
    try:
        _encode_checked(obj, _as_options(options))
    except UnsupportedValueError as error:
        return error.path
    return None


def _encode(obj: object, options: Options) -> tuple[Encoded, Frames]:
    encoded, frames = _encode_checked(obj, options)
    warn_left_out(encoded.left_out)
    return encoded, frames


def _encode_checked(obj: object, options: Options) -> tuple[Encoded, Frames]:
    def work() -> tuple[Encoded, Frames]:
        encoded = encode(obj, options)
        return encoded, make_frames(encoded.tables)

    return run_undisturbed(work)


def _write(write: Write, encoded: Encoded, frames: Frames, options: Options, progress: Progress | None) -> None:
    with neutral_modes():
        chunks = encoded.chunks(options.compress_weights, _checked(progress))
        write_payload(write, frames, chunks, str(torch.__version__), options.compression_level)


def loads(
    data: Buffer,
    fake_mode: FakeTensorMode | None = None,
    *,
    device: Placement = None,
    fake: bool = False,
    meta: bool = True,
    state_dict: Mapping[str, object] | None = None,
    trusted: Trusted = (),
    limits: AnyLimits = None,
    progress: Progress | None = None,
) -> Any:
    """Load what dumps saved. docs/api.md describes the arguments."""
    request = _request(trusted, fake_mode, fake, meta, state_dict, False, progress)
    return _load(memory_source(data), request, device, as_limits(limits))


def load(
    file: File,
    fake_mode: FakeTensorMode | None = None,
    *,
    mmap: bool = False,
    device: Placement = None,
    fake: bool = False,
    meta: bool = True,
    state_dict: Mapping[str, object] | None = None,
    trusted: Trusted = (),
    limits: AnyLimits = None,
    progress: Progress | None = None,
) -> Any:
    """Like loads, from a path or a binary file. `mmap=True` maps raw weights, and does not check their checksums."""
    request = _request(trusted, fake_mode, fake, meta, state_dict, mmap, progress)
    with file_source(file) as source:
        return _load(source, request, device, as_limits(limits))


def _load(source: Source, request: Request, device: Placement, limits: Limits) -> Any:
    # The tables are freed when _read returns, before the collector could scan them.
    return run_undisturbed(lambda: _read(source, request, device, limits))


def _read(source: Source, request: Request, device: Placement, limits: Limits) -> Any:
    payload = read_payload(source, limits, meta=request.meta)
    request.trust.require(payload.tables)
    payload, move = retarget(payload, device, limits, fake=request.fake)

    def finish(decoder: Decoder, left_out: dict[str, str]) -> None:
        move(decoder)
        warn_left_out(left_out)

    return decode(payload, request, finish)


def untrusted_names(data_or_path: Buffer | File, *, limits: AnyLimits = None) -> list[str]:
    """What `trusted=` would have to allow for the payload to load here. Nothing that it names is imported."""
    with any_source(data_or_path) as source:
        return Trust().untrusted_names(read_payload(source, as_limits(limits), meta=True).tables)


def _as_options(options: Options | None) -> Options:
    if options is not None and not isinstance(options, Options):
        kind = f"{type(options).__module__}.{type(options).__qualname__}"
        raise UsageError(
            f"options must be a graphpickle.Options, not a {kind}", remedy="Import Options from graphpickle."
        )
    return options or Options()


def _checked(progress: Progress | None) -> Progress | None:
    if progress is not None and not callable(progress):
        raise UsageError(
            f"progress={progress!r} cannot be called", remedy="Pass a function of (bytes done, bytes in all)."
        )
    return progress


def _request(
    trusted: Trusted,
    fake_mode: FakeTensorMode | None,
    fake: bool,
    meta: bool,
    state_dict: Mapping[str, object] | None,
    mmap: bool,
    progress: Progress | None,
) -> Request:
    if fake_mode is not None and not isinstance(fake_mode, FAKE_MODE_TYPES):
        raise UsageError(
            f"fake_mode must be a FakeTensorMode, not {type(fake_mode).__name__}", remedy="Pass the others by keyword."
        )
    if state_dict is not None and not isinstance(state_dict, Mapping):
        raise UsageError(
            f"state_dict must be a mapping, not {type(state_dict).__name__}", remedy="Pass model.state_dict()."
        )
    for name, flag in (("fake", fake), ("meta", meta), ("mmap", mmap)):
        if flag not in (True, False):
            raise UsageError(f"{name}={flag!r} is not a boolean", remedy="Pass True or False.")
    active = active_fake_mode()
    mode = active if fake_mode is None else fake_mode
    return Request(Trust(trusted), mode, fake or active is not None, meta, state_dict, mmap, _checked(progress))


class GraphPickler:
    """The same calls as static methods, as torch's own GraphPickler has them."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        if args or kwargs:
            raise UsageError("GraphPickler is no pickle.Pickler", remedy="Call GraphPickler.dump(obj, file, options).")

    dumps = staticmethod(dumps)
    dump = staticmethod(dump)
    loads = staticmethod(loads)
    load = staticmethod(load)
    debug_dumps = staticmethod(debug_dumps)
