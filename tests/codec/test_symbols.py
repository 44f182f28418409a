"""Symbolic numbers, and what the ShapeEnv knows of them."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext, free_symbols

import graphpickle as gp
from tests.inputs.hard_graphs import CASES, Holder, via_dynamo
from tests.support.round_trips import round_trip


def new_mode():
    return FakeTensorMode(shape_env=ShapeEnv())


def dynamic(mode, *shape):
    context = StatelessSymbolicContext([DimDynamic.DYNAMIC] * len(shape))
    return mode.from_tensor(torch.empty(shape), symbolic_context=context)


def knowledge(env):
    assertions = [(str(s), str(a.expr), a.msg) for s, found in env.deferred_runtime_asserts.items() for a in found]
    return {
        "hints": sorted(map(str, env.backed_var_to_val.items())),
        "ranges": sorted(map(str, env.var_to_range.items())),
        "replacements": sorted(f"{symbol}: {env.replace(symbol)}" for symbol in env.replacements),
        "guards": [str(guard.expr) for guard in env.guards],
        "assertions": sorted(assertions),
    }


def test_every_operation_on_symbolic_numbers():
    mode = new_mode()
    a, b = dynamic(mode, 12, 5).shape
    u, f, p = (getattr(mode.shape_env, f"create_unbacked_sym{kind}")() for kind in ("int", "float", "bool"))
    numbers = [
        *(a + b, a - b, a * b, a // b, a % b, -a % b, a / b, a**2, 2**b, a << 2, a >> 1, a & b, a | b, abs(a - b)),
        *(torch.sym_max(a, b), torch.sym_min(a, u), torch.sym_float(a) * 0.1, torch.sym_sqrt(a), (a / b) ** 0.5),
        *(
            math.ceil(a / b),
            math.floor(a / b),
            math.trunc(a / b),
            round(a / b),
            round(a / b, 2),
            torch.sym_sum([a, b, u]),
        ),
        *(a == b, a != b, a < b, a >= u, (a > 2) & (b < u), (a > b) | p, torch.sym_not(p), torch.sym_ite(a > b, a, b)),
        *(u, f, p, f * 2.5 + a),
    ]
    loaded = round_trip(numbers)
    assert [(type(n), n.node.expr, n.node.hint) for n in loaded] == [
        (type(n), n.node.expr, n.node.hint) for n in numbers
    ]


def test_guards_replacements_ranges_and_assertions():
    mode = new_mode()
    x, y = dynamic(mode, 12, 6), dynamic(mode, 6, 7, 9)
    u = mode.shape_env.create_unbacked_symint()
    assert x.shape[1] == y.shape[0] and x.shape[0] % 4 == 0 and y.shape[1] < y.shape[2] <= 100
    torch._check(u >= 3)
    torch._check(u * 2 < x.shape[0])
    loaded_x, loaded_y, loaded_u = round_trip((x, y, u))
    env = loaded_x.fake_mode.shape_env
    assert knowledge(env) == knowledge(mode.shape_env)
    assert all(knowledge(env).values())
    # What was known needs no new guard, and no data.
    assert loaded_y.shape[1] < loaded_y.shape[2] and loaded_u * 2 < loaded_x.shape[0] and loaded_u > 2
    assert knowledge(env) == knowledge(mode.shape_env)


@pytest.mark.parametrize("name", ["symint_floor_division", "symfloat_arithmetic", "unbacked_item"])
def test_loading_into_a_shape_env_in_use(name):
    gm, _ = CASES[name]()
    payload, mode = gp.dumps(gm), new_mode()
    env = mode.shape_env
    own = env.create_unbacked_symint()
    torch._check(own >= 77)
    first = gp.loads(payload, mode)
    before = knowledge(env)
    second = gp.loads(payload, mode)
    assert gp.differences(gm, first) == gp.differences(gm, second) == []
    assert all(set(facts) <= set(knowledge(env)[kind]) for kind, facts in before.items())

    def symbols(loaded):
        values = [node.meta.get("val", node.meta.get("example_value")) for node in loaded.graph.nodes]
        return set(free_symbols([value for value in values if value is not None]))

    later = {
        env.create_unbacked_symint().node.expr,
        *free_symbols([dynamic(mode, size).shape for size in range(2, 120)]),
    }
    groups = [{own.node.expr}, symbols(first), symbols(second), later]
    assert all(groups) and len(set().union(*groups)) == sum(map(len, groups))


def test_graphs_of_two_shape_envs_do_not_share_symbols():
    graphs = [make_fx(lambda x: x + 1, tracing_mode="symbolic")(torch.ones(size)) for size in (3, 8)]
    sizes = [next(iter(gm.graph.nodes)).meta["val"].shape[0] for gm in round_trip(graphs)]
    assert [size.node.hint for size in sizes] == [3, 8]
    assert sizes[0].node.expr != sizes[1].node.expr


def test_unrelated_symbols_stay_out_of_the_payload():
    mode = new_mode()
    x = dynamic(mode, 3, 4)
    before = gp.dumps(x)
    assert dynamic(mode, 9).shape[0] > 5
    assert gp.dumps(x) == before


def test_a_bare_mode_takes_a_symbolic_payload_and_runs_it():
    gm = make_fx(lambda x: x.reshape(-1, 2) * 2, tracing_mode="symbolic")(torch.ones(6, 4))
    mode = FakeTensorMode()
    loaded = gp.loads(gp.dumps(gm), mode)
    x = next(iter(loaded.graph.nodes)).meta["val"]
    assert x.fake_mode is mode and loaded.shape_env is mode.shape_env
    with mode:
        assert loaded(x).shape[0].node.hint == 12


def inputs_for(gm):
    return [node.meta.get("val", node.meta.get("example_value")) for node in gm.graph.find_nodes(op="placeholder")]


@pytest.mark.slow
@pytest.mark.parametrize("front_end", ["dynamo", "export", "make_fx"])
def test_inductor_compiles_a_loaded_graph_with_dynamic_shapes(front_end):
    from torch._inductor.compile_fx import compile_fx

    def fn(x):
        return (x[1:].sin() * x.shape[0],)

    if front_end == "dynamo":
        gm, _ = via_dynamo(fn, torch.randn(5), dynamic=True)
    elif front_end == "export":
        gm = torch.export.export(
            Holder(lambda m, x: fn(x)), (torch.randn(5),), dynamic_shapes=({0: Dim.DYNAMIC},)
        ).graph_module
    else:
        gm = make_fx(fn, tracing_mode="symbolic")(torch.randn(5))
    loaded = gp.loads(gp.dumps(gm))
    examples = inputs_for(loaded)
    compiled = compile_fx(loaded, examples)
    for size in (5, 11):
        x = torch.randn(size)
        (result,) = compiled(*[x if torch.is_tensor(example) else size for example in examples])
        torch.testing.assert_close(result, fn(x)[0])


def test_loading_adds_no_guard_on_the_size_of_a_storage():
    mode = new_mode()
    x = dynamic(mode, 5, 3)
    with mode:
        saved = x.new_empty([2 * x.shape[1] + x.shape[0] - 7] * 3)
    loaded = round_trip(saved)
    guards = [[str(guard.expr) for guard in t.fake_mode.shape_env.guards] for t in (saved, loaded)]
    assert guards[0] == guards[1]
