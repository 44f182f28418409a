"""Nodes that give sizes instead of tensors. FlexFlow's fields cannot refer to them, so they are worked out here."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx.node import Target

from graphpickle.tools.flexflow.lines import Line, TensorOperand
from graphpickle.tools.flexflow.shapes import Measured, Shape, Unknown, product

_ARITHMETIC = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod, operator.pow),
    *(operator.neg, math.sqrt, math.floor, math.ceil),
)


class Worked(NamedTuple):
    """A value, and the steps by which the reader gets it from the node's first argument, if there are any."""

    value: object
    steps: tuple[Line, ...] = ()


def work_out(target: Target, args: tuple[Any, ...], kwargs: Mapping[str, object]) -> Worked | None:
    """None if the node gives a tensor."""
    first, *rest = (*args, *kwargs.values()) or (None,)
    if isinstance(first, torch.Tensor):
        first = TensorOperand("", Shape(tuple(map(int, first.shape)), True), first.dtype)
    if isinstance(first, TensorOperand):
        if first.parts:
            return None
        return _query(first, *rest) if target is getattr else _query(first, target, *rest)
    if target is operator.getitem and isinstance(first, (tuple, Shape)):
        return _pick(first, *rest)
    if (
        callable(target)
        and target in _ARITHMETIC
        and all(isinstance(value, (int, float, Unknown, tuple, Shape)) for value in args)
    ):
        if any(isinstance(value, Shape) for value in args):
            return Worked(Shape())
        known = not any(isinstance(value, Unknown) for value in args)
        value = target(*args) if known else Unknown((target, *args))
        divides = target is operator.floordiv and isinstance(args[1], int)
        return Worked(value, (Line("SCALAR_FLOORDIV", fields=[float(args[1])]),) if divides else ())
    return None


def _query(tensor: TensorOperand, query: object, axis: object = None, *_: object) -> Worked | None:
    shape = tensor.shape
    if query in ("shape", "size", torch.ops.aten.sym_size.int):
        read = Line("GETATTR", fields=["shape"])
        if axis is None:
            return Worked(shape.sizes if shape.ranked else shape, (read,))
        picked = _pick(shape, axis)
        return Worked(picked.value, (read, *picked.steps) if picked.steps else ())
    if query in ("dim", "ndim"):
        return Worked(shape.rank if shape.ranked else Unknown())
    if query in ("numel", torch.numel):
        return Worked(product(shape.sizes) if shape.ranked else Unknown())
    if query in ("dtype", "device"):
        return Worked(tensor.dtype if query == "dtype" else Unknown())
    return None


def _pick(sizes: tuple[object, ...] | Shape, index: object) -> Worked:
    if isinstance(index, int):
        size = sizes.size(index) if isinstance(sizes, Shape) else sizes[index]
        return Worked(Measured(size) if type(size) is int else size, (Line("GETITEM", fields=[index]),))
    if isinstance(sizes, tuple) and isinstance(index, slice) and Unknown not in map(type, (index.start, index.stop)):
        return Worked(sizes[index])
    return Worked(Shape())
