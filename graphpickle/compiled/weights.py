"""A program's weights by key, and which replacements of them a compiled program can follow."""

import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from graphpickle._torch.tensors import is_fake, storage_identity
from graphpickle.errors import UsageError

Weights = dict[str, Any]


def weights_of(state_dict: Mapping[str, Any], constants: Mapping[str, Any]) -> Weights:
    return {**constants, **state_dict}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie in its memory as its strides say."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
    )


def has_memory(weight: object) -> bool:
    return isinstance(weight, torch.Tensor) and is_plain(weight)


def is_fake_weight(weight: object) -> bool:
    return isinstance(weight, torch.Tensor) and is_fake(weight)


def are_same(old: Weights, new: Weights) -> bool:
    return list(old) == list(new) and all(map(operator.is_, old.values(), new.values()))


def check_replacements(old: Weights, new: Weights) -> None:
    """Raise unless the graph would use each of the new weights as it did the old."""
    if keys := sorted(old.keys() ^ new.keys()):
        raise UsageError(
            f"the compiled program's weight {keys[0]!r} has been {'removed' if keys[0] in old else 'added'}",
            remedy="Replace only the values of its state_dict, and keep the keys.",
        )
    first_keys: dict[Hashable, str] = {}
    for key, weight in old.items():
        if isinstance(weight, torch.Tensor) and getattr(new[key], "shape", None) != weight.shape:
            raise UsageError(
                f"the compiled program's weight {key!r} has been replaced with one of another shape or type",
                remedy=f"Use a tensor of shape {tuple(weight.shape)}, or export the model again.",
            )
        # Export reads tied weights under one of their keys, so a new tensor under the other would be ignored.
        first = first_keys.setdefault(_identity(weight), key)
        if _identity(new[first]) != _identity(new[key]):
            raise UsageError(
                f"the compiled program's weights {first!r} and {key!r} are tied, and now hold different tensors",
                remedy="Give both keys the same tensor.",
            )


def _identity(weight: Any) -> Hashable:
    """Tied weights need not be one object: those of a .pt2 file only share their memory."""
    if not has_memory(weight):
        return id(weight)
    return storage_identity(weight), weight.storage_offset(), weight.dtype, weight.shape, weight.stride()
