"""Nodes that launch a Triton kernel name it by its position in a table of this process."""

import dataclasses
import sys
from typing import Any

_LAUNCHERS = ("triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional")
_KINDS = {"kernel_idx": "kernel", "constant_args_idx": "constants"}


@dataclasses.dataclass(frozen=True, eq=False)
class TableEntry:
    kind: str
    content: Any


def launches_kernel(target: Any) -> bool:
    return getattr(target, "_name", None) in _LAUNCHERS


def with_table_entries(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments, with each position replaced by what stands there."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    tables: dict[str, Any] = {"kernel": kernel_side_table.id_to_kernel, "constants": kernel_side_table.constant_args}
    return {
        key: TableEntry(_KINDS[key], tables[_KINDS[key]][value])
        if key in _KINDS and value in tables[_KINDS[key]]
        else value
        for key, value in kwargs.items()
    }


def kernel_name(kernel: Any) -> tuple[str, str] | None:
    """The module and name under which the kernel, with any autotuner around it, can be imported."""
    function = kernel
    while hasattr(function, "fn"):
        function = function.fn
    found = getattr(sys.modules.get(function.__module__), function.__name__, None)
    return (function.__module__, function.__name__) if found is kernel else None


def add_to_table(kind: str, content: Any) -> int:
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return {"kernel": kernel_side_table.add_kernel, "constants": kernel_side_table.add_constant_args}[kind](content)  # type: ignore[operator]
