"""What all commands have in common: arguments, paths, errors, terminals, pipes and signals."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch

import graphpickle
from graphpickle.cli import inspect as inspect_command
from graphpickle.cli.remedies import explain
from graphpickle.errors import Argument, Phrase
from tests.cli import models


def test_version_and_help(cli):
    assert cli("--version") == (0, f"graphpickle {graphpickle.__version__}\n", "")
    listing = cli("--help").out
    for command in ("inspect", "verify", "diff", "source", "draw", "convert", "compile", "run", "cache"):
        assert command in listing
        assert cli(command, "--help").out.startswith(f"usage: graphpickle {command}")
    assert "--trust-pt2" in cli("convert", "--help").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "COMMAND"),
        (("explode",), "invalid choice"),
        (("inspect",), "`graphpickle inspect --help`"),
        (("inspect", ""), "is not a path"),
        (("inspect", "absent.gpk"), "'absent.gpk': No such file"),
        (("inspect", "."), "not a folder"),
        (("inspect", "a.gpk", "--limit", "nodes=3"), "max_nodes"),
        (("inspect", "a.gpk", "--limit", "max_nodes=many"), "'many'"),
        (("draw", "a.gpk", "-o", "a.svg", "--depth", "-1"), "whole number"),
        (("diff", "a", "b", "--device", "cpu", "--device", "cuda"), "one device"),
        (("cache",), "ACTION"),
    ],
)
def test_mistakes_get_a_line(cli, arguments, cause):
    assert cause in cli(*arguments).error


@pytest.mark.parametrize(
    "name", ["a b.gpk", "MODEL.GPK", "模型 ü.gpk", "[red]x.gpk", "no-ending", "line\nbreak", "\udcff"]
)
def test_odd_file_names(cli, name):
    graphpickle.dump(models.mlp(), name)
    assert "Graph root: 5 nodes" in cli("inspect", name).out
    verified = cli("verify", name)
    assert verified.status == 0 and verified.out.endswith(": ok\n") and verified.out.count("\n") == 1
    assert cli("convert", name, name).status == 0
    assert cli("diff", name, name) == (0, "", "")


def test_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    graphpickle.dump(models.mlp(), "a.gpk")
    assert cli("convert", "~/a.gpk", "~/b.gpk").status == 0
    assert (tmp_path / "b.gpk").read_bytes() == (tmp_path / "a.gpk").read_bytes()


def test_a_limit_names_its_flag_and_the_flag_works(cli):
    graphpickle.dump(models.mlp(), "a.gpk")
    message = cli("inspect", "a.gpk", "--limit", " MAX-NODES = 2 ").error
    assert "a.gpk: " in message and "--limit max_nodes=N" in message
    assert cli("inspect", "a.gpk", "--limit", "max_nodes=1,000").status == 0


def test_a_remedy_with_a_map_of_devices_becomes_flags():
    error = graphpickle.DeviceError(
        Phrase("to accept that, pass ", Argument("device", {"cuda": "cpu", "cpu": "cpu"}), ".")
    )
    assert explain(error) == ["to accept that, pass --device cuda=cpu --device cpu=cpu."]


@pytest.mark.parametrize("name", ["lr=0.1,device=cuda.gpk", "fake=True meta=False.gpk", "trusted=['a'].gpk"])
def test_a_name_that_looks_like_an_argument_is_shown_as_typed(cli, name):
    assert name in cli("inspect", name).error
    Path(name).write_text("no payload")
    assert cli("inspect", name).error.startswith(f"graphpickle: error: {name}: ")


def test_an_unforeseen_error_has_no_traceback_unless_asked(cli, monkeypatch):
    graphpickle.dump(1, "a.gpk")
    monkeypatch.setattr(inspect_command, "inspect", lambda *_, **__: 1 / 0)
    status, _, err = cli("inspect", "a.gpk")
    assert status == 2 and "ZeroDivisionError" in err and len(err.splitlines()) == 2
    for setting in ("1", " True", "verbose", "0", "false", " ", ""):
        monkeypatch.setenv("GRAPHPICKLE_DEBUG", setting)
        assert ("Traceback" in cli("inspect", "a.gpk").err) == (setting in ("1", " True", "verbose"))


def test_json_is_the_summary(cli):
    graphpickle.dump(models.hostile(), "a.gpk")
    out = cli("inspect", "a.gpk", "--json").out
    assert json.loads(out) == graphpickle.inspect("a.gpk").to_dict()
    assert out.replace("\n", "").isprintable()


def test_piped_text_is_plain_even_where_colour_is_forced(cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    graphpickle.dump(models.hostile(), "a.gpk")
    out = cli("inspect", "a.gpk").out
    assert out == f"{graphpickle.inspect('a.gpk')}\n"
    assert out.replace("\n", "").isprintable() and "[bold red]x[/]" in out


def on_terminal(start, *arguments):
    ours, theirs = pty.openpty()
    process = start(*arguments, stdout=theirs, stderr=theirs, env={"TERM": "xterm", "COLUMNS": "400"})
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as screen:  # it ends with an error on Linux
        while part := screen.read(4096):
            shown += part
    assert process.wait() == 0, shown
    return shown.decode()


def test_a_terminal_gets_styles_but_none_from_the_payload(start):
    graphpickle.dump(models.hostile(), "a.gpk")
    shown = on_terminal(start, "inspect", "a.gpk")
    unstyled = re.sub(r"\x1b\[[0-9;]*m", "", shown)
    assert unstyled != shown
    assert unstyled.replace("\r\n", "").isprintable()
    assert "[bold red]x[/]" in unstyled and ":smile:" in unstyled


def test_a_terminal_gets_a_progress_bar(start):
    graphpickle.dump(torch.zeros(250_000), "[red]a.gpk")
    shown = on_terminal(start, "verify", "[red]a.gpk")
    assert "1.0/1.0 MB" in shown and "[red]a.gpk " in shown and "[red]a.gpk: ok" in shown


@pytest.mark.parametrize(
    "arguments",
    [("inspect", "a.gpk"), ("verify", "a.gpk"), ("convert", "a.gpk", "b.gpk", "--no-compress"), ("cache", "stats")],
)
def test_commands_that_need_no_torch_import_none(start, arguments):
    graphpickle.dump(models.calling_double(), "a.gpk")
    process = start(*arguments, python=["-X", "importtime"], text=True)
    imported = {line.rpartition("|")[2].strip() for line in process.communicate()[1].splitlines()}
    assert process.returncode == 0 and "graphpickle.cli.main" in imported
    assert not imported & {"torch", "sympy"}


def test_pipes_in_and_out(start):
    data = graphpickle.dumps(models.mlp(width=20_000))
    raw, err = start("convert", "-", "-", "--no-compress", stdin=subprocess.PIPE).communicate(data)
    assert err == b"" and len(raw) > len(data)
    assert start("verify", "/dev/stdin", stdin=subprocess.PIPE).communicate(raw) == (b"/dev/stdin: ok\n", b"")


@pytest.mark.parametrize("arguments", [("inspect", "a.gpk"), ("convert", "a.gpk", "-")])
def test_a_closed_pipe_ends_quietly(start, arguments):
    graphpickle.dump(models.mlp(), "a.gpk")
    reading, writing = os.pipe()
    os.close(reading)
    process = start(*arguments, stdout=writing)
    os.close(writing)
    assert (process.communicate()[1], process.returncode) == (b"", 141)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_gets_a_line(start):
    graphpickle.dump(models.mlp(), "a.gpk")
    with open("/dev/full", "wb") as full:
        process = start("inspect", "a.gpk", stdout=full, text=True)
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 2 and "No space left" in line


def test_an_ascii_terminal_gets_escapes(start):
    graphpickle.dump({"模型": models.mlp()}, "a.gpk")
    out, err = start("inspect", "a.gpk", env={"PYTHONIOENCODING": "ascii"}).communicate()
    assert err == b"" and rb"root['\u6a21\u578b']" in out


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_leaves_the_file_as_it_was(start, number, status):
    torch.manual_seed(0)
    # The highest level takes seconds on so long a frame, which is the time in which the signal must arrive.
    graphpickle.dump(bytes(torch.randint(0, 4, (3_000_000,), dtype=torch.uint8).numpy()), "a.gpk")
    before = Path("a.gpk").read_bytes()
    process = start(
        "convert", "a.gpk", "a.gpk", "--level", "22", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while len(os.listdir()) == 1 and process.poll() is None:
        time.sleep(0.005)
    process.send_signal(number)
    err = process.communicate()[1]
    assert process.returncode == status and b"Traceback" not in err
    assert os.listdir() == ["a.gpk"] and Path("a.gpk").read_bytes() == before
