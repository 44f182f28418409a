"""`GraphCache.export` returns what torch.export would, without storing weights."""

import gc
import json
import threading
import time
import weakref

import pytest
import torch
from torch import nn

from graphpickle.cache.graph_cache import GraphCache
from graphpickle.errors import UsageError
from graphpickle.tools.compare.comparison import differences
from tests.support.processes import run_python

X = torch.arange(512.0).view(2, 256)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(256, 256), nn.Linear(256, 256), nn.BatchNorm1d(256)
        self.second.weight = self.first.weight
        self.register_buffer("table", torch.rand(256, 256), persistent=False)
        self.plain = torch.linspace(0, 1, 256 * 256).view(256, 256)

    def forward(self, x, *, scale=1.0):
        return self.norm(self.second(self.first(x))) @ self.table @ self.plain * torch.tensor([scale, 2.0]).sum()


COLLECTIONS = 0


def count_collections(phase, info):
    global COLLECTIONS
    COLLECTIONS += 1


def test_callbacks_of_the_garbage_collector_are_no_part_of_the_key(cache):
    gc.callbacks.append(count_collections)
    try:
        for _ in range(2):
            cache.export(Model(), (X,))
    finally:
        gc.callbacks.remove(count_collections)
    assert COLLECTIONS and cache.stats().hits == 1, cache.explain_miss()


class Session:
    """Garbage with a finalizer, like a dropped S3 client. Each one leaves another for the next collection."""

    def __init__(self, closed, done):
        self.cycle = self
        weakref.finalize(self, Session.close, closed, done).atexit = False

    @staticmethod
    def close(closed, done):
        closed.append(time.time())
        if not done.is_set():
            Session(closed, done)


def test_finalizers_that_happen_to_run_are_no_part_of_the_trace(cache, warnings_logged):
    closed, done = [], threading.Event()
    cache.export(Model().eval(), (X,))
    Session(closed, done)
    try:
        for _ in range(2):
            cache.export(Model(), (X,))
    finally:
        done.set()
    assert closed and (cache.stats().hits, warnings_logged()) == (1, [])


def test_a_hit_binds_the_live_models_own_tensors(folder, monkeypatch):
    shapes = {"x": {0: torch.export.Dim("batch", min=2)}, "scale": None}
    GraphCache(folder).export(Model(), (X,), {"scale": 3.0}, dynamic_shapes=shapes)
    cache, model, x = GraphCache(folder), Model(), X + 1
    expected = torch.export.export(model, (x,), {"scale": 3.0}, dynamic_shapes=shapes)
    monkeypatch.delattr(torch.export, "export")
    program = cache.export(model, (x,), {"scale": 3.0}, dynamic_shapes=shapes)
    assert differences(program, expected) == []
    assert program.state_dict["second.weight"] is model.first.weight
    assert program.state_dict["norm.running_mean"] is model.norm.running_mean
    assert program.constants["table"] is model.table and program.constants["plain"] is model.plain
    assert program.example_inputs[0][0] is x
    assert cache.stats().bytes < model.table.nbytes // 4
    torch.testing.assert_close(program.module()(X.repeat(3, 1), scale=3.0), model(X.repeat(3, 1), scale=3.0))


def test_the_program_of_a_miss_is_left_whole(cache):
    model = Model()
    assert differences(cache.export(model, (X,)), torch.export.export(model, (X,))) == []


def test_untying_weights_is_a_miss(folder):
    GraphCache(folder).export(Model(), (X,))
    cache, model = GraphCache(folder), Model()
    model.second.weight = nn.Parameter(torch.rand(256, 256))
    torch.testing.assert_close(cache.export(model, (X,)).module()(X), model(X))
    assert any("share memory" in reason for reason in cache.explain_miss())


def test_the_range_of_a_dimension_is_part_of_the_key(cache):
    for most in (8, 16, 8):
        program = cache.export(nn.Tanh(), (X,), dynamic_shapes=({0: torch.export.Dim("batch", max=most)},))
        assert [bounds.upper for bounds in program.range_constraints.values()] == [most]
    assert cache.stats().hits == 1


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize(
    "build", [lambda: nn.LSTM(256, 2), lambda: nn.TransformerEncoderLayer(256, 2, 8).eval()], ids=["LSTM", "encoder"]
)
def test_torchs_own_modules_hit_with_new_weights(build, cache):
    for _ in range(2):
        model = build()
        torch.testing.assert_close(cache.export(model, (X,)).module()(X), model(X))
    assert cache.stats().hits == 1, cache.explain_miss()


def test_state_that_cannot_be_described_is_never_cached(cache, warnings_logged):
    model = nn.Tanh()
    model.lock = threading.Lock()
    cache.export(model, (X,))
    assert warnings_logged() == []
    model.hidden = memoryview(b"state")
    assert torch.equal(cache.export(model, (X,)).module()(X), X.tanh())
    assert "memoryview" in warnings_logged()[0] and cache.stats().hits == 0


def test_bad_arguments(cache):
    with pytest.raises(UsageError, match="Module"):
        cache.export(torch.sin, (X,))
    with pytest.raises(UsageError, match="tuple"):
        cache.export(nn.Tanh(), X)


@pytest.mark.slow
def test_llama_hits_in_a_fresh_process(folder):
    pytest.importorskip("transformers")
    code = """
        import json, sys, torch
        from benchmarks.workloads import LLAMA_SHAPES, Llama
        from graphpickle.cache.graph_cache import GraphCache

        cache, model, ids = GraphCache(sys.argv[1]), Llama(1), torch.randint(64, (1, 9))
        torch.manual_seed(int(sys.argv[2]))
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data.normal_(std=0.1)
        program = cache.export(model, (ids,), dynamic_shapes=LLAMA_SHAPES)
        torch.testing.assert_close(program.module()(ids[:, :5]), model(ids[:, :5]))
        print(json.dumps([cache.stats().hits, cache.explain_miss()]))
    """
    assert json.loads(run_python(code, folder, 1))[0] == 0
    assert json.loads(run_python(code, folder, 2)) == [1, []]
