"""Graphs that were recorded on a real GPU, against what that GPU computed."""

import pytest

import graphpickle
from tests.devices.graphs import NO_METADATA, assert_examples_are_true, assert_matches, example_devices, moved, targets
from tests.inputs.cuda_graphs import recorded
from tests.support.processes import run_python

RECORDINGS = recorded()
each_recording = pytest.mark.parametrize("name", RECORDINGS)


@each_recording
@pytest.mark.parametrize("how", [{}, {"meta": False}, {"options": NO_METADATA}], ids=["meta", "no_meta", "none_saved"])
def test_runs_on_the_cpu_as_on_the_gpu(name, how):
    gm, inputs, expected = RECORDINGS[name]
    loaded = moved(gm, "cpu", **how)
    loaded.graph.lint()
    outputs = loaded(*inputs)
    assert_matches(outputs, expected)
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    assert [output.stride() for output in outputs] == [output.stride() for output in expected]


@each_recording
def test_examples_describe_the_moved_graph(name):
    gm, inputs, _ = RECORDINGS[name]
    loaded = moved(gm, "cpu")
    assert example_devices(loaded) == {"cpu"}
    assert_examples_are_true(loaded, inputs)


@each_recording
def test_the_same_type_of_device_rewrites_no_operator(name):
    gm = RECORDINGS[name][0]
    loaded = moved(gm, "cuda:1")
    assert targets(loaded) == targets(gm)
    assert example_devices(loaded) - {"cpu"} == {"cuda:1"}
    assert graphpickle.differences(moved(loaded, {"cuda:1": "cuda:0"}), gm) == []


@each_recording
def test_runs_on_meta(name):
    gm, inputs, expected = RECORDINGS[name]
    loaded = moved(gm, {"cuda": "meta", "cpu": "meta"})
    outputs = loaded(*(tensor.to("meta") for tensor in inputs))
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    assert [(out.shape, out.dtype, out.is_meta) for out in outputs] == [
        (out.shape, out.dtype, True) for out in expected
    ]


@pytest.mark.slow
def test_a_move_without_metadata_imports_no_compiler_and_starts_no_gpu(tmp_path):
    graphpickle.dump([entry[0] for entry in RECORDINGS.values()], tmp_path / "graphs.gp")
    graphpickle.dump(RECORDINGS["rms_norm"][1], tmp_path / "tensors.gp")
    run_python(
        """
        import sys, torch, graphpickle
        graphpickle.load(sys.argv[2])
        assert "graphpickle._devices.rules" not in sys.modules
        assert len(graphpickle.load(sys.argv[1], device="cpu", meta=False)) == 13
        assert not {"sympy", "torch._dynamo", "torch_npu"} & sys.modules.keys()
        assert not torch.cuda.is_initialized()
        """,
        tmp_path / "graphs.gp",
        tmp_path / "tensors.gp",
    )
