"""`GraphCache.compile` behaves like torch.compile, and its hits do no compiling."""

import copy
import inspect
import io
import json
import logging
import random

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from graphpickle.cache.graph_cache import GraphCache
from graphpickle.errors import UsageError
from tests.cache.conftest import counts
from tests.support.devices import EVERY_DEVICE
from tests.support.processes import run_python

X = torch.arange(1.0, 5.0)
CALLS = 0
HISTORY = []

FRESH_PROCESS = """
import json, logging, subprocess, sys, torch
from torch import nn
from torch._dynamo.utils import counters
from graphpickle.cache.graph_cache import GraphCache

folder, seed, device, workload = sys.argv[1:]
warnings, programs = [], []
handler = logging.Handler(logging.WARNING)
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("graphpickle.cache").addHandler(handler)

def broken(x):
    y = x.sin() + 1
    torch._dynamo.graph_break()
    return y @ y.T

def check(fast, model, x):
    torch.testing.assert_close(fast(x), model(x))

cache = GraphCache(folder)
if workload == "llama":
    from benchmarks.workloads import Llama
    model, x = Llama(2), torch.randint(64, (1, 9))
    torch._dynamo.mark_dynamic(x, 1)
else:
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)
model, x = model.to(device), x.to(device)
torch.manual_seed(int(seed))
for weight in model.parameters():
    nn.init.normal_(weight, std=0.1)
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and programs.append(str(arguments[0])))
fast = cache.compile(model)
if workload == "llama":
    with torch.no_grad():
        check(fast, model, x)
        check(fast, model, torch.randint(64, (1, 5), device=device))
else:
    gradients = [torch.autograd.grad(run(x).sum(), list(model.parameters())) for run in (fast, model)]
    torch.testing.assert_close(*gradients)
if workload != "llama":
    check(cache.compile(broken), broken, x)
whole = {"traced": counters["stats"]["calls_captured"], "lowered": "torch._inductor.compile_fx" in sys.modules}
whole["programs"] = len(programs)
stats = cache.stats()
compilers = [name for name in programs if "++" in name]
print(json.dumps({**whole, "counts": [stats.hits, stats.misses], "compilers": compilers, "warnings": warnings}))
"""


@pytest.mark.parametrize("device", EVERY_DEVICE[:2])
@pytest.mark.parametrize(("workload", "graphs"), [("small", 3), pytest.param("llama", 1, marks=pytest.mark.sweep)])
@pytest.mark.slow
def test_a_new_machine_with_new_weights_runs_no_compiler(workload, graphs, device, folder, tmp_path):
    def run(seed):
        empty = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / f"inductor {seed}".replace(" ", "-"))}
        return json.loads(run_python(FRESH_PROCESS, folder, seed, device, workload, env=empty))

    cold, warm = run(1), run(2)
    assert cold["counts"] == [0, graphs] and cold["traced"] and cold["lowered"]
    assert warm["counts"] == [graphs, 0] and not warm["traced"] and not warm["compilers"]
    if device == "cpu":
        assert cold["compilers"] and not warm["programs"] and not warm["lowered"]
    assert cold["warnings"] == warm["warnings"] == []


def test_new_shapes_add_variants(folder):
    def function(x):
        return x.sum() if len(x) < 20 else x.mean()

    for misses in (3, 0):
        cache = GraphCache(folder)
        fast = cache.compile(function, backend="aot_eager")
        for size in (3, 5, 7, 3, 30, 40):  # The second size makes the dimension dynamic.
            assert torch.equal(fast(torch.ones(size)), function(torch.ones(size)))
        assert cache.stats().misses == misses


def test_marked_inputs_get_a_dynamic_variant(folder):
    def marked(size):
        x = torch.ones(size)
        torch._dynamo.mark_dynamic(x, 0)
        return x

    for inputs, expected in [([torch.ones(3), marked(3)], (0, 2)), ([marked(5), torch.ones(9)], (1, 0))]:
        cache = GraphCache(folder)
        fast = cache.compile(torch.sum, backend="aot_eager")
        assert [fast(x).item() for x in inputs] == [len(x) for x in inputs]
        assert counts(cache) == expected


