"""Graphs that the emulated NPU lowered to Ascend's operators, in a process that knows neither the NPU nor those."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import graphpickle
from graphpickle import DeviceError
from tests.devices.graphs import assert_examples_are_true, assert_matches, example_devices, moved
from tests.devices.rules.ascend_graphs import CASES, NEEDING_METADATA, REFUSED
from tests.support.devices import has_device
from tests.support.processes import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(has_device("npu"), reason="torch_npu holds the one slot for a plug-in"),
    pytest.mark.filterwarnings("error::graphpickle.GraphPickleWarning"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("ascend")
    run_python(
        """
        import pathlib, sys
        from tests.inputs import ascend_operators, emulated_npu
        emulated_npu.install()
        ascend_operators.install()
        from tests.devices.rules import ascend_graphs
        ascend_graphs.record(pathlib.Path(sys.argv[1]))
        """,
        path,
    )
    return path


@pytest.mark.parametrize("name", [*CASES, *NEEDING_METADATA, *(f"{name}.bare" for name in CASES)])
def test_runs_on_the_cpu_as_on_the_emulator(name, folder):
    gm, inputs, expected = graphpickle.load(folder / f"{name}.gpk", device="cpu")
    assert "ops.npu" not in gm.code
    results = gm(*inputs)
    assert_matches(results, expected)
    if name != "dropout_backward.bare":
        assert [got.stride() for got in tree_leaves(results)] == [wanted.stride() for wanted in tree_leaves(expected)]
    if not name.endswith(".bare"):
        assert_examples_are_true(gm, inputs)
    assert_matches(moved(gm, None)(*inputs), expected)


@pytest.mark.filterwarnings("ignore:the fake tensors on cuda")
@pytest.mark.parametrize("name", ["transformer", "plain", "causal"])
def test_moves_to_cuda(name, folder):
    _, inputs, expected = graphpickle.load(folder / f"{name}.gpk", device="cpu")
    gm, *_ = graphpickle.load(folder / f"{name}.gpk", device={"npu": "cuda"}, fake=True)
    assert example_devices(gm) == {"cuda:0"} and "ops.npu" not in gm.code
    if name != "transformer":  # whose weights are fake by now
        assert_matches(moved(gm, "cpu")(*inputs), expected)


def test_a_program_and_dynamos_graph_move_too(folder):
    program, gm, query, expected = graphpickle.load(folder / "captured.gpk", device="cpu")
    program.validate()
    assert_matches([program.module()(query), gm(query)], [expected] * 2)


def test_dropout_keeps_its_rate_and_its_packed_mask(folder):
    torch.manual_seed(0)
    x, grad = torch.ones(2, 30, 11)
    gm = graphpickle.load(folder / "dropped.gpk", device="cpu")
    result, mask, backward, lowered = gm(x, grad)
    assert_examples_are_true(gm, (x, grad))
    kept = torch.from_numpy(np.unpackbits(mask.numpy(), count=x.numel(), bitorder="little")).view(x.shape)
    assert mask.shape == (48,) and 0.65 < kept.float().mean() < 0.85
    assert_matches([result, backward], [kept / 0.75] * 2)
    assert set(lowered.unique().tolist()) == {0, 2}


@pytest.mark.parametrize("problem", REFUSED)
def test_what_has_no_rule_is_refused(problem, folder):
    with pytest.raises(DeviceError, match=problem):
        graphpickle.load(folder / f"{problem}.gpk", device="cpu")


def test_what_the_manual_leaves_open_is_refused(folder):
    with pytest.raises(DeviceError, match="single query"):
        graphpickle.load(folder / "one_query.gpk", device="cpu")
    gm, inputs, _ = graphpickle.load(folder / "mask_by_batch.bare.gpk", device="cpu")
    with pytest.raises(RuntimeError, match="three dimensions"):
        gm(*inputs)
