"""Compiled code. Each piece is a frame of its own, which is unpacked only when asked for, and only with native=True.

A `native` row describes a frame, and decodes to a NativeCode without reading it. What holds that row decides: a
compiled region cannot do without its code, while a value that also has a portable form can leave the code unread.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._codec.torch_private import artifacts
from graphpickle._format.payload import Payload
from graphpickle._format.schema import CompiledRegion, Operand, Row
from graphpickle.errors import (
    Argument,
    DeviceError,
    InvalidPayloadError,
    MissingNameError,
    Phrase,
    UnsupportedValueError,
    UntrustedError,
)

codecs = Codecs()

COMPILE_AHEAD = (
    "Save the module that it was made from or, to keep kernels too, "
    "graphpickle.compile(torch.export.export(model, example_inputs))."
)

_FRAME_PREFIX = "native."
_ARTIFACT = "inductor_artifact"


class NativeCode(NamedTuple):
    kind: str  # what reads it
    built_for: dict[str, str]  # such as the version of torch
    read: Callable[[], bytes]  # in a load, it works only until that ends


class NativeFrames(dict[str, bytes]):
    """The frames of one save, by kind."""

    def __init__(self, _: Encoder) -> None:
        super().__init__()


@codecs.encodes(NativeCode)
def _encode_native(encoder: Encoder, code: NativeCode) -> Operand:
    if encoder.in_metadata:
        raise UnsupportedValueError("compiled code in metadata is not saved", remedy="Make it an attribute.")

    def describe() -> Row:
        frames = encoder.part(NativeFrames)
        frame = f"{_FRAME_PREFIX}{len(frames)}"
        frames[frame] = code.read()
        return "native", frame, code.kind, encoder.intern(("fixed_dict", *encoder.pairs(code.built_for)))

    return encoder.shared(code, describe)


@codecs.decodes("native")
def _decode_native(decoder: Decoder, frame: str, kind: str, built_for: dict[str, str]) -> NativeCode:
    container, request = decoder.container, decoder.request
    if not frame.startswith(_FRAME_PREFIX) or frame not in container.frames:
        raise InvalidPayloadError("the frame of some compiled code is missing")

    def read() -> bytes:
        if not request.native:
            raise _needs_native()
        return container.frame(frame, request.limits)

    return NativeCode(kind, dict(built_for), read)


def _needs_native() -> UntrustedError:
    return UntrustedError(
        [],
        problem="the payload holds compiled code, which runs as it loads",
        remedy=Phrase("If you trust its source as you would a program's, pass ", Argument("native", True), "."),
    )


def check_native(payload: Payload, *, native: bool, moves: bool) -> None:
    """Before anything is imported or built."""
    has_frames = any(kind.startswith(_FRAME_PREFIX) for kind in payload.container.frames)
    if not (has_frames and any(payload.tables.each(CompiledRegion))):
        return
    if not native:
        raise _needs_native()
    if moves:
        raise DeviceError(
            "a compiled region runs only on the device that it was compiled for",
            remedy=Phrase("Load it without ", Argument("device"), ", or save the graph before it is compiled."),
        )


def encode_compiled_region(encoder: Encoder, target: object) -> int | None:
    artifact = artifacts.artifact_behind(target)
    if artifact is None or encoder.in_provenance:
        return None
    code = NativeCode(
        _ARTIFACT, {"torch": str(torch.__version__)}, functools.partial(artifacts.artifact_bytes, artifact)
    )
    return encoder.shared(target, lambda: ("compiled_region", *encoder.items((code, artifact is not target))))


@codecs.decodes("compiled_region")
def _decode_compiled_region(_: Decoder, code: NativeCode, is_wrapped: bool) -> object:
    if code.kind != _ARTIFACT:
        raise InvalidPayloadError("a compiled region holds code of another kind")
    if (version := code.built_for.get("torch")) != str(torch.__version__):
        raise MissingNameError(
            f"a region was compiled for torch {version!r:.100}, and this is torch {torch.__version__}",
            remedy="Load it with that torch, or compile it again.",
        )
    return artifacts.make_artifact(code.read(), is_wrapped)
