"""A warm start through GraphCache.compile, from one fresh process to the next. The CPU case rehearses the GPU's."""

import json
import sys

import pytest
import torch
from torch import nn

import graphpickle
from tests.support.processes import run_python

DEVICES = [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("cpu", marks=pytest.mark.sweep)]
STEPS = 5  # CUDA graphs warm up in the first step and record in the second


def block(device):
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)).to(device).eval()


def own_kernel(device):
    from tests.devices.triton_kernels import doubled

    return doubled


def start(location, build, device, mode):
    """Runs some steps, checks each against eager, and prints what that took."""
    programs, replays = [], []
    sys.addaudithook(lambda event, arguments: programs.append(arguments[1]) if event == "subprocess.Popen" else None)
    replay = torch.cuda.CUDAGraph.replay

    def counted_replay(graph):
        replays.append(graph)
        replay(graph)

    torch.cuda.CUDAGraph.replay = counted_replay
    cache, model = graphpickle.GraphCache(location), build(device)
    fast = cache.compile(model, mode=mode)
    with torch.no_grad():
        for _ in range(STEPS):
            x = torch.randn(8, 64, device=device)
            torch.testing.assert_close(fast(x), model(x), rtol=1e-3, atol=1e-3)
    words = [word for program in programs if not isinstance(program, str) for word in map(str, program)]
    report = {
        "hits": cache.stats().hits,
        "built_kernels": any(word.endswith((".ptx", "main.cpp")) for word in words),
        "replays": len(replays),
    }
    print(json.dumps(report))


def cold_and_warm(folder, build, device, mode):
    """Each process has empty caches of torch's and Triton's, and weights of its own."""
    for name in ("cold", "warm"):
        env = {
            "TORCHINDUCTOR_CACHE_DIR": str(folder / name / "inductor"),
            "TRITON_CACHE_DIR": str(folder / name / "triton"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # so that the compilers are started by the process that is watched
        }
        code = f"from {__name__} import *; start({str(folder / 'cache')!r}, {build.__name__}, {device!r}, {mode!r})"
        yield json.loads(run_python(code, env=env).splitlines()[-1])


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_start_builds_no_kernel_and_replays_cuda_graphs(device, mode, tmp_path):
    cold, warm = cold_and_warm(tmp_path, block, device, mode)
    assert (cold["hits"], warm["hits"]) == (0, 1)
    assert cold["built_kernels"] and not warm["built_kernels"]
    has_graphs = device == "cuda" and mode == "reduce-overhead"
    for report in (cold, warm):
        assert report["replays"] >= STEPS - 2 if has_graphs else not report["replays"]


@pytest.mark.cuda
def test_a_triton_kernel_that_is_called_directly_is_right_in_both_processes(tmp_path):
    for report in cold_and_warm(tmp_path, own_kernel, "cuda", "reduce-overhead"):
        assert report["replays"] >= STEPS - 2
