"""What Dynamo does to a live optimizer while it traces a step, done again before a stored step is looked up.

Dynamo creates the state for real, and builds the graph on those very tensors. A hit has to find them in place.
"""

from types import FrameType
from typing import Any

import torch
from torch._dynamo.variables.optimizer import OptimizerVariable
from torch.utils import _pytree as pytree

READS_GROUPS = OptimizerVariable._set_capturable.__code__
CREATES_STATE = OptimizerVariable.get_python_args.__code__
"""It returns the arguments of the optimizer's `_init_group`."""


def preparation(frame: FrameType, result: Any) -> str:
    """The expression that repeats what a returning frame of `READS_GROUPS` or `CREATES_STATE` stands for."""
    variable = frame.f_locals["self"]
    if frame.f_code is READS_GROUPS:
        return f"pin_parameters({variable.source.name})"
    groups = {id(group): index for index, group in enumerate(variable.value.param_groups)}

    def spelled(value: object) -> str:
        return f"{variable.source.name}.param_groups[{groups[id(value)]}]" if id(value) in groups else repr(value)

    args, kwargs = result
    arguments = [*map(spelled, args), *(f"{name}={spelled(value)}" for name, value in kwargs.items())]
    return f"create_state({variable.source.name}, {', '.join(arguments)})"


def pin_parameters(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        _pin(group["params"])
        is_new = not any(parameter in optimizer.state for parameter in group["params"])
        if "capturable" in group and is_new and all(p.is_cuda or p.is_xpu for p in group["params"]):
            group["capturable"] = True


def create_state(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    for parameter, state in optimizer.state.items():
        if "step" in state and state["step"].is_cpu:
            state["step"] = state["step"].to(parameter.device)
    optimizer._init_group(*args, **kwargs)
    _pin(optimizer.state)


def _pin(tensors: object) -> None:
    pytree.tree_map_only(torch.Tensor, lambda tensor: torch._dynamo.mark_static_address(tensor, guard=True), tensors)
