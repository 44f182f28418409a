"""Saving and loading compiled programs, here and on machines that the kernels do not fit."""

import json
import pickle

import pytest
import torch

import graphpickle
from graphpickle import GraphPickleWarning, Options
from graphpickle._compiler import machine
from graphpickle._format import compression
from graphpickle._format.container import Container
from graphpickle._format.sources import Source
from graphpickle.cli.main import main
from tests.compiled.models import counting, counting_program
from tests.compiled.test_calls import assert_same
from tests.support.processes import run_python

SERVER = """
    import json, sys, torch, graphpickle
    torch.set_num_threads(3)
    compiled = graphpickle.load(sys.argv[1], native=True, plain_containers=True)
    outputs = [compiled(torch.ones(rows, 8), scale=2) for rows in (1, 50)]
    heavy = [name for name in ("torch._dynamo", "torch._inductor", "sympy", "tests") if name in sys.modules]
    calls = compiled.program.state_dict["calls"].item()
    print(json.dumps([compiled.is_native, heavy, calls, [output["values"].tolist() for output in outputs]]))
"""


def test_a_server_needs_no_compiler_and_none_of_the_models_code(payload, tmp_path):
    (tmp_path / "model.gpk").write_bytes(payload)
    empty = {"PATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "PYTHONWARNINGS": "error"}
    is_native, heavy, calls, values = json.loads(run_python(SERVER, tmp_path / "model.gpk", env=empty))
    assert (is_native, heavy, calls) == (True, [], 2)
    model = counting()
    for found in map(torch.tensor, values):
        torch.testing.assert_close(found, model(torch.ones_like(found), scale=2).values)


@pytest.fixture
def processor(tmp_path, monkeypatch):
    """Edits the features that the system reports."""
    real = machine.processor_features()

    def edit(add=(), remove=()):
        (tmp_path / "cpuinfo").write_text(f"flags\t: {' '.join(sorted((real | {*add}) - {*remove}))}\n")
        monkeypatch.setattr(machine, "_CPU_INFO", tmp_path / "cpuinfo")

    edit.one_feature = min(real)
    return edit


def assert_runs_its_graph(data, reason, monkeypatch, **settings):
    monkeypatch.setattr(pickle, "loads", lambda _: pytest.fail("kernels that do not fit were unpacked"))
    with pytest.warns(GraphPickleWarning, match=reason) as caught:
        compiled = graphpickle.loads(data, native=True, **settings)
    assert [warning.filename for warning in caught] == [__file__]
    assert not compiled.is_native
    assert_same(compiled, counting(), torch.randn(3, 8))


@pytest.mark.parametrize("settings", [{}, {"device": "cpu"}], ids=["kernels first", "whole"])
@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (torch, "__version__", "9.0.0", "here it is '9.0.0'"),
        (torch.version, "git_version", "abc", "torch commit"),
        (torch.backends.cpu, "get_cpu_capability", lambda: "OTHER", "for processor"),
        (machine.sysconfig, "get_config_var", lambda _: "cpython-399", "for Python"),
    ],
)
def test_kernels_for_another_machine_never_run(payload, monkeypatch, settings, owner, name, value, reason):
    monkeypatch.setattr(owner, name, value)
    assert_runs_its_graph(payload, reason, monkeypatch, **settings)


def test_a_processor_may_have_more_features_but_not_fewer(payload, processor, monkeypatch):
    processor(add=["avx1024"])
    assert graphpickle.loads(payload, native=True).is_native
    processor(remove=[processor.one_feature])
    assert_runs_its_graph(payload, f"lacks '{processor.one_feature}'", monkeypatch)


def test_narrower_vectors_fit_and_features_that_no_kernel_uses_do_not_count(monkeypatch):
    def described(capability):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        return machine.describe_machine()

    wide, narrow = described("AVX512"), described("AVX2")
    assert "AVX512" in machine.misfit(wide) and machine.strength(wide) > machine.strength(narrow)
    described("AVX512")
    narrow[machine.PROCESSOR_FEATURES] += " rtm md_clear uintr"
    assert machine.misfit(narrow) is None


def test_kernels_for_an_absent_gpu_do_not_fit():
    built_for = {**machine.describe_machine([torch.device("cuda", 99)]), "GPU cuda:99": "NVIDIA H100 (9, 0)"}
    assert "here it is 'absent'" in machine.misfit(built_for, None)
    assert "for devices 'cuda:99'" in machine.misfit(built_for, [torch.device("cpu")])


def test_a_library_that_the_system_refuses_leaves_the_graph(payload, monkeypatch):
    monkeypatch.setattr("graphpickle._compiler.inductor.runtime.functions", {})
    monkeypatch.setattr("pathlib.Path.write_bytes", lambda path, _: path.write_text("not a library"))
    with pytest.warns(GraphPickleWarning, match="cannot be loaded here"):
        compiled = graphpickle.loads(payload, native=True)
    assert_same(compiled, counting(), torch.randn(3, 8))


