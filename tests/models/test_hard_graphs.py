"""The graphs that other serializers change."""

import copy

import pytest
import torch
from torch._subclasses import FakeTensorMode

import graphpickle as gp
from tests.inputs.hard_graphs import CASES
from tests.support.processes import run_python
from tests.support.round_trips import TRUSTED, assert_runs_the_same, behaviour, raw_kinds, round_trip

# These refer to functions or classes of the module that defines them.
NEED_TRUST = {
    "tensor_subclass_weight", "wrapped_leaf_function", "custom_tracer", "namedtuple_output",
    "annotations_and_defaults", "forward_hooks", "parametrized_layer",
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_comes_back_the_same(name):
    gm, args = CASES[name]()
    before = gp.dumps(gm)
    assert bool(gp.untrusted_names(before)) == (name in NEED_TRUST)
    assert_runs_the_same(gm, args, trusted=TRUSTED if name in NEED_TRUST else ())


@pytest.mark.parametrize("name", CASES)
def test_loads_in_every_way(name):
    gm, args = CASES[name]()
    payload = gp.dumps(gm)
    bare = gp.loads(payload, meta=False, trusted=TRUSTED)
    external = gp.loads(
        gp.dumps(gm, gp.Options(tensors="external")),
        state_dict=round_trip(gm.state_dict(), trusted=TRUSTED),
        trusted=TRUSTED,
    )
    fakes = [
        gp.loads(payload, fake=True, trusted=TRUSTED),
        gp.loads(gp.dumps(gm, gp.Options(tensors="fake")), FakeTensorMode(), trusted=TRUSTED),
    ]
    for loaded in (bare, external, *fakes):
        assert (raw_kinds(loaded), loaded.code) == (raw_kinds(gm), gm.code)
    assert gp.differences(gm, external) == []
    expected = behaviour(gm, args)
    assert gp.differences(expected, behaviour(bare, args)) == []
    assert gp.differences(expected, behaviour(external, args)) == []


@pytest.mark.parametrize("name", CASES)
def test_is_a_full_citizen(name):
    gm, args = CASES[name]()
    loaded = gp.loads(gp.dumps(gm), trusted=TRUSTED)
    loaded.graph.lint()
    assert loaded.print_readable(print_output=False) == gm.print_readable(print_output=False)
    assert str(loaded.graph) == str(gm.graph)
    if name not in ("quantized_modules", "sparse_buffers"):  # torch cannot copy these originals either
        assert copy.deepcopy(loaded).code == copy.deepcopy(gm).code
    interpreted = [behaviour_of_interpreter(module, args) for module in (gm, loaded)]
    assert gp.differences(*interpreted) == []


def behaviour_of_interpreter(gm, args):
    return torch.fx.Interpreter(gm).run(*copy.deepcopy(args))


@pytest.mark.slow
def test_matches_in_a_fresh_process(tmp_path):
    built = {name: build() for name, build in CASES.items()}
    for name, pair in built.items():
        gp.dump(pair, tmp_path / f"{name}.gpk")
    run_python(
        """
        import pathlib, sys
        import graphpickle as gp

        paths = sorted(pathlib.Path(sys.argv[1]).glob("*.gpk"))
        loaded = [gp.load(path, trusted=["tests.inputs.hard_graphs"]) for path in paths]
        from tests.support.round_trips import behaviour

        for path, pair in zip(paths, loaded):
            assert gp.dumps(pair) == path.read_bytes(), path.name
            gp.dump(behaviour(*pair), path.with_suffix(".result"))
        """,
        tmp_path,
    )
    for name, pair in built.items():
        assert gp.differences(behaviour(*pair), gp.load(tmp_path / f"{name}.result", trusted=TRUSTED)) == [], name


@pytest.mark.slow
def test_bytes_and_fingerprints_are_the_same_in_any_process():
    code = """
        import hashlib
        import graphpickle as gp
        from benchmarks import workloads
        from tests.inputs.hard_graphs import CASES

        builders = {**CASES, "dynamo": lambda: workloads.llama_dynamo(1), "export": lambda: workloads.llama_export(1)}
        for name, build in builders.items():
            gm, _ = build()
            gm.meta["sets"] = {"a", "b", "c", frozenset({1.5, "d", "e"})}
            print(name, hashlib.sha256(gp.dumps(gm)).hexdigest(), gp.fingerprint(gm))
        """
    first, second = (run_python(code, env={"PYTHONHASHSEED": seed}).splitlines() for seed in ("1", "2"))
    assert len(first) == len(CASES) + 2
    assert first == second
