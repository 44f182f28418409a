"""What a frame's checks need to know of tensors and modules."""

from collections.abc import Sequence

import torch

from graphpickle.cache.keys.torch_private import values

MODULE_TABLES = ("_modules", "_parameters", "_buffers")

_INFERRED_MARKS = ("_dynamo_weak_dynamic_indices", "_dynamo_propagated")


def fixed_geometry(
    tensor: torch.Tensor, varying_sizes: Sequence[int], varying_strides: Sequence[int]
) -> tuple[list[int | None], list[int | None]]:
    sizes, strides = values.tensor_geometry(tensor)
    return (
        [None if index in varying_sizes else size for index, size in enumerate(sizes)],
        [None if index in varying_strides else stride for index, stride in enumerate(strides)],
    )


def marks(tensor: torch.Tensor) -> tuple[tuple[str, ...], str | None]:
    return values.shape_marks(tensor), vars(tensor).get(values.STATIC_ADDRESS)


def marks_fit(tensor: torch.Tensor, traced: tuple[str, ...], address: str | None) -> bool:
    """Whether a tensor may use what was traced for the given marks. Dynamo sets "unguarded" on weights itself."""
    present = vars(tensor).get(values.STATIC_ADDRESS)
    is_dynamos_own = present == "unguarded" and isinstance(tensor, torch.nn.Parameter)
    fits = present == address or (present is None and address == "unguarded") or (is_dynamos_own and address is None)
    return fits and shape_marks_fit(tensor, traced)


def shape_marks_fit(tensor: torch.Tensor, traced: tuple[str, ...]) -> bool:
    """A tensor without marks may use any variant. One that the user has marked needs a variant for just those marks."""
    if not tensor.__dict__:
        return True
    present = values.shape_marks(tensor)
    asked = [[mark for mark in side if not mark.startswith(_INFERRED_MARKS)] for side in (present, traced)]
    return set(present) <= set(traced) and (not asked[0] or asked[0] == asked[1])


def module_entries(value: object) -> list[str]:
    """The names that a module serves from its tables."""
    is_module = issubclass(type(value), torch.nn.Module)
    return [name for table in MODULE_TABLES for name in vars(value).get(table, ())] if is_module else []