def test_compiling_again_adds_kernels_for_another_machine_and_replaces_its_own(payload, processor, tmp_path, capsys):
    path = tmp_path / "model.gpk"
    path.write_bytes(payload)
    processor(add=["avx1024"], remove=[processor.one_feature])
    for _ in range(2):
        assert main(["compile", str(path), str(path)]) == 0
    assert "[2/3] compiling" in capsys.readouterr().err
    summary = graphpickle.inspect(path)
    assert ["avx1024" in built_for["processor features"] for built_for in summary.compiled_code] == [True, False]
    assert summary.weights == graphpickle.inspect(payload).weights
    for change_machine in (lambda: None, processor):
        change_machine()
        compiled = graphpickle.load(path, native=True)
        assert compiled.is_native
        assert_same(compiled, counting(), torch.randn(3, 8))


def test_without_native_the_kernels_stay_packed_and_are_not_lost(payload, monkeypatch):
    length, decompress = Container(Source(payload)).frames["native.0"].length, compression.decompress
    unpacked = []
    monkeypatch.setattr(compression, "decompress", lambda data, size: unpacked.append(size) or decompress(data, size))
    compiled = graphpickle.loads(payload)
    assert_same(compiled, counting(), torch.randn(3, 8))
    assert unpacked and length not in unpacked
    assert graphpickle.loads(graphpickle.dumps(compiled), native=True).is_native


def test_both_ways_of_loading_give_the_same_object(payload):
    first, whole = graphpickle.loads(payload, native=True), graphpickle.loads(payload)
    assert graphpickle.differences(first, whole) == []
    assert graphpickle.dumps(first) == payload
    nested = graphpickle.loads(graphpickle.dumps({"a": first, "b": first}), native=True)
    assert nested["a"] is nested["b"] and nested["a"].is_native


def test_it_loads_fake_and_onto_other_devices(payload):
    fake = graphpickle.loads(payload, fake=True)
    assert isinstance(fake, graphpickle.CompiledProgram) and not fake.is_native
    assert fake.program.graph_module.code == graphpickle.loads(payload).program.graph_module.code
    with pytest.warns(GraphPickleWarning, match="fake"):
        graphpickle.loads(payload, fake=True, native=True)
    with pytest.warns(GraphPickleWarning, match="for devices 'cpu'"):
        moved = graphpickle.loads(payload, device="meta", native=True)
    assert moved(torch.ones(5, 8, device="meta"), scale=2).values.shape == (5, 8)


def test_weights_are_stored_once_or_not_at_all(payload, tmp_path):
    assert graphpickle.inspect(payload).weights == graphpickle.inspect(graphpickle.dumps(counting_program())).weights
    model = counting()
    torch.nn.init.normal_(model.first.weight)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    assert model.first.weight.detach().numpy().tobytes() not in graphpickle.loads(payload).kernel_sets()[0].read()
    bare = graphpickle.dumps(graphpickle.loads(payload), Options(tensors="external"))
    compiled = graphpickle.loads(bare, native=True, state_dict=state)
    assert compiled.is_native
    assert_same(compiled, model, torch.randn(3, 8))
    assert compiled.program.state_dict["calls"] == 1


def test_a_mapped_file_runs_its_kernels(payload, tmp_path):
    graphpickle.dump(graphpickle.loads(payload), tmp_path / "raw.gpk", Options(compress_weights=False))
    for _ in range(2):
        assert_same(graphpickle.load(tmp_path / "raw.gpk", native=True, mmap=True), counting(), torch.randn(3, 8))


def test_damaged_kernels_are_reported(payload):
    damaged = bytearray(payload)
    damaged[Container(Source(payload)).frames["native.0"].offset + 50] ^= 1
    with pytest.raises(graphpickle.DamagedPayloadError, match="native"):
        graphpickle.loads(damaged, native=True)


def test_the_other_commands_take_it(payload, tmp_path, capsys):
    path = str(tmp_path / "model.gpk")
    (tmp_path / "model.gpk").write_bytes(payload)
    assert main(["inspect", path]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("CompiledProgram", "processor features", torch.__version__, "root.program"))
    assert main(["convert", path, f"{path}.gpk", "--no-compress"]) == 0
    assert main(["diff", path, f"{path}.gpk"]) == main(["verify", path]) == 0
    assert main(["source", path, "--plain-containers", "-o", f"{path}.py"]) == 0


def test_the_command_names_what_is_wrong_and_writes_nothing(tmp_path, capsys):
    source, out = tmp_path / "in.gpk", tmp_path / "out.gpk"
    graphpickle.dump(torch.fx.symbolic_trace(torch.nn.ReLU()), source)
    for flags, message in ([], "no ExportedProgram"), (["--option", "Freezing"], "Did you mean 'freezing'"):
        assert main(["compile", str(source), str(out), *flags]) == 2
        assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
