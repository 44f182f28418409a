"""The tensor tables into strided tensors, real or fake."""

import functools
import itertools
from collections.abc import Callable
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


def build_tensors(decoder: Decoder, views: list[View], memories: list[Any]) -> list[torch.Tensor]:
    """`memories` has None for a fake storage. For a real one it has its bytes, or its first tensor."""
    layouts, storages, bases = (
        decoder.tables.tensor_layouts,
        decoder.tables.tensor_storages,
        decoder.tables.tensor_bases,
    )
    is_fake = [memories[storage] is None for storage in storages]
    if all(is_fake):
        return _build_fakes(decoder, views, layouts, storages, bases)
    fakes_before = [0, *itertools.accumulate(is_fake)]
    rows = list(itertools.compress(itertools.count(), is_fake))
    built_fakes = _build_fakes(
        decoder,
        views,
        [layouts[row] for row in rows],
        [storages[row] for row in rows],
        [fakes_before[row] - fakes_before[row - bases[row]] for row in rows],
    )
    built, claimed, next_fake = [], set(), iter(built_fakes).__next__
    for layout, storage in zip(layouts, storages, strict=True):
        memory, view = memories[storage], views[layout]
        if memory is None:
            built.append(next_fake())
            continue
        if storage in claimed or memory.dtype is torch.uint8:
            memory = real_view(memory, view)
        claimed.add(storage)
        built.append(with_flags(memory, view.flags) if view.flags else memory)
    return built


def _build_fakes(
    decoder: Decoder, views: list[View], layouts: list[int], storages: list[int], bases: list[int]
) -> list[torch.Tensor]:
    """From the fake tensors' columns. All are stamped as plain leaves, and then those that are more get the rest."""
    if not layouts:
        return []
    maker = fakes.fake_maker(decoder.part(FakeWorld).mode())
    prototype_of = _prototypes(decoder, views)
    prototypes = list(map(prototype_of, layouts, map(decoder.tables.storages.__getitem__, storages)))
    built = maker.leaves(prototypes, storages)
    if any(bases) or any(views[layout].flags for layout in set(layouts)):
        for row, (layout, back) in enumerate(zip(layouts, bases, strict=True)):
            if back or views[layout].flags:
                base, prototype = built[row - back] if back else None, prototypes[row]
                leaf, built[row] = [built[row]], prototype.meta  # so that the list alone holds the leaf
                built[row] = _finish_fake(maker, leaf, prototype, storages[row], views[layout], base)
    return built


def _prototypes(decoder: Decoder, views: list[View]) -> Callable[[int, int], fakes.Prototype]:
    """Gives the prototype for a layout and a kind of storage."""
    tables, extents = decoder.tables, decoder.part(SymbolReader).extents
    device_of = functools.cache(parse_device)
    blank_of = functools.cache(lambda nbytes: fakes.meta_bytes(*extents((nbytes,))))

    @functools.cache
    def prototype_of(layout: int, kind: int) -> fakes.Prototype:
        view, (_, device, nbytes, _) = views[layout], tables.storage_kinds[kind]
        meta = fakes.meta_view(blank_of(nbytes).untyped_storage(), view.dtype, *view.geometry)
        if view.flags & _LAZY_BITS:
            tensors.set_lazy_bits(meta, bool(view.flags & CONJUGATE), bool(view.flags & NEGATIVE))
        # A clone would do arithmetic with symbolic sizes, and would resolve the lazy bits.
        is_plain = view.span is not None and 0 < view.span <= nbytes and not view.flags & _LAZY_BITS
        return fakes.Prototype(meta, meta if is_plain else blank_of(nbytes), device_of(device))

    return prototype_of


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
