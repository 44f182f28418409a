"""The two pipelines: objects to bytes, and bytes to objects."""

import functools
import io
import os
import re
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, BinaryIO, TypeVar

import torch

from graphpickle._codec import origins
from graphpickle._codec.builtin import is_reserved
from graphpickle._codec.decoder import Decoder, Request
from graphpickle._codec.encoder import Reducer
from graphpickle._codec.kernels_first import load_kernels_first
from graphpickle._codec.loading import decode
from graphpickle._codec.native import check_native
from graphpickle._codec.plain_containers import make_containers_plain, offering_plain_containers
from graphpickle._codec.saving import Encoded, encode, warn_left_out
from graphpickle._codec.tensors.checkpoints import read_checkpoint
from graphpickle._devices.retarget import retarget
from graphpickle._format.files import Write, writer_to
from graphpickle._format.pages import roomy_buffer
from graphpickle._format.payload import Frames, Payload, make_frames, read_payload, write_payload
from graphpickle._format.sources import Source, any_source, file_source, memory_source
from graphpickle._targets.registered import REGISTRATIONS, Registration, registered_name
from graphpickle._targets.trust import Trust
from graphpickle._torch.fakes import FAKE_MODE_TYPES, FakeTensorMode
from graphpickle._torch.modes import active_fake_mode, neutral_modes, run_undisturbed
from graphpickle.errors import UnsupportedValueError, UsageError
from graphpickle.options import Limits, Options, Progress, as_limits

Buffer = bytes | bytearray | memoryview
File = str | os.PathLike[str] | BinaryIO
Device = str | int | torch.device
Placement = Device | Mapping[Any, Device] | None
Weights = Mapping[str, object] | str | os.PathLike[str]
AnyLimits = Limits | Mapping[str, int] | None
Trustable = str | ModuleType | Callable[..., object]
Trusted = Trustable | Iterable[Trustable] | None
T = TypeVar("T")

_MAX_DEPTH = 10_000  # no path is longer
_STEP = re.compile(r"""\.[^.\[]+|\[(?:'[^']*'|"[^"]*"|[^\]])*\]""")  # an attribute, or an item


def dumps(obj: object, options: Options | None = None, *, progress: Progress | None = None) -> bytes:
    """Save a GraphModule, Graph, ExportedProgram or tensor, or ordinary containers of those and plain values."""
    return dumps_reducing(obj, options, None, progress)


