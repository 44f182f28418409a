"""`graphpickle run` behaves as `python` does, and adds one line."""

import glob
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import pytest

from tests.support.processes import python_environment

NOTHING_COMPILED = "graphpickle: 0 hits, 0 misses, 0.0 s saved\n"
SHOW = """
import json, sys
flags = [getattr(sys.flags, name, None) for name in ("optimize", "no_user_site", "dont_write_bytecode", "safe_path")]
flags += [sys.warnoptions, sys._xoptions, sys.stdout.write_through]
print(json.dumps([sys.argv, __name__, sys.path, flags, "torch" in sys.modules, "graphpickle" in sys.modules]))
"""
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
# Each line that it prints lets the test look at the report.
SERVER = """
import logging.config, os, resource, signal, sys
import torch, torch._dynamo

def serve(function):
    assert torch.compile(function, backend="eager")(torch.zeros(1)) == 1
    print(flush=True)
    input()

logging.config.dictConfig({"version": 1})  # It disables the loggers that exist.
logging.basicConfig(stream=sys.stdout)
os.umask(0)
serve(lambda x: x + 1)
if os.fork() == 0:
    if os.getuid() == 0:
        os.setuid(65534)
    os.closerange(3, 100)
    serve(lambda x: x.cos())
    os._exit(0)
assert os.wait()[1] == 0
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
serve(lambda x: x.exp())
os.kill(os.getpid(), signal.SIGKILL)
"""
IMPORTS_DYNAMO = "import sys, torch._dynamo; print(sys.path, 'graphpickle.cache' in sys.modules)"


@pytest.fixture
def start(tmp_path):
    def start(*words, flags=("-m",), plain=False, before=None, **environment):
        command = [] if plain else [*flags, "graphpickle", "run", "--cache", "my cache"]
        environment = python_environment(TMPDIR=str(tmp_path), **environment)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, *command, *words], cwd=tmp_path, env=environment, text=True, preexec_fn=before, **pipes
        )

    return start


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Writes an executable file in a folder that is on PATH."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "bin").mkdir()

    def command(name, text, mode=0o755):
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(mode)

    return command


@pytest.fixture
def other_python(tmp_path):
    """An environment without graphpickle, and with a stand-in for its own torch."""
    venv.create(tmp_path / "other", symlinks=True)
    [site] = tmp_path.glob("other/lib/*/site-packages")
    (site / "torch/_dynamo").mkdir(parents=True)
    (site / "torch/__init__.py").touch()
    (site / "torch/_dynamo/__init__.py").touch()
    return str(tmp_path / "other/bin/python"), site


