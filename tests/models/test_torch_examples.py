"""torch's own collections: the examples of torch.export, and a sample of every operator."""

import copy
import warnings

import pytest
import torch
from torch._export.db.examples import all_examples
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import graphpickle as gp
from tests.support.round_trips import round_trip

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", all_examples())
def test_export_example(name):
    case = all_examples()[name]
    args, kwargs = case.example_args, case.example_kwargs
    try:
        program = torch.export.export(case.model, copy.deepcopy(args), kwargs, dynamic_shapes=case.dynamic_shapes)
    except Exception as error:
        pytest.skip(f"torch does not export it: {type(error).__name__}")
    module = program.module()
    results = [module(*copy.deepcopy(args), **kwargs)]
    round_trip(program.graph_module)
    for candidate in (round_trip(program).module(), round_trip(module)):
        results.append(candidate(*copy.deepcopy(args), **kwargs))
    for result in results[1:]:
        assert gp.differences(results[0], result) == []


def traced_sample(op, mode):
    """The graph of the operator's first sample, and its tensors; None if make_fx does not trace it."""
    supported = op.supported_dtypes("cpu")
    dtype = torch.float32 if torch.float32 in supported else min(supported, key=str, default=None)
    try:
        sample = next(iter(op.sample_inputs("cpu", dtype)))
        leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

        def call(*tensors):
            supply = iter(tensors)
            first, args, kwargs = pytree.tree_unflatten(
                [next(supply) if torch.is_tensor(x) else x for x in leaves], spec
            )
            return op.op(first, *args, **kwargs)

        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        return make_fx(call, tracing_mode=mode)(*copy.deepcopy(tensors)), tensors
    except Exception:
        return None


def outcome(gm, tensors):
    torch.manual_seed(0)
    try:
        return gm(*copy.deepcopy(tensors))
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("mode", ["real", pytest.param("symbolic", marks=pytest.mark.sweep)])
def test_one_sample_of_every_operator(mode):
    from torch.testing._internal.common_methods_invocations import op_db

    failures, traced = {}, 0
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        for op in op_db:
            if (built := traced_sample(op, mode)) is None:
                continue
            traced += 1
            gm, tensors = built
            try:
                loaded, inputs = round_trip((gm, tensors))
                assert loaded.code == gm.code
                # Some operators, such as empty, give other values on each call.
                varies = "empty" in op.name or getattr(op, "has_nondeterministic_output", False)
                if not varies and not gp.differences(outcome(gm, tensors), outcome(gm, tensors)):
                    assert gp.differences(outcome(gm, tensors), outcome(loaded, inputs)) == []
            except Exception as error:
                failures[op.full_name] = str(error)[:300]
    print(f"{traced} of {len(op_db)} operators traced")
    assert failures == {}
    assert traced > 0.7 * len(op_db)
