"""Run by benchmarks.graphs in a fresh process: the seconds from torch being imported to the first result."""

import sys
import time
from pathlib import Path


def main(folder: str, serializer: str) -> None:
    sys.modules["dill"] = None  # type: ignore[assignment]
    import torch

    inputs, data = torch.load(Path(folder, "inputs")), Path(folder, serializer).read_bytes()
    start = time.perf_counter()
    if serializer == "graphpickle":
        import graphpickle

        gm = graphpickle.loads(data, meta=False)
    else:
        from torch._subclasses import FakeTensorMode
        from torch.fx._graph_pickler import GraphPickler
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        gm = GraphPickler.loads(data, FakeTensorMode(shape_env=ShapeEnv()))
        gm.recompile()
    with torch.no_grad():
        gm(*inputs)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
