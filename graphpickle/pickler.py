"""The two pipelines: objects to bytes, and bytes to objects."""

import functools
import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from types import ModuleType
from typing import Any, BinaryIO, TypeVar

import torch

from graphpickle._codec import origins
from graphpickle._codec.builtin import is_reserved
from graphpickle._codec.decoder import Decoder, Request
from graphpickle._codec.encoder import Reducer
from graphpickle._codec.graphs.ranks import require_own_rank
from graphpickle._codec.kernels_first import load_kernels_first
from graphpickle._codec.loading import decode
from graphpickle._codec.native import check_native
from graphpickle._codec.plain_containers import make_containers_plain, offering_plain_containers
from graphpickle._codec.saving import Encoded, encode, warn_left_out, warn_unviewed
from graphpickle._codec.tensors.checkpoints import Checkpoint, read_checkpoint
from graphpickle._codec.tensors.externals import has_its_weights
from graphpickle._codec.tensors.renaming import renamer, require_same_prefix
from graphpickle._codec.tensors.unused_keys import check_unused_keys
from graphpickle._devices.retarget import retarget
from graphpickle._format.files import Write, writer_to
from graphpickle._format.pages import roomy_buffer
from graphpickle._format.payload import Frames, Payload, make_frames, read_payload, write_payload
from graphpickle._format.sources import Source, any_source, file_source, memory_source
from graphpickle._targets.names import REGISTRATIONS, Registration, registered_name
from graphpickle._targets.trust import Trust
from graphpickle._torch.fakes import FAKE_MODE_TYPES, FakeTensorMode
from graphpickle._torch.modes import active_fake_mode, neutral_modes, run_undisturbed
from graphpickle.errors import UnsupportedValueError, UsageError
from graphpickle.options import Limits, Options, Progress, Renamed, as_limits

Buffer = bytes | bytearray | memoryview
File = str | os.PathLike[str] | BinaryIO
Device = str | int | torch.device
Placement = Device | Mapping[Any, Device] | None
Weights = Mapping[str, object] | str | os.PathLike[str] | Renamed
AnyLimits = Limits | Mapping[str, int] | None
Trustable = str | ModuleType | Callable[..., object]
Trusted = Trustable | Iterable[Trustable] | None
T = TypeVar("T")

_FLAGS = ("fake", "meta", "mmap", "native", "match_symbols", "any_rank", "plain_containers")
_MAX_DEPTH = 10_000  # no path is longer
_STEP = re.compile(r"""\.[^.\[]+|\[(?:'[^']*'|"[^"]*"|[^\]])*\]""")  # an attribute, or an item


def dumps(obj: object, options: Options | None = None, *, progress: Progress | None = None) -> bytes:
    """Save an object to bytes.

    Args:
        obj: A GraphModule, Graph, ExportedProgram, CompiledProgram, module or tensor, or ordinary containers of those
            and plain values. What is shared inside it is shared after loading.
        options: How to save; by default with the weights, compressed.
        progress: Called with the bytes of tensor data written so far, and their total.

    Returns:
        The payload, for `loads`.

    Raises:
        UnsupportedValueError: A value cannot be saved exactly. Its `path` leads to the value. Metadata that cannot be
            saved is left out with a MetadataWarning instead.
        UsageError: An argument is of the wrong kind.
    """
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
    """Save an object to a file.

    Args:
        obj: As for `dumps`.
        file: A path or URL, which is replaced atomically, or a binary file that is open for writing.
        options: As for `dumps`.
        progress: As for `dumps`.

    Raises:
        FileError: The file cannot be written. What the path held before is then unchanged.
        GraphPickleError: As for `dumps`.
    """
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
    """Find the first value that `dumps` would refuse.

    Args:
        obj: As for `dumps`.
        options: As for `dumps`.
        max_depth: A path of more steps than this is cut short.
        verbose: Print the reason too.
        **_: The other keywords of torch's `debug_dumps`, which are ignored.

    Returns:
        The value's path, such as "root.layer.callback", or None if the object can be saved.

    Raises:
        UsageError: An argument is of the wrong kind.
    """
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
    warn_unviewed(encoded.unviewed_bytes)
    return encoded, frames


