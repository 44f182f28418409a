"""Whatever the tables hold, a load succeeds or raises a GraphPickleError."""

import collections
import random

import pytest

from tests.safety.mutations import loads_or_refuses, mutated, seeds


def test_the_seeds_load():
    assert [
        loads_or_refuses(payload, fake=index == len(seeds()) - 1) for index, (payload, _) in enumerate(seeds())
    ] == [True] * len(seeds())


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [{}, {"fake": True}, {"meta": False}], ids=str)
@pytest.mark.parametrize("count", [1500, pytest.param(30_000, marks=pytest.mark.sweep)])
def test_mutated_tables(arguments, count):
    outcomes = collections.Counter()
    for seed in range(count):
        try:
            outcomes[loads_or_refuses(mutated(random.Random(f"{arguments}{seed}").randrange), **arguments)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    # Both outcomes are common, so the changes do reach past the validator.
    assert min(outcomes[True], outcomes[False]) > count // 20
