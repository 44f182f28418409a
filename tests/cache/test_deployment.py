"""A pack that is built once serves a fleet: on a server that differs from its builder, and under any hash seed."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from pathlib import Path

import pytest

from graphpickle.cli.main import main
from tests.support.processes import REPOSITORY, python_environment

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
RUN = ["-m", "graphpickle", "run"]
NOBODY = 65534
# The capability lets the user read a Python that lies in root's home. It allows no writing.
AS_NOBODY = f"setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups"
AS_NOBODY += " --inh-caps +dac_read_search --ambient-caps +dac_read_search"


def on_another_host(*command):
    script = f'hostname server && exec {AS_NOBODY} env PATH=/absent "$@"'
    return ["unshare", "--uts", "sh", "-c", script, "sh", *map(str, command)]


def new_environment(folder):
    """A virtual environment that has this one's packages."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "shared.pth").write_text(f"{sysconfig.get_path('purelib')}\n{REPOSITORY}\n")
    return folder / "bin" / "python"


def test_uvicorn_serves_from_a_pack_on_a_machine_that_differs(tmp_path, monkeypatch):
    pytest.importorskip("uvicorn")
    if not shutil.which("unshare") or subprocess.run(on_another_host(sys.executable, "-V")).returncode:
        pytest.skip("changing the user and the host name takes root")
    monkeypatch.setenv("GRAPHPICKLE_CACHE_SECRET", "the fleet's secret")
    built, image, scratch = tmp_path / "built", tmp_path / "image", tmp_path / "scratch"
    builder = python_environment(PYTHONHASHSEED="1", OMP_NUM_THREADS="1", CI="true", PT2_COMPILE_ID_PREFIX="build-7")
    subprocess.run([sys.executable, *RUN, "--cache", built, PROGRAMS / "service.py"], env=builder, check=True)
    assert main(["cache", "pack", str(tmp_path / "warm.pack"), str(built)]) == 0
    assert main(["cache", "unpack", str(tmp_path / "warm.pack"), str(image / "cache")]) == 0
    shutil.copy(PROGRAMS / "service.py", image)
    scratch.mkdir()
    os.chown(scratch, NOBODY, NOBODY)

    server = {"PYTHONHASHSEED": "2", "OMP_NUM_THREADS": "2", "HOME": "/absent", "TMPDIR": str(scratch)}
    server["GRAPHPICKLE_CACHE_SECRET"] = os.environ["GRAPHPICKLE_CACHE_SECRET"]
    flags = ["--cache", "cache", "--strict", "--report", scratch / "report.json"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvicorn = ["-m", "uvicorn", "service:app", "--lifespan", "off", "--fd", listener.fileno()]
        command = on_another_host(new_environment(image / "venv"), *RUN, *flags, *uvicorn)
        environment = {**server, "PATH": os.environ["PATH"]}
        with subprocess.Popen(command, cwd=image, env=environment, pass_fds=[listener.fileno()]) as process:
            try:
                client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                for rows in (2, 9, 300):
                    with client.open(f"http://127.0.0.1:{listener.getsockname()[1]}/{rows}", timeout=120) as response:
                        assert json.load(response) < 1e-3
            finally:
                process.terminate()
    report = json.loads((scratch / "report.json").read_text())
    assert (report["hits"], report["misses"]) == (1, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("library", ["lightning", "trainer", "pipeline", "sentence_transformers"])
def test_other_peoples_programs_hit_under_five_hash_seeds(library, folder, tmp_path):
    pytest.importorskip({"trainer": "accelerate", "pipeline": "transformers"}.get(library, library))
    for seed in range(6):
        command = [sys.executable, *RUN, "--cache", folder, *["--strict"] * bool(seed), PROGRAMS / "libraries.py"]
        environment = python_environment(PYTHONHASHSEED=str(seed))
        done = subprocess.run([*command, library], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and not re.search("not cached|graph by graph", done.stderr), done.stderr[-5000:]
        assert re.search(r"graphpickle: [1-9]\d* hits?, 0 misses" if seed else r", [1-9]\d* miss", done.stderr)
