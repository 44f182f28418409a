"""One corpus of values, for the codec and for the cache's keys. Many differ from a neighbour in one part only."""

import collections
import dataclasses
import enum
import functools
import math
import struct
import types
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend


class Colour(enum.Enum):
    RED = 1
    GREEN = 2


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int


@dataclasses.dataclass
class Box:
    content: Any


class Slotted:
    __slots__ = ("depth",)


class Tagged(torch.Tensor):
    pass


def having(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


def marked(mark, *args, **kwargs):
    tensor = torch.ones(2, 2)
    mark(tensor, *args, **kwargs)
    return tensor


def nan(bits):
    return struct.unpack("<d", struct.pack("<Q", bits))[0]


def plain_values():
    shared = [1]
    return [
        *(None, ..., True, False, 0, 1, -(2**63), 2**63, 10**100, 10**100 + 1),
        *(1.0, 0.0, -0.0, 5e-324, math.inf, nan(0x7FF8 << 48), nan(0xFFF8 << 48), nan((0x7FF8 << 48) + 1)),
        *(1 + 0j, complex(1, -0.0), "", "1", "\udc80é", b"", b"1", bytearray(b"1"), bytearray(b"2")),
        *(range(2), range(0, 2, 2), range(1), slice(None, 2), slice(0, 2)),
        *(torch.bfloat16, torch.half, torch.device("cuda"), torch.device("cuda", 0), torch.sparse_csr),
        *(torch.channels_last, torch.per_tensor_affine, torch.per_channel_affine),
        *((), [], {}, set(), frozenset(), (1,), (True,), (1.0,), [1], {1}, {1.0}, frozenset({1}), torch.Size([1])),
        *((1, 2), Pair(1, 2), [shared, shared], [[1], [1]], {1: 0}, {1.0: 0}, {True: 0}),
        *({"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
        having(collections.OrderedDict(a=1, b=2), version=1),
        *(collections.defaultdict(list), collections.defaultdict(int)),
        *(collections.deque([1]), collections.deque([1], maxlen=2), collections.deque([1], maxlen=3)),
    ]


def objects():
    return [
        *(Colour.RED, Colour.GREEN, Level.LOW, Access.READ, Access.READ | Access.WRITE),
        *(SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, Frozen(1), Frozen(2), Box(1), Box(1.0), having(Box(1), more=0)),
        *(Slotted(), having(Slotted(), depth=1), types.SimpleNamespace(a=1), types.SimpleNamespace(b=1)),
        *(Box, Frozen, torch.relu, torch.sin, nn.functional.relu, math.sin, torch.ops.aten.add),
        *(torch.ops.aten.add.Tensor, torch.ops.aten.add.Scalar),
        *(
            functools.partial(torch.add, alpha=2),
            functools.partial(torch.add, alpha=3),
            functools.partial(torch.add, 2),
        ),
        *(np.float32(1), np.float64(1), np.int64(1), np.ones((2, 2)), np.ones(4), np.ones((2, 2), "f"), np.eye(2)),
        *(torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)),
    ]


def tensors():
    pool, wave, dynamo = torch.ones(3, 2), torch.ones(2, 2, dtype=torch.cfloat), torch._dynamo
    return [
        *(torch.ones(2, 2), torch.ones(4), torch.ones(2, 2).T, torch.ones(1).expand(2, 2), pool[1:], pool[:2]),
        *(torch.zeros(2, 2), -torch.zeros(2, 2), torch.ones(2, 2).double(), torch.ones(2, 2, device="meta")),
        *(wave, wave.conj(), torch._neg_view(torch.ones(2, 2)), torch.tensor(1.0), torch.empty(0), torch.empty(0, 2)),
        *(torch.ones(2, 2, requires_grad=True), nn.Parameter(torch.ones(2, 2))),
        *(nn.Parameter(torch.ones(2, 2), requires_grad=False), torch.ones(2, 2).as_subclass(Tagged)),
        *(having(torch.ones(2, 2), note=1), having(torch.ones(2, 2), note=2)),
        *([pool, pool], [pool, pool.detach()], [pool, pool.clone()], torch.eye(2).to_sparse()),
        *(marked(dynamo.mark_dynamic, 0), marked(dynamo.mark_dynamic, 1), marked(dynamo.mark_dynamic, 0, max=8)),
        *(marked(dynamo.mark_dynamic, 0, hint_override=4), marked(dynamo.mark_dynamic, 0, hint_override=8)),
        *(marked(dynamo.maybe_mark_dynamic, 0), marked(dynamo.mark_static, 0)),
        *(marked(dynamo.decorators.mark_unbacked, 0), marked(dynamo.decorators.mark_unbacked, 0, strict=True)),
        *(marked(dynamo.mark_static_address, guard=True), marked(dynamo.mark_static_address, guard=False)),
    ]


def corpus():
    """New objects at every call."""
    return [*plain_values(), *objects(), *tensors()]
