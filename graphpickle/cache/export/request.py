"""One call of `GraphCache.export`, and the parts of its key that are known before the trace."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from graphpickle.cache.compile.torch_private.module import CompiledModule, original
from graphpickle.cache.export import torch_private
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.describe import CHECKPOINT_NAMES, Describer
from graphpickle.cache.keys.environment import described_settings, environment
from graphpickle.cache.keys.objects import attributes
from graphpickle.cache.keys.origins import stand_ins
from graphpickle.cache.keys.probes import Prober
from graphpickle.cache.keys.reads import MADE_FAKE
from graphpickle.cache.keys.torch_private import state, values


class Request:
    def __init__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], options: Mapping[str, Any]
    ) -> None:
        self.model, self.args, self.kwargs, self.options = model, args, kwargs, options
        self._modules = dict(model.named_modules(remove_duplicate=False))
        for path, module in list(self._modules.items()):
            if isinstance(module, CompiledModule):  # It holds its original beside its children, not among them.
                self._modules[f"{path}.<original>".lstrip(".")] = original(module)
        self.prober = Prober(
            Describer({id(module): f"model.{path}" for path, module in reversed(self._modules.items())})
        )
        self.tensors = {
            f"{path}.{name}".lstrip("."): value
            for path, module in self._modules.items()
            for name, value in torch_private.module_tensors(module).items()
        }
        """The model's parameters, buffers and plain tensor attributes."""

    def export(self) -> ExportedProgram:
        return torch.export.export(self.model, self.args, self.kwargs, **self.options)

    def give(self) -> None:
        """Put the model, the inputs and the surroundings into the key."""
        if unusual := state.unusual_mode():
            raise Uncacheable(unusual)
        describe = self.prober.describe
        with self.prober.giving("the surroundings") as parts:
            parts |= environment(describe, compiled=False) | described_settings(self._arguments(), describe)
            for namespace in (torch, nn, nn.functional):  # No probe watches what torch's own layers call.
                parts[f"what is patched into {namespace.__name__}"] = describe(
                    sorted(stand_ins(vars(namespace)).items())
                )
        with self.prober.giving("the model's attributes") as parts:
            fakes, parts["structure of the inputs"] = torch_private.flatten_inputs(self.args, self.kwargs, describe)
            parts |= {name: describe(fakes.pop(name)) for name in list(fakes) if not torch.is_tensor(fakes[name])}
            for path, module in self._modules.items():
                prefix = f"model.{path}".rstrip(".")
                weights, others = torch_private.split_module_fields(attributes(module))
                fakes |= {f"{prefix}.{name}": value for name, value in weights.items()}
                parts[f"class of {prefix}"] = describe(type(module))
                for name, value in others.items():
                    parts[f"{prefix}.{name}"] = describe({name: value} if name in CHECKPOINT_NAMES else value)
        with self.prober.giving(MADE_FAKE) as parts:
            parts |= {name: self._outline(value) for name, value in fakes.items()}

    def _arguments(self) -> dict[str, object]:
        arguments = dict(self.options)
        if "dynamic_shapes" in arguments:
            shapes = arguments["dynamic_shapes"]
            arguments["dynamic_shapes"] = torch_private.resolve_dynamic_shapes(
                shapes, self.model, self.args, self.kwargs
            )
        return {f"argument {name}": value for name, value in arguments.items()}

    def _outline(self, value: torch.Tensor | None) -> str:
        """The dtype and the shape stand in front, to explain a miss."""
        readable = "" if value is None else f"{value.dtype} {values.tensor_geometry(value)[0]} "
        return readable + self.prober.describe(value)
