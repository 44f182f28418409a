"""The codec and the cache's keys agree on what tells two values apart."""

import itertools

import pytest
import torch

import graphpickle as gp
from graphpickle._compiler import Bypass
from graphpickle._compiler.introspect.values import shared_memory
from graphpickle.cache.keys.dependencies import content_of
from graphpickle.cache.keys.describe import Describer
from tests.support.round_trips import TRUSTED, holding, round_trip
from tests.support.values import corpus

pytestmark = pytest.mark.slow


def key_of(value):
    """None for a value that the cache refuses."""
    describe = Describer()
    try:
        with describe.collecting() as reach:
            text = describe(value)
        return (
            text,
            [content_of(item) for item in reach.left_out],
            shared_memory(*filter(torch.is_tensor, reach.left_out)),
        )
    except Bypass:
        return None


@pytest.mark.parametrize("value", corpus(), ids=lambda value: type(value).__name__)
def test_the_codec_keeps_each_value(value):
    assert type(round_trip(holding(value=[value]), trusted=TRUSTED).value[0]) is type(value)


def test_values_that_differ_have_different_keys():
    keyed = [(value, key) for value in corpus() if (key := key_of(value))]
    alike = [(a, b) for (a, key), (b, other_key) in itertools.combinations(keyed, 2) if key == other_key]
    assert [found for a, b in alike if (found := gp.differences(a, b))] == []


def test_equal_values_have_equal_keys():
    assert list(map(key_of, corpus())) == list(map(key_of, corpus()))


def test_only_sparse_tensors_are_refused():
    assert [value.layout for value in corpus() if key_of(value) is None] == [torch.sparse_coo]