@pytest.fixture
def open_folder():
    """One that every user can write to."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield folder


def outcome(process, typed=None):
    return (*process.communicate(typed), process.returncode)


def starting(*command):
    """Code that runs a command, and shows all that it printed."""
    return f"import subprocess; print(subprocess.run({command!r}, capture_output=True))"


@pytest.mark.parametrize(
    "program", [["my script.py"], ["-m", "my script"], ["-c", SHOW], ["app"], ["-Bum", "my script"]], ids=lambda p: p[0]
)
def test_the_program_sees_what_it_would_under_python(program, start, tmp_path):
    (tmp_path / "app").mkdir()
    for name in ("my script.py", "app/__main__.py"):
        (tmp_path / name).write_text(SHOW)
    words = [*program, "--strict", "--", "-m", "", "--help", "a b"]
    expected = start("-O", *words, plain=True).communicate()[0]
    assert outcome(start(*words, flags=["-O", "-m"])) == (expected, NOTHING_COMPILED, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "apart"),
    [
        (["-uOm"], ["-u", "-O"]),
        (["-sE", "-m"], ["-s", "-E"]),
        (["-BI", "-m"], ["-B", "-I"]),
        (["-uW", "ignore::EncodingWarning", "-XEm=SI", "-m"], ["-u", "-Wignore::EncodingWarning", "-X", "Em=SI"]),
    ],
)
def test_the_interpreters_flags_reach_the_program(flags, apart, start, tmp_path):
    if "-I" in apart and sys.version_info < (3, 11):
        pytest.skip("this Python has no -P")
    # These flags hide the checkout, unless it is installed.
    if start(*apart, "-c", "import graphpickle", plain=True).wait():
        pytest.skip("graphpickle runs from a checkout")
    (tmp_path / "script.py").write_text(SHOW)
    expected = start(*apart, "script.py", plain=True, PYTHONOPTIMIZE="2").communicate()[0]
    assert outcome(start("script.py", flags=flags, PYTHONOPTIMIZE="2")) == (expected, NOTHING_COMPILED, 0)


@pytest.mark.parametrize("shebang", [sys.executable, f"{sys.executable} -sE", "/usr/bin/env python-link"])
def test_a_console_script_on_the_path_runs_with_the_cache(shebang, start, command, tmp_path):
    command("python-link", f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    command("server", f"#!{shebang}\nimport sys; print(sys.argv[1:]); sys.exit(3)")
    (tmp_path / "server").mkdir()  # A project's package often has the name of its command.
    assert outcome(start("server", "--strict", "a b")) == ("['--strict', 'a b']\n", NOTHING_COMPILED, 3)


def test_a_path_is_run_by_this_python_unless_it_is_a_command(start, command, other_python):
    python, _ = other_python
    show = "import sys; print(sys.executable)"
    command("script", f"#!/usr/bin/env python3\n{show}")
    command("../other/bin/server", f"#!{python}\n{show}")
    command("start.sh", "#!/bin/sh\necho shell")
    assert start("bin/script").communicate()[0] == f"{sys.executable}\n"
    assert start("other/bin/server").communicate()[0] == f"{python}\n"
    assert start("bin/start.sh").communicate()[0] == "shell\n"
    assert outcome(start(sys.executable, "-Ic", show)) == (f"{sys.executable}\n", NOTHING_COMPILED, 0)


def test_a_shell_gets_the_usual_signals_and_its_idle_pythons_say_nothing(start):
    script = f'yes | head -1; "{sys.executable}" -c pass; exit 4'
    assert outcome(start("sh", "-c", script)) == ("y\n", "", 4)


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


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 15)", "os._exit(0)", "pass"])
def test_no_file_is_left_behind(ending, start, tmp_path):
    start("-c", f"import os; {ending}").communicate()
    assert os.listdir(tmp_path) == ["my cache"]


@pytest.mark.parametrize(
    ("source", "has_summary"),
    [
        ("sys.stdout.close(); sys.stderr.close()", True),
        ("sys.stderr = sys.stdout", True),
        ("sys.stdout = sys.stderr = None", True),
        ("sys.stdout = type('Tee', (), {'write': len, 'flush': list})()", True),
        ("os.closerange(3, 1000)", True),
        ("os.close(2); kept = open('data', 'w')", False),
        ("os.dup2(os.open('/dev/full', os.O_WRONLY), 2)", False),
        ("r, w = os.pipe(); os.close(r); os.dup2(w, 2); signal.signal(signal.SIGPIPE, signal.SIG_DFL)", False),
    ],
)
def test_streams_that_the_program_closes_or_replaces(source, has_summary, start, tmp_path):
    (tmp_path / "data").touch()
    assert outcome(start("-c", f"import os, signal, sys; {source}")) == ("", NOTHING_COMPILED * has_summary, 0)
    assert (tmp_path / "data").read_text() == ""


def test_streams_that_are_closed_from_the_start_stay_closed(start, tmp_path):
    source = "import sys; open('seen', 'w').write(str([sys.stdin, sys.stdout, sys.stderr]))"
    assert start("--report", "report.json", "-c", source, before=lambda: os.closerange(0, 3)).wait() == 0
    assert (tmp_path / "seen").read_text() == "[None, None, None]"
    assert outcome(start("absent.py", before=lambda: os.close(2))) == ("", "", 2)


def test_a_disk_that_is_full_from_the_start_costs_a_warning(start):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    output, errors, status = outcome(start("--report", "r.json", "-c", "print(1)", flags=["-Bm"], before=fill))
    assert (output, status) == ("1\n", 0) and "warning: cannot write the report" in errors


def test_an_installations_own_sitecustomize_still_runs(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'theirs'")
    (tmp_path / "script.py").write_text("import sitecustomize; print(sitecustomize.MARK)")
    path = f"{tmp_path / 'site'}:{python_environment()['PYTHONPATH']}"
    assert start("script.py", PYTHONPATH=path).communicate()[0] == "theirs\n"


@pytest.mark.slow
@pytest.mark.parametrize("version", ["2.7", "3.6", "3.9"])
def test_a_child_of_an_older_python_is_not_disturbed(version, start, tmp_path):
    beside_this_one = glob.glob(f"{Path(sys.base_prefix).parent}/{version}.*/bin/python")  # as pyenv keeps them
    old = next(filter(None, [*beside_this_one, shutil.which(f"python{version}")]), None)
    if old is None or subprocess.run([old, "-V"], capture_output=True).returncode:
        pytest.skip(f"there is no Python {version}")
    source = starting(old, "-Bc", "import sys; print(sys.path, sys.modules.get('sitecustomize'))")
    (tmp_path / "site").mkdir()
    path = f"{tmp_path / 'site'}:{python_environment()['PYTHONPATH']}"
    for _ in ("without a sitecustomize of its own", "with one"):
        expected = start("-c", source, plain=True, PYTHONPATH=path).communicate()[0]
        assert outcome(start("-c", source, PYTHONPATH=path)) == (expected, NOTHING_COMPILED, 0)
        (tmp_path / "site/sitecustomize.py").touch()


@pytest.mark.slow
@pytest.mark.parametrize("has_another_release", [False, True])
def test_another_environment_is_not_disturbed_unless_it_is_the_programs(has_another_release, start, other_python):
    python, site = other_python
    if has_another_release:
        (site / "graphpickle.py").write_text("__version__ = '0.0.1'")
    # The tests put the checkout on PYTHONPATH, where this environment must not find it.
    child = ["sh", "-c", 'PYTHONPATH="${PYTHONPATH%%:*}" exec "$@"', "sh", python, "-c", IMPORTS_DYNAMO]
    expected = subprocess.run([python, "-Ec", IMPORTS_DYNAMO], capture_output=True).stdout
    assert start("--strict", "-c", starting(*child)).communicate()[0].endswith(f"stdout={expected!r}, stderr=b'')\n")
    output, errors, status = outcome(start(*child))
    assert (output, status) == (expected.decode(), 0) and f"warning: {python} cannot use the cache" in errors
    output, errors, status = outcome(start("--strict", *child))
    assert (output, status) == ("", 1) and "Install graphpickle" in errors


def test_the_off_switch_leaves_the_program_as_under_python(start, tmp_path):
    (tmp_path / "report.json").write_text('{"hits": 7}' + " " * 200 + "from an earlier run")
    words = ["-c", "import os, sys; print(sorted(os.environ.items()), len(sys.meta_path))"]
    output, errors, _ = outcome(start("--strict", "--report", "report.json", *words, GRAPHPICKLE_CACHE_DISABLE=" True"))
    assert output == start(*words, plain=True, GRAPHPICKLE_CACHE_DISABLE=" True").communicate()[0]
    assert "GRAPHPICKLE_CACHE_DISABLE" in errors and os.listdir(tmp_path) == ["report.json"]
    assert json.loads((tmp_path / "report.json").read_text()) == {"hits": 0, "misses": 0, "seconds_saved": 0}
    assert start(*words, GRAPHPICKLE_CACHE_DISABLE="false").communicate()[1] == NOTHING_COMPILED


@pytest.mark.slow
def test_spawned_workers_use_the_cache_and_strict_gives_the_reason(start, tmp_path):
    (tmp_path / "script.py").write_text(WORKERS)
    _, errors, status = outcome(start("--on-miss", " Raise", "script.py"))
    message = errors.partition("CacheMissError: ")[2]
    assert status == 1 and "--strict" in message and "on_miss=" not in message
    shell = ["sh", "-c", f'"{sys.executable}" script.py; exit']
    assert "graphpickle: 0 hits, 1 miss, " in start(*shell).communicate()[1]
    assert list((tmp_path / "my cache").glob("*.entry"))


@pytest.mark.slow
def test_a_server_explains_and_reports_each_miss_as_it_happens(start, tmp_path, open_folder):
    (tmp_path / "server.py").write_text(SERVER)
    words = ["--cache", open_folder, "--explain", "--report", "~/report.json", "server.py"]
    environment = {"HOME": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": open_folder, "GRAPHPICKLE_CACHE_SECRET": "made up"}
    server = start(*words, flags=["-Bm"], **environment)
    for misses in (1, 2, 3):
        assert server.stdout.readline() == "\n", server.communicate()
        assert any(line.startswith("graphpickle: miss: ") for line in server.stderr)
        # A limit on the size of files, unlike a full disk, also stops a write in place.
        assert json.loads((tmp_path / "report.json").read_text())["misses"] == min(misses, 2)
        print(file=server.stdin, flush=True)
    assert outcome(server)[::2] == ("", -signal.SIGKILL)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no program"),
        (["-c"], "no program"),
        (["absent.py"], "no script 'absent.py', and no such command"),
        (["bin/absent.py"], "'bin/absent.py': No such file"),
        (["bin"], "no __main__.py"),
        (["bin/unexecutable"], "chmod +x"),
        (["orphan"], "first line names is missing"),
        (["--strict", "--on-miss", "eager", "true"], "contradicts"),
        (["--on-miss", "true"], "invalid choice"),
        (["--report", "absent/report.json", "true"], "cannot write the report"),
        (["--report", "bin", "true"], "not a regular file"),
        (["--cache", "", "true"], "leave it out"),
    ],
)
def test_mistakes(words, message, start, command):
    command("unexecutable", "#!/bin/sh", mode=0o644)
    command("orphan", "#!/absent/interpreter")
    _, errors, status = outcome(start(*words))
    assert message in errors and status == 2
