"""A tensor-parallel training step on each rank that torchrun starts."""

import copy
import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.gloo import exit_rank

distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
torch.manual_seed(0)
whole = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
model = parallelize_module(copy.deepcopy(whole), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
x = torch.randn(3, 4)
got, expected = torch.compile(model, backend=sys.argv[1])(x), whole(x)
torch.testing.assert_close(got + 0, expected)
got.square().sum().backward()
expected.square().sum().backward()
for sharded, parameter in zip(model.parameters(), whole.parameters(), strict=True):
    torch.testing.assert_close(sharded.grad.full_tensor(), parameter.grad)
    assert list(sharded.grad.device_mesh.get_coordinate()) == [distributed.get_rank()]
traced = torch._dynamo.utils.counters["stats"]["unique_graphs"]
os.write(1, f"graphs traced: {traced}\n".encode())  # One write, since the ranks share a pipe.
exit_rank()
