"""Example inputs and metadata carry only their own elements: `records[:2]` does not take the data set with it.

Any other storage is saved whole, since a graph can reach all of it with as_strided.
"""

import dataclasses
from collections.abc import Iterator

import torch

from graphpickle._codec.tensors.storage_saver import view_like
from graphpickle._codec.tensors.storages import copy_values
from graphpickle._codec.tensors.tensor_saver import StandIns, view_key
from graphpickle._format import schema
from graphpickle._format.schema import Operand
from graphpickle._format.tables import DATA, Tables
from graphpickle._format.validate.reach import reached_from
from graphpickle._format.validate.tensors import elements_reached

_NOTABLE_BYTES = 1 << 16


def trimmed_examples(tables: Tables, views: list[list[torch.Tensor]]) -> StandIns:
    """A tensor to save in place of each example whose storage holds more. `views` has the tensors on each storage."""
    partial = [storage for storage in _example_storages(tables) if not _is_filled(tables, storage, views[storage])]
    if not partial:
        return {}
    whole = _storages_of_other_tensors(tables)
    return {
        view_key(old): (old, new)
        for storage in partial
        if storage not in whole
        for old, new in _trimmed(views[storage])
    }


def unviewed_bytes(tables: Tables, views: list[list[torch.Tensor]]) -> int:
    """How much data a graph's payload holds in large storages that its tensors view less than half of."""
    large = {
        index: kind.nbytes
        for index, kind in enumerate(tables.storage_kinds)
        if kind.source == DATA and kind.nbytes > _NOTABLE_BYTES
    }
    total = 0
    for storage, kind in enumerate(tables.storages) if large and tables.graphs else ():
        if kind in large and (viewed := sum(view.nbytes for view in views[storage])) < large[kind] // 2:
            total += large[kind] - viewed
    return total


def _example_tensors(tables: Tables) -> set[Operand]:
    """The tensors in the example inputs of programs."""
    inputs = {program.example_inputs for _, program in tables.each(schema.Program)} - {None}
    return {operand for operand in reached_from(tables, inputs) if tables.tag(operand) == "tensor"} if inputs else set()


def _example_storages(tables: Tables) -> list[int]:
    real = {index for index, kind in enumerate(tables.storage_kinds) if kind.source == DATA and kind.nbytes}
    if not real:
        return []
    in_metadata = range(tables.structure_lengths["storages"], len(tables.storages))
    found = {*in_metadata} if real.intersection(tables.storages[in_metadata.start :]) else set()
    found.update(tables.tensor_storages[~operand] for operand in _example_tensors(tables) if type(operand) is int)
    return sorted(storage for storage in found if tables.storages[storage] in real)


def _storages_of_other_tensors(tables: Tables) -> set[int]:
    """Those with a tensor that is no example, or that a module, a graph or a program's weights hold as well."""
    structure = dataclasses.replace(tables, node_metadata=[], module_metadata=[])
    holders: set[Operand] = {*tables.operands_of(schema.Shell, schema.GraphValue)}
    holders.update(part for _, row in tables.each(schema.Program) for part in (row.state_dict, row.constants))
    examples = _example_tensors(tables) - reached_from(structure, holders)
    in_structure = tables.tensor_storages[: tables.structure_lengths["tensor_storages"]]
    return {storage for tensor, storage in enumerate(in_structure) if ~tensor not in examples}


def _is_filled(tables: Tables, storage: int, views: list[torch.Tensor]) -> bool:
    return any(fills(view, tables.storage_kinds[tables.storages[storage]].nbytes) for view in views)


def fills(tensor: torch.Tensor, nbytes: int) -> bool:
    """Whether the tensor views every byte of a storage of this size."""
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.numel() * tensor.element_size() == nbytes and tensor.detach().permute(by_stride).is_contiguous()


def _trimmed(views: list[torch.Tensor]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each view and its like on a new storage, with the same strides and overlaps. The rest is cut out or zero."""
    alignment = max(view.element_size() for view in views)
    offsets: dict[int, int] = {}
    removed = end = 0
    for view in sorted(views, key=lambda view: view.storage_offset() * view.element_size()):
        size, offset = view.element_size(), int(view.storage_offset())
        if view.numel():
            removed += max(0, offset * size - end) // alignment * alignment
            end = max(end, elements_reached(view.shape, view.stride(), offset) * size)
        offsets[id(view)] = offset - removed // size if view.numel() else 0
    memory = torch.zeros(end - removed, dtype=torch.uint8, device=views[0].device)
    for view in views:
        trimmed = view_like(memory, view, offsets[id(view)])
        copy_values(_as_bytes(trimmed), _as_bytes(view))
        yield view, trimmed


def _as_bytes(view: torch.Tensor) -> torch.Tensor:
    """The bytes of each element, along one more axis: not every dtype can be copied, and none may be converted."""
    size = view.element_size()
    strides = (*(stride * size for stride in view.stride()), 1)
    flat = torch.empty(0, dtype=torch.uint8, device=view.device)
    return flat.set_(view.untyped_storage(), view.storage_offset() * size, (*view.shape, size), strides)  # type: ignore[call-overload]
