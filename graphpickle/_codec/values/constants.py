"""Numbers, bytes and torch's own constants, with their exact type and bits."""

import struct
from typing import Any

import numpy as np
import torch

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._format.schema import Operand
from graphpickle.errors import (
    Argument,
    DeviceError,
    MissingNameError,
    Phrase,
)

codecs = Codecs()

float_bits = struct.Struct("<d").pack
_TORCH_CONSTANTS = {
    "dtype": torch.dtype,
    "layout": torch.layout,
    "memory_format": torch.memory_format,
    "qscheme": torch.qscheme,
}


@codecs.encodes(int, bool, float, bytes)
def _encode_constant(encoder: Encoder, value: Any) -> Operand:
    if id(value) in encoder.operands:
        return encoder.operands[id(value)]
    kind = type(value)
    if kind is int and not -(1 << 63) <= value < 1 << 63:
        return encoder.intern(("big_int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)))
    # -0.0 == 0.0 and 1 == True, so constants are interned by type and bits, not by equality.
    operand = encoder.intern(("const", value), (kind, float_bits(value) if kind is float else value))
    return encoder.remember(value, operand)


codecs.decodes("const")(lambda _, value: value)
codecs.decodes("big_int")(lambda _, digits: int.from_bytes(digits, "little", signed=True))

codecs.encodes(type(...))(lambda encoder, _: encoder.intern(("ellipsis",)))
codecs.decodes("ellipsis")(lambda _: ...)

codecs.encodes(complex)(lambda encoder, value: encoder.intern(("complex", *encoder.items((value.real, value.imag)))))
codecs.decodes("complex")(lambda _, real, imag: complex(real, imag))

codecs.encodes(bytearray)(
    lambda encoder, value: encoder.shared(value, lambda: ("bytearray", encoder.value(bytes(value))))
)
codecs.decodes("bytearray")(lambda _, data: bytearray(data))


def torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


@codecs.encodes(*_TORCH_CONSTANTS.values())
def _encode_torch_constant(encoder: Encoder, value: Any) -> Operand:
    return encoder.intern((type(value).__name__, torch_name(value)))


def torch_constant(tag: str, name: str) -> Any:
    found = vars(torch).get(name)
    if not isinstance(found, _TORCH_CONSTANTS[tag]):
        raise MissingNameError(f"torch {torch.__version__} has no {tag} {name!r}", remedy="Load it with a newer torch.")
    return found


for _tag in _TORCH_CONSTANTS:
    codecs.decodes(_tag)(lambda _, name, tag=_tag: torch_constant(tag, name))

codecs.encodes(torch.device)(lambda encoder, device: encoder.intern(("device", str(device))))


def parse_device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError:
        raise DeviceError(
            f"the payload uses the device {text!r}, which this torch does not know",
            remedy=Phrase("Pass ", Argument("device", "cpu"), "."),
        ) from None


codecs.decodes("device")(lambda _, text: parse_device(text))


@codecs.encodes(torch.Generator)
def _encode_generator(encoder: Encoder, generator: torch.Generator) -> Operand:
    state = generator.get_state().numpy().tobytes()
    return encoder.shared(generator, lambda: ("generator", *encoder.items((generator.device, state))))


@codecs.decodes("generator")
def _decode_generator(_: Decoder, device: torch.device, state: bytes) -> torch.Generator:
    content = torch.from_numpy(np.frombuffer(state, np.uint8).copy())
    try:
        return torch.Generator(device).set_state(content)
    except RuntimeError as error:
        raise DeviceError(
            f"a saved random generator cannot be restored on {device}", remedy="Load it where it was saved."
        ) from error
