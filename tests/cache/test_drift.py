"""On a torch that the cache does not know, and wherever the cache itself fails, programs run as in plain torch."""

import ast
import importlib
import json
import logging
import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn
from torch._dynamo import compiled_autograd

from graphpickle import CacheMissError, GraphCache
from graphpickle._compiler import support
from graphpickle._compiler.dynamo.recorder import Recorder
from graphpickle.cache import self_test
from tests.cache.conftest import counts
from tests.support.processes import run_python

X = torch.arange(1.0, 5.0)
BOUNDARY = Path(support.__file__).parent
CACHE_FILES = [
    *(file for folder in ("introspect", "dynamo", "guards") for file in (BOUNDARY / folder).glob("*.py")),
    *(BOUNDARY / "inductor" / f"{name}.py" for name in ("backends", "bundles", "forms", "graph_text", "symbols")),
    BOUNDARY / "export.py",
]


def private_names_in(file):
    """Each as a module and a name in it."""
    tree, aliases, paths = ast.parse(file.read_text()), {"torch": "torch", "c": "torch._C"}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            aliases |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for node in ast.walk(tree):
        root, _, rest = ast.unparse(node).partition(".") if isinstance(node, ast.Attribute | ast.Name) else ("", "", "")
        if root in aliases and rest.replace(".", "_").replace("_", "a").isalnum() | (not rest):
            paths.add(f"{aliases[root]}.{rest}".rstrip("."))
    for path in paths:
        module, parts = torch, path.split(".")[1:]
        for position, part in enumerate(parts):
            name = ".".join(["torch", *parts[: position + 1]])
            member = vars(module).get(part, sys.modules.get(name))
            if not isinstance(member, ModuleType) and not is_importable(name):
                is_private = any(step.startswith("_") and not step.endswith("__") for step in parts[: position + 1])
                if is_private and not module.__name__.endswith("config"):
                    yield name.rpartition(".")[0], part
                break
            module = member if isinstance(member, ModuleType) else sys.modules[name]


def is_importable(name):
    try:
        return bool(importlib.import_module(name))
    except ImportError:
        return False


def test_every_private_name_that_the_cache_uses_is_listed():
    listed = {(module, name) for module, names in support.NAMES.items() for name in names.split()}
    used = {pair for file in CACHE_FILES for pair in private_names_in(file)}
    assert sorted(used - listed - {("torch._C", "_cuda_getDevice")}) == []  # Only builds for CUDA have that one.


TAKING_AWAY = """
import gc, importlib, json, logging, operator, os, sys, tempfile, torch, graphpickle
from graphpickle._compiler import support
from tests.support.forks import holds_in_a_fork

def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("graphpickle")

def hide(module, name):
    '''From graphpickle alone, as when torch has moved the name and changed its own uses.'''
    class Hiding(type(module)):
        def __getattribute__(self, asked):
            value = super().__getattribute__(asked)
            if not is_ours(sys._getframe(1)):
                return value
            if asked == name:
                raise AttributeError(name)
            return {key: value[key] for key in value if key != name} if asked == "_config" else value
        def __getattr__(self, asked):
            if asked == name and is_ours(sys._getframe(1)):
                raise AttributeError(name)
            return getattr(super(), "__getattr__", super().__getattribute__)(asked)
    object.__setattr__(module, "__class__", Hiding)

def wrap(module, function):
    function = operator.attrgetter(function)(module)
    function = getattr(function, "__func__", function)
    code = function.__code__
    original = type(function)(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__globals__["_original"] = original
    wrapper = lambda *args, **kwargs: _original(*args, **kwargs)
    function.__code__ = wrapper.__code__.replace(co_freevars=code.co_freevars)

def works(take_away):
    take_away()
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = warnings.append
    logging.getLogger("graphpickle.cache").addHandler(handler)
    with tempfile.TemporaryDirectory() as folder:
        cache, x = graphpickle.GraphCache(folder), torch.ones(2)
        with cache.activate():
            results = [torch.compile(lambda x: x + 1, backend="eager")(x)]
        results.append(cache.compile(torch.nn.Threshold(5, 2), backend="eager")(x))
        return all(result.tolist() == [2, 2] for result in results) and len(warnings) == 1 and not cache.entries()

torch.compile(lambda x: x + 2, backend="eager")(torch.ones(2))
modules = {name: importlib.import_module(name) for name in (*support.NAMES, *support.SETTINGS)}
ways = {
    f"{module} {name}": lambda module=module, name=name: hide(modules[module], name)
    for table in (support.NAMES, support.SETTINGS) for module, names in table.items() for name in names.split()
}
for title, (module, function, _) in support.HOOK_POINTS.items():
    ways[title] = lambda module=module, function=function: wrap(importlib.import_module(module), function)
gc.freeze()
print(json.dumps([len(ways), [name for name, way in ways.items() if not holds_in_a_fork(lambda: works(way))]]))
"""