def test_past_the_limit_of_variants_results_stay_right(cache, warnings_logged):
    fast = cache.compile(lambda x: x + 1, backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        assert [fast(torch.zeros(size)).sum().item() for size in range(2, 6)] == [2, 3, 4, 5]
    [warning] = warnings_logged()
    assert "limit of 2" in warning


def test_gradients_are_right_and_noted_once(folder, caplog):
    for expected in [(0, 1), (1, 0)]:
        caplog.clear()
        cache, model = GraphCache(folder), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
        fast = cache.compile(model, backend="aot_eager")
        for _ in range(2):
            loss, weights = fast(X).sum(), list(model.parameters())
            torch.autograd.grad(loss, weights, retain_graph=True)
            torch.testing.assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(model(X).sum(), weights))
        assert counts(cache) == expected
        assert caplog.text.count("needs gradients") == 1


@pytest.mark.parametrize("way", ["compile", "export"])
def test_new_weights_hit_through_parametrizations_and_nested_results(way, folder):
    for hits in (0, 1):
        cache = GraphCache(folder)
        inner = GraphCache(folder).compile(nn.Linear(4, 4), backend="eager")
        model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), inner)
        fast = cache.compile(model, backend="aot_eager") if way == "compile" else cache.export(model, (X,)).module()
        torch.testing.assert_close(fast(X), model(X))
        assert cache.stats().hits == hits, cache.explain_miss()


def test_side_effects_reach_the_live_objects(folder):
    def function(x, *, log):
        global CALLS
        CALLS = 5
        HISTORY.append(x + 1)
        log["last"] = x.add_(1) * 2
        return {"same": x, "text": "kept"}

    global CALLS
    for expected in [(0, 1), (1, 0)]:
        CALLS, cache, x, log = 0, GraphCache(folder), X.clone(), {}
        HISTORY.clear()
        result = cache.compile(function, backend="aot_eager")(x, log=log)
        assert result["same"] is x and result["text"] == "kept" and CALLS == 5
        torch.testing.assert_close([x, HISTORY, log], [X + 1, [X + 1], {"last": (X + 1) * 2}])
        assert counts(cache) == expected


def test_inputs_that_overlap_get_their_own_variants(folder):
    def function(a, b):
        a.add_(1)
        return a + b

    def pairs():
        one, two, three = torch.zeros(4), torch.zeros(8), torch.zeros(8)
        return [(torch.zeros(4), torch.zeros(4)), (one, one), (two[:4], two[2:6]), (three[:4], three[1:5])]

    for _ in range(2):
        cache = GraphCache(folder)
        fast = cache.compile(function, backend="aot_eager")
        for ours, theirs in zip(pairs(), pairs(), strict=True):
            assert torch.equal(fast(*ours), function(*theirs))
    assert cache.stats().misses == 0


def test_the_default_device_reaches_the_trace(folder):
    for expected in [(0, 2), (2, 0)]:
        cache = GraphCache(folder)
        fast = cache.compile(lambda: torch.ones(2) + 1, backend="aot_eager")
        with torch.device("meta"):
            assert fast().is_meta
        assert not fast().is_meta
        assert counts(cache) == expected


def test_random_numbers_are_drawn_at_every_call(folder):
    for function in (lambda x: x + torch.rand(4), lambda x: x + random.random()):
        calls = [GraphCache(folder).compile(function, backend="aot_eager") for _ in range(2)]
        assert len({fast(X).sum().item() for fast in calls * 2}) == 4


def test_a_function_without_tensor_work(folder):
    for expected in [(0, 1), (1, 0)]:
        cache = GraphCache(folder)
        assert cache.compile(lambda x, n: (x, n + 1))(X, 2) == (X, 3)
        assert counts(cache) == expected


def test_a_graph_break_is_cached_and_fullgraph_refuses_it(cache, warnings_logged, capsys):
    def function(x):
        print("between")
        return x + 1 if x.sum() > 0 else x - 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        cache.compile(function, backend="eager", fullgraph=True)(X)
    fast = cache.compile(function, backend="aot_eager")
    torch.testing.assert_close([fast(X), fast(-X), fast(X)], [X + 1, -X - 1, X + 1])
    assert capsys.readouterr().out == "between\n" * 3
    assert warnings_logged() == []


def test_a_mistaken_call_raises_and_spoils_nothing(cache, warnings_logged):
    fast = cache.compile(nn.Linear(4, 2), backend="eager")
    with pytest.raises(RuntimeError):
        fast(torch.ones(3))
    assert fast(X).shape == (2,)
    assert warnings_logged() == []


