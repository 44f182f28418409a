"""Fuzz the parser, the validator and the decoder with atheris (`pip install atheris`). From the repository's root:

    python -m scripts.fuzz -max_total_time=1200 -rss_limit_mb=4096 -malloc_limit_mb=2048 -timeout=30

libFuzzer saves an input that crashes, hangs or passes the memory cap. Give that file as the argument to repeat it,
and add what it shows to tests/safety/test_findings.py.
"""

import sys

import atheris
import torch._dynamo  # noqa: F401  (imported first, so that only graphpickle is instrumented)

with atheris.instrument_imports(include=["graphpickle"]):
    import graphpickle._codec.tensors.expressions
    import graphpickle.pickler
    import graphpickle.tools.summary  # noqa: F401

from graphpickle._format import documents
from tests.safety.mutations import loads_or_refuses, mutated, seeds
from tests.support.payloads import sealed


def spliced(original: bytes, choices: atheris.FuzzedDataProvider) -> bytes:
    start = choices.ConsumeIntInRange(0, len(original))
    end = start + choices.ConsumeIntInRange(0, 8)
    return original[:start] + choices.ConsumeBytes(choices.ConsumeIntInRange(0, 8)) + original[end:]


def fuzz_one(data: bytes) -> None:
    choices = atheris.FuzzedDataProvider(data)
    fake, meta, layer = choices.ConsumeBool(), choices.ConsumeBool(), choices.ConsumeIntInRange(0, 7)
    payload, frames = choices.PickValueInList(seeds())
    if layer == 0:  # the container's own bytes
        payload = spliced(payload, choices)
    elif layer == 1:  # the msgpack of a frame, under checksums that hold
        kind = choices.PickValueInList(list(frames))
        payload = sealed(payload, {**frames, kind: spliced(documents.pack(frames[kind]), choices)})
    elif layer == 2:  # a chunk of tensor data, likewise
        payload = sealed(payload, frames, lambda chunk: spliced(chunk, choices))
    else:
        payload = mutated(lambda count: choices.ConsumeIntInRange(0, count - 1))
    loads_or_refuses(payload, fake=fake, meta=meta)


if __name__ == "__main__":
    seeds()
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=96"], fuzz_one)
    atheris.Fuzz()
