"""The wrapper behaves like torch.compile's, and the cache misses only where it has to."""

import pytest
import torch
from torch import nn
from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

import graphpickle as gp
from graphpickle.cache.export.exporting import ExportTask
from graphpickle.cache.graph_cache import GraphCache
from tests.cache.conftest import counts
from tests.support.families import FAMILIES

X = torch.arange(1.0, 5.0)


def sine(x):
    return x.sin()


def double(module, inputs, output):
    return output * 2


def llama():
    pytest.importorskip("transformers")
    model, make_inputs = FAMILIES["llama"]()
    return model.requires_grad_(False), make_inputs(1)[1]


def test_each_call_starts_a_step_of_cuda_graphs(folder):
    steps = set()
    for _ in range(2):
        fast = GraphCache(folder).compile(sine, backend="eager")
        for _ in range(3):
            fast(X)
            steps.add(CUDAGraphTreeManager.get_curr_generation())
    assert len(steps) == 6


@pytest.mark.slow
def test_a_wrapped_layer_still_reports_its_hidden_states(cache):
    model, inputs = llama()
    expected = llama()[0](**inputs, output_hidden_states=True).hidden_states
    model.model.layers[0] = cache.compile(model.model.layers[0], backend="eager")
    torch.testing.assert_close(model(**inputs, output_hidden_states=True).hidden_states, expected)


def test_hooks_on_the_wrapper_and_on_the_original_run_once(cache):
    layer = nn.Tanh()
    fast = cache.compile(layer, backend="eager")
    fast(X)
    with fast.register_forward_hook(double), layer.register_forward_hook(double):
        assert torch.equal(fast(X), X.tanh() * 4)
    assert torch.equal(fast(X), X.tanh())


def test_an_unrelated_compile_spoils_no_variant(folder):
    (model, inputs), cache = llama(), GraphCache(folder)
    fast = cache.compile(model, backend="eager")
    fast(**inputs)
    torch.compile(lambda x: x + 1, backend="eager")(X)
    fast(**inputs)
    cache.compile(model, backend="eager")(**inputs)
    assert counts(cache) == (1, 1), cache.explain_miss()


def test_the_eager_backend_compiles_within_vmap(restart):
    with restart().activate():
        assert torch.equal(torch.vmap(torch.compile(sine, backend="eager", fullgraph=True))(X), X.sin())


def test_arguments_are_accepted_where_a_plugin_has_wrapped_torch_compile(cache, monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile(*args, **kwargs))
    assert torch.equal(cache.compile(sine, backend="eager")(X), X.sin())


def test_a_failed_guard_is_reported_to_guard_fail_fn(restart):
    failures = []
    with restart().activate():
        fast = torch._dynamo.optimize("eager", guard_fail_fn=failures.append)(sine)
        fast(X), fast(X.double())
    assert len(failures) == 1 and "dtype" in failures[0].reason


def test_a_bytecode_hook_is_called_although_there_is_an_entry(restart):
    restart().compile(sine, backend="eager")(X)
    seen = []
    with torch._dynamo.convert_frame.register_bytecode_hook(lambda old, new: seen.append(new)):
        restart().compile(sine, backend="eager")(X)
    assert seen


def test_a_hit_counts_towards_making_a_size_dynamic(cache):
    for length in (3, 4, 5, 6, 7):
        fast = cache.compile(sine, backend="eager")
        for x in (torch.ones(3), torch.ones(length)):
            assert torch.equal(fast(x), x.sin())
    assert cache.stats().misses == 2


def test_stored_shapes_are_served_past_the_limit_of_variants(folder):
    with torch._dynamo.config.patch(recompile_limit=2):
        for expected in [(0, 2), (2, 0)]:
            cache = GraphCache(folder)
            fast = cache.compile(sine, backend="eager", dynamic=False)
            for length in (2, 3, 4, 5, 2, 3):
                assert torch.equal(fast(torch.ones(length)), torch.ones(length).sin())
            assert counts(cache) == expected


@pytest.mark.parametrize("way", ["compile", "export"])
@pytest.mark.parametrize("options", [{}, {"always_call": True}, {"prepend": True}], ids=str)
def test_the_same_hook_under_another_id_hits(way, options, cache):
    for _ in range(2):
        model = nn.Sequential(nn.Tanh())
        model[0].register_forward_hook(double, **options)
        fast = cache.compile(model, backend="eager") if way == "compile" else cache.export(model, (X,)).module()
        assert torch.equal(fast(X), X.tanh() * 2)
    assert counts(cache) == (1, 1), cache.explain_miss()


