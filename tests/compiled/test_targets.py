"""Descriptions of machines, and building for them here."""

import getpass
import json
import platform
import re
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import graphpickle
from graphpickle import DeviceError, GraphPickleWarning, UsageError
from graphpickle._compiler import machine
from graphpickle._compiler.inductor.runtime import cpp_kernels_in, gpu_kernels_in
from graphpickle.cli.main import main
from graphpickle.compiled.kernels import Build
from tests.compiled.models import program_of
from tests.compiled.test_without_weights import Scaled, on_meta
from tests.support.processes import python_environment, run_python

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
builds_for_cuda = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")

NEHALEM = {"processor": "Linux x86_64 DEFAULT", "processor features": "sse sse2 pni ssse3 sse4_1 sse4_2 popcnt"}


def with_gpu(name="NVIDIA H100", major=9, processors=132, **others):
    numbers = [major, 0, processors, 65536, 2048, 1024, 32, 49152, 232448]
    properties = " ".join(map("{}={}".format, machine.GPU_PROPERTIES, numbers))
    gpu = {"GPU cuda:0": f"{name}; {properties}", "Triton": machine.triton_version()}
    return machine.describe_machine() | gpu | others


def libraries_of(compiled):
    """For each set of kernels, those of its first variant."""
    return [Build.unpack(kernels.read()).variants[0].wrapper.libraries for kernels in compiled.kernel_sets()]


def test_the_command_prints_what_decides_the_fit_and_no_names(capsys):
    assert main(["machine"]) == 0
    text = capsys.readouterr().out
    described = json.loads(text)
    described.pop(machine.CUDNN_ATTENTION, None)
    assert machine.misfit(described) is None
    assert machine.misfit(described | {"torch": "1.0"})
    assert not {socket.gethostname(), getpass.getuser()} & set(re.split(r'[\s"]', text))


@pytest.fixture(scope="module")
def program():
    return program_of(lambda x: x.sin().sum(1), torch.ones(4, 40))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"torch": "2.0.1"}, "whose torch is '2.0.1'"),
        ({"torch commit": "abc"}, "whose torch commit is 'abc'"),
        ({"Python": "cpython-399"}, "whose Python is 'cpython-399'"),
        ({"processor": "Plan9 mips DEFAULT"}, "whose system is 'Plan9 mips'"),
        ({"processor": "fast"}, "its processor cannot be read"),
        ({"processor features": ""}, "has no 'processor features'"),
        ({"processor features": ["avx"]}, "does not map names to text"),
        ({"GPU cuda:0": "H100; major=9 minor=0"}, "properties of its GPU 0"),
        ({"GPU cuda:0": with_gpu(processors=0)["GPU cuda:0"]}, "properties of its GPU 0"),
        pytest.param({"Triton": "1.0"}, "whose Triton is '1.0'", marks=builds_for_cuda),
        pytest.param(with_gpu(major=6), "too old", marks=builds_for_cuda),
    ],
)
def test_a_description_that_cannot_be_built_for_is_refused(program, edit, message):
    with pytest.raises(UsageError, match=message):
        graphpickle.compile(program, target=with_gpu() | edit, device="cuda")


@builds_for_cuda
def test_a_device_that_the_machine_lacks_is_named(program):
    with pytest.raises(UsageError, match="has no GPU"):
        graphpickle.compile(program, target=[with_gpu(), machine.describe_machine()], device="cuda")
    with pytest.raises(UsageError, match=r"on cuda:1, and the target has the GPUs \[0\]"):
        graphpickle.compile(program, target=with_gpu(), device="cuda:1")
    with pytest.raises(DeviceError, match="pass target="):
        graphpickle.compile(program_of(torch.sin, torch.ones(2, device="meta")), device="cuda:7")


@pytest.mark.parametrize(
    ("text", "message"), [("", "empty"), ('{"torch": "2', "not valid JSON"), ("[]", "does not map")]
)
def test_the_command_reads_the_description_before_the_program(tmp_path, capsys, text, message):
    (tmp_path / "target.json").write_text(text)
    assert main(["compile", "absent.gpk", str(tmp_path / "out.gpk"), "--target", str(tmp_path / "target.json")]) == 2
    assert re.search(rf"target\.json is not a machine's description: .*{message}", capsys.readouterr().err)
    assert not (tmp_path / "out.gpk").exists()


