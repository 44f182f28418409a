"""`graphpickle run` behaves as `python` does, and adds one line."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.processes import python_environment

NOTHING_COMPILED = "graphpickle: 0 hits, 0 misses, 0.0 s saved\n"
SHOW = "import json, sys; print(json.dumps([sys.argv, __name__, sys.path, sys.flags.optimize, 'torch' in sys.modules]))"
WORKERS = """
import multiprocessing, os, subprocess, sys

def work():
    import torch
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2

if __name__ == "__main__":
    os.chdir("/")
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.fixture
def start(tmp_path):
    def start(*words, flags=(), plain=False, **environment):
        command = [] if plain else ["-m", "graphpickle", "run", "--cache", "my cache"]
        environment = python_environment(TMPDIR=str(tmp_path), **environment)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, *flags, *command, *words], cwd=tmp_path, env=environment, text=True, **pipes
        )

    return start


@pytest.mark.parametrize("program", [["my script.py"], ["-m", "my script"]], ids=["script", "module"])
def test_the_program_sees_what_it_would_under_python(program, start, tmp_path):
    (tmp_path / "my script.py").write_text(SHOW)
    words = [*program, "--strict", "--", "-m", "", "--help", "a b"]
    output, errors = start(*words, flags=["-O"]).communicate()
    assert json.loads(output) == json.loads(start(*words, flags=["-O"], plain=True).communicate()[0])
    assert errors == NOTHING_COMPILED and not list(tmp_path.glob("graphpickle-run-*"))


@pytest.mark.parametrize(("source", "status"), [("raise SystemExit(int(input()))", 7), ("1 / 0", 1)])
def test_the_exit_status_is_the_programs(source, status, start, tmp_path):
    (tmp_path / "script.py").write_text(source)
    process = start("script.py")
    errors = process.communicate("7\n")[1]
    assert process.returncode == status
    assert errors == start("script.py", plain=True).communicate("7\n")[1] + NOTHING_COMPILED


@pytest.mark.parametrize(("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: exit(9)", 9)])
def test_signals_reach_the_program(handler, status, start, tmp_path):
    source = f"import signal, time\nsignal.signal(signal.SIGTERM, {handler})\nprint(flush=True)\ntime.sleep(60)"
    (tmp_path / "script.py").write_text(source)
    process = start("script.py")
    process.stdout.readline()
    process.terminate()
    process.communicate()
    assert process.returncode == status


def test_an_installations_own_sitecustomize_still_runs(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'theirs'")
    (tmp_path / "script.py").write_text("import sitecustomize; print(sitecustomize.MARK)")
    path = f"{tmp_path / 'site'}:{python_environment()['PYTHONPATH']}"
    assert start("script.py", PYTHONPATH=path).communicate()[0] == "theirs\n"


def test_spawned_workers_use_the_cache_and_strict_gives_the_reason(start, tmp_path):
    (tmp_path / "script.py").write_text(WORKERS)
    refused = start("--strict", "script.py")
    assert "CacheMissError" in refused.communicate()[1] and refused.returncode == 1
    assert "graphpickle: 0 hits, 1 miss, " in start("script.py").communicate()[1]
    assert list((tmp_path / "my cache").glob("*.entry"))


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "no program"), (["absent.py"], "no script 'absent.py'"), (["python", "a.py"], "Leave out `python`")],
)
def test_mistakes(words, message, start):
    process = start(*words)
    assert message in process.communicate()[1] and process.returncode == 2
