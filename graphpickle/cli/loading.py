"""Loading a payload for a command, whether it holds its weights or not."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram

from graphpickle._codec.values.constants import torch_constant
from graphpickle._devices.presence import register_fake_npu
from graphpickle._format.tables import DATA, EXTERNAL, FAKE, Tables
from graphpickle.cli import terminal
from graphpickle.cli.arguments import device_targets
from graphpickle.cli.chunks import check_chunks
from graphpickle.cli.files import open_input, open_payload
from graphpickle.cli.remedies import about
from graphpickle.errors import ConversionError, StateDictError
from graphpickle.pickler import load

Captured = fx.GraphModule | ExportedProgram


class PayloadFile:
    def __init__(self, name: str, file: BinaryIO, arguments: argparse.Namespace) -> None:
        self.name, self._file, self._arguments = name, file, arguments
        with open_payload(file, arguments.limits, meta=False) as payload:
            self.tables = payload.tables
        self.lacks_weights = bool(self.tables.externals)

    def load(self, **settings: Any) -> Any:
        """Weights that the payload leaves out are zeros, unless `state_dict` or `fake` is given."""
        arguments = self._arguments
        if self.lacks_weights and not settings.get("fake") and settings.get("state_dict") is None:
            settings["state_dict"] = _zero_weights(self.tables)
        if (settings.get("fake") or is_fake(self.tables)) and self._involves_npu():
            register_fake_npu()  # it lasts for the process, which is the command's own
        self._file.seek(0)
        with about(self.name), terminal.progress_bar(f"reading {self.name}") as progress:
            chosen = {"device": arguments.device, "trusted": arguments.trust, "limits": arguments.limits}
            return load(self._file, progress=progress, **chosen, **settings)

    def load_for_text(self, *, meta: bool, fake: bool) -> Any:
        """Text holds no weights but may hold constants, so the data is mapped, to be read only where needed."""
        if fake or (self.lacks_weights and not _weights_stand_alone(self.tables)):
            return self.load(meta=meta, fake=True)
        with open_payload(self._file, self._arguments.limits, meta=False) as payload:
            check_chunks(payload, None, unpack=False)  # a mapped load does not
        return self.load(meta=meta, mmap=True)

    def _involves_npu(self) -> bool:
        devices = device_targets(self._arguments) or [kind.device for kind in self.tables.storage_kinds]
        return any(device.startswith("npu") for device in devices)


def is_fake(tables: Tables) -> bool:
    sources = {tables.storage_kinds[kind].source for kind in tables.storages[: tables.structure_lengths["storages"]]}
    return FAKE in sources and not sources & {DATA, EXTERNAL}


@contextlib.contextmanager
def payload_file(name: str, arguments: argparse.Namespace) -> Iterator[PayloadFile]:
    with open_input(name) as file:
        yield PayloadFile(name, file, arguments)


def _has_plain_weights(tables: Tables) -> bool:
    return all(tables.tag(operand) == "tensor" for _, operand in tables.externals or ())


def _weights_stand_alone(tables: Tables) -> bool:
    """False if a constant views a weight that was left out, and so would show the zeros that stand in for it."""
    if not _has_plain_weights(tables):
        return False
    weights = {~operand for _, operand in tables.externals or () if isinstance(operand, int)}
    storages = {tables.tensor_storages[tensor] for tensor in weights}
    tensors = tables.tensor_storages[: tables.structure_lengths["tensor_storages"]]
    return all(tensor in weights for tensor, storage in enumerate(tensors) if storage in storages)


def _zero_weights(tables: Tables) -> dict[str, torch.Tensor]:
    """Laid out as the saved ones were, so that the load adopts them. Pages that are never written take no memory."""
    if not _has_plain_weights(tables):
        raise StateDictError("the payload leaves out weights that are not plain tensors", remedy="Pass --fake.")
    memories: dict[int, torch.UntypedStorage] = {}
    state = {}
    for key, operand in tables.externals or ():
        assert isinstance(operand, int)
        dtype, shape, stride, offset, _ = tables.layouts[tables.tensor_layouts[~operand]]
        storage = tables.tensor_storages[~operand]
        if min((*shape, *stride, offset)) < 0:
            raise StateDictError("the payload leaves out weights of symbolic sizes", remedy="Pass --fake.")
        if storage not in memories:
            nbytes = max(tables.storage_kinds[tables.storages[storage]].nbytes, 0)
            memories[storage] = torch.from_numpy(np.zeros(nbytes, np.uint8)).untyped_storage()
        blank = torch.empty(0, dtype=torch_constant("dtype", dtype), device="cpu")
        state[key] = blank.set_(memories[storage], offset, shape, stride)  # type: ignore[call-overload]
    return state


def sole_graph(root: Any) -> Captured:
    """The one GraphModule or program of a payload, which is often saved beside its example inputs."""
    found = list({id(graph): graph for _, graph in graphs_in(root)}.values())
    if len(found) != 1:
        raise ConversionError(
            f"the payload holds {len(found)} GraphModules or ExportedPrograms, and this needs exactly one",
            remedy="Load it in Python, and save the one that you mean to a file of its own.",
        )
    return found[0]


def graphs_in(value: Any, path: str = "root", *, subgraphs: bool = False) -> Iterator[tuple[str, Captured]]:
    """Each with the path that `inspect` gives it."""
    if isinstance(value, fx.Graph):
        if not (value.owning_module or value.find_nodes(op="get_attr") or value.find_nodes(op="call_module")):
            yield path, fx.GraphModule(torch.nn.Module(), value)
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from graphs_in(item, f"{path}[{key!r}]", subgraphs=subgraphs)
    elif isinstance(value, torch.nn.Module | ExportedProgram):
        if isinstance(value, Captured):
            yield path, value
        holder = value.graph_module if isinstance(value, ExportedProgram) else value
        for name, child in holder.named_modules() if subgraphs else ():
            if name and isinstance(child, fx.GraphModule):
                yield f"{path}.{name}", child