def _encode_checked(obj: object, options: Options, reducer: Reducer | None) -> tuple[Encoded, Frames]:
    def work() -> tuple[Encoded, Frames]:
        encoded = encode(obj, options, reducer=reducer)
        frames = make_frames(encoded.tables)
        frames.packed.update(encoded.native_frames)
        frames.features.update(encoded.features)
        return encoded.for_data(), frames  # The rest is freed before the collector could scan it.

    return run_undisturbed(work)


def _write(write: Write, encoded: Encoded, frames: Frames, options: Options, progress: Progress | None) -> None:
    with neutral_modes():
        chunks = encoded.chunks(options.compress_weights, _checked(progress))
        checksum = write_payload(write, frames, chunks, str(torch.__version__), options.compression_level)
    origins.remember(checksum, encoded.origin)


def register_type(cls: type[T], save: Callable[[T], object], restore: Callable[[Any], T]) -> None:
    """Teach this process to save and load the instances of a class.

    A process that loads them must register the class too, which is all the trust that they need.

    Args:
        cls: The class. Its subclasses are not covered.
        save: Turns an instance into values that can be saved.
        restore: Turns those values back into an instance. It gets them from the payload, so it should check them.

    Raises:
        UsageError: `cls` is no class or one that graphpickle saves itself, or a function cannot be called.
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
    ignore_keys: str | Iterable[str] = (),
    trusted: Trusted = (),
    native: bool = False,
    plain_containers: bool = False,
    any_rank: bool = False,
    limits: AnyLimits = None,
    progress: Progress | None = None,
) -> Any:
    """Load what `dumps` saved. Nothing is unpickled, and only what `trusted` allows is imported.

    Args:
        data: The payload, as bytes, a bytearray or a memoryview.
        fake_mode: The mode that fake tensors join; by default the active one, or else a new one.
        device: The device that the program is to run on, or a mapping from saved devices to new ones.
        fake: Make every tensor fake, and read no weights. That is also the default inside a fake mode.
        real_constants: Keep stored tensor data real even inside a fake mode. Without `state_dict`, the weights that
            the payload leaves out are then fake.
        match_symbols: Take a symbol for the ShapeEnv's own if it has the same name, sources and hint.
        meta: False skips `node.meta` and `gm.meta`, apart from what the graph needs in order to run.
        state_dict: The weights of a payload saved with `Options(tensors="external")`: a mapping, or the path or URL
            of a safetensors file, an index of shards or a model's folder. `Renamed` wraps one whose keys differ.
        ignore_keys: Keys of `state_dict`, or patterns such as "head.*", to ignore even where the payload may hold
            their values as constants.
        trusted: Functions, classes, dotted names and packages that the payload may refer to, and so import and run.
        native: Use the compiled code that the payload holds. That is as safe as running a program.
        plain_containers: Turn input and output classes that are absent or untrusted into dicts and tuples.
        any_rank: Load a graph even if it appears to select the part of another rank.
        limits: A `Limits`, or a dict of its fields.
        progress: Called with the bytes of tensor data read so far, and their total.

    Returns:
        The object that was saved.

    Raises:
        PayloadError: The bytes are damaged, invalid, of another kind or a newer version, or past a limit.
        UntrustedError: The payload needs more in `trusted`, or needs `native=True`.
        MissingNameError: This process lacks an operator, function or class.
        StateDictError: `state_dict` is missing or does not fit.
        DeviceError: A device is absent, or the graph cannot move to it.
        ProcessGroupError: A mesh, group, DTensor or graph belongs to another rank.
        TorchVersionError: A private API of torch that the load needs has moved.
        UsageError: An argument is of the wrong kind.
    """
    trust, limits = Trust(trusted), as_limits(limits)
    request = Request(trust, limits, fake_mode, fake, meta, None, False, native, match_symbols, progress)
    request = request._replace(any_rank=any_rank, plain_containers=plain_containers)
    request = _settled(request, real_constants, state_dict, ignore_keys)
    return _load(memory_source(data), request, device, state_dict)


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
    ignore_keys: str | Iterable[str] = (),
    trusted: Trusted = (),
    native: bool = False,
    plain_containers: bool = False,
    any_rank: bool = False,
    limits: AnyLimits = None,
    progress: Progress | None = None,
) -> Any:
    """Load what `dump` saved. The other arguments are those of `loads`.

    Args:
        file: A path, a URL, or a binary file, which is read from its position to its end.
        mmap: Map the weights that are stored raw instead of reading them. Their checksums are then not checked, and
            truncating the file kills the process.

    Returns:
        The object that was saved.

    Raises:
        FileError: The file cannot be read. If it does not exist, this is a MissingFileError.
        GraphPickleError: As for `loads`.
    """
    trust, limits = Trust(trusted), as_limits(limits)
    request = Request(trust, limits, fake_mode, fake, meta, None, mmap, native, match_symbols, progress)
    request = request._replace(any_rank=any_rank, plain_containers=plain_containers)
    request = _settled(request, real_constants, state_dict, ignore_keys)
    with file_source(file) as source:
        return _load(source, request, device, state_dict)


def _load(source: Source, request: Request, device: Placement, weights: Weights | None) -> Any:
    def read() -> Any:
        payload = read_payload(source, request.limits, meta=request.meta)
        check_native(payload, native=request.native, moves=device is not None)
        if not request.any_rank:
            require_own_rank(payload)
        if request.plain_containers:
            make_containers_plain(payload.tables, request.trust)
            return _build(payload, request, device, weights)
        with offering_plain_containers(payload.tables):
            return _build(payload, request, device, weights)

    # The tables are freed when read() returns, before the collector could scan them.
    return run_undisturbed(read)


def _build(payload: Payload, request: Request, device: Placement, weights: Weights | None) -> Any:
    request.trust.require(payload.tables)
    payload, move = retarget(payload, device, request.limits, fake=request.fake)
    if weights is not None:
        request = _with_weights(request, payload, weights)
    if device is None and (compiled := load_kernels_first(payload, request)) is not None:
        return compiled

    def finish(decoder: Decoder, left_out: dict[str, str]) -> None:
        move(decoder)
        warn_left_out(left_out)

    return decode(payload, request, finish)


def _with_weights(request: Request, payload: Payload, weights: Weights) -> Request:
    if payload.tables.externals is None:
        if weights:
            raise has_its_weights()
        return request
    rename: Callable[[str], str] = str
    if isinstance(weights, Renamed):
        rename, weights = renamer(weights.rename), weights.weights
        weights = {rename(key): value for key, value in weights.items()} if isinstance(weights, Mapping) else weights
    checkpoint = None if isinstance(weights, Mapping) else Checkpoint(weights, rename)
    if checkpoint is not None:
        weights = read_checkpoint(checkpoint, payload.tables, fake=request.fake, mapped=request.mmap)
    assert isinstance(weights, Mapping)

    def read(keys: Collection[str]) -> Mapping[str, object]:
        return checkpoint.read(dict.fromkeys(keys), mapped=True) if checkpoint else {key: weights[key] for key in keys}

    names = () if request.fake else checkpoint.names() if checkpoint else weights
    require_same_prefix(dict(payload.tables.externals), names)
    duplicates = check_unused_keys(payload.tables, names, read, request.ignore_keys)
    return request._replace(state_dict=weights, duplicates=duplicates)


def untrusted_names(data_or_path: Buffer | File, *, limits: AnyLimits = None) -> list[str]:
    """List what `trusted=` would have to allow for a payload and its example values to load. It imports nothing.

    Args:
        data_or_path: A payload, or a path, URL or binary file that holds one.
        limits: As for `loads`.

    Returns:
        Dotted names, sorted. Those that this process has registered, as operators or pytree types, are not among them.

    Raises:
        PayloadError: As for `loads`.
        FileError: The file cannot be read.
    """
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


def _settled(request: Request, real_constants: bool, weights: object, ignore_keys: object) -> Request:
    """The request once it is checked, and the fake mode that is active has had its say."""
    if request.fake_mode is not None and not isinstance(request.fake_mode, FAKE_MODE_TYPES):
        kind = type(request.fake_mode).__name__
        raise UsageError(f"fake_mode must be a FakeTensorMode, not {kind}", remedy="Pass the others by keyword.")
    if not isinstance(weights, Mapping | str | os.PathLike | Renamed | None):
        raise UsageError(
            f"state_dict must be a mapping or a path, not {type(weights).__name__}",
            remedy="Pass model.state_dict(), a safetensors file or the model's folder.",
        )
    patterns = (
        tuple(ignore_keys) if isinstance(ignore_keys, Iterable) and type(ignore_keys) is not str else (ignore_keys,)
    )
    if not all(type(pattern) is str for pattern in patterns):
        raise UsageError(
            f"ignore_keys={ignore_keys!r:.100} is not understood", remedy="Pass keys or patterns, as text."
        )
    flags = {name: getattr(request, name) for name in _FLAGS}
    for name, flag in {**flags, "real_constants": real_constants}.items():
        if flag not in (True, False):
            raise UsageError(f"{name}={flag!r} is not a boolean", remedy="Pass True or False.")
    if request.fake and real_constants:
        raise UsageError("fake=True and real_constants=True contradict each other", remedy="Pass one of them.")
    _checked(request.progress)
    active = active_fake_mode()
    return request._replace(
        fake_mode=active if request.fake_mode is None else request.fake_mode,
        fake=request.fake or (active is not None and not real_constants),
        real_constants=real_constants,
        ignore_keys=patterns,
    )


class _Dump:
    """`GraphPickler.dump(obj, file)` on the class, and on an instance that has its file, `dump(obj)` as in pickle."""

    def __get__(self, instance: "GraphPickler | None", cls: "type[GraphPickler]") -> Callable[..., None]:
        def to_file(
            obj: object, file: File, options: Options | None = None, *, progress: Progress | None = None
        ) -> None:
            """As `graphpickle.dump`, with this class's `reducer_override`."""
            reducer = _reducer_for(cls, options) if instance is None else instance.reducer_override
            _dump_reducing(obj, file, options, reducer, progress)

        if instance is None or instance.file is None:
            return to_file
        return functools.partial(to_file, file=instance.file, options=instance.options)


