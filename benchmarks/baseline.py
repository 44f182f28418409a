"""dumps and loads against another checkout of graphpickle, the two taking turns in one process."""

import functools
import importlib
import sys
import time
from pathlib import Path
from types import ModuleType

import torch

from benchmarks.graphs import WORKLOADS
from benchmarks.measuring import REPOSITORY, best_times, print_table
from benchmarks.peers import new_mode


class Checkout:
    """A copy of the package. Both have one name, so each puts its own modules in place before it is called."""

    def __init__(self, folder: Path, graphs: list[torch.fx.GraphModule]) -> None:
        for name in self._imported():
            del sys.modules[name]
        sys.path.insert(0, str(folder))
        self._package = importlib.import_module("graphpickle")
        sys.path.pop(0)
        if not Path(self._package.__file__ or "").is_relative_to(folder):
            sys.exit(f"{folder} is no checkout of graphpickle")
        self._payloads = {id(gm): self._package.dumps(gm) for gm in graphs}
        for payload in self._payloads.values():  # for what a load imports on first use
            self._package.loads(payload)
        self._modules = self._imported()

    @staticmethod
    def _imported() -> dict[str, ModuleType]:
        return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "graphpickle"}

    def dumps(self, gm: torch.fx.GraphModule) -> object:
        sys.modules.update(self._modules)
        return self._package.dumps(gm)

    def loads(self, gm: torch.fx.GraphModule) -> object:
        sys.modules.update(self._modules)
        return self._package.loads(self._payloads[id(gm)], new_mode())


def run(folder: str) -> None:
    graphs = {name: build()[0] for name, build in WORKLOADS.items()}
    checkouts = {"this": REPOSITORY, "baseline": Path(folder)}
    copies = {side: Checkout(place, list(graphs.values())) for side, place in checkouts.items()}
    rows = []
    for name, gm in graphs.items():
        ratios = []
        for step in (Checkout.dumps, Checkout.loads):
            rivals = {side: functools.partial(step, copy, gm) for side, copy in copies.items()}
            times = best_times(rivals, 8, time.process_time)
            ratios.append(f"{times['this'] / times['baseline']:.2f}x")
        rows.append((name, *ratios))
    print_table("Time, as a multiple of the baseline's", ("Workload", "dumps", "loads"), rows)
