"""Meshes, groups and DTensors bind to the loading process's own rank and groups, or the load is refused."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as collectives
from torch.distributed import _mesh_layout
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, placement_types
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx

import graphpickle as gp
from tests.compilers.pipeline import reloaded
from tests.compilers.ranks import as_rank, grid, line, parallel_mlp
from tests.frozen.cases import FOLDER
from tests.support.payloads import with_text_replaced
from tests.support.processes import python_environment, run_python
from tests.support.round_trips import round_trip

pytestmark = pytest.mark.filterwarnings("error::graphpickle.MetadataWarning")


def test_a_replicated_tensor_takes_the_loading_ranks_shard():
    with as_rank(0):
        payload = gp.dumps(DTensor.from_local(torch.arange(4.0), line(), [Replicate()]))
    with as_rank(1):
        mesh, loaded = line(), gp.loads(payload)
        assert loaded.device_mesh == mesh and list(loaded.device_mesh.get_coordinate()) == [1]
        assert loaded.redistribute(placements=[Shard(0)]).to_local().tolist() == [2.0, 3.0]


@pytest.mark.parametrize("placement", [Shard(0), Partial()], ids=str)
def test_the_part_of_another_rank_is_refused(placement):
    with as_rank(0, 4):
        weight = nn.Parameter(DTensor.from_local(torch.arange(4.0), grid(), [Replicate(), placement]))
        weight.note = "kept"
        payload = gp.dumps(weight)
        round_trip(weight)
    with as_rank(2, 4):
        grid()
        assert gp.loads(payload).to_local().tolist() == [0.0, 1.0, 2.0, 3.0]
    with as_rank(1, 4), pytest.raises(gp.ProcessGroupError, match=r"part of the rank at \[0, 0\].*\[0, 1\]"):
        grid()
        gp.loads(payload)


def test_each_rank_can_bring_its_own_shards():
    def sharded():
        return nn.ParameterList([parallel_mlp(line())[0].weight])

    with as_rank(0):
        payload = gp.dumps(sharded(), gp.Options(tensors="external"))
    with as_rank(1):
        own = sharded()
        loaded = gp.loads(payload, state_dict=own.state_dict())
        assert torch.equal(loaded[0].to_local(), own[0].to_local())


def test_a_fake_shard_stands_for_any_ranks_unless_they_differ_in_shape():
    with as_rank(0):
        even, uneven = (gp.dumps(distribute_tensor(torch.ones(size), line(), [Shard(0)])) for size in (4, 5))
    with as_rank(1):
        assert gp.loads(even, fake=True).to_local().shape == (2,)
        with pytest.raises(gp.ProcessGroupError):
            gp.loads(uneven, fake=True)


def test_a_slice_of_a_mesh_and_its_group_become_this_ranks():
    with as_rank(0, 4):
        mesh = grid()
        mesh._flatten("all")
        payload = gp.dumps([mesh["tp"], mesh["tp"].get_group(), mesh])
    with as_rank(3, 4):
        dist.new_group([1, 2])  # the later groups now have other names
        own = grid()
        own._flatten("all")
        row, group, whole = gp.loads(payload)
        assert row == own["tp"] and row.mesh.tolist() == [2, 3]
        assert group is row.get_group() is own["tp"].get_group()
        assert whole.get_group("all") is own.get_group("all")
        assert gp.differences(whole, own) == []


def test_what_the_process_lacks_is_named():
    with as_rank(0, 4):
        mesh, group, pair = gp.dumps(grid()), gp.dumps(dist.new_group([0, 1])), gp.dumps(DeviceMesh("cpu", [0, 1]))
    with pytest.raises(gp.ProcessGroupError, match=r"4 ranks.*init_process_group"):
        gp.loads(mesh)
    with as_rank(0, 2), pytest.raises(gp.ProcessGroupError, match="4 ranks"):
        gp.loads(mesh)
    with as_rank(3, 4):
        dist.new_group([2, 3])
        for payload, problem in ((mesh, r"no group of the ranks \[1, 3\]"), (group, r"\[0, 1\]"), (pair, "outside")):
            with pytest.raises(gp.ProcessGroupError, match=problem):
                gp.loads(payload)


def test_a_collective_names_this_ranks_group():
    def group_names(gm):
        return [node.args[2] for node in gm.graph.nodes if "all_reduce" in node.name]

    with as_rank(0, 4):
        row = grid()["tp"]
        gm = make_fx(lambda x: collectives.all_reduce(x, "sum", row) + 1, tracing_mode="fake")(torch.ones(2))
        payload = gp.dumps(gm)
        round_trip(gm)
    assert group_names(gp.loads(payload)) == group_names(gm)
    with as_rank(2, 4):
        with pytest.raises(gp.ProcessGroupError):
            gp.loads(payload)
        name = grid()["tp"].get_group().group_name
        assert group_names(gp.loads(payload)) == [name] != group_names(gm)


def test_a_mesh_of_the_first_release_loads_on_its_own_rank_alone():
    if not hasattr(_mesh_layout, "_FlatLayout"):
        pytest.skip("the payload holds private classes that this torch lacks")
    payload = (FOLDER.parent / "compilers" / "first_release_dtensor.gpk").read_bytes()
    names = gp.untrusted_names(payload)
    with as_rank(0):
        assert gp.loads(payload, trusted=names).to_local().tolist() == [0.0, 1.0, 2.0, 3.0]
    with as_rank(1), pytest.raises(gp.ProcessGroupError, match="another rank"):
        gp.loads(payload, trusted=names)


def test_a_dtensor_does_not_leave_the_device_of_its_mesh():
    with as_rank(0):
        payload = gp.dumps(DTensor.from_local(torch.ones(2), line(), [Replicate()]))
        with FakeTensorMode(), pytest.raises(gp.DeviceError, match="mesh"):
            gp.loads(payload, device="cuda")


def test_every_placement_needs_no_trust_and_none_becomes_code():
    from torch.distributed.tensor._ops._math_ops import _NormPartial

    masked = placement_types._MaskPartial("sum", offset_shape=torch.Size([4, 2]))
    masked.mask_buffer.materialize_mask(torch.tensor([True]))
    round_trip([Shard(-1), Replicate(), Partial("avg"), placement_types._StridedShard(0, split_factor=2)])
    round_trip([masked, _NormPartial(3)])
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(masked), "sum", "print(1)"))


def tensor_parallel():
    model = nn.Sequential(nn.Embedding(8, 4), parallel_mlp(grid()["tp"]))
    parallelize_module(model[0], model[1][0].weight.device_mesh, RowwiseParallel(input_layouts=Replicate()))
    return model, torch.tensor([[1, 2], [5, 3]])


def fully_sharded():
    def gather_and_multiply(weight, x):
        whole = weight.redistribute(placements=[Replicate(), Replicate()])
        return x @ whole.to_local(grad_placements=[Partial("avg"), Replicate()]) + weight.full_tensor()

    weight = distribute_tensor(torch.ones(4, 4), grid(), [Shard(0), Shard(1)]).requires_grad_()
    return gather_and_multiply, weight, torch.ones(4, 4)


def explicit_collectives():
    row = grid()["tp"]

    def reduce_and_gather(x):
        dist.all_reduce(x, group=row.get_group())
        return collectives.all_gather_tensor(x, 0, row).sin()

    return reduce_and_gather, torch.ones(2)


@pytest.mark.slow
@pytest.mark.parametrize("on_one_rank", [False, True], ids=["per rank", "compile_on_one_rank"])
@pytest.mark.parametrize("build", [tensor_parallel, fully_sharded, explicit_collectives])
def test_parallel_graphs_need_no_trust_at_either_level(build, on_one_rank):
    if on_one_rank and not hasattr(torch.compiler.config, "compile_on_one_rank"):
        pytest.skip("this torch has no compile_on_one_rank")
    levels = []

    def check(gm, inputs):
        levels.append(gm)
        payload = gp.dumps(gm)
        assert gp.untrusted_names(payload) == []
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            elsewhere = gp.loads(payload)
        assert (gp.differences(gm, elsewhere), elsewhere.code, gp.dumps(elsewhere)) == ([], gm.code, payload)
        return reloaded(gm, inputs)

    def backend(gm, inputs):
        return aot_eager(check(gm, inputs), inputs, fw_compiler=check, bw_compiler=check)

    with as_rank(0, 4), torch.compiler.config.patch({"compile_on_one_rank": True} if on_one_rank else {}):
        function, *args = build()
        result = torch.compile(function, backend=backend, fullgraph=True)(*args)
        if result.requires_grad:
            result.sum().backward()
        assert len(levels) == 2 + result.requires_grad


RANK_AGNOSTIC = """
    import sys, torch, graphpickle
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=int(sys.argv[1]), world_size=2, store=FakeStore())
    mesh, x = init_device_mesh("cpu", (2,)), torch.arange(4.0)
    if dist.get_rank() == 0:
        from torch.distributed.tensor import DTensor, Replicate, Shard
        from torch.fx.experimental.proxy_tensor import make_fx

        def shard(x, mesh):
            return DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Shard(0)]).to_local()

        torch.compiler.config.compile_on_one_rank = True
        graphpickle.dump(make_fx(shard, tracing_mode="symbolic")(x, mesh), "graph.gpk")
    print(graphpickle.load("graph.gpk")(x, mesh).tolist())
"""


@pytest.mark.slow
def test_a_rank_agnostic_graph_finds_its_operators_in_a_new_process(tmp_path):
    if not hasattr(torch.compiler.config, "compile_on_one_rank"):
        pytest.skip("this torch has no compile_on_one_rank")
    assert [run_python(RANK_AGNOSTIC, rank, cwd=tmp_path) for rank in (0, 1)] == ["[0.0, 1.0]\n", "[2.0, 3.0]\n"]


@pytest.mark.slow
def test_two_gloo_ranks_exchange_a_training_graph(tmp_path):
    environment = python_environment(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-m", "tests.compilers.two_ranks", str(tmp_path / "rendezvous")]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment, stdout=subprocess.PIPE) for rank in (0, 1)]
    try:
        outputs = [rank.communicate(timeout=600)[0].splitlines()[-1:] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert outputs == [[b"ran 3 graphs of the other rank"]] * 2
    assert [rank.returncode for rank in ranks] == [0, 0]
