"""A CompiledProgram: its ExportedProgram, and a frame for each set of kernels.

graphpickle.compiled is imported only once such a value is met, so that other saves and loads do not depend on it.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.native import NativeCode
from graphpickle._codec.registry import Codecs
from graphpickle._codec.tensors.host_data import saved_as
from graphpickle._format import compression, schema
from graphpickle._format.schema import Operand
from graphpickle.errors import GraphPickleWarning, InvalidPayloadError, UnsupportedValueError

if TYPE_CHECKING:
    from graphpickle.compiled.kernels import KernelSet
    from graphpickle.compiled.program import CompiledProgram

codecs = Codecs()

_HOME = "graphpickle.compiled.program"


def is_compiled(value: object) -> TypeGuard[CompiledProgram]:
    return type(value) is getattr(sys.modules.get(_HOME), "CompiledProgram", None)


class AwaitedWeights(dict[str, torch.Tensor]):
    """By key: the weights that programs were compiled without. They are saved as external, whatever the options."""

    def __init__(self, _: Encoder) -> None:
        super().__init__()

    def add(self, program: ExportedProgram) -> None:
        from graphpickle.compiled.program import needed_weights
        from graphpickle.compiled.weights import is_fake_weight

        for key, weight in needed_weights(program).items():
            if is_fake_weight(saved_as(weight)) and self.setdefault(key, weight) is not weight:
                raise UnsupportedValueError(
                    f"two compiled programs each lack a weight {key!r}, which one state_dict cannot supply",
                    remedy="Save them apart.",
                )


class CompiledWriter:
    def __init__(self, _: Encoder) -> None:
        """Fingerprints put another in its place."""

    def kernel_sets(self, compiled: CompiledProgram) -> list[KernelSet]:
        return compiled.kernel_sets()


@codecs.encodes_instances(f"{_HOME}.CompiledProgram")
def _encode_compiled(encoder: Encoder, compiled: CompiledProgram) -> Operand:
    if not is_compiled(compiled):
        raise UnsupportedValueError("a subclass of CompiledProgram would load as its base", remedy="Save the base.")

    def describe() -> schema.Row:
        kernel_sets = encoder.part(CompiledWriter).kernel_sets(compiled)
        if kernel_sets and encoder.options.tensors != "fake":
            encoder.part(AwaitedWeights).add(compiled.program)
        codes = [NativeCode(schema.KERNELS, *kernel_set) for kernel_set in kernel_sets]
        return "compiled_program", encoder.at(".program", compiled.program), *encoder.items(codes)

    return encoder.shared(compiled, describe)


@codecs.decodes("compiled_program")
def _decode_compiled(decoder: Decoder, program: ExportedProgram, *_: NativeCode) -> CompiledProgram:
    reader, row = decoder.part(KernelReader), schema.CompiledProgram(decoder.tables.values[decoder.position])
    compiled = reader.make(row, lambda: program, program.module_call_graph)
    reader.programs.append(compiled)
    return compiled


def warn_of_misfit(reason: str, stack_level: int) -> None:
    warnings.warn(
        f"the compiled program runs its graph, since its kernels do not fit: {reason}. "
        "To add kernels for this machine, compile it again here.",
        GraphPickleWarning,
        stacklevel=stack_level + 1,
    )


def _is_whole_call(call: object) -> TypeGuard[ModuleCallSignature]:
    if type(call) is not ModuleCallSignature or None in (getattr(call, part, None) for part in ("in_spec", "out_spec")):
        return False
    return [child.type for child in call.in_spec.children()] == [tuple, dict]


class KernelReader:
    """Kernels stay packed. They are kept even by a load that may not run them, so that a save does not lose them."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._frames: set[Operand] = set()
        self._total = 0  # of the frames, unpacked
        self.programs: list[CompiledProgram] = []

    def start_programs(self, stack_level: int) -> None:
        """Once their graphs are whole, and on the devices that were asked for."""
        if not self.programs:
            return
        from graphpickle.compiled.program import devices_of
        from graphpickle.compiled.weights import weights_of

        for compiled in self.programs:
            program = compiled.program
            if self._decoder.request.native:
                weights = weights_of(program.state_dict, program.constants)
                reason = "its tensors are fake" if self._decoder.fake else compiled.start(weights, devices_of(program))
                if reason is not None:
                    warn_of_misfit(reason, stack_level + 1)

    def make(
        self, row: schema.CompiledProgram, get_program: Callable[[], ExportedProgram], calls: Sequence[ModuleCallEntry]
    ) -> CompiledProgram:
        from graphpickle.compiled.program import CompiledProgram

        call = getattr(next(iter(calls), None), "signature", None)
        if not _is_whole_call(call):
            raise InvalidPayloadError("a compiled program does not say how it is called")
        natives = [schema.Native(self._decoder.tables.values[operand]) for operand in row.kernels]  # type: ignore[index]
        for native in natives:
            self._check(native)
        return CompiledProgram(get_program, call, [] if self._decoder.fake else list(map(self._kept, natives)))

    def _check(self, native: schema.Native) -> None:
        if native.kind != schema.KERNELS:
            raise InvalidPayloadError("a compiled program holds code of another kind")
        if native.frame in self._frames:
            raise InvalidPayloadError("two sets of kernels share a frame")
        self._frames.add(native.frame)
        if not all(type(text) is str for text in self._decoder.tables.items(native.built_for)):
            raise InvalidPayloadError("what kernels were built for is not text")

    def _kept(self, native: schema.Native) -> KernelSet:
        from graphpickle.compiled.kernels import KernelSet

        container, limits, frame = self._decoder.container, self._decoder.request.limits, str(native.frame)
        container.check_frame_length(frame, limits)
        length = container.frames[frame].length
        self._total += length
        limits.enforce("max_decompressed_bytes", self._total)
        stored = memoryview(bytes(container.stored_frame(frame)))
        built_for = dict(self._decoder.value(native.built_for))
        return KernelSet(built_for, functools.partial(compression.decompress, stored, length))
