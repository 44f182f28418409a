"""Unedited programs, run once with `graphpickle run` and then as on a new machine. Each compares itself with eager."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import python_environment

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
ON_TWO_RANKS = ("tensor_parallel", "collective_in_backend")
QUICK = [("training", "aot_eager"), ("tensor_parallel", "aot_eager")]
SLOW = [(name, "inductor") for name in ("training", "tensor_parallel", "generate", "repeated_blocks")]


def run(program, backend, folder, *flags, is_cached=True, **environment):
    """The graphs that each process traced, and the hits and misses that each reported."""
    launcher = [*TORCHRUN, "--local-addr=127.0.0.1"] if program in ON_TWO_RANKS else []
    command = ["-m", "graphpickle", "run", "--cache", folder, *flags, PROGRAMS / f"{program}.py", backend]
    environment = python_environment(GLOO_SOCKET_IFNAME="lo", **environment)
    done = subprocess.run(
        [sys.executable, *launcher, *command], env=environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr[-6000:]
    counts = re.findall(r"graphpickle: (\d+) hits?, (\d+) miss", done.stderr)
    traced = [int(count) for count in re.findall(r"graphs traced:\s*(\d+)", done.stdout)]
    assert len(counts) == len(traced) == (2 if launcher else 1)
    assert ("not cached" not in done.stderr) == is_cached
    return sum(traced), sum(int(hits) for hits, _ in counts), sum(int(misses) for _, misses in counts)


@pytest.mark.parametrize(
    ("program", "backend"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.sweep) for case in SLOW)]
)
def test_a_second_run_traces_nothing_and_needs_no_compiler(program, backend, folder, tmp_path):
    traced, hits, misses = run(program, backend, folder)
    assert traced == misses > 0
    if program == "tensor_parallel":
        assert (hits, misses) == (1, 1)  # One rank builds while the other waits.
    new_machine = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty"), "PATH": str(tmp_path / "nothing")}
    traced, hits, misses = run(program, backend, folder, "--strict", **new_machine)
    assert (traced, misses) == (0, 0) and hits


def test_a_builder_that_enters_a_collective_keeps_no_rank_waiting(folder):
    assert run("collective_in_backend", "", folder, is_cached=False) == (2, 0, 2)
