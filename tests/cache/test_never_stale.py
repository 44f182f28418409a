"""Each step defines the program anew and opens the cache anew, as a later process would."""

import builtins
import contextlib
import importlib
import platform
import random
import sys

import pytest
import torch
from torch import nn

from graphpickle.cache.graph_cache import GraphCache
from tests.cache.conftest import counts
from tests.cache.stale_cases import CALLER, CASES, PRELUDE, TENSOR_CASES

pytestmark = pytest.mark.slow

X = torch.arange(1.0, 5.0)
WAYS = ["compile", "export"]


def run(way, cache, model, *args, **options):
    if way == "export":
        return cache.export(model, args, **options).module()(*args)
    return cache.compile(model, **{"backend": "aot_eager", **options})(*args)


@pytest.fixture
def define(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("CASE_K", "")

    def define(source, value, way):
        monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", 0)
        random.seed(0)
        main, _, helper = source.replace("$", str(value)).partition("\n---\n")
        caller = "" if "class Model" in main else CALLER
        for name, text in {"case_helper": helper, "case_main": f"{PRELUDE}{main}\n{caller}"}.items():
            (tmp_path / f"{name}.py").write_text(text)
            importlib.invalidate_caches()
            module = importlib.import_module(name)
            for key in [key for key in vars(module) if not key.startswith("__")]:
                delattr(module, key)
            importlib.reload(module)
        if way == "compile" and hasattr(module, "f"):
            return module.f
        return getattr(module, "build", module.Model)()

    return define


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("case", [*CASES, *TENSOR_CASES])
def test_a_change_in_the_program(case, way, define, folder, warnings_logged):
    source, answers = {**CASES, **TENSOR_CASES}[case], []
    still_fits = case in TENSOR_CASES and (way == "compile" or case != "global array")  # Export copies an array.
    for value, hit in [(2, False), (2, True), (3, still_fits), (2, True)]:
        cache = GraphCache(folder)
        answers.append(run(way, cache, define(source, value, way), X))
        torch.testing.assert_close(answers[-1], define(source, value, way)(X))
        assert warnings_logged() == []
        assert counts(cache) == ((1, 0) if hit else (0, 1)), cache.explain_miss()
    assert answers[0].dtype != answers[2].dtype or not torch.equal(answers[0], answers[2])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
@pytest.mark.parametrize("way", WAYS)
def test_an_annotation_may_name_what_is_not_defined(way, define, folder):
    source = "class C:\n k: Absent = $\ndef f(x: Absent): return x * C.k"
    for value, expected in [(2, (0, 1)), (2, (1, 0)), (3, (0, 1))]:
        cache = GraphCache(folder)
        assert torch.equal(run(way, cache, define(source, value, way), X), X * value)
        assert counts(cache) == expected, cache.explain_miss()


@pytest.mark.parametrize("way", WAYS)
def test_comments_and_unrelated_code_change_nothing(way, define, folder):
    run(way, GraphCache(folder), define("def f(x): return x * 2", 0, way), X)
    cache = GraphCache(folder)
    run(way, cache, define("UNUSED = 1\n\n\ndef f(x):\n # doubles\n return x * 2", 0, way), X)
    assert counts(cache) == (1, 0)


@contextlib.contextmanager
def switched(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def patched(owner, name, value):
    return switched(lambda: getattr(owner, name), lambda new: setattr(owner, name, new), value)


def doubled_tanh(self, x):
    return x.tanh() * 2


SURROUNDINGS = {
    "grad mode": torch.no_grad,
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "default dtype": lambda: switched(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "default device": lambda: torch.device("cpu"),
    "deterministic algorithms": lambda: switched(lambda: False, torch.use_deterministic_algorithms, True),
    "float32 precision": lambda: patched(torch.backends.mkldnn.matmul, "fp32_precision", "tf32"),
    "attention backends": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
    "torch._dynamo.config.capture_scalar_outputs": lambda: patched(
        torch._dynamo.config, "capture_scalar_outputs", True
    ),
    "torch version": lambda: patched(torch, "__version__", type(torch.__version__)("9.9.9")),
    "hardware": lambda: patched(platform, "machine", lambda: "riscv64"),
    "Tanh": lambda: patched(nn.Tanh, "forward", doubled_tanh),
}
COMPILER_SURROUNDINGS = {
    "torch._inductor.config.cpp.simdlen": lambda: torch._inductor.config.patch({"cpp.simdlen": 1}),
}


@pytest.mark.parametrize(
    ("way", "part"),
    [(way, part) for way in WAYS for part in SURROUNDINGS] + [("compile", p) for p in COMPILER_SURROUNDINGS],
)
def test_a_change_in_the_surroundings_is_an_explained_miss(way, part, folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).requires_grad_(False)
    run(way, GraphCache(folder), model, X)
    with {**SURROUNDINGS, **COMPILER_SURROUNDINGS}[part]():
        cache = GraphCache(folder)
        torch.testing.assert_close(run(way, cache, model, X), model(X))
    assert counts(cache) == (0, 1)
    assert any(part in reason for reason in cache.explain_miss()), cache.explain_miss()


class Scaled(nn.Module):
    def forward(self, x, k=2):
        return x * k


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "other",
    [
        (X.double(), 2),
        (X[:3].clone(), 2),
        (X.repeat(2)[::2], 2),
        (X.clone().requires_grad_(), 2),
        (X, 3),
        (X, 2.0),
        (X,),
    ],
    ids=["dtype", "shape", "strides", "requires_grad", "number", "number's type", "fewer"],
)
def test_a_change_in_the_inputs(way, other, folder):
    run(way, GraphCache(folder), Scaled(), X, 2)
    cache = GraphCache(folder)
    torch.testing.assert_close(run(way, cache, Scaled(), *other), Scaled()(*other))
    assert counts(cache) == (0, 1)


@pytest.mark.parametrize("way", WAYS)
def test_the_dtype_of_the_weights(way, folder):
    model = nn.Embedding(8, 2)
    run(way, GraphCache(folder), model, X.long())
    cache = GraphCache(folder)
    assert run(way, cache, model.double(), X.long()).dtype == torch.float64
    assert "float32" in cache.explain_miss()[0] and "weight" in cache.explain_miss()[0]


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("compile", {"dynamic": True}),
        ("compile", {"backend": lambda graph, inputs: graph.forward}),
        ("export", {"strict": True}),
        ("export", {"dynamic_shapes": ({0: torch.export.Dim("n")},)}),
    ],
)
def test_a_change_in_the_arguments(way, options, folder):
    run(way, GraphCache(folder), Scaled(), X)
    for expected in [(0, 1), (1, 0)]:
        cache = GraphCache(folder)
        run(way, cache, Scaled(), X, **options)
        assert counts(cache) == expected


