"""Checked tables to objects."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphpickle._codec import origins
from graphpickle._codec.builtin import CODECS
from graphpickle._codec.decoder import TORCH_REFUSALS, Decoder, Request, refusal_of
from graphpickle._codec.graphs.compiled import KernelReader
from graphpickle._codec.graphs.metadata import read_metadata
from graphpickle._codec.saving import own_frames
from graphpickle._codec.tensors.externals import Externals
from graphpickle._codec.tensors.fake_world import FakeWorld
from graphpickle._codec.tensors.storage_loader import StorageLoader
from graphpickle._codec.tensors.storages import storage_bytes
from graphpickle._codec.tensors.tensor_loader import build_tensors, decode_layouts
from graphpickle._codec.tensors.unused_keys import require_same_values
from graphpickle._codec.torch_private.compilation import attach_links
from graphpickle._codec.values.references import ResolvedNames, resolve_names
from graphpickle._format import schema
from graphpickle._format.payload import Payload
from graphpickle._torch import mkl
from graphpickle._torch.modes import without_torch_function

Finish = Callable[[Decoder, dict[str, str]], None]
"""Gets the decoder, and the metadata that was left out."""


def decode(payload: Payload, request: Request, finish: Finish, loaded: Sequence[torch.Tensor] | None = None) -> Any:
    """If anything fails, the fake mode is restored. `loaded` are the structure's tensors, if they are built already."""
    tables = payload.tables
    decoder = Decoder(payload, CODECS, request)
    try:
        resolve_names(decoder, payload.container.torch_version)
        if loaded is None:
            _decode_tensors(decoder, payload, request)
        else:
            _decode_tensors_beside(decoder, loaded)
        decoder.decode(0, tables.structure_lengths["values"])
        if loaded is None:
            require_same_values(request.duplicates, decoder.value)
        left_out = read_metadata(decoder, only=None if request.meta else "val") if payload.has_metadata else {}
        for check in decoder.final_checks:
            check()
        _pack_mkl_weights(decoder)
        for shell, links in origins.own_links(payload.container.checksum).items():
            attach_links(decoder.objects[shell], links)
        root = decoder.value(tables.root)
        decoder.part(Externals).load_computed_keys(root)
        finish(decoder, left_out)
        decoder.part(KernelReader).start_programs(own_frames())
    except BaseException:
        decoder.part(FakeWorld).undo()
        raise
    decoder.release()
    return root


def _pack_mkl_weights(decoder: Decoder) -> None:
    names = decoder.part(ResolvedNames)
    if ("operator", mkl.LINEAR) in names or ("operator", f"{mkl.LINEAR}.default") in names:
        for shell, _ in decoder.tables.each(schema.GraphModule):
            with refusal_of("a weight that is packed for MKL", *TORCH_REFUSALS):
                mkl.pack_again(decoder.objects[shell])


def _decode_tensors(decoder: Decoder, payload: Payload, request: Request) -> None:
    views, externals = decode_layouts(decoder), decoder.part(Externals)
    with without_torch_function():
        externals.accept(request.state_dict, views)
        memories: list[Any] = [None] * len(payload.tables.storages)
        adopted = {}
        if not request.fake:
            memories = StorageLoader(payload, views, request.progress).load(mmap=request.mmap)
            adopted = externals.bind_storages(views, memories)
        with refusal_of("a tensor", *TORCH_REFUSALS, AssertionError):  # as for a symbol that has no range
            decoder.objects += reversed(build_tensors(decoder, views, memories))
    for operand, tensor in adopted.items():
        decoder.objects[operand] = tensor


def _decode_tensors_beside(decoder: Decoder, loaded: Sequence[torch.Tensor]) -> None:
    """All other storages are fake."""
    memories: list[Any] = [None] * len(decoder.tables.storages)
    with without_torch_function(), refusal_of("a tensor", *TORCH_REFUSALS, AssertionError):
        for tensor, storage in zip(loaded, decoder.tables.tensor_storages, strict=False):
            memories[storage] = storage_bytes(tensor)
        built = build_tensors(decoder, decode_layouts(decoder), memories)
    decoder.objects += reversed([*loaded, *built[len(loaded) :]])
