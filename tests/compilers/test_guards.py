"""What the compiler learns from a loaded graph reaches Dynamo, and symbols that are unrelated stay apart."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import graphpickle as gp
from tests.compilers.pipeline import LEVELS, assert_compiles_the_same
from tests.support.processes import run_python


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def traced(function=lambda x: x.sum() / x.shape[0], size=5):
    return make_fx(function, tracing_mode="symbolic")(torch.ones(size))


def first_input(gm):
    return gm.graph.find_nodes(op="placeholder")[0].meta["val"]


def size_symbol(gm):
    return first_input(gm).shape[0].node.expr


def through_bytes(gm, mode, folder):
    return gp.loads(gp.dumps(gm), mode)


def through_a_file(gm, mode, folder):
    gp.dump(gm, folder / "graph.gpk")
    return gp.load(folder / "graph.gpk", mode)


def in_the_active_mode(gm, mode, folder):
    payload = gp.dumps(gm)
    with mode:
        return gp.loads(payload)


def twice(gm, mode, folder):
    return through_bytes(through_bytes(gm, mode, folder), mode, folder)


@pytest.mark.parametrize("reload", [through_bytes, through_a_file, in_the_active_mode, twice])
def test_a_size_that_the_compiler_specializes_is_guarded(reload, tmp_path):
    def specialize(gm, inputs):
        gm = reload(gm, torch._guards.detect_fake_mode(inputs), tmp_path)
        for node in gm.graph.find_nodes(op="placeholder"):
            if isinstance(node.meta["val"], torch.SymInt):
                for user in list(node.users):
                    user.update_arg(user.args.index(node), int(node.meta["val"]))
        gm.recompile()
        return gm

    mean = torch.compile(lambda x: x.sum() / x.shape[0], backend=aot_autograd(fw_compiler=specialize), dynamic=True)
    assert [mean(torch.ones(size)).item() for size in (4, 8)] == [1.0, 1.0]


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_recompilations_are_those_of_the_plain_compiler(level):
    def build():
        return lambda x: x.sin().sum() / x.shape[0], [((torch.randn(size),), {}) for size in (3, 5, 8, 12)]

    assert assert_compiles_the_same(build, (level,), dynamic=True)["compilations"] == 2


def test_a_load_at_home_leaves_the_shape_env_as_it_is():
    gm = traced(lambda x: x.nonzero().sum() if x.shape[0] > 3 else x)
    mode = first_input(gm).fake_mode
    before = dict(mode.shape_env.var_to_range), list(mode.shape_env.guards)
    payload = gp.dumps(gm)
    loaded = gp.loads(payload, mode)
    assert size_symbol(loaded) == size_symbol(gm)
    assert (mode.shape_env.var_to_range, mode.shape_env.guards) == before
    assert gp.dumps(loaded) == payload


def test_an_unrelated_symbol_of_the_same_name_source_and_hint_stays_apart():
    here, stranger = traced(), traced(lambda x: x.cos())
    assert size_symbol(here) == size_symbol(stranger)
    gp.dumps(here)
    loaded = gp.loads(gp.dumps(stranger), first_input(here).fake_mode)
    assert int(first_input(loaded).shape[0]) == 5
    assert size_symbol(here).is_Symbol


def test_only_the_symbols_of_this_mode_come_home():
    here, stranger = traced(), traced(lambda x: x.cos())
    loaded_stranger, loaded_here = gp.loads(gp.dumps([stranger, here]), first_input(here).fake_mode)
    assert size_symbol(loaded_here) == size_symbol(here) != size_symbol(loaded_stranger)


def test_payloads_of_one_trace_can_share_their_symbols_in_a_new_mode():
    gm = traced()
    payloads = gp.dumps(first_input(gm).shape[0]), gp.dumps(gm), gp.dumps(traced(size=7))
    mode = FakeTensorMode(shape_env=ShapeEnv())
    size, same, other = (gp.loads(payload, mode, match_symbols=True) for payload in payloads)
    assert size.node.expr == size_symbol(same) != size_symbol(other)


@pytest.mark.slow
def test_the_bytes_are_the_same_in_another_process():
    code = """
        import hashlib, torch, graphpickle
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
        program = torch.export.export(model, (torch.ones(3, 2),), dynamic_shapes=[{0: torch.export.Dim("n")}])
        print(hashlib.sha256(graphpickle.dumps(program.run_decompositions())).hexdigest())
    """
    assert run_python(code) == run_python(code)


def test_aot_autograd_still_guards_on_inputs_that_overlap():
    guards = []

    def update(a, b):
        a.add_(1)
        return b * 2

    def backend(gm, inputs):
        compiled = aot_eager(gp.loads(gp.dumps(gm)) if guards else gm, inputs)
        guards.append(list(torch._guards.TracingContext.get().guards_context.aotautograd_guards))
        return compiled

    for _ in range(2):
        torch._dynamo.reset()
        memory = torch.zeros(6)
        torch.compile(update, backend=backend, dynamic=True)(memory[:2], memory[1:3])
    assert guards[0] == guards[1] != []


def test_parameters_are_still_static_inputs():
    static = []

    def record(gm, inputs):
        static.append(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
        return gm

    def backend(gm, inputs):
        aot_autograd(fw_compiler=record)(gm, inputs)
        return aot_autograd(fw_compiler=record)(gp.loads(gp.dumps(gm)), inputs)

    with torch.no_grad():
        torch.compile(torch.nn.Sequential(torch.nn.Linear(2, 2)), backend=backend)(torch.ones(2))
    assert static[0] == static[1] != []


def test_constants_stay_real_inside_a_fake_mode_on_request():
    gm = make_fx(lambda x: x + torch.tensor([1.0, 2.0]), tracing_mode="fake")(torch.ones(2))
    payload = gp.dumps(gm)
    with FakeTensorMode() as mode:
        faked, kept = gp.loads(payload), gp.loads(payload, real_constants=True)
    assert faked._tensor_constant0.fake_mode is first_input(kept).fake_mode is mode
    assert kept(torch.ones(2)).tolist() == [2.0, 3.0]
    with pytest.raises(gp.UsageError, match="real_constants"):
        gp.loads(payload, fake=True, real_constants=True)
