"""One of two gloo ranks, which train a tensor-parallel model with each other's Dynamo, forward and backward graphs."""

import datetime
import sys
import warnings

import torch
import torch.distributed as dist
from torch._dynamo.backends.debugging import aot_eager

import graphpickle as gp
from tests.compilers.ranks import line, parallel_mlp, plain_mlp
from tests.support.gloo import exit_rank


def main(rendezvous, rank):
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2, timeout=timeout)
    warnings.simplefilter("error", gp.MetadataWarning)
    received = []

    def swap(gm, inputs):
        payloads = [None, None]
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            dist.all_gather_object(payloads, gp.dumps(gm))
        received.append(gp.loads(payloads[1 - rank], real_constants=True))
        return received[-1]

    def backend(gm, inputs):
        return aot_eager(swap(gm, inputs), inputs, fw_compiler=swap, bw_compiler=swap)

    model, reference, x = parallel_mlp(line()), plain_mlp(), torch.randn(3, 4)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(2):
        for run, trained in ((compiled, model), (reference, reference)):
            trained.zero_grad()
            run(x).square().sum().backward()
            torch.optim.SGD(trained.parameters(), lr=0.1).step()
        for sharded, whole in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(sharded.grad.full_tensor(), whole.grad)
            torch.testing.assert_close(sharded.full_tensor(), whole)
    assert "all_reduce" in received[1].code
    print(f"ran {len(received)} graphs of the other rank")
    exit_rank()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
