"""Many processes on one folder. They are forked from one that has imported torch, to start quickly."""

import json

import pytest

from tests.support.processes import run_python

pytestmark = pytest.mark.slow

PRELUDE = """
import itertools, json, logging, multiprocessing, os, random, signal, sys, time
import torch
from graphpickle.cache.graph_cache import GraphCache

torch.set_num_threads(1)
folder, fork = sys.argv[1], multiprocessing.get_context("fork")
GraphCache(folder + " warm-up").get_or_create("key", lambda: torch.ones(1), meta=False)

def run_all(function, count):
    workers = [fork.Process(target=function, args=(number,)) for number in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(300)
    return [worker.exitcode for worker in workers]
"""

CHURN = """
from graphpickle.cache.stores import folder as folders
counts = fork.Array("i", 3)

def count(index):
    with counts.get_lock():
        counts[index] += 1

class CountWarnings(logging.Handler):
    def emit(self, record):
        count(2)

def value(key, version):
    noise = torch.rand(5000 + 100 * version, generator=torch.Generator().manual_seed(key * 100 + version))
    return key, version, noise

def die_in_the_next_write():
    real = folders.atomic_write

    class Dying:
        def __init__(self, path):
            self.context = real(path)
        def __enter__(self):
            self.file = self.context.__enter__()
            return self
        def __exit__(self, *error):
            pass
        def write(self, data):
            self.file.write(data[: len(data) // 2])
            self.file.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    folders.atomic_write = Dying

def churn(number):
    logging.getLogger("graphpickle.cache").addHandler(CountWarnings(logging.WARNING))
    cache, dice = GraphCache(folder, max_bytes=120_000), random.Random(number)
    for step in range(150):
        if number < 3 and step == 30 * (number + 1):
            die_in_the_next_write()
        key, version, action = dice.randrange(10), dice.randrange(50), dice.random()
        if action < 0.35:
            cache.put(str(key), value(key, version))
        elif action < 0.4:
            cache.prune(60_000)
        else:
            found = cache.get(str(key)) if action < 0.9 else cache.get_or_create(str(key), lambda: value(key, version))
            count(found is None)
            assert found is None or (found[0] == key and torch.equal(found[2], value(key, found[1])[2]))

exits = run_all(churn, 8)
print(json.dumps([exits, list(counts)]))
"""

ONE_BUILDS = """
builds, barrier = fork.Value("i", 0), fork.Barrier(8)

def build():
    with builds.get_lock():
        builds.value += 1
        first = builds.value == 1
    time.sleep(0.5)
    if first and sys.argv[2] == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    return "built"

def ask(number):
    barrier.wait()
    assert GraphCache(folder).get_or_create("key", build) == "built"

print(json.dumps([sorted(run_all(ask, 8)), builds.value]))
"""

ONE_TRACES = """
import graphpickle.cache.export.exporting
misses, barrier = fork.Value("i", 0), fork.Barrier(3)

def ask(number):
    cache, model, x = GraphCache(folder), torch.nn.Linear(2, 2), torch.ones(2)
    barrier.wait()
    assert torch.equal(cache.compile(model, backend="eager")(x), model(x))
    assert torch.equal(cache.export(model, (x,)).module()(x), model(x))
    with misses.get_lock():
        misses.value += cache.stats().misses

print(json.dumps([run_all(ask, 3), misses.value]))
"""


def test_eight_processes_never_read_a_wrong_or_partial_entry(folder, cache):
    exits, (hits, misses, warnings) = json.loads(run_python(PRELUDE + CHURN, folder))
    assert exits == [-9] * 3 + [0] * 5
    assert hits > 50 and misses > 50
    assert warnings == 0  # A partial entry would have been reported as damaged.
    assert len(list(folder.glob(".gpk-*.tmp"))) == 3
    assert cache.stats().bytes <= 120_000


def test_one_builds_while_the_rest_wait(folder):
    assert json.loads(run_python(PRELUDE + ONE_BUILDS, folder, "lives")) == [[0] * 8, 1]


def test_a_builder_that_dies_blocks_nobody(folder):
    assert json.loads(run_python(PRELUDE + ONE_BUILDS, folder, "dies")) == [[-9] + [0] * 7, 2]


def test_one_compiles_and_one_exports_while_the_rest_wait(folder):
    assert json.loads(run_python(PRELUDE + ONE_TRACES, folder)) == [[0] * 3, 2]
