"""The tensor tables into strided tensors, real or fake."""

from typing import Any, NamedTuple

import torch

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.tensors.fake_world import FakeWorld
from graphpickle._codec.tensors.symbols import SymbolReader
from graphpickle._codec.values.constants import parse_device, torch_constant
from graphpickle._format.dtypes import ITEM_SIZES
from graphpickle._format.tables import CONJUGATE, NEGATIVE, NOT_LEAF, PARAMETER, REQUIRES_GRAD, Layout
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
    built: list[torch.Tensor] = []
    fake = _FakeBuilder(decoder, views) if type(None) in map(type, memories) else None
    unclaimed = set(range(len(memories)))
    for layout, storage, back in zip(tables.tensor_layouts, tables.tensor_storages, tables.tensor_bases, strict=True):
        memory = memories[storage]
        if memory is None:
            built.append(fake.build(layout, storage, built[-back] if back else None))  # type: ignore[union-attr]
            continue
        view = views[layout]
        is_whole = storage in unclaimed and memory.dtype is not torch.uint8
        unclaimed.discard(storage)
        built.append(with_flags(memory if is_whole else real_view(memory, view), view.flags))
    return built


class _FakeBuilder:
    def __init__(self, decoder: Decoder, views: list[View]) -> None:
        self._tables, self._views = decoder.tables, views
        self._extents = decoder.part(SymbolReader).extents
        self._maker = fakes.fake_maker(decoder.part(FakeWorld).mode())
        self._sized_storages: dict[int, torch.UntypedStorage] = {}
        self._prototypes: dict[tuple[int, int], tuple[torch.Tensor, torch.device]] = {}
        self._first_views: dict[int, tuple[torch.Tensor, torch.device, int]] = {}

    def build(self, layout: int, storage: int, base: torch.Tensor | None) -> torch.Tensor:
        view = self._views[layout]
        first = self._first_views.get(storage)
        if first is None:
            key = (layout, self._tables.storages[storage])
            prototype, device = self._prototypes.get(key) or self._add_prototype(*key)
            meta = self._maker.on_new_storage(prototype)
            self._first_views[storage] = meta, device, layout
        else:
            meta, device, first_layout = first
            if meta.dtype is not view.dtype:
                meta = fakes.meta_view(meta.untyped_storage(), view.dtype, *view.geometry)
            elif first_layout != layout:
                meta = meta.as_strided(*view.geometry)
        if base is None and not view.flags:
            return self._maker.wrap(meta, device)
        return self._build_with_flags(meta, device, view, base)

    def _add_prototype(self, layout: int, kind: int) -> tuple[torch.Tensor, torch.device]:
        _, device, nbytes, _ = self._tables.storage_kinds[kind]
        if nbytes not in self._sized_storages:
            self._sized_storages[nbytes] = fakes.meta_storage(*self._extents((nbytes,)))
        view = self._views[layout]
        prototype = fakes.meta_view(self._sized_storages[nbytes], view.dtype, *view.geometry), parse_device(device)
        self._prototypes[layout, kind] = prototype
        return prototype

    def _build_with_flags(self, meta: torch.Tensor, device: torch.device, view: View, base: Any) -> torch.Tensor:
        flags = view.flags
        if flags & _LAZY_BITS:
            meta = meta.detach()
            tensors.set_lazy_bits(meta, bool(flags & CONJUGATE), bool(flags & NEGATIVE))
        has_history = bool(flags & NOT_LEAF) and fakes.autograd_works_on(device)
        if base is None:
            fake = self._maker.wrap(meta, device)
            fake = self._maker.with_history(fake) if has_history else fake
        else:
            with torch.set_grad_enabled(has_history or not base.requires_grad):
                if has_history and not base.requires_grad:  # an earlier view of the base was what required it
                    base = self._maker.view(base, meta, device, view.geometry).requires_grad_()
                fake = self._maker.view(base, meta, device, view.geometry)
        if flags & REQUIRES_GRAD and not fake.requires_grad:
            fake.requires_grad_()
        return tensors.as_parameter(fake, fake.requires_grad) if flags & PARAMETER and fake.is_leaf else fake
