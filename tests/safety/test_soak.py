"""Five minutes in a threaded service: loads, cache hits, forks, Ctrl-C and a Redis that restarts."""

import collections
import gc
import os
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import fx, nn

import graphpickle as gp
from tests.cache.servers import Redis
from tests.support.forks import holds_in_a_fork
from tests.support.interrupts import interrupt

SECONDS = 300
THREADS = 8
MODELS = 6


class Service:
    def __init__(self, cache):
        torch.manual_seed(0)
        self.cache, self.input = cache, torch.randn(2, 128)
        self.models = [nn.Sequential(*[nn.Linear(128, 128) for _ in range(10)]) for _ in range(MODELS)]
        self.expected = [model(self.input) for model in self.models]
        # Tracing patches nn.Module for the whole process, so it is done before any thread starts.
        self.payloads = [gp.dumps(fx.symbolic_trace(model)) for model in self.models]

    def is_right(self, module, number):
        return torch.allclose(module(self.input), self.expected[number], atol=1e-6)

    def load(self, number):
        return self.is_right(gp.loads(self.payloads[number]), number)

    def look_up(self, number):
        module = self.cache.get_or_create(f"model {number}", lambda: gp.loads(self.payloads[number]))
        return self.is_right(module, number)

    def put(self, number):
        self.cache.put(f"model {number}", gp.loads(self.payloads[number]))
        return self.look_up(number)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.sweep
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads its memory from /proc")
@pytest.mark.filterwarnings("ignore::graphpickle.GraphPickleWarning")
def test_soak(tmp_path):
    done, counts, memory, chance = threading.Event(), collections.Counter(), [], random.Random(0)

    def serve(seed):
        own, served = random.Random(seed), 0
        while not done.is_set():
            (request,) = own.choices([service.load, service.look_up, service.put], [10, 10, 1])
            assert request(own.randrange(MODELS)), request.__name__
            served += 1
        return served

    with Redis(tmp_path) as server, ThreadPoolExecutor(THREADS) as pool:
        service = Service(gp.GraphCache(server.url, secret="a secret for this test", local=tmp_path / "local"))
        threads = [pool.submit(serve, seed) for seed in range(THREADS)]
        end = time.monotonic() + SECONDS
        try:
            while time.monotonic() < end and not any(thread.done() for thread in threads):
                counts["rounds"] += 1
                assert holds_in_a_fork(lambda: gc.isenabled() and service.load(0) and service.put(1))
                for _ in range(10):
                    interrupt(lambda: gp.loads(service.payloads[2]), chance.random() / 20)
                interrupt(lambda: service.cache.get("model 3"), chance.random() / 20)
                if counts["rounds"] % 10 == 0:
                    server.stop()
                    service.cache.clear(local_only=True)
                    time.sleep(1)
                    server.start()
                memory.append(resident_bytes())
        finally:
            done.set()
        counts["requests"] = sum(thread.result(timeout=120) for thread in threads)

    third = len(memory) // 3
    middle, last = statistics.median(memory[third : 2 * third]), statistics.median(memory[2 * third :])
    print(dict(counts), service.cache.stats(), f"{middle / 2**20:.0f} MiB, then {last / 2**20:.0f} MiB")
    assert counts["rounds"] >= 20 and service.cache.stats().hits > 100
    assert gc.isenabled() and torch.is_grad_enabled()
    assert last - middle < 64 << 20