def opaque(graph, inputs):
    return lambda *args: graph(*args)


@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")
@pytest.mark.parametrize("backend", [opaque, aot_autograd(fw_compiler=opaque)], ids=["plain", "AOTAutograd"])
def test_a_backend_whose_result_cannot_be_saved(backend, cache, warnings_logged):
    fast = cache.compile(torch.sin, backend=backend)
    torch.testing.assert_close([fast(X), fast(X)], [X.sin()] * 2)
    [warning] = warnings_logged()
    assert "cannot be saved" in warning


def test_inside_other_tracers_and_transforms(cache, caplog):
    model = nn.Sequential(nn.Linear(4, 2))
    fast = cache.compile(model, backend="eager")
    outer = nn.Sequential(fast, nn.Tanh())
    torch.testing.assert_close(torch.compile(outer, backend="eager", fullgraph=True)(X), model(X).tanh())
    torch.testing.assert_close(torch.export.export(outer, (X,)).module()(X), model(X).tanh())
    torch.testing.assert_close(cache.compile(outer, backend="eager")(X), model(X).tanh())
    torch.testing.assert_close(torch.vmap(fast)(X.expand(3, 4)), model(X).expand(3, 2))
    with torch.compiler.set_stance("force_eager"):
        fast(X)
    assert counts(cache) == (0, 1)


def test_functions_methods_and_decorators(cache):
    class Scaler:
        @cache.compile(backend="eager")
        def scale(self, x, by=2):
            """Documented."""
            return x * by

    assert torch.equal(Scaler().scale(X, by=3), X * 3)
    assert (Scaler.scale.__doc__, str(inspect.signature(Scaler().scale))) == ("Documented.", "(x, by=2)")
    assert cache.compile(torch.sin, disable=True) is torch.sin


def test_the_result_behaves_like_the_module(folder):
    cache = GraphCache(folder, secret="not for checkpoints")
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0))
    fast = cache.compile(model, backend="eager")
    assert isinstance(fast, nn.Module) and len(fast) == 2 and fast[0] is model[0]
    assert dict(fast.named_parameters()) == dict(model.named_parameters())
    assert not fast(X).any()
    assert fast.eval() is fast and not model.training and not fast.training
    other = nn.Sequential(nn.Linear(4, 4))
    fast.load_state_dict(other.state_dict())
    assert torch.equal(fast(X), other(X))
    nn.Sequential(fast).load_state_dict(nn.Sequential(other).state_dict())
    assert fast.to(torch.float64) is fast and fast(X.double()).dtype == torch.float64
    fast.float().note = "shared"
    assert model.note == "shared"
    twin = copy.deepcopy(fast)
    twin[0].bias.data += 1
    torch.testing.assert_close(twin(X), fast(X) + 1)
    assert cache.stats().hits == 1
    torch.save(fast, saved := io.BytesIO())
    assert b"not for checkpoints" not in saved.getvalue()
    assert torch.equal(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(X), model(X))
    fast.register_forward_hook(lambda module, inputs, output: -output)
    assert torch.equal(fast(X), -model(X))


@pytest.mark.parametrize(
    "options",
    [{"fulgraph": True}, {"mode": "fastest"}, {"backend": "none"}, {"mode": "default", "options": {}}],
    ids=str,
)
def test_bad_arguments(options, cache):
    with pytest.raises(UsageError):
        cache.compile(torch.sin, **options)


def test_damaged_entries_are_replaced(folder, caplog):
    for damage, expected in [(False, (0, 1)), (True, (0, 1)), (False, (1, 0))]:
        for file in folder.iterdir() if damage else ():
            file.write_bytes(file.read_bytes()[:-1])
        cache = GraphCache(folder)
        assert torch.equal(cache.compile(torch.sin, backend="eager")(X), X.sin())
        assert counts(cache) == expected
    assert any(record.levelno == logging.INFO and "miss" in record.message for record in caplog.records)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"freezing": True}, {"cpp_wrapper": True}, {"max_autotune": True}], ids=str)
def test_inductor_options_with_new_weights(options, folder):
    for _ in range(2):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval()
        with torch.no_grad():
            torch.testing.assert_close(GraphCache(folder).compile(model, options=options)(X), model(X))
