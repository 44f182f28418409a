"""Checks of the tensor tables: every view lies inside its storage."""

from graphpickle._format.tables import (
    CONJUGATE,
    DATA,
    EXTERNAL,
    FAKE,
    ITEM_SIZES,
    META,
    NOT_LEAF,
    QUANTIZED_DTYPES,
    REQUIRES_GRAD,
    Layout,
    StorageKind,
    Tables,
)
from graphpickle._format.validate.values import DEVICE, require_indices
from graphpickle.errors import InvalidPayloadError

_MAX_RANK = 1024
_MAX_EXTENT = (1 << 63) - 1


def validate_tensor_rows(tables: Tables) -> None:
    for layout in tables.layouts:
        _validate_layout(layout, tables)
    for kind in tables.storage_kinds:
        _validate_storage_kind(kind, tables)
    require_indices(tables.storages, len(tables.storage_kinds), "a kind of storage")
    require_indices(tables.tensor_layouts, len(tables.layouts), "a layout")
    require_indices(tables.tensor_storages, len(tables.storages), "a storage")
    if not len(tables.tensor_layouts) == len(tables.tensor_storages) == len(tables.tensor_bases):
        raise InvalidPayloadError("the tensor columns differ in length")
    if len(set(tables.tensor_storages)) != len(tables.storages):
        raise InvalidPayloadError("a storage belongs to no tensor")
    if any(tables.tensor_bases):
        _validate_bases(tables)


def validate_views(tables: Tables) -> None:
    kinds = map(tables.storages.__getitem__, tables.tensor_storages)
    for layout_index, kind_index in set(zip(tables.tensor_layouts, kinds, strict=True)):
        validate_view(tables.layouts[layout_index], tables.storage_kinds[kind_index])


def elements_reached(shape: tuple[int, ...], stride: tuple[int, ...], offset: int) -> int:
    """How many elements a storage must have for this view of it."""
    if 0 in shape:
        return 0
    return offset + 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _validate_layout(layout: Layout, tables: Tables) -> None:
    if layout.dtype not in ITEM_SIZES or layout.dtype in QUANTIZED_DTYPES:
        raise InvalidPayloadError(f"{layout.dtype!r} is not a dtype that this graphpickle knows")
    if not (
        type(layout.shape) is type(layout.stride) is tuple and len(layout.shape) == len(layout.stride) <= _MAX_RANK
    ):
        raise InvalidPayloadError("a tensor's shape and strides do not match")
    if type(layout.flags) is not int or not 0 <= layout.flags < 32:
        raise InvalidPayloadError("a tensor has unknown flags")
    is_complex = "complex" in layout.dtype
    if (layout.flags & CONJUGATE and not is_complex) or (
        layout.flags & (REQUIRES_GRAD | NOT_LEAF) and not (is_complex or "float" in layout.dtype)
    ):
        raise InvalidPayloadError("a tensor has flags that its dtype rules out")
    for extent in (*layout.shape, *layout.stride, layout.offset):
        _validate_extent(extent, tables)


def _validate_storage_kind(kind: StorageKind, tables: Tables) -> None:
    _validate_extent(kind.nbytes, tables)
    if kind.source not in (DATA, FAKE, EXTERNAL, META) or kind.dtype not in ITEM_SIZES:
        raise InvalidPayloadError("a storage is of an unknown kind")
    if not DEVICE.fullmatch(kind.device) or (kind.source == META and kind.device != "meta"):
        raise InvalidPayloadError(f"{kind.device!r} is not a device for this storage")
    if kind.nbytes < 0 and kind.source != FAKE:
        raise InvalidPayloadError("a real storage has a symbolic size")


def _validate_extent(extent: int, tables: Tables) -> None:
    if type(extent) is not int or not -len(tables.symbolic_numbers) <= extent <= _MAX_EXTENT:
        raise InvalidPayloadError("a size, stride or offset is out of range")
    if extent < 0 and tables.symbolic_numbers[~extent].kind != "int":
        raise InvalidPayloadError("a symbolic size is not an integer")


def validate_view(layout: Layout, kind: StorageKind) -> None:
    if kind.source == FAKE:  # it has no memory to overrun
        return
    if min(*layout.shape, *layout.stride, layout.offset, 0) < 0:
        raise InvalidPayloadError("a real tensor has a symbolic size")
    if elements_reached(layout.shape, layout.stride, layout.offset) * ITEM_SIZES[layout.dtype] > kind.nbytes:
        raise InvalidPayloadError("a tensor reaches outside its storage, which may have been freed or resized")


def _validate_bases(tables: Tables) -> None:
    storages, bases = tables.tensor_storages, tables.tensor_bases
    for index, back in enumerate(bases):
        if back and not (
            0 < back <= index
            and not bases[index - back]
            and storages[index - back] == storages[index]
            and tables.storage_kinds[tables.storages[storages[index]]].source == FAKE
        ):
            raise InvalidPayloadError("a view's base is not an earlier fake tensor of the same storage")
