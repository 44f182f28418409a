"""A training step under DistributedDataParallel with two buckets, on each rank's own GPU."""

import copy
import os

import torch
from torch import distributed, nn

from tests.support.gloo import exit_rank


class Model(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).sin()).square().mean()


distributed.init_process_group("gloo")
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank % torch.cuda.device_count())
torch.manual_seed(0)
whole = Model(nn.Linear(512, 512, bias=False), nn.Linear(512, 512, bias=False)).cuda()
model = nn.parallel.DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=1)
batches = torch.randn(2, 2, 512).cuda()
torch.compile(model)(batches[rank]).backward()
whole(batches).backward()
for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
    torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-2)
exit_rank()
