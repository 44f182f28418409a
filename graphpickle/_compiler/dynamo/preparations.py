"""What Dynamo does for real to the program's objects while it traces, and a look-up therefore does too.

Dynamo creates an optimizer's state and a lazy module's weights, and builds the graph on those very tensors.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo.variables import optimizer as optimizer_variables
from torch.utils import _pytree as pytree

from graphpickle._compiler import Bypass
from graphpickle._compiler.dependency import Dependency, Observer
from graphpickle._compiler.guards.kinds import OnSource
from graphpickle._compiler.introspect.origins import digest, is_toolchain
from graphpickle._compiler.introspect.values import is_immutable

# Newer Dynamo sets an optimizer's `capturable` only while it creates the state.
_LEAVES_CAPTURABLE_ON = not hasattr(optimizer_variables, "OptimizerCapturableVariable")


class Preparation(Dependency):
    """Observing one changes the program's objects. A manifest lists it before the dependencies that see the change."""

    title = "preparation of"


class PinParameters(OnSource, Preparation):
    """Gives an optimizer's parameters static addresses."""

    def observe(self, observer: Observer) -> str:
        optimizer = self.value(observer)
        for group in optimizer.param_groups:
            _pin(group["params"])
        for group in _new_groups_on_gpus(optimizer) if _LEAVES_CAPTURABLE_ON else ():
            group["capturable"] = True
        return "done"


@dataclasses.dataclass(frozen=True)
class CreateState(OnSource, Preparation):
    """Calls an optimizer's `_init_group`."""

    arguments: str
    """As Python source, in which `x` is the optimizer."""

    @classmethod
    def of(cls, variable: Any, args: list[object], kwargs: dict[str, object]) -> "CreateState":
        """`variable` is Dynamo's OptimizerVariable."""
        groups = {id(group): index for index, group in enumerate(variable.value.param_groups)}

        def spelled(value: object) -> str:
            return f"x.param_groups[{groups[id(value)]}]" if id(value) in groups else repr(value)

        arguments = [*map(spelled, args), *(f"{name}={spelled(value)}" for name, value in kwargs.items())]
        return cls(variable.source.name, ", ".join(arguments))

    def observe(self, observer: Observer) -> str:
        optimizer = self.value(observer)
        for parameter, state in optimizer.state.items():
            if "step" in state and state["step"].is_cpu:
                state["step"] = state["step"].to(parameter.device)
        switched = [group for group in _new_groups_on_gpus(optimizer) if not group["capturable"]]
        for group in switched:
            group["capturable"] = True  # It puts the count of steps on the GPU.
        try:
            observer.sources.function(f"x._init_group({self.arguments})")(optimizer)
        finally:
            for group in switched:
                group["capturable"] = False
        _pin(optimizer.state)
        return "done"


@dataclasses.dataclass(frozen=True)
class LazyModule(OnSource):
    """A lazy module that the trace initialized. A look-up observes whether it is still as it was before that."""

    shapes: tuple[tuple[int, ...], ...]
    """Those of its inputs."""
    settings: str
    title = "being as it was before its initialization:"

    @classmethod
    def of(cls, source: str | None, module: Any, args: list[Any], kwargs: dict[str, Any] | None) -> "LazyModule":
        if source is None or kwargs or not is_toolchain(type(module).__module__) or not all(map(torch.is_tensor, args)):
            raise Bypass(f"the trace initializes a {type(module).__name__}, in a way that a hit could not repeat")
        return cls(source, tuple(tuple(map(int, tensor.shape)) for tensor in args), _settings_of(module))

    def observe(self, observer: Observer) -> str:
        return str(_settings_of(self.value(observer)) == self.settings)


@dataclasses.dataclass(frozen=True)
class InitializeModules(Preparation):
    """This cannot be undone, so a manifest has it only after all that does not involve the lazy modules."""

    modules: tuple[LazyModule, ...]

    def observe(self, observer: Observer) -> str:
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus):  # Dynamo, too, puts the generators back after a trace.
            for lazy in self.modules:
                module = lazy.value(observer)
                module._infer_parameters(module, [torch.empty(shape, device="meta") for shape in lazy.shapes], {})
        return "done"

    def program_text(self) -> Iterable[str]:
        return [text for module in self.modules for text in module.program_text()]


def _new_groups_on_gpus(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        group
        for group in optimizer.param_groups
        if "capturable" in group and all((p.is_cuda or p.is_xpu) and p not in optimizer.state for p in group["params"])
    ]


def _settings_of(module: torch.nn.Module) -> str:
    plain = {name: value for name, value in sorted(vars(module).items()) if is_immutable(value)}
    return digest(f"{type(module).__qualname__} {plain}")


def _pin(tensors: object) -> None:
    pytree.tree_map_only(torch.Tensor, lambda tensor: torch._dynamo.mark_static_address(tensor, guard=True), tensors)
