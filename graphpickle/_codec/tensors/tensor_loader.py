"""The tensor tables into strided tensors, real or fake."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.tensors.fake_world import FakeWorld
from graphpickle._codec.tensors.symbols import SymbolReader
from graphpickle._codec.values.constants import parse_device, torch_constant
from graphpickle._format.tables import CONJUGATE, ITEM_SIZES, NEGATIVE, NOT_LEAF, PARAMETER, REQUIRES_GRAD, Layout
from graphpickle._format.validate.tensors import elements_reached
from graphpickle._torch import fakes, tensors

_LAZY_BITS = CONJUGATE | NEGATIVE


class View(NamedTuple):
    """A layout in torch's own terms."""

    dtype: torch.dtype
    geometry: tuple[Any, Any, Any]  # shape, stride, offset
    flags: int
    span: int | None = None  # the bytes that it covers, if it starts its storage and no size is symbolic


def decode_layouts(decoder: Decoder) -> list[View]:
    extents = decoder.part(SymbolReader).extents
    return [
        View(
            torch_constant("dtype", layout.dtype),
            (extents(layout.shape), extents(layout.stride), extents((layout.offset,))[0]),
            layout.flags,
            _span(layout),
        )
        for layout in decoder.tables.layouts
    ]


def _span(layout: Layout) -> int | None:
    if layout.offset or min(*layout.shape, *layout.stride, 0, 0) < 0:
        return None
    return elements_reached(layout.shape, layout.stride, 0) * ITEM_SIZES[layout.dtype]


def real_view(memory: torch.Tensor, view: View) -> torch.Tensor:
    """A new tensor on the storage of `memory`, with no flags set yet."""
    shape, stride, offset = view.geometry
    return torch.empty(0, dtype=view.dtype, device=memory.device).set_(memory.untyped_storage(), offset, shape, stride)  # type: ignore[call-overload]


def with_flags(tensor: torch.Tensor, flags: int) -> torch.Tensor:
    if flags & _LAZY_BITS:
        tensors.set_lazy_bits(tensor, bool(flags & CONJUGATE), bool(flags & NEGATIVE))
    if flags & PARAMETER:
        return tensors.make_subclass(torch.nn.Parameter, tensor, bool(flags & REQUIRES_GRAD))
    return tensor.requires_grad_() if flags & REQUIRES_GRAD else tensor


def build_tensors(decoder: Decoder, views: list[View], memories: list[torch.Tensor | None]) -> list[torch.Tensor]:
    """`memories` has None for a fake storage. For a real one it has its bytes, or its first tensor."""
    tables = decoder.tables
    is_fake = [memories[storage] is None for storage in tables.tensor_storages]
    built = _build_fakes(decoder, views, is_fake) if any(is_fake) else {}
    if len(built) == len(is_fake):
        return list(built.values())
    claimed = set()
    for tensor in itertools.compress(itertools.count(), map(operator.not_, is_fake)):
        storage, view = tables.tensor_storages[tensor], views[tables.tensor_layouts[tensor]]
        memory: Any = memories[storage]
        if storage in claimed or memory.dtype is torch.uint8:
            memory = real_view(memory, view)
        claimed.add(storage)
        built[tensor] = with_flags(memory, view.flags) if view.flags else memory
    return list(map(built.__getitem__, range(len(is_fake))))


def _build_fakes(decoder: Decoder, views: list[View], is_fake: list[bool]) -> dict[int, torch.Tensor]:
    """By their rows. All are stamped as plain leaves first, and then the few that are more than that get the rest."""
    tables, maker = decoder.tables, fakes.fake_maker(decoder.part(FakeWorld).mode())
    rows, layouts, storages = (
        list(itertools.compress(column, is_fake))
        for column in (range(len(is_fake)), tables.tensor_layouts, tables.tensor_storages)
    )
    pairs = list(zip(layouts, map(tables.storages.__getitem__, storages), strict=True))
    prototypes = _prototypes(decoder, views, dict.fromkeys(pairs))
    built = dict(zip(rows, maker.leaves(map(prototypes.__getitem__, pairs), storages), strict=True))
    if any(tables.tensor_bases) or any(views[layout].flags for layout, _ in prototypes):
        for row, pair, storage in zip(rows, pairs, storages, strict=True):
            view, back = views[pair[0]], tables.tensor_bases[row]
            if view.flags or back:
                base = built[row - back] if back else None
                leaf, built[row] = [built[row]], prototypes[pair].meta  # so that the list alone holds the leaf
                built[row] = _finish_fake(maker, leaf, prototypes[pair], storage, view, base)
    return built


def _prototypes(
    decoder: Decoder, views: list[View], pairs: Iterable[tuple[int, int]]
) -> dict[tuple[int, int], fakes.Prototype]:
    """For each pair of a layout and a kind of storage."""
    extents, prototypes = decoder.part(SymbolReader).extents, {}
    device_of = functools.cache(parse_device)
    blank_of = functools.cache(lambda nbytes: fakes.meta_bytes(*extents((nbytes,))))
    for layout, kind in pairs:
        view, (_, device, nbytes, _) = views[layout], decoder.tables.storage_kinds[kind]
        meta = fakes.meta_view(blank_of(nbytes).untyped_storage(), view.dtype, *view.geometry)
        if view.flags & _LAZY_BITS:
            tensors.set_lazy_bits(meta, bool(view.flags & CONJUGATE), bool(view.flags & NEGATIVE))
        prototypes[layout, kind] = fakes.Prototype(meta, blank_of(nbytes), device_of(device))
    return prototypes


def _finish_fake(
    maker: fakes.PlainMaker,
    leaf: list[torch.Tensor],
    prototype: fakes.Prototype,
    storage: int,
    view: View,
    base: torch.Tensor | None,
) -> torch.Tensor:
    flags = view.flags
    has_history = bool(flags & NOT_LEAF) and fakes.autograd_works_on(prototype.device)
    if base is None:
        fake = maker.with_history(leaf.pop()) if has_history else leaf.pop()
    elif base.requires_grad and not has_history:
        with torch.no_grad():
            fake = maker.view(base, leaf, view.geometry)
    else:
        if has_history and not base.requires_grad:  # an earlier view of the base was what required it
            base = maker.view(base, maker.leaves([prototype], [storage]), view.geometry).requires_grad_()
        fake = maker.view(base, leaf, view.geometry)
    if flags & REQUIRES_GRAD and not fake.requires_grad:
        fake.requires_grad_()
    return tensors.as_parameter(fake, fake.requires_grad) if flags & PARAMETER and fake.is_leaf else fake
