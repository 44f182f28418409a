"""A line of `.ff` text, and the values that a node's arguments stand for while its line is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphpickle.tools.flexflow.shapes import Shape, Unknown

NEEDS_SHAPES = "the graph records no fixed shapes"

ByAxis = int | Sequence[int]  # one number for all axes, or one for each


class NoLine(Exception):
    """No line of FlexFlow comes near this node."""


@dataclass(frozen=True)
class TensorOperand:
    """A tensor that an earlier line computes. For a split, `parts` says how many there are of that shape."""

    name: str
    shape: Shape
    dtype: torch.dtype
    parts: int = 0


@dataclass
class Line:
    op: str
    inputs: Sequence[TensorOperand] = ()
    fields: Sequence[object] = ()
    shape: Shape | None = None  # Of the result; that of the first input if None.
    dtype: torch.dtype | None = None  # Likewise.
    parts: int = 0
    weights: Sequence[torch.Tensor | None] = ()
    is_view: bool = False  # Whether torch's result may share memory with the first input.
    in_place: bool = False
    problems: list[str] = field(default_factory=list)

    def unless(self, wrong: object, problem: str) -> "Line":
        """This line is faithful unless `wrong` holds; then it is only the nearest one."""
        if wrong:
            self.problems.append(problem)
        return self


def operand(value: object) -> TensorOperand:
    if isinstance(value, torch.Tensor):
        raise NoLine("FlexFlow has no free parameters or constant tensors; pass the tensor as an input")
    if not isinstance(value, TensorOperand):
        raise NoLine(f"FlexFlow takes a tensor here, not a {type(value).__name__}")
    if value.parts:
        raise NoLine("FlexFlow takes the parts of a split one at a time; index them")
    return value


def owned(value: object) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise NoLine("FlexFlow's layers own their weights, but this one is an input or is computed")
    return value


def number(value: object, kinds: tuple[type[float], ...] = (int, float)) -> float:
    """A field must be a literal."""
    if isinstance(value, (Unknown, Shape)):
        raise NoLine(f"it depends on the sizes of a tensor, and {NEEDS_SHAPES}")
    if not isinstance(value, kinds):
        given = "tensor" if isinstance(value, (TensorOperand, torch.Tensor)) else type(value).__name__
        raise NoLine(f"FlexFlow takes a literal number where this has a {given}")
    return value


def integer(value: object) -> int:
    return int(number(value, (int,)))


def spread(values: Sequence[object], keyword: object = None) -> tuple[Any, ...]:
    """The same for `f(1, 2)`, `f((1, 2))` and `f(keyword=(1, 2))`."""
    values = values if keyword is None else (keyword,)
    return tuple(values[0] if len(values) == 1 and isinstance(values[0], (list, tuple)) else values)
