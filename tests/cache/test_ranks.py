"""Ranks share an entry exactly where the code does not depend on the rank. They take turns on a fake process group."""

import contextlib

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, debug
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from graphpickle import GraphCache

pytestmark = pytest.mark.slow

X = torch.arange(8.0).view(2, 4)


@contextlib.contextmanager
def as_rank(rank):
    torch.compiler.reset()
    debug._clear_sharding_prop_cache()
    distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (2,))
    finally:
        distributed.destroy_process_group()


def tensor_parallel(mesh):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, src_data_rank=None)


class Adapter(nn.Module):
    rank = 4

    def forward(self, x):
        return x / self.rank


def own_rows(mesh):
    return lambda x: DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Shard(0)]).to_local()


SHARED = {"tensor parallel": tensor_parallel, "an attribute named rank": lambda mesh: Adapter()}
APART = {
    "get_rank": lambda mesh: lambda x: x * distributed.get_rank(),
    "local rank": lambda mesh: lambda x: x * mesh.get_local_rank(),
    "coordinate": lambda mesh: lambda x: x * mesh.get_coordinate()[0],
    "rank of a group": lambda mesh: (lambda group: lambda x: x * group.rank())(mesh.get_group()),
    "own shard": own_rows,
    "in an allowed function": lambda mesh: lambda x: by_rank(x),
}


@torch.compiler.allow_in_graph
def by_rank(x):
    return x * distributed.get_rank()


@pytest.mark.parametrize("case", [*SHARED, *APART])
def test_compile(case, folder, warnings_logged):
    for turn, rank in enumerate((0, 1, 0, 1)):
        with as_rank(rank) as mesh:
            cache, function = GraphCache(folder), {**SHARED, **APART}[case](mesh)
            expected = function(X) + 0
            torch.testing.assert_close(cache.compile(function, backend="aot_eager")(X) + 0, expected)
        assert cache.stats().misses == (turn == 0 or (turn == 1 and case in APART)), cache.explain_miss()
    assert warnings_logged() == []


def test_a_result_lies_on_the_loading_ranks_mesh(folder):
    for rank in (0, 1):
        with as_rank(rank) as mesh:
            cache, x = GraphCache(folder), DTensor.from_local(X + rank, mesh, [Shard(0)])
            result = cache.compile(torch.sin, backend="aot_eager")(x)
            assert list(result.device_mesh.get_coordinate()) == list(result._spec.mesh.get_coordinate()) == [rank]
            assert torch.equal(result.to_local(), (X + rank).sin())
        assert cache.stats().hits == rank


class ByRank(nn.Module):
    def forward(self, x):
        return x * distributed.get_rank()


@pytest.mark.parametrize(("build", "hits"), [(nn.Tanh, 1), (ByRank, 0)])
def test_export(build, hits, folder):
    for rank in (0, 1):
        with as_rank(rank):
            cache = GraphCache(folder)
            assert torch.equal(cache.export(build(), (X,)).module()(X), build()(X))
    assert cache.stats().hits == hits


@pytest.mark.parametrize(("width", "is_split"), [(60, False), (600, True)])
def test_distributed_data_parallel_keeps_its_split(width, is_split, folder, warnings_logged):
    for rank in (0, 1):
        with as_rank(rank), (cache := GraphCache(folder, on_miss=("build", "raise")[rank])).activate():
            model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, width))
            wrapped = nn.parallel.DistributedDataParallel(Forwarding(model))
            output = torch.compile(wrapped, backend="aot_eager")(X)
            gradients = [torch.autograd.grad(y.sum(), list(model.parameters())) for y in (output, model(X))]
            torch.testing.assert_close(*gradients)
            assert (compiled_backwards(output.grad_fn) > 1) == is_split
    assert cache.stats().hits == 1 and warnings_logged() == []


def compiled_backwards(node):
    earlier = [compiled_backwards(other) for other, _ in node.next_functions if other is not None]
    return (node.name() == "CompiledFunctionBackward") + max(earlier, default=0)


class Forwarding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)
