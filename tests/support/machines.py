"""Running a program as on another machine, and counting what it asks of compilers and GPUs, real or simulated."""

import atexit
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from tests.support.gpu import add_torch_plugin, without_gpus
from tests.support.processes import python_environment

_COMPILER = re.compile(r"(.*-)?(ptxas|nvcc|cc|gcc|clang|c\+\+|g\+\+|clang\+\+)(-.*)?")


class Activity(NamedTuple):
    """What a program and its children did."""

    stdout: str
    stderr: str
    timings: int  # of kernels, by an autotuner
    builds: list[str]  # each compiler that was started, if only to ask for its version
    devices: set[int]  # the GPUs on which a process made a context


class Machine:
    """It has its own folders for the caches of Inductor and Triton, which start empty."""

    def __init__(self, folder, *, compilers=True, gpus=True):
        self.folder, self._compilers, self._gpus = Path(folder), compilers, gpus
        add_torch_plugin(self.folder / "site", "watcher", f"{__name__}:watch")

    def run(self, *arguments, env=None, status=0):
        """Run Python with these arguments. Fails the test if it exits with another status."""
        log = self.folder / "activity"
        log.write_text("")
        variables = python_environment(
            TORCHINDUCTOR_CACHE_DIR=str(self.folder / "inductor"),
            TRITON_HOME=str(self.folder),
            TORCHINDUCTOR_COMPILE_THREADS="1",  # a pool of workers takes longer to start than these programs to build
            WATCHER_LOG=str(log),
            WATCHER_ALLOWS_COMPILERS="1" if self._compilers else "",
        )
        variables.pop("TRITON_CACHE_DIR", None)
        variables["PYTHONPATH"] += f"{os.pathsep}{self.folder / 'site'}"
        variables = (variables if self._gpus else without_gpus(variables)) | (env or {})
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
        events = {"timing": [], "build": [], "context": []}
        for event, _, subject in (line.partition(" ") for line in log.read_text().splitlines()):
            events[event].append(subject)
        devices = set(map(int, events["context"]))
        return Activity(done.stdout, done.stderr, len(events["timing"]), events["build"], devices)

    def run_code(self, code, *arguments, **settings):
        return self.run("-c", textwrap.dedent(code), *arguments, **settings)


def watch():
    """Each process of a Machine calls this as it finishes importing torch."""
    import torch

    def note(event, subject=""):
        with open(os.environ["WATCHER_LOG"], "a") as log:
            print(event, subject, file=log)

    def audit(event, arguments):
        if event == "timing":
            note("timing")
        elif event == "subprocess.Popen" and _COMPILER.fullmatch(name := os.path.basename(os.fsdecode(arguments[0]))):
            note("build", name)
            if not os.environ["WATCHER_ALLOWS_COMPILERS"]:
                raise FileNotFoundError(f"this machine has no {name}")

    def timed(start, end):
        sys.audit("timing")  # The cache would take a write from here for a side effect of the program's.
        return elapsed_time(start, end)

    def note_contexts():
        for index in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
            if torch._C._cuda_hasPrimaryContext(index):
                note("context", index)

    elapsed_time, torch.cuda.Event.elapsed_time = torch.cuda.Event.elapsed_time, timed
    sys.addaudithook(audit)
    atexit.register(note_contexts)
