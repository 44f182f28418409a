"""`GraphCache.activate`, graph breaks, and `on_miss="raise"`."""

import copy
import pickle

import pytest
import torch
from torch import compile as compile_bound_earlier
from torch import nn
from torch._dynamo import OptimizedModule
from torch._dynamo.utils import counters

from graphpickle import CacheMissError, GraphCache, UsageError
from tests.cache.conftest import counts

pytestmark = pytest.mark.slow

X = torch.arange(1.0, 5.0)
SCALE = 2


def scaled(x):
    return x * SCALE


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


def through_module_compile(model):
    model.compile(backend="aot_eager")
    return model


@pytest.mark.parametrize(
    "compile_model",
    [
        lambda model: torch.compile(model, backend="aot_eager"),
        lambda model: torch.compile(backend="aot_eager", fullgraph=True)(model),
        lambda model: torch.compiler.compile(model.forward, backend="aot_eager"),
        lambda model: compile_bound_earlier(model, backend="eager", dynamic=True),
        lambda model: torch.compile(nn.Sequential(model), backend="aot_eager"),
        through_module_compile,
        lambda model: torch._dynamo.optimize("aot_eager")(model),
    ],
    ids=["torch.compile", "decorator", "torch.compiler", "alias", "torch's own module", "Module.compile", "Dynamo"],
)
def test_every_way_to_compile_goes_through_the_cache(compile_model, restart):
    for expected, traced in [((0, 1), 1), ((1, 0), 0)]:
        cache, model = restart(), Block()
        with cache.activate():
            want = model(X)
            assert torch.equal(compile_model(model)(X), want)
        assert counts(cache) == expected
        assert counters["stats"]["unique_graphs"] == traced


def test_the_result_is_torchs_own(cache):
    model = Block()
    with cache.activate():
        ours = torch.compile(model, mode="max-autotune-no-cudagraphs")
    theirs = torch.compile(model, mode="max-autotune-no-cudagraphs")
    assert type(ours) is OptimizedModule and ours._orig_mod is model and ours.linear is model.linear
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert ours.get_compiler_config() == theirs.get_compiler_config()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_result_can_be_copied_and_pickled_without_the_secret(clone, folder):
    model = Block()
    with GraphCache(folder, secret="not for checkpoints").activate():
        fast = torch.compile(model, backend="eager")
        fast(X)
        assert torch.equal(clone(fast)(X), model(X))
        assert b"not for checkpoints" not in pickle.dumps(fast)


def test_it_can_be_undone_in_any_order(tmp_path):
    plain = torch._dynamo.optimize
    first, second = GraphCache(tmp_path / "first"), GraphCache(tmp_path / "second")
    outer, inner = first.activate(), second.activate()
    torch.compile(lambda x: x + 1, backend="eager")(X)
    outer.close()
    torch.compile(lambda x: x + 2, backend="eager")(X)
    inner.close()
    inner.close()
    torch.compile(lambda x: x + 3, backend="eager")(X)
    assert torch._dynamo.optimize is plain
    assert (counts(first), counts(second)) == ((0, 0), (0, 2))


def test_torchs_own_compiles_are_left_alone(restart):
    cache = restart(on_miss="raise")
    with cache.activate():
        assert torch.equal(torch.cond(X.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (X,)), X.sin())
        torch.export.export(Block(), (X,), strict=True)
    assert counts(cache) == (0, 0) and counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("way", ["activate", "compile"])
def test_repeated_blocks_compile_once_and_share_one_entry(way, restart):
    for misses in (1, 0):
        cache, model = restart(), nn.Sequential(*[Block() for _ in range(12)])
        expected = model(X.requires_grad_(False).clone().requires_grad_())
        for index, block in enumerate(model):
            if way == "compile":
                model[index] = cache.compile(block, backend="aot_eager")
            else:
                with cache.activate():
                    block.compile(backend="aot_eager")
        assert torch.equal(model(X.clone().requires_grad_()), expected)
        assert cache.stats().misses == counters["stats"]["unique_graphs"] == misses
        assert sorted(entry.kind for entry in cache.entries()) == ["compiled"] * 2 + ["compiled index"] * 2


