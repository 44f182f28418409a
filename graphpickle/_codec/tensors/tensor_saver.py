"""Strided tensors into the tensor tables: a layout, a storage, and for a fake view its base."""

from typing import Any

import torch

from graphpickle._codec.encoder import Encoder
from graphpickle._codec.tensors.symbols import SymbolWriter
from graphpickle._codec.torch_private import fake_modes
from graphpickle._codec.values.constants import torch_name
from graphpickle._format.dtypes import ITEM_SIZES
from graphpickle._format.tables import DATA, FAKE, META, NOT_LEAF, REQUIRES_GRAD, Layout, StorageKind
from graphpickle._format.validate.tensors import validate_view
from graphpickle._torch import tensors
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError


class TensorWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._tables = encoder.tables
        self._encoder = encoder
        self._symbols = encoder.part(SymbolWriter)
        self._drops_data = encoder.options.tensors == "fake"
        self._layouts: dict[tuple[Any, ...], int] = {}
        self._kinds: dict[tuple[Any, ...], int] = {}
        self._storages: dict[tuple[int, torch.device], int] = {}
        self._checked_views: set[tuple[int, int]] = set()
        self._has_settings = False
        self.views: list[list[torch.Tensor]] = []  # by storage: the tensors that view it

    def add(self, tensor: torch.Tensor, fake: bool, flags: int, base: int | None = None) -> int:
        """Returns the tensor's operand. `flags` are those that follow from its kind; `base` is an operand."""
        tables = self._tables
        if tensor.requires_grad:
            flags |= REQUIRES_GRAD | (NOT_LEAF if fake and not tensor.is_leaf else 0)
        shape, stride, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        if fake and tensors.has_symbolic_sizes(tensor):
            key: tuple[Any, ...] = (tensor.dtype, flags, self._symbols.extents((*shape, *stride, offset)))
        else:
            key = (tensor.dtype, flags, (*shape, *stride, offset))
        layout = self._layouts.get(key)
        if layout is None:
            layout = self._layouts[key] = self._add_layout(*key)
        identity = (tensors.storage_identity(tensor), tensor.device)
        storage = self._storages.get(identity)
        if storage is None:
            storage = self._storages[identity] = self._add_storage(tensor, identity[1], fake)
        self.views[storage].append(tensor)
        if not fake and (layout, tables.storages[storage]) not in self._checked_views:
            self._check_view(layout, tables.storages[storage])
        index = len(tables.tensor_layouts)
        tables.tensor_layouts.append(layout)
        tables.tensor_storages.append(storage)
        # set_() moves a view to another storage and leaves its _base behind.
        tables.tensor_bases.append(
            index - ~base if base is not None and tables.tensor_storages[~base] == storage else 0
        )
        return ~index

    def _add_layout(self, dtype: torch.dtype, flags: int, extents: tuple[int, ...]) -> int:
        if torch_name(dtype) not in ITEM_SIZES:
            raise UnsupportedValueError(
                f"{dtype} is newer than this graphpickle", remedy="Upgrade it, or view the tensor as uint8."
            )
        rank = len(extents) // 2
        self._tables.layouts.append(Layout(torch_name(dtype), extents[:rank], extents[rank:-1], extents[-1], flags))
        return len(self._tables.layouts) - 1

    def _add_storage(self, tensor: torch.Tensor, device: torch.device, fake: bool) -> int:
        nbytes = tensor.untyped_storage().nbytes()
        if type(nbytes) is not int:
            (nbytes,) = self._symbols.extents((nbytes,))
        key = (fake or (self._drops_data and not tensor.is_meta), device, nbytes, tensor.dtype)
        kind = self._kinds.get(key)
        if kind is None:
            source = FAKE if key[0] else META if tensor.is_meta else DATA
            kind = self._kinds[key] = len(self._tables.storage_kinds)
            self._tables.storage_kinds.append(StorageKind(source, str(device), nbytes, torch_name(tensor.dtype)))
            if fake and not self._has_settings:
                self._has_settings = True
                self._tables.settings.extend(fake_modes.settings_of(tensors.fake_mode_of(tensor)))
        self._tables.storages.append(kind)
        self.views.append([])
        return len(self.views) - 1

    def _check_view(self, layout: int, kind: int) -> None:
        try:
            validate_view(self._tables.layouts[layout], self._tables.storage_kinds[kind])
        except InvalidPayloadError as error:
            raise UnsupportedValueError(
                f"{error.problem}", remedy='Restore its data, or use Options(tensors="fake").'
            ) from None
        self._checked_views.add((layout, kind))
