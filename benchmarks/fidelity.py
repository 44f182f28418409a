"""How many of the hard graphs each serializer brings back the same."""

import collections
import multiprocessing

import torch

import graphpickle
from benchmarks.measuring import print_table
from benchmarks.peers import EXPORT_SAVE, SERIALIZERS, ready_to_call
from tests.inputs.hard_graphs import CASES
from tests.support.round_trips import behaviour, raw_kinds

VERDICTS = ("Same nodes and behaviour", "Same behaviour, other nodes", "Raises an error", "Silently behaves otherwise")


def verdict(serializer: str, case: str) -> str:
    save, load = SERIALIZERS[serializer]
    expected = behaviour(*CASES[case]())
    gm, args = CASES[case]()
    try:
        subject = torch.export.export(gm, args) if serializer == EXPORT_SAVE else gm
        loaded = load(save(subject))
        # Names and order of buffers are left to the node comparison: export renames and reorders them.
        outputs, inputs, _, gradients = behaviour(ready_to_call(serializer, loaded), CASES[case]()[1])
    except Exception:
        return VERDICTS[2]
    if graphpickle.differences((outputs, inputs, gradients), (*expected[:2], expected[3])):
        return VERDICTS[3]
    return VERDICTS[raw_kinds(loaded) != raw_kinds(subject)]


def run() -> None:
    # A graph that fails inside a vmap or autocast region leaves it open, so each gets a process of its own.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.preamble", __name__, "torch._dynamo"])
    rows = []
    with context.Pool(maxtasksperchild=1) as pool:
        for serializer in SERIALIZERS:
            counts = collections.Counter(pool.starmap(verdict, [(serializer, case) for case in CASES], chunksize=1))
            rows.append((serializer, *(counts[name] for name in VERDICTS)))
    print_table(f"Fidelity on {len(CASES)} hard graphs", ("Serializer", *VERDICTS), rows)
