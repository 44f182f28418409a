"""The patches of torch's GraphPickler.

Its methods are replaced, and not the class, so that callers which imported it earlier are reached too, and so that
those which imported it later are let go. Inductor's worker processes keep torch's own pickler: they are not patched,
and their messages are whole compiler states, exchanged with a child of this process.
"""

import contextlib
import contextvars
import copyreg
import enum
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._inductor import compile_fx_ext
from torch._inductor.codecache import BypassFxGraphCache, FxGraphHashDetails
from torch.fx import _graph_pickler

from graphpickle import pickler
from graphpickle._format.container import MAGIC
from graphpickle._torch.fakes import FakeTensorMode
from graphpickle.errors import ForeignPayloadError
from graphpickle.options import Options

TorchPickler: Any = _graph_pickler.GraphPickler
Permissions = Callable[[], tuple[pickler.Trusted, bool]]

_WORKER_MESSAGES = (compile_fx_ext._WireProtocolInput, compile_fx_ext._WireProtocolOutput)
_PACKED_MESSAGES = (compile_fx_ext._WireProtocolPickledInput, compile_fx_ext._WireProtocolPickledOutput)
_CACHE_TAG = "+graphpickle"
_reads_a_worker_message = contextvars.ContextVar("reads_a_worker_message", default=False)


@contextlib.contextmanager
def patched(permissions: Permissions) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        original = _unpatched_copy()
        for name, method in _methods(original, permissions).items():
            stack.enter_context(_replaced(TorchPickler, name, method))
        for message in _PACKED_MESSAGES:
            stack.enter_context(_replaced(message, "deserialize", _reading_with(original, message.deserialize)))
        # torch's caches hold payloads of its pickler, which neither side could read for the other.
        config = torch.compiler.config
        stack.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
        config.cache_key_tag += _CACHE_TAG
        stack.enter_context(_replaced(FxGraphHashDetails, "__init__", _tagging(FxGraphHashDetails.__init__)))
        yield


@contextlib.contextmanager
def _replaced(owner: type, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _tagging(initialize: Callable[..., None]) -> Callable[..., None]:
    """The setting alone is not enough: it holds only in the thread that made it, and until someone sets another."""

    def initialize_tagged(details: Any, *args: object, **kwargs: object) -> None:
        initialize(details, *args, **kwargs)
        details.cache_key_tag = details.cache_key_tag.removesuffix(_CACHE_TAG) + _CACHE_TAG

    return initialize_tagged


def _unpatched_copy() -> Any:
    names = ("dumps", "loads", "reducer_override")
    methods = {name: vars(TorchPickler)[name] for name in names}
    return type(
        "GraphPickler", (TorchPickler,), {**methods, "__init__": TorchPickler.__init__, "dump": TorchPickler.dump}
    )


def _methods(original: Any, permissions: Permissions) -> dict[str, object]:
    def initialize(self: Any, file: io.BytesIO, options: object = None) -> None:
        original.__init__(self, file, options)
        self._graphpickle_file = file

    def dump(self: Any, obj: object) -> None:
        self._graphpickle_file.write(pickler.dumps_reducing(obj, _our_options(self.options), self.reducer_override))

    def dumps(cls: Any, obj: object, options: object = None) -> bytes:
        if isinstance(obj, _WORKER_MESSAGES):
            return original.dumps(obj, options)
        instance = cls(io.BytesIO(), options)
        return pickler.dumps_reducing(obj, _our_options(instance.options), instance.reducer_override)

    def loads(data: bytes, fake_mode: FakeTensorMode) -> object:
        if _reads_a_worker_message.get():
            return original.loads(data, fake_mode)
        if bytes(data[:1]) == pickle.PROTO:
            raise _old_payload()
        trusted, native = permissions()
        # torch's caches share a graph between the ranks that traced the same one, and cannot pass any_rank themselves.
        return pickler.loads(
            data, fake_mode, trusted=trusted, native=native, real_constants=True, match_symbols=True, any_rank=True
        )

    def debug_dumps(
        cls: Any, obj: object, options: object = None, *, max_depth: int = 80, verbose: bool = True, **_: object
    ) -> str | None:
        instance = cls(io.BytesIO(), options)
        ours = _our_options(instance.options, raises_as_torch_does=False)
        return pickler.first_refusal(obj, ours, instance.reducer_override, max_depth, verbose)

    return {
        "__init__": initialize,
        "dump": dump,
        "dumps": classmethod(dumps),
        "loads": staticmethod(loads),
        "debug_dumps": classmethod(debug_dumps),
        "reducer_override": _reduce_as_pickle_would,
    }


def _old_payload() -> ForeignPayloadError:
    error = ForeignPayloadError(
        "this is a pickle, as torch's own GraphPickler writes, and replace_torch_pickler() unpickles nothing",
        remedy="Delete it, so that it is made again; or if you trust it, load it before replacing and save it after.",
    )
    error.kind = "pickle"
    return error


def _reduce_as_pickle_would(_: object, obj: Any) -> Any:
    """torch's pickler saves any class that has a __reduce__ of its own or in copyreg. What that names needs trust."""
    kind = type(obj)
    if kind in copyreg.dispatch_table:
        reduced = copyreg.dispatch_table[kind](obj)
        return NotImplemented if isinstance(reduced, str) else reduced
    has_own = kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__
    if not has_own or isinstance(obj, type | enum.Enum | tuple | torch.Tensor):
        return NotImplemented
    reduced = obj.__reduce_ex__(2)
    return NotImplemented if isinstance(reduced, str) else reduced


def _our_options(options: Any, raises_as_torch_does: bool = True) -> Options:
    if isinstance(options, Options):
        return options
    accepts = options.ops_filter

    def accepts_or_bypasses(name: str) -> bool:
        if not accepts(name):  # torch's caches catch this, and compile without saving
            raise BypassFxGraphCache(f"ops_filter refuses {name}")
        return True

    return Options(
        ops_filter=accepts_or_bypasses if accepts and raises_as_torch_does else accepts,
        node_metadata_key_filter=options.node_metadata_key_filter,
        ignore_raw_node=getattr(options, "ignore_raw_node", False),
    )


def _reading_with(original: Any, deserialize: Callable[..., Any]) -> Callable[..., Any]:
    def read(*args: object, **kwargs: object) -> object:
        token = _reads_a_worker_message.set(True)
        try:
            message = deserialize(*args, **kwargs)
        finally:
            _reads_a_worker_message.reset(token)
        _convert_inner_payload(original, getattr(message, "graph", None))
        return message

    return read


def _convert_inner_payload(original: Any, compiled: Any) -> None:
    """A worker's reply can hold a payload that torch loads only later, when we could not tell it from an old one."""
    payload = getattr(compiled, "_serialized_original_gm", None)
    if payload is not None and not payload.startswith(MAGIC):
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        graph = original.loads(payload, FakeTensorMode(shape_env=ShapeEnv()))
        compiled._serialized_original_gm = pickler.dumps(graph)
