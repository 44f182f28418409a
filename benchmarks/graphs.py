"""Saving and loading graphs whose weights are tiny, beside torch's serializers."""

import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import zstandard

import graphpickle
from benchmarks import workloads
from benchmarks.measuring import best_times, compile_package, in_fresh_process, milliseconds, print_table
from benchmarks.peers import EXPORT_SAVE, GRAPH_PICKLER, OURS, SERIALIZERS, ready_to_call

LLAMA, CHAIN, CONV = "Exported Llama", "10,000-node chain", "Conv stack"
WORKLOADS = {
    LLAMA: workloads.llama_export,
    "Dynamo Llama": workloads.llama_dynamo,
    CHAIN: workloads.chain,
    CONV: workloads.conv_stack,
}
AGAINST = f"Against {GRAPH_PICKLER}"


def as_program(name: str, gm: torch.fx.GraphModule, inputs: tuple[Any, ...]) -> Any:
    """What torch.export.save is given. Exporting is not timed."""
    if name == LLAMA:
        with torch.no_grad():
            return torch.export.export(workloads.Llama(), (inputs[-1],), dynamic_shapes=workloads.LLAMA_SHAPES)
    return torch.export.export(gm, inputs)


def measure(name: str, gm: torch.fx.GraphModule, inputs: tuple[Any, ...]) -> tuple[dict[str, float], dict[str, bytes]]:
    """The best times, under "<serializer> <step>", and each serializer's payload. One that fails is in neither."""
    rivals, slow_times, payloads = {}, {}, {}
    for serializer, (save, load) in SERIALIZERS.items():
        try:
            subject = as_program(name, gm, inputs) if serializer == EXPORT_SAVE else gm
            start = time.process_time()
            data = save(subject)
            saved = time.process_time()
            load(data)
        except Exception:
            continue
        payloads[serializer] = data
        if serializer not in (OURS, GRAPH_PICKLER):
            slow_times |= {f"{serializer} dumps": saved - start, f"{serializer} loads": time.process_time() - saved}
            continue
        rivals[f"{serializer} dumps"] = functools.partial(save, subject)
        rivals[f"{serializer} loads"] = functools.partial(load, data)
        if name == LLAMA:
            rivals[f"{serializer} ready"] = lambda s=serializer: ready_to_call(s, SERIALIZERS[s].load(payloads[s]))
    rivals[f"{OURS} bare"] = functools.partial(graphpickle.loads, payloads[OURS], meta=False)
    return best_times(rivals, 10 if name == CONV else 4, time.process_time) | slow_times, payloads


def first_results(payloads: dict[str, bytes], inputs: tuple[Any, ...]) -> dict[str, float]:
    compile_package()
    rivals = (OURS, GRAPH_PICKLER)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(inputs, Path(folder, "inputs"))
        for serializer in rivals:
            Path(folder, serializer).write_bytes(payloads[serializer])
        rounds = [[in_fresh_process("benchmarks.first_result", folder, s) for s in rivals] for _ in range(3)]
    return dict(zip(rivals, map(min, zip(*rounds, strict=True)), strict=True))


def run() -> None:
    rows, ratios = [], {}
    for name, build in WORKLOADS.items():
        gm, inputs = build()
        times, payloads = measure(name, gm, inputs)
        sizes = {s: len(data if s == OURS else zstandard.compress(data, 3)) for s, data in payloads.items()}
        for s in SERIALIZERS:
            size = f"{sizes[s] / 1e3:,.0f} kB" if s in sizes else ""
            rows.append((name, s, milliseconds(times.get(f"{s} dumps")), milliseconds(times.get(f"{s} loads")), size))
        rows.append((name, f"{OURS}, meta=False", "", milliseconds(times[f"{OURS} bare"]), ""))
        if GRAPH_PICKLER not in payloads:
            continue
        for step in ("dumps", "loads"):
            ratios[f"{name}, {step}"] = times[f"{GRAPH_PICKLER} {step}"] / times[f"{OURS} {step}"]
        if name == LLAMA:
            fresh = first_results(payloads, inputs)
            ratios |= {
                f"{name}, loads with meta=False": times[f"{GRAPH_PICKLER} loads"] / times[f"{OURS} bare"],
                f"{name}, loads until ready to call": times[f"{GRAPH_PICKLER} ready"] / times[f"{OURS} ready"],
                f"{name}, fresh process to first result": fresh[GRAPH_PICKLER] / fresh[OURS],
                f"{name}, size": sizes[GRAPH_PICKLER] / sizes[OURS],
            }
            rows += [(f"{name}, fresh process to first result", s, "", milliseconds(t), "") for s, t in fresh.items()]
    print_table("Graphs", ("Workload", "Serializer", "dumps", "loads", "Size (peers after zstd 3)"), rows)
    print_table(AGAINST, ("Measure", "Ratio"), [(what, f"{ratio:.1f}x") for what, ratio in ratios.items()])
