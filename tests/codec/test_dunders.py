"""A library's own data under a name like `__codegen__` is saved. A name that Python or torch would obey is not."""

import collections
import dataclasses
import functools
import typing

import pytest
import torch
from torch import nn

import graphpickle as gp
from tests.frozen.compiler_cases import Irreps, subclassed
from tests.support.payloads import with_text_replaced
from tests.support.round_trips import TRUSTED, holding, round_trip

T = typing.TypeVar("T")


class Box(typing.Generic[T]):
    pass


@dataclasses.dataclass
class Settings:
    size: int = 1


OWNERS = [nn.ReLU, Box, Settings, collections.OrderedDict, lambda: torch.ones(1), lambda: functools.partial(torch.neg)]


def with_attribute(make, name, value):
    owner = make()
    vars(owner)[name] = value
    return holding(owner=owner)


@pytest.mark.parametrize("make", OWNERS)
def test_data_is_kept_and_an_older_reader_asks_for_an_upgrade(make):
    gm = with_attribute(make, "__codegen__", {"main": ("fx", b"data")})
    assert vars(round_trip(gm, trusted=TRUSTED).owner)["__codegen__"] == {"main": ("fx", b"data")}
    assert b"dunder_data" in gp.dumps(gm)


@pytest.mark.parametrize("make", OWNERS)
def test_protocols_and_callables_are_refused(make):
    for name, value in (("__array_interface__", {"data": (1, False)}), ("__hook__", torch.neg)):
        payload = gp.dumps(with_attribute(make, "harmless", value))
        with pytest.raises(gp.InvalidPayloadError):
            gp.loads(with_text_replaced(payload, "harmless", name), trusted=TRUSTED)
        with pytest.raises(gp.UnsupportedValueError):
            gp.dumps(with_attribute(make, name, value))


def test_instances_made_through_typing():
    loaded = round_trip(holding(hooks=typing.OrderedDict(), box=Box[int]()), trusted=[Box])
    assert loaded.hooks.__orig_class__ is typing.OrderedDict and loaded.box.__orig_class__ == Box[int]


def test_a_subclass_of_tuple_needs_trust_and_runs_no_constructor():
    assert round_trip(subclassed(), trusted=[Irreps])[0] == ("0e", "1o")
    assert gp.differences(Irreps("0e"), Irreps("1o")) == ["root[0]: '0e' != '1o'"]
    with pytest.raises(gp.UntrustedError, match="Irreps"):
        gp.loads(gp.dumps(subclassed()))
