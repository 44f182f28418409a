"""A graph in which tracing fixed one rank's coordinate loads only on a rank of that coordinate."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import graphpickle as gp
from tests.compilers.ranks import as_rank, grid, line
from tests.support.round_trips import round_trip


def moved(x, mesh, source, target, **geometry):
    return DTensor.from_local(x, mesh, [source], **geometry).redistribute(mesh, [target]).to_local()


def embedded(x, mesh):
    ids = DTensor.from_local(x[0].long(), mesh, [Replicate()])
    return functional.embedding(ids, DTensor.from_local(x, mesh, [Shard(0)])).full_tensor()


def own_rows(x, _):
    return x[2 * dist.get_rank() : 2 * dist.get_rank() + 2]


def gathered_unevenly(x, mesh):
    return moved(x.sum(0).repeat(2)[: 3 - dist.get_rank()], mesh, Shard(0), Replicate(), shape=(5,), stride=(1,))


FIXED = {
    "shard": lambda x, mesh: moved(x, mesh, Replicate(), Shard(0)),
    "uneven shard": lambda x, mesh: moved(x[:3], mesh, Replicate(), Shard(0)),
    "empty shard": lambda x, mesh: moved(x[:1], mesh, Replicate(), Shard(0)),
    "other dimension": lambda x, mesh: moved(x, mesh, Shard(0), Shard(1)),
    "uneven gather": gathered_unevenly,
    "uneven scatter": lambda x, mesh: moved(x[:3], mesh, Partial(), Shard(0)),
    "embedding": embedded,
    "chunk by hand": lambda x, _: x.chunk(2)[dist.get_rank()],
    "slice by hand": own_rows,
}
SHARED = {
    "gather": lambda x, mesh: moved(x, mesh, Shard(0), Replicate()),
    "reduce": lambda x, mesh: moved(x, mesh, Partial(), Replicate()),
    "scatter": lambda x, mesh: moved(x, mesh, Partial(), Shard(0)),
    "both pieces": lambda x, _: torch.mul(*x.chunk(2)),
    "both halves": lambda x, _: torch.cat([-x[:, 2:], x[:, :2]], 1),
    "one piece of four": lambda x, _: x.chunk(4)[0],
}


def traced(function, mesh):
    return make_fx(lambda x: function(x, mesh))(torch.ones(4, 4))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("name", FIXED)
def test_another_rank_is_refused(name, rank):
    with as_rank(rank):
        payload = gp.dumps(traced(FIXED[name], line()))
        gp.loads(payload)
    with as_rank(1 - rank):
        line()
        with pytest.raises(gp.ProcessGroupError, match=f"traced on rank {rank}.*any_rank=True"):
            gp.loads(payload)
        gp.loads(payload, any_rank=True)


@pytest.mark.parametrize("name", SHARED)
def test_a_graph_that_is_the_same_on_every_rank_loads(name):
    with as_rank(0):
        payload = gp.dumps(traced(SHARED[name], line()))
    with as_rank(1):
        assert gp.loads(payload).code == traced(SHARED[name], line()).code


def test_a_rank_of_the_same_coordinate_loads_it():
    with as_rank(1, 4):
        payload = gp.dumps(traced(FIXED["shard"], grid()["tp"]))
    with as_rank(3, 4):
        own = traced(FIXED["shard"], grid()["tp"])
        assert gp.loads(payload).code == own.code
    with as_rank(2, 4), pytest.raises(gp.ProcessGroupError):
        grid()
        gp.loads(payload)


def test_the_pin_survives_a_process_without_ranks(monkeypatch):
    with as_rank(0):
        gm = traced(FIXED["shard"], line())
        payload, digest = gp.dumps(gm), gp.fingerprint(gm)
        round_trip(gm)
    assert gp.dumps(gp.loads(payload)) == payload and gp.fingerprint(gm) == digest
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(gp.ProcessGroupError, match="this is rank 1"):
        gp.loads(payload)
