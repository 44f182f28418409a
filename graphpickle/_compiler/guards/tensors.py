"""What guards need to know of tensors and modules."""

from collections.abc import Sequence

import torch

from graphpickle._compiler.introspect import values

MODULE_TABLES = ("_modules", "_parameters", "_buffers")

FOLDED = (
    "is_leaf grad_fn grad_dtype _base _is_view retains_grad _version storage_offset is_pinned is_shared "
    "untyped_storage storage as_strided"
).split()
"""What Dynamo reads off an input without a guard."""

_PASSED_ON = "_dynamo_propagated"  # by a compiled graph to its outputs
_WEAK = "_dynamo_weak_dynamic_indices"  # the same on older versions, but also what maybe_mark_dynamic sets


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


def is_in_a_module(source: str) -> bool:
    return any(table in source for table in MODULE_TABLES)


def marks_fit(tensor: torch.Tensor, is_weight: bool, traced: tuple[str, ...], address: str | None) -> bool:
    """Whether a tensor may use a trace that was made for the given dynamic-shape and static-address marks.

    Dynamo itself sets "unguarded" on a parameter without a mark, and on a module's weights whatever mark they had.
    """
    present = vars(tensor).get(values.STATIC_ADDRESS)
    is_dynamos_own = present == "unguarded" and isinstance(tensor, torch.nn.Parameter)
    becomes_unguarded = present is None or is_weight
    fits = present == address or (becomes_unguarded and address == "unguarded") or (is_dynamos_own and address is None)
    return fits and shape_marks_fit(tensor, traced)


def shape_marks_fit(tensor: torch.Tensor, traced: tuple[str, ...]) -> bool:
    """A tensor without marks may use any variant. One that the user has marked needs a variant for just those marks."""
    if not tensor.__dict__:
        return True
    present = [mark for mark in values.shape_marks(tensor) if not mark.startswith(_PASSED_ON)]
    asked = [[mark for mark in side if not mark.startswith((_PASSED_ON, _WEAK))] for side in (present, traced)]
    return set(present) <= set(traced) and (not asked[0] or asked[0] == asked[1])


def folded(tensor: torch.Tensor, name: str) -> object:
    if name in ("untyped_storage", "storage"):
        return tensor.untyped_storage().nbytes()
    if name == "as_strided":  # A compiler may build the input's offset into such a view.
        return tensor.storage_offset()
    value = getattr(tensor, name) if name != "grad_dtype" or tensor.is_leaf else None
    if name == "_base":
        return value is not None and (type(value), values.tensor_kind(value), values.tensor_geometry(value))
    if name == "grad_fn":
        return type(value).__name__
    return value() if callable(value) else value


def module_entries(value: object) -> list[str]:
    """The names that a module serves from its tables."""
    is_module = issubclass(type(value), torch.nn.Module)
    return [name for table in MODULE_TABLES for name in vars(value).get(table, ())] if is_module else []