@pytest.mark.slow
def test_without_any_one_name_the_result_is_right_with_one_warning():
    count, failed = json.loads(run_python(TAKING_AWAY))
    assert count > 150 and failed == []


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(support, "TESTED_VERSIONS", ())
    monkeypatch.setattr(self_test, "_failures", {})


@pytest.mark.slow
def test_an_untested_torch_is_tried_once(untested, folder, monkeypatch, warnings_logged):
    for expected in [(0, 1), (1, 0)]:
        cache = GraphCache(folder)
        assert torch.equal(cache.compile(torch.sin, backend="eager")(X), X.sin())
        assert counts(cache) == expected
        monkeypatch.setattr(self_test, "_failures", {})
        monkeypatch.setattr(self_test, "_run", pytest.fail)
    assert warnings_logged() == []


@pytest.mark.slow
@pytest.mark.parametrize("point", ["constant", "wrap without source"])
def test_an_untested_torch_with_a_silent_hook_point_is_not_used(point, untested, cache, monkeypatch, warnings_logged):
    listeners = Recorder.listeners
    monkeypatch.setattr(Recorder, "listeners", lambda self: {k: v for k, v in listeners(self).items() if k != point})
    assert torch.equal(cache.compile(torch.sin, backend="eager")(X), X.sin())
    assert torch.equal(cache.export(nn.Tanh(), (X,)).module()(X), X.tanh())
    [warning] = warnings_logged()
    assert "self-test" in warning and [entry.kind for entry in cache.entries()] == ["self-test"]


BREAKABLE = [
    "graphpickle._compiler.introspect.state.backend_flags",
    "graphpickle.cache.compile.frames.Recorder",
    "graphpickle.cache.compile.graphs.Symbols",
    "graphpickle.cache.keys.derive.derive",
    "graphpickle.cache.keys.entries.write_entry",
    "graphpickle._compiler.inductor.bundles.adopt",
    "graphpickle.cache.compile.converter._case_of",
]


def broken(*args, **kwargs):
    raise KeyError("a value of the program's")


@pytest.mark.parametrize("part", BREAKABLE, ids=lambda part: part.rpartition(".")[2])
def test_a_failure_of_the_cache_gives_the_plain_result_and_one_warning(part, cache, monkeypatch, warnings_logged):
    monkeypatch.setattr(part, broken)
    for function in (torch.sin, torch.cos):
        assert torch.equal(cache.compile(function, backend="aot_eager")(X), function(X))
    [warning] = warnings_logged()
    assert "KeyError in test_drift.py" in warning and "a value" not in warning


def test_a_strict_cache_raises_with_the_cause(folder, monkeypatch):
    monkeypatch.setattr(BREAKABLE[0], broken)
    cache = GraphCache(folder, on_miss="raise")
    for call in (lambda: cache.compile(torch.sin, backend="eager")(X), lambda: cache.export(nn.Tanh(), (X,))):
        with pytest.raises(CacheMissError) as caught:
            call()
        assert isinstance(caught.value.__cause__, KeyError)


