"""Putting a program on the device that it is compiled for, without that device and without copying its weights."""

import warnings
from typing import TypeVar

import torch
from torch.export import ExportedProgram

from graphpickle._codec.saving import encode
from graphpickle._codec.tensors.host_data import ON_HOST, saved_as
from graphpickle._torch import fakes, tensors
from graphpickle.errors import CompileError, GraphPickleWarning
from graphpickle.options import Options
from graphpickle.pickler import Placement, dumps, loads, untrusted_names

T = TypeVar("T")

_WITHOUT_DATA = Options(tensors="fake")


def has_data(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_meta or tensors.is_fake(saved_as(value)))


def moved(program: ExportedProgram, device: Placement) -> ExportedProgram:
    """A copy on a device that is present."""
    return _copy(program, Options(compress_weights=False), device)


def fake_copy(value: T, device: Placement) -> T:
    """A copy whose tensors are fake. A save writes the data of those that have some in `value`."""
    every = [tensor for views in encode(value, _WITHOUT_DATA).views for tensor in views]
    if not every:
        return value
    originals = list(filter(has_data, every))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the fake tensors on .* requires_grad=False", GraphPickleWarning)
        copy, copies = _copy((value, originals), _WITHOUT_DATA, device)
    for fake, original in zip(copies, originals, strict=True):
        ON_HOST[fake] = saved_as(original)
    if _extent(copy) != _extent(value):
        raise CompileError(
            f"a {type(value).__name__} holds sparse or wrapped tensors or kernels, which need the device to move",
            remedy="Compile on a machine that has the device, with the weights and without a target.",
        )
    if isinstance(copy, ExportedProgram):
        _renew_weights(copy)
    return copy


def _copy(value: T, options: Options, device: Placement) -> T:
    data = dumps(value, options)
    trusted = untrusted_names(data)  # the caller's own
    return loads(data, device=device, fake=options.tensors == "fake", trusted=trusted, any_rank=True)


def _extent(value: object) -> tuple[int, int]:
    """How much data and compiled code a save would write."""
    encoded = encode(value, Options())
    return encoded.data_bytes(), len(encoded.native_frames)


def _renew_weights(program: ExportedProgram) -> None:
    """Give each weight a fake tensor of its own, on the device where the graph expects it.

    One that was fake at export is its node's example value too, which must stay fake when a load binds the weight.
    And a real constant that was put into a program on the meta device has not moved with the graph.
    """
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    expected = {spec.target: examples[spec.arg.name] for spec in program.graph_signature.input_specs}
    storages: dict[int, torch.UntypedStorage] = {}
    renewed: dict[int, torch.Tensor] = {}
    entries = [(held, *entry) for held in (program.state_dict, program.constants) for entry in held.items()]
    for held, key, weight in entries:
        example = expected.get(key)
        if not isinstance(example, torch.Tensor) or (weight in ON_HOST and weight.device == example.device):
            continue
        if id(weight) not in renewed:
            memory = fakes.meta_storage(weight.untyped_storage().nbytes())
            memory = storages.setdefault(tensors.storage_identity(weight), memory)
            renewed[id(weight)] = _like(weight, memory, example.device)
        held[key] = renewed[id(weight)]


def _like(fake: torch.Tensor, memory: torch.UntypedStorage, device: torch.device) -> torch.Tensor:
    meta = fakes.meta_view(memory, fake.dtype, fake.shape, fake.stride(), fake.storage_offset())
    like = fakes.fake_maker(tensors.fake_mode_of(fake)).wrap(meta, device).requires_grad_(fake.requires_grad)
    like = tensors.as_parameter(like, fake.requires_grad) if tensors.is_parameter(fake) else like
    if fake in ON_HOST:
        ON_HOST[like] = ON_HOST[fake]
    return like
