"""What makes calls and misses quick gives up no check."""

import contextlib
import copy
import gc
import os
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

from graphpickle import GraphCache, differences
from graphpickle._compiler.guards.layers import LEAST_TABLES
from graphpickle.cache.keys import questions

X = torch.linspace(-1, 1, 4)


def deep():
    return nn.Sequential(*(nn.Identity() for _ in range(LEAST_TABLES // 4)), nn.Tanh())


def doubled(module, args, output):
    return output * 2


def with_a_new_table(model):
    model[7]._forward_hooks = OrderedDict()


def with_a_new_layer(model):
    model[7] = nn.Identity()


@pytest.mark.parametrize("earlier_change", [lambda model: None, nn.Module.eval, with_a_new_table, with_a_new_layer])
def test_a_hook_on_a_deep_model_is_noticed(earlier_change, folder):
    model, cache = deep(), GraphCache(folder)
    fast = cache.compile(model, backend="eager")
    fast(X)
    earlier_change(model)
    for _ in range(2):
        assert torch.equal(fast(X), X.tanh())
    with model[7].register_forward_hook(doubled):
        assert torch.equal(fast(X), (X * 2).tanh())
    assert torch.equal(fast(X), X.tanh())
    assert (cache.stats().hits, cache.stats().misses) == (0, 2)


def with_its_own_forward(model):
    model[7].forward = torch.sin


def with_new_fields(model):
    model[7].__dict__ = {**vars(model[7]), "forward": torch.sin}


class Shadowing(dict):
    def __contains__(self, name):
        return name == "gain"

    def __getitem__(self, name):
        return torch.sin


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Identity()

    def forward(self, x):
        return self.gain(x)


def with_another_kind_of_table(model):
    vars(model[0])["_parameters"] = Shadowing()


@pytest.mark.parametrize("change", [with_its_own_forward, with_new_fields, with_another_kind_of_table])
@pytest.mark.parametrize("shares_a_frame", [False, True])
def test_a_change_to_one_layer_of_a_deep_model_is_noticed(change, shares_a_frame, folder):
    model = deep().insert(0, Gain())
    changed = copy.deepcopy(model) if shares_a_frame else model
    fast = GraphCache(folder).compile(lambda model, x: model(x), backend="eager")
    for _ in range(2):
        assert torch.equal(fast(model, X), X.tanh())
    change(changed)
    assert not torch.equal(changed(X), X.tanh())
    for one in (changed, changed, model, model, changed):
        assert torch.equal(fast(one, X), one(X))


def test_deep_models_that_share_a_frame_keep_their_hooks_apart(folder):
    first = deep()
    second, cache = copy.deepcopy(first), GraphCache(folder)
    fast = cache.compile(lambda model, x: model(x), backend="eager")
    for hooked in (None, second, None, first, None):
        handle = hooked and hooked[3].register_forward_hook(doubled)
        for model in (first, second, second, first, first):
            assert torch.equal(fast(model, X), model(X))
        if handle:
            handle.remove()
    assert cache.stats().misses == 2


def test_the_checks_keep_no_deep_model_alive(folder):
    model = deep().append(nn.Linear(4, 4))
    fast = GraphCache(folder).compile(lambda model, x: model(x), backend="eager")
    fast(model, X)
    weight = weakref.ref(model[-1].weight)
    del model
    gc.collect()
    assert weight() is None


class Repeating(nn.Module):
    def forward(self, x):
        for step in range(4):
            x = x.sin() + 1
            if step == 3:
                x = x * float(os.getenv("REPEATING_SCALE", "1"))
        return x


def test_an_export_is_watched_again_after_each_repeated_call(folder, monkeypatch):
    program = GraphCache(folder).export(Repeating(), (X,))
    plain = torch.export.export(Repeating(), (X,))
    assert differences(program, plain, meta=False) == []
    traces = [[node.meta.get("stack_trace") for node in found.graph.nodes] for found in (program, plain)]
    assert traces[0] == traces[1]
    monkeypatch.setenv("REPEATING_SCALE", "3")
    assert torch.equal(GraphCache(folder).export(Repeating(), (X,)).module()(X), Repeating()(X))


class Asking(nn.Module):
    def __init__(self, ask):
        super().__init__()
        self.ask = ask

    def forward(self, x):
        return x.sin() * (2 if self.ask() else 3)


def ask_directly():
    return torch.distributed.is_available()


def ask_through_c():
    return next(iter(torch.distributed.is_available, None))


def ask_through_a_library():
    with contextlib.ExitStack() as stack:
        stack.callback(torch.distributed.is_available)
    return True


@pytest.mark.parametrize("ask", [ask_directly, ask_through_c, ask_through_a_library])
def test_a_question_that_torch_also_asks_itself_is_heard(ask, folder, monkeypatch):
    GraphCache(folder).export(Asking(bool), (X,))
    GraphCache(folder).export(Asking(ask), (X,))
    answer = questions.answer
    monkeypatch.setattr(
        questions,
        "answer",
        lambda asked, *rest: "other" if asked.function == "torch.distributed:is_available" else answer(asked, *rest),
    )
    cache = GraphCache(folder)
    cache.export(Asking(bool), (X,))
    assert (cache.stats().hits, cache.stats().misses) == (1, 0)
    cache.export(Asking(ask), (X,))
    assert (cache.stats().hits, cache.stats().misses) == (1, 1)
