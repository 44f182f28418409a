"""A server hits unless it differs from the builder in what can change a result. One that misses goes on serving."""

import collections
import enum
import inspect
import os
import runpy
import typing

import numpy
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphpickle import CacheMissError, GraphCache
from graphpickle._compiler import machine, support
from graphpickle.cache.compile import converter
from graphpickle.cache.compile.frames import FrameTask
from graphpickle.cli.main import main
from tests.cache.conftest import counts

pytestmark = pytest.mark.slow

X = torch.arange(1.0, 5.0)
SCALE = 2


@pytest.fixture
def look_ups(monkeypatch):
    made, entries = [], FrameTask.entries
    monkeypatch.setattr(FrameTask, "entries", lambda task: made.append(task.label) or entries(task))
    return made


class Net(nn.Module):
    def forward(self, x):
        return x.sin() * SCALE

    def step(self, x):
        return self(x).sum()


def methods_that_call_each_other():
    net = Net()
    net.forward, net.step = torch.compile(net.forward, backend="eager"), torch.compile(net.step, backend="eager")
    return net.step, (X,)


def attention_across_a_break():
    def attend(q):
        with sdpa_kernel(SDPBackend.MATH):
            q = q * 2
            torch._dynamo.graph_break()
            return nn.functional.scaled_dot_product_attention(q, q, q)

    return torch.compile(attend, backend="eager"), (X.view(1, 1, 2, 2),)


def nested_tensor():
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    return torch.compile(lambda x: (x.sin() * 2).values(), backend="aot_eager"), (nested,)


def constants():
    class Mode(enum.Enum):
        FAST = 1

    def local(x):
        return x + 1

    def function(x, mode):
        def inner(y: torch.Tensor, scale=2, *, options={"a": 1}) -> torch.Tensor:  # noqa: B006
            return y * scale * options["a"]

        chosen = {"mode": Mode.FAST, "function": local, "table": {"a": [1, 2]}}
        y = x + 1
        torch._dynamo.graph_break()
        return inner(chosen["function"](y)) * (chosen["mode"] is mode) * chosen["table"]["a"][1]

    return torch.compile(function, backend="eager"), (X, Mode.FAST)


class Output(typing.NamedTuple):
    hidden: torch.Tensor
    mask: torch.Tensor | None = None


def named_tuples():
    Local = collections.namedtuple("Local", "x y")
    return torch.compile(lambda pair: (Output(pair.x + 1), type(pair)(pair.y * 2, 1)), backend="eager"), (Local(X, X),)


def user_dict():
    class Batch(collections.UserDict):
        pass

    return torch.compile(lambda x: Batch({"ids": x + 1}).get("ids") * 2, backend="eager"), (X,)


def annotated_inner_function():
    keeps_annotations = support.is_at_least("2.13")  # Plain torch 2.11 rebuilds them in another form.

    def function(x):
        def inner(y: typing.Optional[Output], z: list[int] | None, *rest: typing.Tuple[Net, ...]):  # noqa: UP006, UP045
            return y + 1

        y = x * 2
        torch._dynamo.graph_break()
        return inner(y, None), keeps_annotations and len(repr(inner.__annotations__))

    return torch.compile(function, backend="eager"), (X,)


def local_subclass_of_tensor():
    class Tagged(torch.Tensor):
        pass

    return torch.compile(lambda x: x.sin() + 1, backend="eager"), (X.as_subclass(Tagged),)


def break_in_a_constructor():
    class Stack(nn.Sequential):
        def __init__(self, layers):
            torch._dynamo.graph_break()
            super().__init__(*layers)

    return torch.compile(lambda x: Stack([nn.Tanh(), nn.Sigmoid()])(x + 1), backend="eager"), (X,)


def several_numpy_values():
    numbers = list(numpy.arange(8))
    return torch.compile(lambda x, numbers: x * torch.LongTensor(numbers).sum(), backend="eager"), (X, numbers)