@pytest.mark.parametrize("case", ["global of a callee", "callee", "forward of a child"])
def test_strict_export_follows_what_dynamo_reads(case, define, folder):
    for value, expected in [(2, (0, 1)), (2, (1, 0)), (3, (0, 1))]:
        cache, model = GraphCache(folder), define(CASES[case], value, "export")
        torch.testing.assert_close(run("export", cache, model, X, strict=True), model(X))
        assert counts(cache) == expected


@pytest.mark.parametrize(
    "source",
    [
        "import contextvars\nK = contextvars.ContextVar('k')\nK.set($)\ndef f(x): return x * K.get()",
        "import re\ng = re.compile('a{$}').match\ndef f(x): return x * g('aaa').end()",
        "def f(x): return x * globals()['K' + str(1)]\nK1 = $",
        "def f(x): return x * len(os.getenv('CASE_K'))\nos.environ['CASE_K'] = 'k' * $",
        "class C:\n k: typing.Literal[$]\ndef f(x): return x * C.__annotations__['k'].__args__[0]",
        "class C:\n def g(k: typing.Literal[$]): pass\ndef f(x): return x * C.g.__annotations__['k'].__args__[0]",
        "@contextlib.contextmanager\ndef c(k): yield\n@c(0)\ndef f(x): return x * $",
    ],
    ids=[
        "context variable",
        "method of a C object",
        "computed global",
        "getenv",
        "annotation",
        "of a method",
        "decorating context",
    ],
)
def test_export_follows_code_that_dynamo_cannot(source, define, folder):
    for value, expected in [(2, (0, 1)), (2, (1, 0)), (3, (0, 1))]:
        cache = GraphCache(folder)
        assert torch.equal(run("export", cache, define(source, value, "export"), X), X * value)
        assert counts(cache) == expected, cache.explain_miss()


