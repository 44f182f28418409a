"""Which weights a payload holds or leaves out, and stand-ins for the latter."""

from typing import BinaryIO

import numpy as np
import torch

from graphpickle._codec.tensors.checkpoints import Checkpoint
from graphpickle._codec.tensors.externals import state_of
from graphpickle._codec.values.constants import torch_constant
from graphpickle._format.payload import read_payload
from graphpickle._format.sources import file_source
from graphpickle._format.tables import DATA, EXTERNAL, FAKE, META
from graphpickle._torch.tensors import classify, is_fake
from graphpickle.errors import Argument, Phrase, StateDictError
from graphpickle.options import Limits

_LOAD_FAKE = Phrase("Pass ", Argument("fake", True), ".")


class SavedWeights:
    def __init__(self, file: BinaryIO, limits: Limits) -> None:
        with file_source(file) as source:
            self._tables = tables = read_payload(source, limits, meta=False).tables
        self.left_out = dict(tables.externals or ()).keys()
        self.devices = {kind.device for kind in tables.storage_kinds}
        # By key: the operands of those left out that are one strided view.
        self._plain = {key: op for key, op in tables.externals or () if isinstance(op, int) and op < 0}

    def are_fake(self) -> bool:
        tables = self._tables
        kinds = tables.storages[: tables.structure_lengths["storages"]]
        sources = {tables.storage_kinds[kind].source for kind in kinds}
        return FAKE in sources and not sources & {DATA, EXTERNAL}

    def can_take_data(self) -> bool:
        return all(self._tables.tensor_storage_kind(op).source not in (FAKE, META) for op in self._plain.values())

    def can_be_zeros(self) -> bool:
        """False if a constant views a weight that was left out, and so would show the zeros that stand in for it."""
        tables = self._tables
        weights = {~operand for operand in self._plain.values()}
        storages = {tables.tensor_storages[tensor] for tensor in weights}
        every = tables.tensor_storages[: tables.structure_lengths["tensor_storages"]]
        stand_alone = all(tensor in weights for tensor, storage in enumerate(every) if storage in storages)
        return stand_alone and self._plain.keys() == self.left_out

    def zeros(self) -> dict[str, torch.Tensor]:
        """Laid out as the saved ones were, so that a load adopts them. Pages that are never written take no memory."""
        if self._plain.keys() != self.left_out:
            raise StateDictError("the payload leaves out weights that are not plain tensors", remedy=_LOAD_FAKE)
        tables, state = self._tables, {}
        memories: dict[int, torch.UntypedStorage] = {}
        for key, operand in self._plain.items():
            layout, storage = tables.tensor_layout(operand), tables.tensor_storages[~operand]
            if min((*layout.shape, *layout.stride, layout.offset)) < 0:
                raise StateDictError("the payload leaves out weights of symbolic sizes", remedy=_LOAD_FAKE)
            if storage not in memories:
                nbytes = max(tables.tensor_storage_kind(operand).nbytes, 0)
                memories[storage] = torch.from_numpy(np.zeros(nbytes, np.uint8)).untyped_storage()
            blank = torch.empty(0, dtype=torch_constant("dtype", layout.dtype), device="cpu")
            state[key] = blank.set_(memories[storage], layout.offset, layout.shape, layout.stride)  # type: ignore[call-overload]
        return state


def checkpoint_keys(location: str) -> set[str]:
    return Checkpoint(location).names()


def state_dict_in(root: object) -> dict[str, object]:
    """The object itself if it is a dict of tensors, or else the state_dict of the modules and programs in it."""
    is_state = isinstance(root, dict) and all(isinstance(value, torch.Tensor) for value in root.values())
    return root if isinstance(root, dict) and is_state else state_of(root)


def is_fake_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_fake(value)


def is_plain_with_data(tensor: torch.Tensor) -> bool:
    return classify(tensor) == "dense" and not is_fake(tensor) and not tensor.is_meta
