"""A backend in which the ranks meet, as they do when a compiler has them agree on a decision."""

import datetime
import os

import torch
from torch import distributed

from tests.support.gloo import exit_rank


def meeting(graph, inputs):
    distributed.barrier()
    return graph.forward


distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=200))
assert torch.compile(lambda x: x + 1, backend=meeting)(torch.ones(1)) == 2
traced = torch._dynamo.utils.counters["stats"]["unique_graphs"]
os.write(1, f"graphs traced: {traced}\n".encode())  # One write, since the ranks share a pipe.
exit_rank()