@pytest.mark.parametrize(
    ("body", "change"),
    [
        ("nn.functional.gelu(x)", lambda patch, _: patch.setattr(nn.functional, "gelu", nn.functional.silu)),
        ("nn.GELU()(x)", lambda patch, _: patch.setattr(nn.functional, "gelu", lambda x, approximate: -x)),
        ("nn.ReLU()(x)", lambda patch, _: patch.setattr(nn, "ReLU", nn.Tanh)),
        ("self.layer(x)", lambda patch, _: patch.setattr(nn.PReLU, "forward", nn.Tanh.forward)),
        ("x * int(os.environ.copy().get('CASE_NEW', 1))", lambda patch, _: patch.setenv("CASE_NEW", "3")),
        ("x * len(sys.argv)", lambda patch, _: patch.setattr(sys, "argv", [*sys.argv, "--big"])),
        ("x * CASE_BUILTIN", lambda patch, _: patch.setattr(builtins, "CASE_BUILTIN", 3)),
        ("x if self.layer.weight.grad is None else -x", lambda _, model: model.layer(X).sum().backward()),
    ],
)
def test_export_sees_changes_outside_the_users_modules(body, change, define, cache, monkeypatch):
    monkeypatch.setattr(builtins, "CASE_BUILTIN", 2, raising=False)
    model = define(f"import sys\nclass Model(nn.Module):\n def forward(self, x): return {body}", 0, "export")
    model.layer = nn.PReLU()
    before = [run("export", cache, model, X) for _ in range(2)]
    assert counts(cache) == (1, 1), cache.explain_miss()
    change(monkeypatch, model)
    assert torch.equal(run("export", cache, model, X), model(X)) and not torch.equal(model(X), before[0])


def test_compiling_draws_no_random_numbers_of_its_own(define, cache):
    function = define("import random\ndef f(x): return x * random.random()", 0, "compile")
    expected = [function(X) for _ in range(3)]
    random.seed(0)
    fast = cache.compile(function, backend="eager")
    torch.testing.assert_close([fast(X) for _ in range(3)], expected)


def test_a_global_that_the_trace_itself_changes(define, folder):
    source = "K = $\ndef f(x):\n global K\n K += 1\n return x * K"
    assert torch.equal(run("export", GraphCache(folder), define(source, 2, "export"), X), X * 3)
    assert torch.equal(run("export", GraphCache(folder), define(source, 3, "export"), X), X * 4)


BACKWARDS = {
    "autograd function": """
K = $
class F(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x + 1
    @staticmethod
    def backward(ctx, grad): return grad * K
def f(x): return F.apply(x)
""",
    "custom operator": """
K = $
@torch.library.custom_op("cache_tests::plus_one", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor: return x + 1
op.register_fake(lambda x: torch.empty_like(x))
op.register_autograd(lambda ctx, grad: grad * K)
def f(x): return op(x)
""",
}


@pytest.mark.parametrize("case", BACKWARDS)
def test_a_change_in_a_backward(case, define, folder):
    for value, expected in [(2, (0, 1)), (2, (1, 0)), (3, (0, 1))]:
        cache, x = GraphCache(folder), X.clone().requires_grad_()
        run("compile", cache, define(BACKWARDS[case], value, "compile"), x).sum().backward()
        assert torch.equal(x.grad, torch.full((4,), float(value)))
        assert counts(cache) == expected, cache.explain_miss()


@pytest.mark.parametrize("case", ["global", "callee", "function allowed in the graph"])
def test_a_change_behind_a_graph_break(case, define, folder):
    source = CASES[case] + "\ninner = f\ndef f(x):\n torch._dynamo.graph_break()\n return inner(x) + 1"
    for value, expected in [(2, (0, 1)), (2, (1, 0)), (3, (0, 1))]:
        torch.compiler.reset()
        cache, function = GraphCache(folder), define(source, value, "compile")
        torch.testing.assert_close(run("compile", cache, function, X), function(X))
        assert counts(cache) == expected


def test_changes_while_the_process_runs(define, cache):
    source = """
K = 2
def g(x): return x
class Model(nn.Module):
    k = 1
    def h(self, x): return x
    def forward(self, x): return self.h(g(x)) * K * self.k
"""
    model = define(source, 0, "compile")
    module, fast = sys.modules["case_main"], cache.compile(model, backend="eager", dynamic=False)
    changes = [
        lambda: None,
        lambda: setattr(module, "K", 3),
        lambda: setattr(module, "g", lambda x: x + 1),
        lambda: setattr(model, "k", 5),
        lambda: setattr(module.Model, "h", lambda self, x: -x),
        lambda: model.register_forward_hook(lambda module, inputs, output: output + 7),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert torch.equal(fast(X), model(X))
        assert counts(cache) == (0, count)
