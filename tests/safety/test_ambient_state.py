"""A load, failed or not, leaves the caller's state alone, and threads can share the library."""

import contextlib
import gc
import importlib
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import graphpickle as gp
from tests.inputs.hard_graphs import CASES
from tests.support.forks import holds_in_a_fork
from tests.support.interrupts import interrupt
from tests.support.payloads import with_text_replaced
from tests.support.round_trips import holding


@pytest.fixture(scope="module")
def fails_late():
    """It fails after its symbols and fake tensors have been made."""
    graphs = [CASES[name]()[0] for name in ("unbacked_item", "symint_floor_division")]
    return with_text_replaced(gp.dumps((graphs, holding(marker=1))), "marker", "forward")


def state(env):
    names = (
        "var_to_range",
        "backed_var_to_val",
        "guards",
        "axioms",
        "deferred_runtime_asserts",
        "var_to_sources",
        "unique_ids",
    )
    return [repr(getattr(env, name)) for name in (*names, "unbacked_symint_counter", "num_deferred_runtime_asserts")]


@pytest.mark.parametrize("collecting", [True, False])
def test_a_failed_load_changes_nothing(fails_late, collecting):
    used, bare = FakeTensorMode(shape_env=ShapeEnv()), FakeTensorMode()
    torch._check(used.shape_env.create_unbacked_symint() >= 3)
    before = state(used.shape_env)
    (gc.enable if collecting else gc.disable)()
    try:
        for mode in (used, bare):
            with mode, torch.no_grad():
                with pytest.raises(gp.InvalidPayloadError, match="reserved"):
                    gp.loads(fails_late)
                assert (gc.isenabled(), torch.is_grad_enabled()) == (collecting, False)
                assert torch.ones(1).fake_mode is mode
    finally:
        gc.enable()
    assert (state(used.shape_env), bare.shape_env) == (before, None)


def test_threads_dump_and_load_at_once():
    pairs = [CASES[name]() for name in ("tied_weights", "symint_floor_division", "unbacked_item", "sparse_buffers")]
    pairs.append((holding(weights=torch.randn(3 << 20)), (1,)))
    expected = [gp.dumps(pair) for pair in pairs]
    shared = gp.loads(expected[0])

    def work(index):
        shared[0](*shared[1])  # the first of these calls generates the code
        return gp.dumps(gp.loads(gp.dumps(pairs[index % len(pairs)])))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(60))) == expected * 12
    assert gc.isenabled()


@contextlib.contextmanager
def thread_held_in(work):
    """Runs `work(hold)` in a thread, which stays inside its call of `hold` until the block ends."""
    inside, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=(lambda *_: (inside.set(), done.wait()),))
    thread.start()
    try:
        assert inside.wait(60)
        yield
    finally:
        done.set()
        thread.join()


def loading(hold):
    gp.loads(gp.dumps(torch.ones(4)), progress=hold)


@pytest.mark.slow
def test_loads_that_overlap_do_not_keep_the_collector_off():
    with contextlib.ExitStack() as second:
        with thread_held_in(loading):
            assert not gc.isenabled()
            second.enter_context(thread_held_in(loading))
        assert gc.isenabled()
    assert gc.isenabled()


@pytest.mark.slow
def test_a_child_forked_during_a_load_has_its_collector():
    with thread_held_in(loading):
        assert holds_in_a_fork(lambda: gc.isenabled() and gp.loads(gp.dumps(1)) == 1 and gc.isenabled())


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_child_forked_while_code_is_generated_can_call_that_module(monkeypatch, moment):
    module = gp.loads(gp.dumps(torch.fx.symbolic_trace(lambda x: x + 1)))
    parent, recompile = os.getpid(), torch.fx.GraphModule.recompile

    def first_call(hold):
        def held(self):
            if os.getpid() == parent:
                vars(self).update({"_code": "half made"} if moment == "after" else {})
                hold()
            return recompile(self)

        monkeypatch.setattr(torch.fx.GraphModule, "recompile", held)
        module(1)

    with thread_held_in(first_call):
        assert holds_in_a_fork(lambda: module(1) == 2)


def test_a_child_forked_while_a_load_imports_can_import_the_same(tmp_path, monkeypatch):
    source = "import time\nbegun = True\ntime.sleep(0.5)\ndef double(x):\n    return 2 * x\n"
    (tmp_path / "slow_to_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    payload = gp.dumps(importlib.import_module("slow_to_import").double)
    del sys.modules["slow_to_import"]
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(gp.loads, payload, trusted=["slow_to_import"])
        while not (hasattr(sys.modules.get("slow_to_import"), "begun") or first.done()):
            time.sleep(0.001)
        assert holds_in_a_fork(lambda: gp.loads(payload, trusted=["slow_to_import"])(2) == 4)
    del sys.modules["slow_to_import"]


def test_ctrl_c_at_any_moment_changes_nothing():
    payload, chance = gp.dumps([1, 2, 3]), random.Random(0)
    with torch.no_grad():
        for _ in range(3000):
            interrupt(lambda: gp.loads(payload), chance.random() / 1000)
            assert gc.isenabled() and not torch.is_grad_enabled() and torch._C._is_torch_function_enabled()
    paused = []
    gp.loads(gp.dumps(torch.ones(1)), progress=lambda *_: paused.append(not gc.isenabled()))
    assert paused == [True]


@pytest.mark.parametrize("action", ["differences", "export", "compile"])
def test_ctrl_c_between_an_enter_and_its_block_leaves_overrides_on(action, tmp_path, monkeypatch):
    """Python 3.14 can deliver it there. This puts it there on any version."""
    model, x, cache = torch.nn.Linear(2, 2), torch.ones(2), gp.GraphCache(tmp_path)
    compiled, disable = cache.compile(model, backend="eager"), torch._C.DisableTorchFunction
    actions = {
        "differences": lambda: gp.differences(x, x.clone()),
        "export": lambda: cache.export(model, (x,)),
        "compile": lambda: compiled(x),
    }

    def interrupted():
        if not sys._getframe(1).f_globals["__name__"].startswith("graphpickle."):
            return disable()
        disable().__enter__()
        raise KeyboardInterrupt

    with disable():  # Its exit spares later tests if this one fails.
        torch._C._set_torch_function_state(torch._C._TorchFunctionState.ENABLED)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(torch._C, "DisableTorchFunction", interrupted)
            actions[action]()
        assert torch._C._is_torch_function_enabled()


@pytest.mark.parametrize("work", [lambda: gp.differences(1, 1), lambda: gp.loads(gp.dumps(1))])
def test_a_call_in_the_middle_of_a_trace_adds_no_node(work):
    def traced(x):
        work()
        return x

    graph = make_fx(traced, pre_dispatch=True)(torch.ones(1)).graph
    assert [node.op for node in graph.nodes] == ["placeholder", "output"]
