"""A backend in which the ranks meet, as they do when a compiler has them agree on a decision."""

import datetime

import torch
from torch import distributed


def meeting(graph, inputs):
    distributed.barrier()
    return graph.forward


distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=200))
assert torch.compile(lambda x: x + 1, backend=meeting)(torch.ones(1)) == 2
print("graphs traced:", torch._dynamo.utils.counters["stats"]["unique_graphs"], flush=True)
distributed.destroy_process_group()