class HalfBuilt(nn.Module):
    def __init__(self, x):
        self.first = x.sin().sum().item()
        super().__init__()

    def __getattr__(self, name):
        raise RuntimeError(name)


@pytest.mark.skipif(not support.is_at_least("2.13"), reason="plain torch.compile fails on it")
def test_a_frame_with_a_half_built_module(cache):
    with cache.activate():
        assert torch.compile(lambda x: vars(HalfBuilt(x))["first"], backend="eager")(X) == X.sin().sum().item()


def shifted(x):
    return x.cos() + 4


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.compiler, "load_compiled_function"), reason="this torch has no aot_compile")
def test_aot_compile(cache, tmp_path, warnings_logged):
    with cache.activate(), torch._dynamo.config.patch(enable_aot_compile=True):
        torch.compile(shifted, fullgraph=True).aot_compile(((X,), {})).save_compiled_function(tmp_path / "saved")
    with open(tmp_path / "saved", "rb") as file:
        torch.testing.assert_close(torch.compiler.load_compiled_function(file)(X), shifted(X))
    assert len(warnings_logged()) == 1


def with_a_hook(x):
    hidden = x.sin()
    hidden.register_hook(lambda grad: grad * 3)
    return hidden.sum()


def test_compiled_autograd(cache):
    x = torch.zeros(2, requires_grad=True)
    with cache.activate(), compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)):
        torch.compile(with_a_hook, backend="aot_eager", fullgraph=True)(x).backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.slow
def test_torchs_profiler_goes_on_recording(cache, warnings_logged):
    def afterwards():
        return X.tanh()

    with torch.profiler.profile(with_stack=True) as profile:
        assert torch.equal(cache.compile(shifted, backend="eager")(X), shifted(X))
        afterwards()
    assert "aten::tanh" in [event.name for event in profile.events()]
    assert ["profiler" in warning for warning in warnings_logged()] == ([] if sys.version_info >= (3, 12) else [True])


def test_a_bypassed_frame_recompiles_as_in_plain_torch(cache, caplog):
    torch._logging.set_logs(recompiles=True)
    recompiles = logging.getLogger("torch._dynamo.guards.__recompiles")
    recompiles.addHandler(caplog.handler)
    try:
        with cache.activate(), torch.compiler.config.patch(force_disable_caches=True):
            fast = torch.compile(lambda x: x - 1, backend="eager")
            fast(X)
            with torch._dynamo.config.patch(error_on_recompile=True), pytest.raises(torch._dynamo.exc.RecompileError):
                fast(X.double())
    finally:
        recompiles.removeHandler(caplog.handler)
        torch._logging.set_logs()
    assert "dtype mismatch" in caplog.text


def test_the_switch_turns_everything_off(folder, monkeypatch):
    GraphCache(folder).put("kept", 1)
    before, plain = sorted(folder.rglob("*")), torch._dynamo.optimize
    monkeypatch.setenv("GRAPHPICKLE_CACHE_DISABLE", " True ")
    cache, model = GraphCache(folder, on_miss="raise"), nn.Linear(4, 2)
    with cache.activate():
        assert torch._dynamo.optimize is plain
    fast = cache.compile(model, backend="eager")
    torch.testing.assert_close([fast(X), cache.export(model, (X,)).module()(X)], [model(X)] * 2)
    assert list(fast.state_dict()) == list(model.state_dict()) and type(pickle.loads(pickle.dumps(fast))) is nn.Linear
    cache.put("new", 2)
    assert cache.get("kept") is None and cache.get_or_create("kept", lambda: 3) == 3
    assert sorted(folder.rglob("*")) == before and counts(cache) == (0, 0)


@pytest.mark.slow
def test_the_serializer_does_not_import_the_boundary():
    code = """
        import sys, torch, graphpickle
        graphpickle.loads(graphpickle.dumps(torch.fx.symbolic_trace(torch.nn.ReLU())))
        print([name for name in sys.modules if name.startswith("graphpickle._compiler")])
    """
    assert run_python(code).strip() == "[]"
