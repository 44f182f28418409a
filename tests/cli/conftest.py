import subprocess
import sys
from typing import NamedTuple

import pytest

from graphpickle.cli.main import main
from tests.support.processes import python_environment


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a command that failed as commands should."""
        lines = [line for line in self.err.splitlines() if not line.startswith("graphpickle: note:")]
        assert (self.status, self.out) == (2, ""), self
        assert lines[0].startswith("graphpickle: error: ") and len(lines) <= 2, self
        assert "GRAPHPICKLE_DEBUG" not in self.err, self
        return "\n".join(lines)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHPICKLE_CACHE", str(tmp_path / "default-cache"))
    monkeypatch.delenv("GRAPHPICKLE_DEBUG", raising=False)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        return Result(main(list(map(str, arguments))), *capsys.readouterr())

    return run


@pytest.fixture
def start():
    """Starts the command in a fresh process."""

    def run(*arguments, env=None, python=(), **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        command = [sys.executable, *python, "-m", "graphpickle", *map(str, arguments)]
        return subprocess.Popen(command, env=python_environment(**(env or {})), **streams)

    return run