@pytest.mark.parametrize(
    "program",
    [
        methods_that_call_each_other,
        attention_across_a_break,
        nested_tensor,
        constants,
        named_tuples,
        user_dict,
        annotated_inner_function,
        local_subclass_of_tensor,
        break_in_a_constructor,
        several_numpy_values,
    ],
)
def test_a_whole_hit(program, restart, warnings_logged):
    for on_miss in ("build", "raise"):
        with restart(on_miss).activate():
            fast, arguments = program()
            with torch.compiler.set_stance("force_eager"):
                expected = fast(*arguments)
            torch.testing.assert_close(fast(*arguments), expected)
    assert warnings_logged() == [] and not counters["stats"]["unique_graphs"]


GETFILE = inspect.getfile  # Importing TVM replaces it by code that reads `__module__`, during every trace.
SCRIPT = """
import torch
class Model(torch.nn.Module):
    def forward(self, x): return helper(x) + 1
def helper(x): return x.sin() * (2 if {asks} else 3)
result = torch.compile(Model(), backend="eager")(torch.ones(1))
"""


@pytest.mark.parametrize("asks", [False, True])
def test_the_name_of_the_main_module_counts_only_where_it_is_read(asks, restart, tmp_path, monkeypatch):
    monkeypatch.setattr(inspect, "getfile", GETFILE)
    (script := tmp_path / "serve.py").write_text(
        SCRIPT.format(asks='Model.__module__ == "__main__"' if asks else False)
    )
    for position, name in enumerate(["__main__", "__mp_main__", "serve"]):
        with (cache := restart()).activate():
            result = runpy.run_path(str(script), run_name=name)["result"]
        assert result == torch.ones(1).sin() * (2 if asks and name == "__main__" else 3) + 1
        assert counts(cache) == ((0, 1) if asks or not position else (1, 0))


def test_kernels_fit_any_processor_with_their_features_and_the_best_fit_is_chosen(
    restart, monkeypatch, tmp_path, capsys
):
    real, loaded = machine.processor_features(), []

    def serve(extra, threads=1):
        monkeypatch.setattr(machine, "processor_features", lambda: real | extra)
        torch.set_num_threads(threads)
        cache = restart()
        fast = cache.compile(torch.sum, options={"cpp.dynamic_threads": True})
        assert fast(torch.ones(1 << 16)) == 1 << 16
        loaded.extend(cache._policy.loaded)
        return cache

    threads = torch.get_num_threads()
    try:
        assert counts(serve({"new_vectors"})) == (0, 1)
        monkeypatch.setattr(machine, "processor_features", lambda: real)
        assert main(["cache", "check", restart().location]) == 1 and "new_vectors" in capsys.readouterr().out
        assert "lacks 'new_vectors'" in serve(set()).explain_miss()[0]
        monkeypatch.setenv("CXX", str(tmp_path / "absent"))
        assert counts(serve({"new_vectors", "newer_vectors"}, threads=2)) == counts(serve({"other"})) == (1, 0)
    finally:
        torch.set_num_threads(threads)
    assert loaded[2:] == loaded[:2]


def test_many_manifests_do_not_push_each_other_out(restart):
    def total(features):
        return sum(features.values())

    with torch._dynamo.config.patch(recompile_limit=100):
        for count, expected in [(70, (0, 70)), (3, (3, 0))]:
            fast = (cache := restart()).compile(total, backend="eager")
            for number in range(count):
                fast({f"feature {number}": X})
            assert counts(cache) == expected


def test_on_miss_eager_runs_the_call_uncompiled_and_says_why_once(restart, warnings_logged, look_ups):
    restart().compile(Net(), backend="eager")(X)
    look_ups.clear()
    cache, net = restart(" Eager "), Net()
    fast, entries = cache.compile(net, backend="eager"), len(cache.entries())
    for x in (X[:2], X[:2], X[:3], X, X[:3]):
        assert torch.equal(fast(x), net(x))
    [warning] = warnings_logged()
    assert "shape [4]" in warning and "shape [2]" in warning
    assert (counts(cache), len(look_ups), len(cache.entries())) == ((1, 2), 3, entries)
    assert not counters["stats"]["unique_graphs"]