def test_options_that_time_kernels_are_refused_wherever_they_are_set(program):
    with pytest.raises(UsageError, match="max_autotune times kernels"):
        graphpickle.compile(program, target=with_gpu(), max_autotune=True)
    with torch._inductor.config.patch(benchmark_fusion=True), pytest.raises(UsageError, match="benchmark_fusion"):
        graphpickle.compile(program, target=with_gpu())


@on_x86
@pytest.mark.slow
def test_kernels_for_an_older_processor_use_none_of_the_newer_registers(program, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "old.json").write_text(json.dumps(machine.describe_machine() | NEHALEM), encoding="utf-16")
    compiled = graphpickle.compile(program, target=["~/old.json", machine.describe_machine(), tmp_path / "old.json"])
    uses_avx = []
    for libraries in libraries_of(compiled):
        ((_, library),) = cpp_kernels_in(libraries).values()
        (tmp_path / "kernel.so").write_bytes(library)
        code = subprocess.run(["objdump", "-d", tmp_path / "kernel.so"], capture_output=True, text=True, check=True)
        uses_avx.append(bool(re.search(r"%[yz]mm|\tv\w+ +.*%xmm", code.stdout)))
    assert uses_avx == ["avx" in machine.processor_features(), False]
    x = torch.randn(4, 40)
    assert compiled.is_native
    torch.testing.assert_close(compiled(x), x.sin().sum(1))


@builds_for_cuda
@pytest.mark.slow
def test_one_file_holds_kernels_for_several_gpus_and_torch_is_left_as_it_was():
    def state():
        attention = torch.ops.aten.scaled_dot_product_attention.default
        return dict(vars(torch.cuda)), dict(attention.py_kernels), torch.utils._triton.has_triton()

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), torch.randn(2, 16)
    graphpickle.compile(program_of(torch.t, x))  # Inductor's imports, which add to torch's modules
    before = state()
    compiled = graphpickle.compile(export(model, (x,)), [with_gpu(), with_gpu("NVIDIA A100", 8, 108)], device="cuda")
    assert state() == before
    for libraries, architecture in zip(libraries_of(compiled), (b"sm_90", b"sm_80"), strict=True):
        ((_, packed),) = gpu_kernels_in(libraries).values()
        assert architecture in packed
    with pytest.raises(UsageError, match="another machine"):
        compiled(torch.empty_like(compiled.program.example_inputs[0][0]))
    with pytest.warns(GraphPickleWarning, match="do not fit"):
        elsewhere = graphpickle.loads(graphpickle.dumps(compiled), native=True, device="cpu")
    torch.testing.assert_close(elsewhere(x), model(x))


@builds_for_cuda
def test_a_program_on_the_meta_device_goes_to_the_targets_gpu_with_its_real_constants():
    program = on_meta()
    program.constants["scale"] = torch.arange(4.0)
    data, model = graphpickle.dumps(graphpickle.compile(program, with_gpu())), Scaled()
    assert graphpickle.loads(data, fake=True).program.constants["scale"].is_cuda
    x = torch.randn(2, 4)
    torch.testing.assert_close(graphpickle.loads(data, device="cpu", state_dict=model.state_dict())(x), model(x))


@builds_for_cuda
def test_the_command_moves_a_file_with_its_data_to_a_gpu_that_is_absent(tmp_path, capsys):
    path, model, x = tmp_path / "model.gpk", nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    graphpickle.dump({"program": export(model, (x,)), "inputs": [x], "note": "kept"}, path)
    for name in ("NVIDIA H100", "NVIDIA H200"):
        (tmp_path / "gpu.json").write_text(json.dumps(with_gpu(name)))
        assert main(["compile", str(path), str(path), "--device", " CUDA", "--target", str(tmp_path / "gpu.json")]) == 0
    assert len(graphpickle.inspect(path).compiled_code) == 2
    assert graphpickle.load(path, fake=True)["inputs"][0].is_cuda
    loaded = graphpickle.load(path, device="cpu")
    assert torch.equal(loaded["program"](*loaded["inputs"]), model(x)) and loaded["note"] == "kept"

    graphpickle.dump([export(model, (x,)), x.to_sparse()], path)
    assert main(["compile", str(path), str(path), "--device", "cuda", "--target", str(tmp_path / "gpu.json")]) == 2
    assert "need the device" in capsys.readouterr().err


