"""A load, failed or not, leaves the caller's state alone, and threads can share the library."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import graphpickle as gp
from tests.inputs.hard_graphs import CASES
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