class GraphPickler:
    """`dumps`, `dump`, `loads`, `load` and `debug_dumps` in the form that torch's own GraphPickler has.

    A subclass may define `reducer_override`.

    Args:
        file: Where the instance's `dump(obj)` writes.
        options: How it saves.

    Raises:
        UsageError: `options` is not graphpickle's `Options`.
    """

    file: File | None = None  # also for a subclass that does not call __init__

    def __init__(self, file: File | None = None, options: Options | None = None) -> None:
        self.file, self.options = file, _as_options(options)

    def reducer_override(self, obj: object) -> Any:
        """Say how to save a value that has no encoder of its own.

        Args:
            obj: The value.

        Returns:
            What `__reduce__` would, or NotImplemented to decline. A load needs the returned function in `trusted=`.
        """
        return NotImplemented

    @classmethod
    def dumps(cls, obj: object, options: Options | None = None, *, progress: Progress | None = None) -> bytes:
        """As `graphpickle.dumps`, with this class's `reducer_override`."""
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
        """As `graphpickle.debug_dumps`, with this class's `reducer_override`."""
        return first_refusal(obj, options, _reducer_for(cls, options), max_depth, verbose)

    dump = _Dump()
    loads = staticmethod(loads)
    load = staticmethod(load)


_DECLINES_ALL = GraphPickler.reducer_override


def _reducer_for(cls: type[GraphPickler], options: Options | None) -> Reducer | None:
    return None if cls.reducer_override is _DECLINES_ALL else cls(io.BytesIO(), options).reducer_override
