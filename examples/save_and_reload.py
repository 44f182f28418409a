"""Export a pretrained ResNet-50, save its graph and weights, load them again, and compare the outputs."""

import argparse
import copy
import sys
import time

import torch
from transformers import AutoModelForImageClassification

from graphpickle import GraphPickler, Options


class Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        # Weights mapped from their file lie at odd addresses, where some CPU kernels round differently. Copies do not.
        self.model = copy.deepcopy(AutoModelForImageClassification.from_pretrained(name).eval())

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels).logits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="microsoft/resnet-50", help="a name on Hugging Face, or a folder")
    model, pixels = Logits(parser.parse_args().model), torch.randn(1, 3, 224, 224)
    program = torch.export.export(model, (pixels,))
    program.example_inputs = None  # so that the sizes below are those of the model alone

    start = time.perf_counter()
    payload = GraphPickler.dumps(program)
    saved = time.perf_counter()
    loaded = GraphPickler.loads(payload)
    done = time.perf_counter()

    agree = torch.equal(loaded.module()(pixels), model(pixels))
    print(f"nodes                  {len(loaded.graph.nodes):,}")
    print(f"weights in memory      {sum(tensor.nbytes for tensor in model.state_dict().values()):,} bytes")
    print(f"payload with weights   {len(payload):,} bytes")
    print(f"payload without them   {len(GraphPickler.dumps(program, Options(tensors='fake'))):,} bytes")
    print(f"dumps, loads           {saved - start:.2f} s, {done - saved:.2f} s")
    print(f"outputs are identical  {agree}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
