"""Loading a payload for a command, whether it holds its weights or not."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch
from torch import fx
from torch.export import ExportedProgram

from graphpickle import register_fake_npu
from graphpickle.cli import terminal
from graphpickle.cli.arguments import device_targets
from graphpickle.cli.files import open_input
from graphpickle.cli.remedies import about
from graphpickle.compiled.program import CompiledProgram
from graphpickle.errors import ConversionError
from graphpickle.pickler import load
from graphpickle.tools.conversion.repacking import verify_checksums
from graphpickle.tools.conversion.weights import SavedWeights

Captured = fx.GraphModule | ExportedProgram


class PayloadFile:
    def __init__(self, name: str, file: BinaryIO, arguments: argparse.Namespace) -> None:
        self.name, self._file, self._arguments = name, file, arguments
        self.weights = SavedWeights(file, arguments.limits)
        self.lacks_weights = bool(self.weights.left_out)

    def load(self, **settings: Any) -> Any:
        """Weights that the payload leaves out are zeros, unless `settings` supply them or make them fake."""
        arguments = self._arguments
        are_fake = settings.get("fake") or settings.get("real_constants")
        if self.lacks_weights and not are_fake and settings.get("state_dict") is None:
            settings["state_dict"] = self.weights.zeros()
        if (settings.get("fake") or self.weights.are_fake()) and self._involves_npu():
            register_fake_npu()  # it lasts for the process, which is the command's own
        self._file.seek(0)
        with about(self.name), terminal.progress_bar(f"reading {self.name}") as progress:
            chosen = {"device": arguments.device, "trusted": arguments.trust, "limits": arguments.limits}
            chosen |= {"native": arguments.native, "plain_containers": arguments.plain_containers}
            # The command runs no graph, whatever rank its environment names, and a graph that it saves stays pinned.
            return load(self._file, progress=progress, any_rank=True, **(chosen | settings))

    def load_for_text(self, *, meta: bool, fake: bool) -> Any:
        """Text holds no weights but may hold constants, so the data is mapped, to be read only where needed."""
        if fake or (self.lacks_weights and not self.weights.can_be_zeros()):
            return self.load(meta=meta, fake=True)
        self._file.seek(0)
        verify_checksums(self._file, self._arguments.limits)
        return self.load(meta=meta, mmap=True)

    def _involves_npu(self) -> bool:
        devices = device_targets(self._arguments) or self.weights.devices
        return any(device.startswith("npu") for device in devices)


@contextlib.contextmanager
def payload_file(name: str, arguments: argparse.Namespace) -> Iterator[PayloadFile]:
    with open_input(name) as file:
        yield PayloadFile(name, file, arguments)


def sole_graph(root: object) -> Captured:
    """The one GraphModule or program of a payload, which is often saved beside its example inputs."""
    found = [graph for _, graph in graphs_in(root)]
    if len(found) != 1:
        raise ConversionError(
            f"the payload holds {len(found)} GraphModules or ExportedPrograms, and this needs exactly one",
            remedy="Load it in Python, and save the one that you mean to a file of its own.",
        )
    return found[0]


def graphs_in(root: object, *, subgraphs: bool = False) -> Iterator[tuple[str, Captured]]:
    """Each once, with the path that `inspect` gives it."""
    waiting, seen = [("root", root)], set()
    while waiting:
        path, value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += reversed([(f"{path}[{key!r}]", item) for key, item in items])
        elif isinstance(value, CompiledProgram):
            waiting.append((f"{path}.program", value.program))
        elif isinstance(value, fx.Graph):
            if not (value.owning_module or value.find_nodes(op="get_attr") or value.find_nodes(op="call_module")):
                yield path, fx.GraphModule(torch.nn.Module(), value)
        elif isinstance(value, torch.nn.Module | ExportedProgram):
            if isinstance(value, Captured):
                yield path, value
            holder = value.graph_module if isinstance(value, ExportedProgram) else value
            for name, child in holder.named_modules() if subgraphs else ():
                if name and isinstance(child, fx.GraphModule):
                    yield f"{path}.{name}", child
