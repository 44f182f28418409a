"""Sizes and memory layouts of a program's inputs, real or symbolic."""

from collections.abc import Sequence
from typing import Any

import torch


def flat_sizes(inputs: Sequence[Any]) -> list[Any]:
    """The sizes of each tensor, and each integer itself."""
    return [size for value in inputs for size in (value.shape if isinstance(value, torch.Tensor) else [value])]


def hint_of(size: Any) -> int:
    return size if type(size) is int else size.node.hint


def dimension_order(example: object) -> tuple[int, ...]:
    """From the outermost in memory, so that a model exported with channels last takes such inputs as they are."""
    strides = [hint_of(stride) for stride in example.stride()] if isinstance(example, torch.Tensor) else []
    dimensions = range(len(strides))
    return tuple(dimensions if 0 in strides else sorted(dimensions, key=lambda dimension: -strides[dimension]))


def is_dense(example: object) -> bool:
    """Whether it is a tensor whose elements fill their memory, each once."""
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return False
    elements = 1
    for dimension in reversed(dimension_order(example)):
        size = hint_of(example.shape[dimension])
        if size != 1 and hint_of(example.stride(dimension)) != elements:
            return False
        elements *= size
    return True