def test_effect_tokens_hit_and_still_raise(folder):
    def solve(a):
        return torch.linalg.cholesky(a) + torch.linalg.inv(a)

    def raises(function):
        try:
            function((-torch.eye(3)).requires_grad_())
        except torch.linalg.LinAlgError:
            return True
        return False

    torch_raises = raises(torch.compile(solve, backend="aot_eager"))
    assert torch_raises or torch.__version__ < "2.13"  # The compiler of 2.11 drops the check itself.
    a = (torch.eye(3) * 2).requires_grad_()
    for expected in [(0, 1), (1, 0)]:
        cache = GraphCache(folder)
        fast = cache.compile(solve, backend="aot_eager")
        torch.testing.assert_close(torch.autograd.grad(fast(a).sum(), a), torch.autograd.grad(solve(a).sum(), a))
        assert raises(fast) == torch_raises
        assert counts(cache) == expected


@pytest.mark.slow
def test_a_custom_operator_that_returns_its_input_is_reported_as_the_server_asks(restart):
    library = torch.library.Library("like_torch", "FRAGMENT")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", lambda x: x, "CPU")
    library.impl("same", torch.empty_like, "Meta")

    def function(x):
        return torch.ops.like_torch.same(x.sin()) + 1

    for compile in (lambda: torch.compile(function), lambda: restart().compile(function)):
        with torch._functorch.config.patch(error_on_custom_op_aliasing=False), pytest.warns(match="must not also be"):
            compile()(X)
    raises = pytest.raises(RuntimeError, match="must not also be")
    with torch._functorch.config.patch(error_on_custom_op_aliasing=True), raises:
        restart("raise").compile(function)(X)


@pytest.mark.filterwarnings("error::graphpickle.MetadataWarning")
@pytest.mark.parametrize("way", ["compile", "export"])
@pytest.mark.slow
def test_quantized_weights_hit_with_their_metadata(way, cache, warnings_logged, quantization):
    x = torch.ones(2, 32)
    for _ in range(2):
        model = nn.Sequential(nn.Linear(32, 32)).eval().requires_grad_(False)
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        if way == "export":
            program = cache.export(model, (x,))
            assert all("val" in node.meta for node in program.graph.find_nodes(op="placeholder"))
        fast = program.run_decompositions().module() if way == "export" else cache.compile(model, backend="aot_eager")
        torch.testing.assert_close(fast(x), model(x))
    assert (counts(cache), warnings_logged()) == ((1, 1), []), cache.explain_miss()


def test_another_hint_for_a_size_is_a_miss(folder):
    for hint, expected in [(16, (0, 1)), (16, (1, 0)), (4096, (0, 1))]:
        cache, x = GraphCache(folder), torch.ones(8, 2)
        torch._dynamo.mark_dynamic(x, 0, hint_override=hint)
        cache.compile(sine, backend="aot_eager")(x)
        assert counts(cache) == expected


class Asking(nn.Module):
    def forward(self, x):
        return x * 2 if torch.cuda.is_available() else x * 3


@pytest.mark.skipif(torch.version.cuda is None or torch.cuda.is_available(), reason="needs a CUDA build and no GPU")
def test_a_host_with_a_gpu_does_not_get_the_entry_of_one_without(cache, monkeypatch):
    assert torch.equal(cache.export(Asking(), (X,)).module()(X), X * 3)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1)
    assert torch.equal(cache.export(Asking(), (X,)).module()(X), X * 2)


def with_a_break(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


CALLS = {
    "compile": lambda cache, x: cache.compile(sine, backend="eager")(x),
    "break": lambda cache, x: cache.compile(with_a_break, backend="eager")(x),
    "export": lambda cache, x: cache.export(nn.Tanh(), (x,)).module()(x),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_strict_cache_raises_with_the_reason_and_builds_nothing(call, folder):
    strict = GraphCache(folder, on_miss="raise")
    with pytest.raises(gp.CacheMissError, match="nothing is stored"):
        call(strict, X)
    expected = call(GraphCache(folder), X)
    assert torch.equal(call(strict, X), expected)
    for _ in range(2):
        with pytest.raises(gp.CacheMissError, match="float64"):
            call(strict, X.double())


def test_the_environment_turns_verification_on(folder, monkeypatch):
    CALLS["export"](GraphCache(folder), X)
    exports, export = [], ExportTask.recording
    monkeypatch.setattr(ExportTask, "recording", lambda task: exports.append(task) or export(task))
    for text, traces in [("0", 0), ("1", 1)]:
        monkeypatch.setenv("GRAPHPICKLE_CACHE_VERIFY", text)
        cache = GraphCache(folder)
        CALLS["export"](cache, X)
        assert (counts(cache), len(exports)) == ((1, 0), traces)
