"""A program cannot tell the cache's wrapper from torch's: hooks run, and nothing lives longer."""

import gc
import weakref

import pytest
import torch
from torch import nn

from graphpickle import GraphCache

X = torch.arange(1.0, 5.0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x * self.weight

    def get_extra_state(self):
        return "extra"

    def set_extra_state(self, state):
        self.restored = state

    def half(self):
        self.was_asked = True
        return self


REGISTRARS = [
    f"register_{name}_hook"
    for name in ("load_state_dict_pre", "load_state_dict_post", "state_dict_pre", "state_dict_post")
]


@pytest.mark.parametrize("registrar", REGISTRARS)
@pytest.mark.parametrize("on_wrapper", [False, True])
@pytest.mark.parametrize("is_child", [False, True])
def test_state_dict_hooks_run_once_on_the_original(registrar, on_wrapper, is_child, cache):
    block, seen = Block(), []
    fast = cache.compile(block, backend="eager")
    getattr(fast if on_wrapper else block, registrar)(lambda module, *rest: seen.append(module))
    model = nn.Sequential(fast) if is_child else fast
    model.load_state_dict(model.state_dict())
    assert len(seen) == 1 and seen[0] is block and block.restored == "extra"


def test_an_overridden_method_of_module_runs(cache):
    fast = cache.compile(Block(), backend="eager")
    assert fast.half() is fast and fast.was_asked and fast.weight.dtype == torch.float32


@pytest.fixture
def without_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def scaled(x, options):
    y = x * options["scale"]
    torch._dynamo.graph_break()
    return y + 1


@pytest.mark.parametrize("on_misses", [("build", "raise"), ("eager",)], ids=["miss and hit", "uncompiled"])
def test_an_input_is_freed_with_its_last_reference(on_misses, folder, without_collector):
    for on_miss in on_misses:
        torch.compiler.reset()
        with GraphCache(folder, on_miss=on_miss).activate():
            x, options = torch.ones(1000), {"scale": torch.ones(1000)}
            watched = [weakref.ref(x), weakref.ref(options["scale"])]
            torch.compile(scaled, backend="eager")(x, options)
        del x, options
        assert [reference() for reference in watched] == [None, None]


@pytest.mark.parametrize("way", ["compile", "activate", "export"])
def test_a_module_is_freed(way, folder):
    for _ in range(2):
        cache, block = GraphCache(folder), Block()
        if way == "export":
            cache.export(block, (X,))
        else:
            with cache.activate():
                (cache if way == "compile" else torch).compile(block, backend="aot_eager")(X)
        watched = [weakref.ref(block), weakref.ref(block.weight)]
        del block
        gc.collect()
        assert [reference() for reference in watched] == [None, None]
