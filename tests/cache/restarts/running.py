"""Runs cases as a user would meet them: cold, again unchanged, and again with the setting changed.

Every run of a batch has a process of its own, forked from one that has imported torch but has run no case. Eager
execution is the judge. Where the cache disagrees with it, torch's own compiler or export gets the last word.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import logging
import os
import pickle
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import graphpickle
from tests.cache.restarts.cases import Case
from tests.support.forks import holds_in_a_fork
from tests.support.processes import run_python

SETTINGS = {"cold": 2, "unchanged": 2, "changed": 3, "verified": 3, "changed again": 3}

_setting = None


def setting():
    return _setting


@dataclasses.dataclass
class Run:
    answer: object = None
    error: str | None = None
    hits: int = 0
    misses: int = 0
    reasons: list = dataclasses.field(default_factory=list)
    warnings: list = dataclasses.field(default_factory=list)

    @property
    def is_hit(self):
        return self.hits > 0 and not self.misses and not self.warnings

    def agrees_with(self, other):
        if self.error or other.error:
            return str(self.error).partition(":")[0] == str(other.error).partition(":")[0]
        ours, theirs = pytree.tree_flatten(self.answer), pytree.tree_flatten(other.answer)
        return ours[1] == theirs[1] and all(map(_is_close, ours[0], theirs[0]))


@dataclasses.dataclass
class Verdict:
    case: Case
    runs: dict
    """By the names in `SETTINGS`."""
    expected: dict
    """By setting."""

    @property
    def wrong(self):
        return [name for name, run in self.runs.items() if not run.agrees_with(self.expected[SETTINGS[name]])]

    @property
    def changes(self):
        return not self.expected[2].agrees_with(self.expected[3])

    def faults(self):
        """What is amiss, given the case's marks."""
        marks, runs = self.case.marks, self.runs
        if failed := [run.error for run in self.expected.values() if run.error]:
            return [f"torch itself fails: {failed[0]}"]
        found = [f"{name}: {runs[name]}, but expected {self.expected[SETTINGS[name]].answer}" for name in self.wrong]
        if not self.changes:
            found.append("the setting changes nothing")
        must_hit = ["unchanged"] * ("seeded" not in marks) + ["changed"] * ("live" in marks)
        must_hit += runs.keys() & {"verified", "changed again"}
        for name in must_hit:
            if not runs[name].is_hit and not ("refused" in marks and len(runs[name].warnings) == 1):
                found.append(f"{name}: no hit: {runs[name].warnings or runs[name].reasons}")
        if "verify" in marks and not any("differs from a fresh trace" in text for text in runs["changed"].warnings):
            found.append("verification gave no warning")
        return found


