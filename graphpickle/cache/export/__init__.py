"""`GraphCache.export`. The rest of the folder is imported only once this torch is known to have what it needs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from graphpickle.cache.lookup import obtain, report, step_aside
from graphpickle.cache.policy import Policy
from graphpickle.errors import UsageError

if TYPE_CHECKING:
    from graphpickle.pickler import Trusted


def cached_export(
    policy: Policy,
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    trusted: "Trusted",
    options: Mapping[str, Any],
) -> torch.export.ExportedProgram:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"a {type(model).__name__} cannot be exported", remedy="Wrap it in a torch.nn.Module.")
    if not isinstance(args, tuple):
        raise UsageError(f"args is a {type(args).__name__}", remedy="Pass a tuple of example inputs, such as (x,).")
    task, keywords = None, dict(kwargs or {})
    try:
        if not policy.is_disabled:
            from graphpickle.cache.self_test import require_working_torch

            require_working_torch(policy)
            from graphpickle._torch.modes import keeping_switches
            from graphpickle.cache.export.exporting import ExportTask

            task = ExportTask(policy, model, args, keywords, options, trusted)
    except Exception as error:
        step_aside(policy, type(model).__qualname__, error)
    if task is None:
        return torch.export.export(model, args, keywords, **options)
    result = keeping_switches(lambda: obtain(policy, task))
    report(policy, task.label, result)
    return result.value