@builds_for_cuda
@pytest.mark.slow
def test_what_only_the_gpu_could_decide_is_reported():
    def attend(query, x, weight):
        return nn.functional.scaled_dot_product_attention(query, query, query), x @ weight

    inputs = torch.ones(1, 1, 8, 16).half(), torch.ones(256, 257).half(), torch.ones(257, 256).half()
    with pytest.warns(GraphPickleWarning) as caught:
        graphpickle.compile(program_of(attend, *inputs), with_gpu(**{machine.CUDNN_ATTENTION: "on"}), device="cuda")
    assert all(any(part in str(warning.message) for warning in caught) for part in ("cuDNN", "padding"))


SERVER = """
import json, sys, warnings, torch, graphpickle
x = torch.arange(120.0).view(3, 40) / 40
with warnings.catch_warnings(record=True):
    served = [graphpickle.load(path, native=True) for path in sys.argv[1:]]
print(json.dumps([(program.is_native, program(x).tolist()) for program in served]))
"""


@on_x86
@pytest.mark.sweep
@pytest.mark.parametrize("model", ["SandyBridge", "Haswell"])
def test_an_emulated_older_processor_runs_its_own_kernels_and_not_this_ones(model, tmp_path):
    if shutil.which("qemu-x86_64") is None:
        pytest.skip("qemu-x86_64 is not on PATH")

    def emulated(*arguments):
        command = ["qemu-x86_64", "-cpu", model, sys.executable, *arguments]
        return json.loads(subprocess.run(command, env=python_environment(), stdout=subprocess.PIPE, check=True).stdout)

    torch.manual_seed(0)
    layers = nn.Sequential(nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 20), nn.Softmax(-1))
    exported = export(layers, (torch.ones(4, 40),), dynamic_shapes=({0: Dim("rows")},))
    target = emulated("-m", "graphpickle", "machine")
    if not machine.processor_features() - set(target["processor features"].split()):
        pytest.skip(f"this processor is no newer than {model}")
    graphpickle.dump(graphpickle.compile(exported, target), tmp_path / "old.gpk")
    graphpickle.dump(graphpickle.compile(exported), tmp_path / "new.gpk")
    results = emulated("-c", SERVER, tmp_path / "old.gpk", tmp_path / "new.gpk")
    assert [is_native for is_native, _ in results] == [True, False]
    for _, values in results:
        torch.testing.assert_close(torch.tensor(values), layers(torch.arange(120.0).view(3, 40) / 40))


LARGE_LLAMA = """
    import json, re, sys, torch, transformers, graphpickle
    from tests.compiled.test_gpu_targets import Wrapper

    config = transformers.LlamaConfig(use_cache=False)
    with torch.device("meta"):
        model = Wrapper(transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval())
        ids = torch.zeros(2, 128, dtype=torch.int64)
    program = torch.export.export(model, (ids,), dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    rotary = type(model.model.model.rotary_emb)(config).to(torch.bfloat16)
    program.constants.update(rotary.named_buffers("model.model.rotary_emb"))
    graphpickle.dump(graphpickle.compile(program, json.loads(sys.argv[1])), sys.argv[2])
    # getrusage() would give the peak of the process that started this one, if that is higher.
    peak = re.search(r"VmHWM:\\s*([0-9]+)", open("/proc/self/status").read())[1]
    print(sum(weight.numel() for weight in model.parameters()), peak)
"""


@builds_for_cuda
@pytest.mark.sweep
def test_a_7b_llama_compiles_in_a_fraction_of_its_size(tmp_path):
    parameters, kilobytes = map(int, run_python(LARGE_LLAMA, json.dumps(with_gpu()), tmp_path / "7b.gpk").split())
    print(f"{parameters:,} parameters, {kilobytes:,} kB of memory")
    assert parameters > 6.7e9 and kilobytes < 3e6
