"""Strided tensors into the tensor tables: a layout, a storage, and for a fake view its base."""

from typing import NamedTuple, TypeVar

import torch

from graphpickle._codec.encoder import Encoder
from graphpickle._codec.tensors.host_data import ON_HOST
from graphpickle._codec.tensors.symbols import SymbolWriter
from graphpickle._codec.torch_private import fake_modes
from graphpickle._codec.values.constants import torch_name
from graphpickle._format.tables import DATA, FAKE, ITEM_SIZES, META, NOT_LEAF, REQUIRES_GRAD, Layout, StorageKind
from graphpickle._format.validate.tensors import validate_view
from graphpickle._torch import tensors
from graphpickle.errors import InvalidPayloadError, UnsupportedValueError

T = TypeVar("T")
Size = int | torch.SymInt
StandIns = dict[tuple[object, ...], tuple[torch.Tensor, torch.Tensor]]
"""By view_key(): a tensor, kept so that its key stays its own, and the one whose memory is saved in its place."""


def view_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Unlike id(), the same each time that a tensor is taken apart into new views."""
    return tensors.storage_identity(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


class _Form(NamedTuple):
    """The rows for the tensors of one description."""

    layout: int
    kinds: dict[object, int]  # by size: that of a storage whose first tensor is such


def _intern(row: T, numbers: dict[T, int], table: list[T]) -> int:
    if row not in numbers:
        numbers[row] = len(table)
        table.append(row)
    return numbers[row]


class TensorWriter:
    def __init__(self, encoder: Encoder) -> None:
        self._tables = encoder.tables
        self._encoder = encoder
        self._symbols = encoder.part(SymbolWriter)
        self._drops_data = encoder.options.tensors == "fake"
        self._forms: dict[tuple[object, ...], _Form] = {}
        self._has_host_data = bool(ON_HOST) and not self._drops_data
        self._layouts: dict[Layout, int] = {}
        self._kinds: dict[StorageKind, int] = {}
        self._storages: dict[tuple[torch.UntypedStorage, torch.device], int] = {}  # each has one Python object
        self._checked_views: set[tuple[int, int]] = set()
        self._has_settings = False
        self.views: list[list[torch.Tensor]] = []  # by storage: the tensors that view it
        self.stand_ins: StandIns = {}

    def add(self, tensor: torch.Tensor, fake: bool, flags: int, base: int | None = None) -> int:
        """Returns the tensor's operand. `flags` are those that follow from its kind; `base` is an operand."""
        if tensor.requires_grad:
            flags |= REQUIRES_GRAD | (NOT_LEAF if fake and not tensor.is_leaf else 0)
        device = tensor.device
        if fake and self._has_host_data and tensor in ON_HOST:
            tensor, fake, base = ON_HOST[tensor], False, None
        if self.stand_ins and not fake:
            self._encoder.keep_alive.append(tensor)
            _, tensor = self.stand_ins.get(view_key(tensor), (tensor, tensor))
        dtype, memory = tensor.dtype, tensor.untyped_storage()
        sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
        is_symbolic = fake and tensors.has_symbolic_sizes(tensor)
        # A model has few such descriptions, so all that follows from one is worked out once.
        key = (fake, flags, dtype, device, fake_modes.size_identities(sizes) if is_symbolic else sizes)
        layout, kinds = self._forms.get(key) or self._forms.setdefault(
            key, _Form(self._layout(dtype, flags, sizes), {})
        )
        tables, views = self._tables, self.views
        storage = self._storages.setdefault((memory, device), len(views))
        if storage < len(views):
            views[storage].append(tensor)
            kind = tables.storages[storage]
        else:
            nbytes = memory.nbytes()
            size = nbytes if type(nbytes) is int else fake_modes.size_identities((nbytes,))
            kind = kinds[size] if size in kinds else kinds.setdefault(size, self._kind(tensor, device, nbytes, fake))
            views.append([tensor])
            tables.storages.append(kind)
        if not fake and (layout, kind) not in self._checked_views:
            self._check_view(layout, kind)
        index = len(tables.tensor_layouts)
        tables.tensor_layouts.append(layout)
        tables.tensor_storages.append(storage)
        # set_() moves a view to another storage and leaves its _base behind.
        tables.tensor_bases.append(
            index - ~base if base is not None and tables.tensor_storages[~base] == storage else 0
        )
        return ~index

    def _layout(self, dtype: torch.dtype, flags: int, sizes: tuple[Size, ...]) -> int:
        if torch_name(dtype) not in ITEM_SIZES:
            raise UnsupportedValueError(
                f"{dtype} is newer than this graphpickle", remedy="Upgrade it, or view the tensor as uint8."
            )
        self._encoder.keep_alive.append(sizes)  # keys hold the id() of the symbolic ones
        extents, rank = self._symbols.extents(sizes), len(sizes) // 2
        layout = Layout(torch_name(dtype), extents[:rank], extents[rank:-1], extents[-1], flags)
        return _intern(layout, self._layouts, self._tables.layouts)

    def _kind(self, tensor: torch.Tensor, device: torch.device, nbytes: Size, fake: bool) -> int:
        if fake and not self._has_settings:
            self._has_settings = True
            self._tables.settings.extend(fake_modes.settings_of(tensors.fake_mode_of(tensor)))
        source = FAKE if fake or (self._drops_data and not tensor.is_meta) else META if tensor.is_meta else DATA
        self._encoder.keep_alive.append(nbytes)
        (extent,) = self._symbols.extents((nbytes,))
        return _intern(
            StorageKind(source, str(device), extent, torch_name(tensor.dtype)), self._kinds, self._tables.storage_kinds
        )

    def _check_view(self, layout: int, kind: int) -> None:
        try:
            validate_view(self._tables.layouts[layout], self._tables.storage_kinds[kind])
        except InvalidPayloadError as error:
            raise UnsupportedValueError(
                f"{error.problem}", remedy='Restore its data, or use Options(tensors="fake").'
            ) from None
        self._checked_views.add((layout, kind))
