"""Moving pretrained weights: compression beside zipnn, and files beside safetensors."""

import os
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from zipnn import ZipNN

import graphpickle
from benchmarks.measuring import best_times, milliseconds, print_table

MODELS = {"bf16": "HuggingFaceTB/SmolLM2-135M-Instruct", "fp32": "distilbert/distilgpt2"}
RAW = graphpickle.Options(compress_weights=False)
Weights = dict[str, torch.Tensor]


def pretrained(model: str) -> Weights:
    stored = safetensors.torch.load_file(hf_hub_download(model, "model.safetensors"))
    # distilgpt2's file also holds its causal masks, which are no weights and would flatter every compressor.
    return {name: tensor.clone() for name, tensor in stored.items() if not name.endswith(".attn.bias")}


def compression_rows(kind: str, weights: Weights, threads: int) -> list[tuple[object, ...]]:
    torch.set_num_threads(threads)
    raw = sum(tensor.nbytes for tensor in weights.values())
    zipnn = ZipNN(input_format="torch", threads=threads)
    # zipnn reorders the bits of its input in place, so each round compresses copies made beforehand.
    copies = [[tensor.clone() for tensor in weights.values()] for _ in range(4)]
    payload, zipped = graphpickle.dumps(weights), [bytes(zipnn.compress(tensor)) for tensor in copies.pop()]
    rivals = {
        "graphpickle encode": lambda: graphpickle.dumps(weights),
        "zipnn encode": lambda: [zipnn.compress(tensor) for tensor in copies[0]] + [copies.append(copies.pop(0))],
        "graphpickle decode": lambda: graphpickle.loads(payload),
        "zipnn decode": lambda: [zipnn.decompress(data) for data in zipped],
    }
    speed = {name: raw / seconds / 1e6 for name, seconds in best_times(rivals, len(copies)).items()}
    sizes = {"graphpickle": len(payload), "zipnn": sum(map(len, zipped))}
    rows: list[tuple[object, ...]] = [
        (kind, threads, s, f"{size / raw:.3f}", f"{speed[f'{s} encode']:,.0f}", f"{speed[f'{s} decode']:,.0f}")
        for s, size in sizes.items()
    ]
    ratios = [f"{speed[f'graphpickle {step}'] / speed[f'zipnn {step}']:.2f}x" for step in ("encode", "decode")]
    return [*rows, (kind, threads, "ratio", "", *ratios)]


def file_rows(weights: Weights, folder: Path) -> list[tuple[object, ...]]:
    ours, theirs = folder / "weights.gpk", folder / "weights.safetensors"

    def ours_unsynced() -> None:
        with open(ours, "wb") as file:
            graphpickle.dump(weights, file, RAW)

    def theirs_synced() -> None:
        safetensors.torch.save_file(weights, theirs)
        with open(theirs, "rb") as file:
            os.fsync(file.fileno())

    contests = {
        "Raw dump to an open file": (ours_unsynced, lambda: safetensors.torch.save_file(weights, theirs)),
        "Raw dump to a path; both synced to the disk": (lambda: graphpickle.dump(weights, ours, RAW), theirs_synced),
        "Raw dump to a path; only ours synced": (
            lambda: graphpickle.dump(weights, ours, RAW),
            lambda: safetensors.torch.save_file(weights, theirs),
        ),
        "load(mmap=True)": (lambda: graphpickle.load(ours, mmap=True), lambda: safetensors.torch.load_file(theirs)),
    }
    if torch.cuda.is_available():
        contests["Raw file to CUDA"] = (
            lambda: (graphpickle.load(ours, device="cuda"), torch.cuda.synchronize()),
            lambda: (safetensors.torch.load_file(theirs, device="cuda"), torch.cuda.synchronize()),
        )
    rows: list[tuple[object, ...]] = []
    for name, (us, them) in contests.items():
        times = best_times({"us": us, "them": them}, 7)
        rows.append(
            (name, milliseconds(times["us"]), milliseconds(times["them"]), f"{times['them'] / times['us']:.2f}x")
        )
    return rows if torch.cuda.is_available() else [*rows, ("Raw file to CUDA", "not measured", "not measured", "")]


def run() -> None:
    threads = torch.get_num_threads()
    models = {kind: pretrained(model) for kind, model in MODELS.items()}
    rows = [
        row
        for kind in models
        for count in sorted({1, min(threads, 8)})
        for row in compression_rows(kind, models[kind], count)
    ]
    print_table(
        "Compressed weights", ("Weights", "Threads", "Method", "Size / raw", "Encode MB/s", "Decode MB/s"), rows
    )
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        size = sum(tensor.nbytes for tensor in models["bf16"].values()) / 1e6
        print_table(
            f"Files, {size:.0f} MB",
            ("Measure", "graphpickle", "safetensors", "Ratio"),
            file_rows(models["bf16"], Path(folder)),
        )
