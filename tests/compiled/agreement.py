"""Judging a compiled program by something else that takes the same inputs: its graph, or the model."""

import copy
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import graphpickle


class Outcome(NamedTuple):
    error: Exception | None
    values: object  # the results, then the inputs and the weights as the call left them
    aliases: list[int]  # for each of their tensors: the first that has the same storage


def outcome_of(run, weights, args, kwargs=None):
    args, kwargs = copy.deepcopy((args, kwargs or {}))
    try:
        with torch.no_grad():
            results = run(*args, **kwargs)
    except graphpickle.GraphPickleWarning:
        raise
    except Exception as error:
        return Outcome(error, None, [])
    values = pytree.tree_leaves([results, args, kwargs, dict(sorted(weights.items()))])
    storages = [value.untyped_storage()._cdata for value in values if torch.is_tensor(value) and value.numel()]
    return Outcome(None, values, [storages.index(storage) for storage in storages])


def outcome_of_compiled(compiled, args, kwargs=None):
    return outcome_of(compiled, compiled.program.state_dict, args, kwargs)


def assert_same_outcome(found, expected, **tolerance):
    assert (found.error is None) == (expected.error is None), f"{found.error!r} where {expected.error!r} is expected"
    torch.testing.assert_close(found.values, expected.values, equal_nan=True, **tolerance)
    assert found.aliases == expected.aliases


def both_routes(program):
    """As a server has them: from a file, with the kernels and without."""
    payload = graphpickle.dumps(graphpickle.compile(program))
    return graphpickle.loads(payload, native=True), graphpickle.loads(payload)