def test_a_remembered_miss_ends_when_its_cause_does(restart, monkeypatch, look_ups):
    restart().compile(Net(), backend="eager")(X)
    strict = restart("raise")
    fast = strict.compile(Net(), backend="eager")
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SCALE", 3)
        look_ups.clear()
        for _ in range(3):
            with pytest.raises(CacheMissError, match="SCALE"):
                fast(X)
        assert len(look_ups) == 1
    assert torch.equal(fast(X), X.sin() * 2)
    with pytest.raises(CacheMissError):
        fast(X.double())
    GraphCache(strict.location).compile(Net(), backend="eager")(X.double())
    assert torch.equal(fast(X.double()), X.double().sin() * 2)


def test_calls_past_the_limit_soon_stop_looking(cache, look_ups):
    fast = cache.compile(lambda x, request: x + len(request), backend="eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for length in range(30):
            assert torch.equal(fast(X, "a" * length), X + length)
    assert len(look_ups) == 2 + converter._LOOK_UPS_PAST_THE_LIMIT


@torch.compiler.assume_constant_result
def rolled_out():
    import time

    return time.time() > 1e9


def test_a_strict_cache_raises_before_dynamo_traces_and_says_why(restart):
    def score(x):
        return x + 1 if rolled_out() else x

    restart().compile(score, backend="eager")(X)
    with pytest.raises(CacheMissError, match=r"time\.time"):
        restart("raise").compile(score, backend="eager")(X)
    assert not counters["stats"]["calls_captured"]


def test_a_reason_names_the_method_that_changed(restart, monkeypatch):
    restart().compile(Net(), backend="eager")(X)
    monkeypatch.setattr(Net, "forward", lambda self, x: x.cos())
    (cache := restart()).compile(Net(), backend="eager")(X)
    assert ".forward" in cache.explain_miss()[0]


def test_the_command_checks_a_cache_or_a_pack_and_lists_what_is_in_it(restart, tmp_path, monkeypatch, capsys):
    cache, pack = restart(), str(tmp_path / "warm.pack")
    assert main(["cache", "check", cache.location]) == 1 and "no compiled entries" in capsys.readouterr().out
    with cache.activate():
        torch.compile(torch.no_grad()(Net.forward), backend="eager")(Net(), X)
    cache.pack(pack)
    assert main(["cache", "check", cache.location]) == main(["cache", "check", pack]) == 0
    capsys.readouterr()
    assert main(["cache", "list", cache.location, "--json"]) == 0 and "Net([4]) on " in capsys.readouterr().out
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.14.9"))
    assert main(["cache", "check", pack]) == 1 and "torch version" in capsys.readouterr().out


READERS = {
    "getenv": lambda x: x * int(os.getenv("FLEET_SCALE", "2")),
    "get": lambda x: x * int(os.environ.get("FLEET_ABSENT", "2")),
    "item": lambda x: x * int(os.environ["FLEET_SCALE"]),
    "membership": lambda x: x * (1 + ("FLEET_SCALE" in os.environ)),
}


@pytest.mark.parametrize("reader", READERS)
def test_reading_one_variable_leaves_the_rest_of_the_environment_out_of_the_key(reader, restart, monkeypatch):
    monkeypatch.setenv("FLEET_SCALE", "2")
    for host, expected in [("builder", (0, 1)), ("server", (1, 0))]:
        monkeypatch.setenv("HOSTNAME", host)
        monkeypatch.setenv(f"ONLY_ON_{host}", "1")
        cache = restart()
        assert torch.equal(cache.compile(READERS[reader], backend="eager")(X), X * 2)
        assert counts(cache) == expected, cache.explain_miss()