def dumps_reducing(
    obj: object, options: Options | None, reducer: Reducer | None, progress: Progress | None = None
) -> bytes:
    options = _as_options(options)
    encoded, frames = _encode(obj, options, reducer)
    buffer = roomy_buffer(encoded.data_bytes() * 101 // 100)
    _write(buffer.write, encoded, frames, options, progress)
    buffer.truncate()
    return buffer.getvalue()


def dump(obj: object, file: File, options: Options | None = None, *, progress: Progress | None = None) -> None:
    """Like dumps, into a binary file or to a path. A path is replaced atomically."""
    _dump_reducing(obj, file, options, None, progress)


def _dump_reducing(
    obj: object, file: File, options: Options | None, reducer: Reducer | None, progress: Progress | None
) -> None:
    options = _as_options(options)
    destination = writer_to(file)
    encoded, frames = _encode(obj, options, reducer)
    with destination as write:
        _write(write, encoded, frames, options, progress)


def debug_dumps(
    obj: object, options: Options | None = None, *, max_depth: int = _MAX_DEPTH, verbose: bool = False, **_: object
) -> str | None:
    """The path of the first value that cannot be saved, or None. `verbose` prints why. Other keywords are ignored."""
    return first_refusal(obj, options, None, max_depth, verbose)


def first_refusal(
    obj: object, options: Options | None, reducer: Reducer | None, max_depth: int, verbose: bool
) -> str | None:
    if type(max_depth) is not int or max_depth < 0:
        raise UsageError(f"max_depth={max_depth!r} is no depth", remedy="Pass a whole number of zero or more.")
    try:
        encoded, _ = _encode_checked(obj, _as_options(options), reducer)
    except UnsupportedValueError as error:
        if verbose:
            print(error)
        steps = _STEP.findall(error.steps)
        return error.path if len(steps) <= max_depth else f"root{''.join(steps[: max_depth + 1])} (depth_limit)"
    if verbose:
        print("root can be saved", *(f"but for {key!r}: {why}" for key, why in encoded.left_out.items()), sep="\n")
    return None


def _encode(obj: object, options: Options, reducer: Reducer | None) -> tuple[Encoded, Frames]:
    encoded, frames = _encode_checked(obj, options, reducer)
    warn_left_out(encoded.left_out)
    return encoded, frames


def _encode_checked(obj: object, options: Options, reducer: Reducer | None) -> tuple[Encoded, Frames]:
    def work() -> tuple[Encoded, Frames]:
        encoded = encode(obj, options, reducer=reducer)
        frames = make_frames(encoded.tables)
        frames.packed.update(encoded.native_frames)
        frames.features.update(encoded.features)
        return encoded, frames

    return run_undisturbed(work)


def _write(write: Write, encoded: Encoded, frames: Frames, options: Options, progress: Progress | None) -> None:
    with neutral_modes():
        chunks = encoded.chunks(options.compress_weights, _checked(progress))
        checksum = write_payload(write, frames, chunks, str(torch.__version__), options.compression_level)
    origins.remember(checksum, encoded.origin)


def register_type(cls: type[T], save: Callable[[T], object], restore: Callable[[Any], T]) -> None:
    """Save instances of exactly `cls` as the plain values `save(obj)`, and load them as `restore(values)`.

    A process that loads them must register the class too, which is all the trust that they need.
    """
    if not isinstance(cls, type):
        raise UsageError(f"register_type got {cls!r:.100}, which is no class", remedy="Pass type(obj).")
    for name, function in (("save", save), ("restore", restore)):
        if not callable(function):
            raise UsageError(f"{name}={function!r:.100} cannot be called", remedy="Pass a function of one argument.")
    if is_reserved(cls):
        raise UsageError(f"graphpickle already saves a {cls.__qualname__}", remedy="Register only your other classes.")
    REGISTRATIONS[registered_name(cls)] = Registration(cls, save, restore)


def loads(
    data: Buffer,
    fake_mode: FakeTensorMode | None = None,
    *,
    device: Placement = None,
    fake: bool = False,
    real_constants: bool = False,
    match_symbols: bool = False,
    meta: bool = True,
    state_dict: Weights | None = None,
    trusted: Trusted = (),
    native: bool = False,
    plain_containers: bool = False,
    limits: AnyLimits = None,
    progress: Progress | None = None,
) -> Any:
    """Load what dumps saved. docs/api.md describes the arguments."""
    trust, limits = Trust(trusted), as_limits(limits)
    request = Request(trust, limits, fake_mode, fake, meta, None, False, native, match_symbols, progress)
    request = _settled(request, real_constants, plain_containers, state_dict)
    return _load(memory_source(data), request, device, plain_containers, state_dict)


def load(
    file: File,
    fake_mode: FakeTensorMode | None = None,
    *,
    mmap: bool = False,
    device: Placement = None,
    fake: bool = False,
    real_constants: bool = False,
    match_symbols: bool = False,
    meta: bool = True,
    state_dict: Weights | None = None,
    trusted: Trusted = (),
    native: bool = False,
    plain_containers: bool = False,
    limits: AnyLimits = None,
    progress: Progress | None = None,
) -> Any:
    """Like loads, from a path or a binary file. `mmap=True` maps raw weights, and does not check their checksums."""
    trust, limits = Trust(trusted), as_limits(limits)
    request = Request(trust, limits, fake_mode, fake, meta, None, mmap, native, match_symbols, progress)
    request = _settled(request, real_constants, plain_containers, state_dict)
    with file_source(file) as source:
        return _load(source, request, device, plain_containers, state_dict)


def _load(source: Source, request: Request, device: Placement, plain_containers: bool, weights: Weights | None) -> Any:
    def read() -> Any:
        payload = read_payload(source, request.limits, meta=request.meta)
        check_native(payload, native=request.native, moves=device is not None)
        if plain_containers:
            make_containers_plain(payload.tables, request.trust)
            return _build(payload, request, device, weights)
        with offering_plain_containers(payload.tables):
            return _build(payload, request, device, weights)

    # The tables are freed when read() returns, before the collector could scan them.
    return run_undisturbed(read)


def _build(payload: Payload, request: Request, device: Placement, weights: Weights | None) -> Any:
    request.trust.require(payload.tables)
    payload, move = retarget(payload, device, request.limits, fake=request.fake)
    if isinstance(weights, str | os.PathLike):
        weights = read_checkpoint(weights, payload.tables, fake=request.fake, mapped=request.mmap)
    request = request._replace(state_dict=weights)
    if device is None and (compiled := load_kernels_first(payload, request)) is not None:
        return compiled

    def finish(decoder: Decoder, left_out: dict[str, str]) -> None:
        move(decoder)
        warn_left_out(left_out)

    return decode(payload, request, finish)


def untrusted_names(data_or_path: Buffer | File, *, limits: AnyLimits = None) -> list[str]:
    """What `trusted=` would have to allow for the payload to load here, example values included. It imports nothing."""
    with any_source(data_or_path) as source:
        tables = read_payload(source, as_limits(limits), meta=True).tables
    trust = Trust()
    return sorted({*trust.untrusted_names(tables), *trust.untrusted_in_examples(tables)})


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


def _settled(request: Request, real_constants: bool, plain_containers: bool, weights: object) -> Request:
    """The request once it is checked, and the fake mode that is active has had its say."""
    if request.fake_mode is not None and not isinstance(request.fake_mode, FAKE_MODE_TYPES):
        kind = type(request.fake_mode).__name__
        raise UsageError(f"fake_mode must be a FakeTensorMode, not {kind}", remedy="Pass the others by keyword.")
    if not isinstance(weights, Mapping | str | os.PathLike | None):
        raise UsageError(
            f"state_dict must be a mapping or a path, not {type(weights).__name__}",
            remedy="Pass model.state_dict(), a safetensors file or the model's folder.",
        )
    flags = {name: getattr(request, name) for name in ("fake", "meta", "mmap", "native", "match_symbols")}
    for name, flag in {**flags, "real_constants": real_constants, "plain_containers": plain_containers}.items():
        if flag not in (True, False):
            raise UsageError(f"{name}={flag!r} is not a boolean", remedy="Pass True or False.")
    if request.fake and real_constants:
        raise UsageError("fake=True and real_constants=True contradict each other", remedy="Pass one of them.")
    _checked(request.progress)
    active = active_fake_mode()
    return request._replace(
        fake_mode=active if request.fake_mode is None else request.fake_mode,
        fake=request.fake or (active is not None and not real_constants),
    )


class _Dump:
    """`GraphPickler.dump(obj, file)` on the class, and on an instance that has its file, `dump(obj)` as in pickle."""

    def __get__(self, instance: "GraphPickler | None", cls: "type[GraphPickler]") -> Callable[..., None]:
        def to_file(
            obj: object, file: File, options: Options | None = None, *, progress: Progress | None = None
        ) -> None:
            reducer = _reducer_for(cls, options) if instance is None else instance.reducer_override
            _dump_reducing(obj, file, options, reducer, progress)

        if instance is None or instance.file is None:
            return to_file
        return functools.partial(to_file, file=instance.file, options=instance.options)


class GraphPickler:
    """The same calls in the form that torch's own GraphPickler has, and its hook."""

    file: File | None = None  # also for a subclass that does not call __init__

    def __init__(self, file: File | None = None, options: Options | None = None) -> None:
        self.file, self.options = file, _as_options(options)

    def reducer_override(self, obj: object) -> Any:
        """Asked about each value that has no encoder of its own. Returns NotImplemented, or what __reduce__ would."""
        return NotImplemented

    @classmethod
    def dumps(cls, obj: object, options: Options | None = None, *, progress: Progress | None = None) -> bytes:
        return dumps_reducing(obj, options, _reducer_for(cls, options), progress)

    @classmethod
    def debug_dumps(
        cls,
        obj: object,
        options: Options | None = None,
        *,
        max_depth: int = _MAX_DEPTH,
        verbose: bool = False,
        **_: object,
    ) -> str | None:
        return first_refusal(obj, options, _reducer_for(cls, options), max_depth, verbose)

    dump = _Dump()
    loads = staticmethod(loads)
    load = staticmethod(load)


_DECLINES_ALL = GraphPickler.reducer_override


def _reducer_for(cls: type[GraphPickler], options: Options | None) -> Reducer | None:
    return None if cls.reducer_override is _DECLINES_ALL else cls(io.BytesIO(), options).reducer_override