def judge(batches, folder):
    """A verdict for each case. The cold runs have another hash seed and other addresses than the later ones."""
    (folder / "batches").write_bytes(pickle.dumps(batches))
    settings = {
        "OMP_NUM_THREADS": "1",
        "GRAPHPICKLE_CACHE_CHECK_GUARDS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }
    for seed, step in enumerate(("run_cold", "run_warm"), 1):
        code = f"import sys; from tests.cache.restarts import running; running.{step}(sys.argv[1])"
        run_python(code, folder, env={**settings, "PYTHONHASHSEED": str(seed)}, timeout=4 * 3600)
    return pickle.loads((folder / "verdicts").read_bytes())


def run_cold(folder):
    folder = Path(folder)
    (folder / "cold").write_bytes(pickle.dumps([_in_a_fork(batch, folder, 2, "cache") for batch in _start(folder)]))


def run_warm(folder):
    folder, verdicts = Path(folder), []
    for batch, cold in zip(_start(folder), pickle.loads((folder / "cold").read_bytes()), strict=True):
        verified = {number: case for number, case in batch.items() if "verify" in case.marks}
        runs = {"cold": cold}
        runs["unchanged"] = _in_a_fork(batch, folder, 2, "cache")
        runs["changed"] = _in_a_fork(batch, folder, 3, "verify")
        runs["verified"] = _in_a_fork(verified, folder, 3, "verify")
        again = verified | {number: case for number, case in batch.items() if "seeded" in case.marks}
        runs["changed again"] = _in_a_fork(again, folder, 3, "cache")
        eager = {value: _in_a_fork(batch, folder, value, "eager") for value in (2, 3)}
        found = {
            number: Verdict(
                case,
                {name: results[number] for name, results in runs.items() if number in results},
                {value: results[number] for value, results in eager.items()},
            )
            for number, case in batch.items()
        }
        disputed = {number: verdict.case for number, verdict in found.items() if verdict.wrong}
        for value in (2, 3):
            for number, run in _in_a_fork(disputed, folder, value, "torch").items():
                found[number].expected[value] = run
        verdicts += found.values()
    (folder / "verdicts").write_bytes(pickle.dumps(verdicts))


def _start(folder):
    """Numbers the cases, and does the imports that every fork would otherwise repeat."""
    warnings.simplefilter("ignore")
    del os.environ["PYTHONHASHSEED"]  # It has done its work, and some programs read every variable.
    torch._logging.set_logs(dynamo=logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(2):
            cache, x = graphpickle.GraphCache(scratch), torch.ones(1)  # Autograd's threads would not survive a fork.
            cache.compile(torch.nn.Tanh(), backend="aot_eager")(x)
            cache.export(torch.nn.Tanh(), (x,)).module()(x)
    torch.compiler.reset()
    gc.freeze()
    numbers = iter(range(sys.maxsize))
    return [{next(numbers): case for case in batch} for batch in pickle.loads((folder / "batches").read_bytes())]


def _in_a_fork(batch, folder, value, runner):
    def work():
        signal.alarm(300 + 10 * len(batch))
        runs = {number: _run(case, number, folder / str(number), value, runner) for number, case in batch.items()}
        return (folder / "runs").write_bytes(pickle.dumps(runs))

    if not batch:
        return {}
    if not holds_in_a_fork(work):
        return {number: Run(error="the process died") for number in batch}
    return pickle.loads((folder / "runs").read_bytes())


def _run(case, number, folder, value, runner):
    """`runner` is "eager", "torch", "cache", or "verify" for a cache that verifies if the case asks for that."""
    global _setting
    _setting, run = value, Run()
    folder.mkdir(exist_ok=True)
    for name, text in case.files(number, value).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    os.chdir(folder)
    sys.dont_write_bytecode = True
    cache = graphpickle.GraphCache(f"{folder}.cache", verify=runner == "verify" and case.is_verified)
    torch.compiler.config.force_disable_caches = runner == "torch"  # Its own caches overlook a changed lowering.
    torch.manual_seed(0)
    with _importable(folder), _logged() as run.warnings:
        try:
            program = importlib.import_module(f"program_{number}")
            run.answer = _answer(case, program, {"eager": None, "torch": torch}.get(runner, cache))
        except Exception as error:
            run.error = f"{type(error).__name__}: {traceback.format_exc()[-1500:]}"
    stats = cache.stats()
    run.hits, run.misses, run.reasons = stats.hits, stats.misses, cache.explain_miss()
    torch.compiler.reset()  # Variants of torch's own functions would pile up from case to case.
    return run


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def _behind_a_break(model):
    def call(x, *others):
        x = x + 0
        torch._dynamo.graph_break()
        return model(x, *others)

    return call


def _drive_compiler(case, program, compiler):
    if compiler is None:
        return program.drive_compiler(lambda model: model)
    is_activated = "activated" in case.marks and compiler is not torch
    with compiler.activate() if is_activated else contextlib.nullcontext():
        return program.drive_compiler(
            functools.partial((torch if is_activated else compiler).compile, backend=case.backend)
        )


def _answer(case, program, compiler):
    if "drive_compiler" in vars(program):
        return _snapshot(_drive_compiler(case, program, compiler))

    def example():
        return (torch.arange(1.0, 5.0).requires_grad_("grad" in case.marks),)

    example = vars(program).get("example", example)
    model = vars(program).get("build", vars(program).get("Model", lambda: program.f))()
    run = model
    if compiler and case.way in ("export", "strict"):
        export = torch.export.export if compiler is torch else compiler.export
        module = model if isinstance(model, torch.nn.Module) else Calling(model)
        run = export(module, example(), strict=case.way == "strict").module()
    elif compiler:
        target = _behind_a_break(model) if case.way == "break" else model
        run = compiler.compile(target, backend=vars(program).get("backend", case.backend))
    if "drive" in vars(program):
        return _snapshot(program.drive(run, model))
    steps = []
    for _ in range(2):
        args = example()
        output = run(*args)
        gradients = torch.autograd.grad(output.sum(), args[0]) if "grad" in case.marks else None
        steps.append(_snapshot((output, gradients, args, program.state(model) if "state" in vars(program) else None)))
    return steps


def _snapshot(values):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone().as_subclass(torch.Tensor), values)


def _is_close(ours, theirs):
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        return type(ours) is type(theirs) and ours == theirs
    is_alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return is_alike and torch.allclose(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)


@contextlib.contextmanager
def _importable(folder):
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


@contextlib.contextmanager
def _logged():
    messages, handler, log = [], logging.Handler(logging.WARNING), logging.getLogger("graphpickle.cache")
    handler.emit = lambda record: messages.append(record.getMessage())
    log.addHandler(handler)
    try:
        yield messages
    finally:
        log.removeHandler(handler)
