"""Opening a traced module with mmap=True, beside safetensors opening its weights alone."""

import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

import graphpickle
from benchmarks.measuring import best_times, milliseconds, print_table


def run() -> None:
    gm = torch.fx.symbolic_trace(torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(32))))
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "module.gpk"), Path(folder, "weights.safetensors")
        graphpickle.dump(gm, ours, graphpickle.Options(compress_weights=False))
        safetensors.torch.save_file(gm.state_dict(), theirs)
        rivals = {"us": lambda: graphpickle.load(ours, mmap=True), "them": lambda: safetensors.torch.load_file(theirs)}
        times = best_times(rivals, 20, time.process_time)
    row = (
        "load(mmap=True)",
        milliseconds(times["us"]),
        milliseconds(times["them"]),
        f"{times['them'] / times['us']:.2f}x",
    )
    print_table("A traced module of 32 Linear(2048, 2048)", ("Measure", "graphpickle", "safetensors", "Ratio"), [row])
