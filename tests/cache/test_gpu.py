"""Unedited CUDA programs, run cold and then with `--strict` on a machine that has empty folders and no compiler."""

import re
from pathlib import Path

import pytest
import torch

from graphpickle._compiler import support
from tests.cache.test_warm_programs import TORCHRUN
from tests.support.machines import Machine

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

PROGRAMS = Path(__file__).with_name("programs")
SHARES_GPUS = support.is_at_least("2.14")


@pytest.fixture
def run(folder, tmp_path):
    def run(machine, program, *arguments, launcher=(), **environment):
        """What the machine did, and the hits and misses of all its processes."""
        flags = ["--strict"] * (machine == "server")
        done = Machine(tmp_path / machine, compilers=machine != "server").run(
            *launcher,
            *("-m", "graphpickle", "run", "--cache", folder, *flags, PROGRAMS / f"{program}.py", *arguments),
            env={"GLOO_SOCKET_IFNAME": "lo", **environment},
        )
        assert not re.search("not cached|graph by graph|not stored|Traceback", done.stderr), done.stderr
        counts = re.findall(r"graphpickle: (\d+) hits?, (\d+) miss", done.stderr)
        return done, sum(int(hits) for hits, _ in counts), sum(int(misses) for _, misses in counts)

    return run


def cold_and_warm(run, *program, **environment):
    cold, _, misses = run("builder", *program)
    warm, hits, _ = run("server", *program, **environment)
    assert cold.builds and hits == misses > 0
    assert (warm.timings, warm.builds) == (0, [])
    return cold, warm


def test_attention_branches_and_cuda_graphs_are_compiled_once_for_all_gpus(run):
    gpu = torch.cuda.device_count() - 1 if SHARES_GPUS else 0
    _, warm = cold_and_warm(run, "gpu_features", "attention", "cond", "cuda_graphs", GPU=str(gpu))
    assert warm.devices == {gpu}


def test_the_users_own_kernels_hit_until_they_are_edited(run):
    cold, _ = cold_and_warm(run, "gpu_features", "own_kernels")
    assert cold.timings
    assert run("builder", "gpu_features", "own_kernels", FACTOR="3")[1:] == (0, 2)


@pytest.mark.parametrize("feature", [pytest.param("flex", marks=pytest.mark.sweep), "max_autotune"])
def test_templates(feature, run):
    cold_and_warm(run, "gpu_features", feature)


def test_a_training_step_needs_no_more_memory_than_under_torch_compile(run):
    cold, warm = cold_and_warm(run, "gpu_training")
    plain, _, _ = run("builder", "gpu_training", GRAPHPICKLE_CACHE_DISABLE="1")
    memory = [int(re.search(r"memory: (\d+)", done.stdout)[1]) for done in (warm, plain)]
    assert cold.timings and 0 < memory[0] <= memory[1]


@pytest.mark.sweep
def test_generate_with_a_static_cache(run):
    cold_and_warm(run, "generate", "inductor", "cuda")


@pytest.mark.skipif(not SHARES_GPUS, reason="before torch 2.14, kernels are built for one device index")
def test_two_ranks_under_ddp_compile_once_between_them(run):
    launcher = [*TORCHRUN, "--local-addr=127.0.0.1"]
    assert run("builder", "gpu_ddp", launcher=launcher)[1:] == (1, 1)
    warm, hits, misses = run("server", "gpu_ddp", launcher=launcher)
    assert (hits, misses, warm.timings, warm.builds) == (2, 0, 0, [])
