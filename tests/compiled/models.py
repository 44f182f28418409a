"""Small programs. Each C++ kernel takes seconds to build, so they have few."""

import dataclasses
from typing import NamedTuple

import torch
from torch import nn
from torch.export import Dim, export


@dataclasses.dataclass
class Scores:
    values: torch.Tensor
    rows: int
    label: str = "scores"
    absent: torch.Tensor | None = None


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor
    mask: torch.Tensor | None = None


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


for _cls in (Scores, Batch):
    torch.export.register_dataclass(_cls, serialized_type_name=f"{__name__}.{_cls.__name__}")


class Counting(nn.Module):
    """Tied weights, a buffer that each call updates, one that is not persistent, and an output class."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("offset", torch.arange(8.0), persistent=False)

    def forward(self, x, *, scale):
        self.calls.add_(1)
        return Scores((self.second(self.first(x)) + self.offset).relu() * self.calls * scale, x.shape[0])


def counting():
    torch.manual_seed(0)
    return Counting()


def counting_program():
    shapes = {"x": {0: Dim("rows", max=64)}, "scale": None}
    return export(counting(), (torch.randn(4, 8),), {"scale": 2}, dynamic_shapes=shapes)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def program_of(function, *inputs, shapes=None):
    return export(Function(function), inputs, dynamic_shapes=shapes and (shapes,))