@torch.compiler.disable
def disabled(x):
    return x.flip(0)


def branching(x):
    return x.sin() if x.sum() > 0 else x.cos()


def closure_after_a_break(x):
    k = x + 1
    torch._dynamo.graph_break()
    return (lambda: k * x)() * SCALE


def in_a_loop(x):
    for _ in range(3):
        x = branching(x * SCALE)
    return x


def in_a_context(x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        y = x + 1
        torch._dynamo.graph_break()
        return y * SCALE


def in_a_try(x):
    try:
        return branching(x + 1) * SCALE
    finally:
        x = None


BREAKS = {
    "entry": lambda x: disabled(x + 1) * SCALE,
    "child": lambda x: branching(x + 1) * SCALE,
    "closure": closure_after_a_break,
    "loop": in_a_loop,
    "context": in_a_context,
    "try": in_a_try,
    "number": lambda x: (x + 1) * int(x.sum().item()) * SCALE,
}


@pytest.mark.parametrize("way", ["activate", "compile"])
@pytest.mark.parametrize("case", BREAKS)
def test_with_graph_breaks_a_hit_traces_nothing_and_a_change_misses(case, way, restart, monkeypatch, warnings_logged):
    def run(cache):
        with cache.activate():
            fast = (cache.compile if way == "compile" else torch.compile)(BREAKS[case], backend="aot_eager")
        for x in (X, -X, X.repeat(2)):
            torch.testing.assert_close(fast(x), BREAKS[case](x))

    run(restart())
    with monkeypatch.context() as patch:
        patch.delattr(torch._dynamo.convert_frame, "_compile")
        run(cache := restart(on_miss="raise"))
    assert cache.stats().hits and not cache.stats().misses
    monkeypatch.setitem(globals(), "SCALE", 3)
    run(restart())
    assert warnings_logged() == []


def test_an_edit_to_a_continuation_misses(restart):
    source = "def f(x):\n y = x + 1\n torch._dynamo.graph_break()\n return y * {}"
    for factor, has_missed in [(2, True), (2, False), (3, True)]:
        cache, scope = restart(), {"torch": torch, "__name__": "edited"}
        exec(source.format(factor), scope)
        assert torch.equal(cache.compile(scope["f"], backend="eager")(X), (X + 1) * factor)
        assert bool(cache.stats().misses) == has_missed


def test_a_continuation_that_was_loaded_can_be_compiled_further(restart):
    def function(x):
        y = branching(x)
        torch._dynamo.graph_break()
        return branching(-y) + 1

    restart().compile(function, backend="eager")(X)
    fast = restart().compile(function, backend="eager")
    for x in (X, -X.double(), X[:2]):
        assert torch.equal(fast(x), function(x))


def test_on_miss_raise_gives_the_reason_and_builds_nothing(restart, monkeypatch):
    built = restart().compile(scaled, backend="aot_eager")(X)
    assert torch.equal(restart(on_miss=" Raise ").compile(scaled, backend="aot_eager")(X), built)
    monkeypatch.setitem(globals(), "SCALE", 3)
    cache = restart(on_miss="raise")
    entries = len(cache.entries())
    with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(CacheMissError):
        cache.compile(scaled, backend="aot_eager")(X)
    with pytest.raises(CacheMissError, match="SCALE") as caught:
        cache.compile(scaled, backend="aot_eager")(X)
    assert caught.value.reasons == ["value G['SCALE']: was 2, is 3"]
    with pytest.raises(CacheMissError):
        cache.export(Block(), (X,))
    with pytest.raises(CacheMissError):
        cache.get_or_create("absent", pytest.fail)
    with torch.inference_mode(), pytest.raises(CacheMissError, match="freezing"):
        cache.compile(Block(), options={"freezing": True})(X)
    assert cache.get("absent") is None and len(cache.entries()) == entries
    assert not counters["stats"]["unique_graphs"]


def test_torchs_switch_for_all_caches_is_obeyed(restart, warnings_logged):
    restart().compile(scaled, backend="eager")(X)
    with torch.compiler.config.patch(force_disable_caches=True):
        assert torch.equal((cache := restart()).compile(scaled, backend="eager")(X), X * 2)
    assert counts(cache) == (0, 0) and "force_disable_caches" in warnings_logged()[0]


@pytest.mark.parametrize("arguments", [{"on_miss": "fail"}, {"verify": "yes"}], ids=str)
def test_bad_arguments(arguments, folder):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        GraphCache(folder, **arguments)


@pytest.mark.parametrize("stance", ["fail_on_recompile", "eager_on_recompile"])
def test_a_stance_that_forbids_compiling_still_allows_a_hit(stance, restart):
    restart().compile(scaled, backend="eager")(X)
    cache = restart()
    fast = cache.compile(scaled, backend="eager")
    with torch.compiler.set_stance(stance):
        assert torch.equal(fast(X), X * 2)
        if stance == "fail_on_recompile":
            with pytest.raises(RuntimeError, match="fail_on_recompile"):
                fast(X.double())
        else:
            assert torch.equal(fast(X.double()), X.double() * 2)
    assert counts(cache) == (1, 0)


def test_the_number_of_threads_counts_only_where_it_is_built_into_kernels(restart):
    threads = torch.get_num_threads()
    cases = [("aot_eager", 1 << 16, (1, 0)), ("inductor", 4, (1, 0)), ("inductor", 1 << 16, (0, 1))]
    try:
        for backend, size, expected in cases:
            for count in (1, 2):
                torch.set_num_threads(count)
                cache = restart()
                assert cache.compile(torch.sum, backend=backend, dynamic=False)(torch.ones(size)) == size
            assert counts(cache) == expected
    finally:
        torch.set_num_threads(threads)
    assert cache.explain_miss() == ["number of threads: was 1, is 2"]


class Named(nn.Module):
    def forward(self, x):
        return x * len(self.config.name_or_path)


@pytest.mark.parametrize("way", ["compile", "export"])
def test_the_folder_of_a_checkpoint_counts_only_where_it_is_read(way, restart, tmp_path):
    transformers = pytest.importorskip("transformers")
    from tests.support.families import FAMILIES

    model, make_inputs = FAMILIES["llama"]()
    for name, hits in [("here", 0), ("elsewhere", 1)]:
        model.save_pretrained(tmp_path / name)
        loaded, named = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name), Named()
        named.config = loaded.config
        for module, (args, kwargs), expected in [(loaded, make_inputs(1), hits), (named, ((X,), {}), 0)]:
            cache = restart()
            fast = (
                cache.compile(module, backend="eager")
                if way == "compile"
                else cache.export(module, args, kwargs).module()
            )
            torch.testing.assert_close(fast(*args, **kwargs)[0], module(*args, **kwargs)[0])
            assert cache.stats().hits == expected, cache.explain_miss()


class Generating(Block):
    def generate(self, x):
        return self(self(x))

    def describe(self):
        return "a block"


def test_a_method_that_runs_uncompiled_says_so_once(cache, warnings_logged):
    model = Generating()
    fast = cache.compile(model, backend="eager")
    assert fast.describe() == "a block" and warnings_logged() == []
    expected = [fast.generate(X), fast.generate(X)][0]
    [warning] = warnings_logged()
    assert "generate()" in warning and "model.forward = cache.compile(model.forward)" in warning
    model.forward = cache.compile(model.forward, backend="eager")
    assert torch.equal(model.generate(X), expected) and cache.stats().misses
