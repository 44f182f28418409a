"""One call of `GraphCache.export`, and the parts of its key that are known before the trace."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from graphpickle._compiler import export as torch_export
from graphpickle._compiler.dynamo.module import CompiledModule, original
from graphpickle._compiler.introspect import values
from graphpickle._compiler.introspect.origins import aliases_in, digest
from graphpickle.cache.keys.derive import MADE_FAKE
from graphpickle.cache.keys.describe import take_checkpoint_names
from graphpickle.cache.keys.environment import give_environment
from graphpickle.cache.keys.mentions import strings_in
from graphpickle.cache.keys.objects import attributes
from graphpickle.cache.keys.observer import Observer


class Request:
    def __init__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], options: Mapping[str, Any]
    ) -> None:
        self.model, self.args, self.kwargs, self.options = model, args, kwargs, options
        self._spelled: dict[type, set[str]] = {}
        self._modules = dict(model.named_modules(remove_duplicate=False))
        for path, module in list(self._modules.items()):
            if isinstance(module, CompiledModule):  # It holds its original beside its children, not among them.
                self._modules[f"{path}.<original>".lstrip(".")] = original(module)
        self.tensors = {
            f"{path}.{name}".lstrip("."): value
            for path, module in self._modules.items()
            for name, value in torch_export.module_tensors(module).items()
        }
        """The model's parameters, buffers and plain tensor attributes."""

    def observer(self) -> Observer:
        """One that has been given the environment, the model and the inputs as they are now."""
        observer = Observer(names={id(module): self._title(path) for path, module in reversed(self._modules.items())})
        describe = observer.describe
        give_environment(observer, self._arguments(), compiled=False, lowers=False)
        with observer.giving("torch's layers") as given:
            for namespace in (torch, nn, nn.functional):  # No dependency watches what torch's own layers call.
                given[f"what is patched into {namespace.__name__}"] = describe(
                    sorted(aliases_in(vars(namespace)).items())
                )
        with observer.giving("the model's attributes") as given:
            fakes, given["structure of the inputs"] = torch_export.flatten_inputs(self.args, self.kwargs, describe)
            given |= {name: describe(fakes.pop(name)) for name in list(fakes) if not torch.is_tensor(fakes[name])}
            for path, module in self._modules.items():
                prefix = self._title(path)
                weights, others = torch_export.split_module_fields(attributes(module))
                fakes |= {f"{prefix}.{self._shown(module, name)}": value for name, value in weights.items()}
                given[f"class of {prefix}"] = describe(type(module))
                describe.leave_out(take_checkpoint_names(type(module), others))
                given |= {
                    f"{prefix}.{self._shown(module, name)}": describe(value, name) for name, value in others.items()
                }
        with observer.giving(MADE_FAKE.name) as given:
            given |= {name: _outline(value, observer) for name, value in fakes.items()}
        return observer

    def _title(self, path: str) -> str:
        if not path:
            return "model"
        parent, _, name = path.rpartition(".")
        return f"{self._title(parent)}.{self._shown(self._modules.get(parent), name)}"

    def _shown(self, owner: nn.Module | None, name: str) -> str:
        """A name that its owner's class does not spell may be data, which a manifest must not hold."""
        if type(owner) not in self._spelled:
            self._spelled[type(owner)] = _spelled_in(type(owner))
        is_index = name.isdigit() and isinstance(owner, nn.Sequential | nn.ModuleList | nn.ParameterList)
        return name if is_index or name in self._spelled[type(owner)] else f"#{digest(name)[:16]}"

    def _arguments(self) -> dict[str, object]:
        arguments = dict(self.options)
        if "dynamic_shapes" in arguments:
            shapes = arguments["dynamic_shapes"]
            arguments["dynamic_shapes"] = torch_export.resolve_dynamic_shapes(
                shapes, self.model, self.args, self.kwargs
            )
        return {f"argument {name}": value for name, value in arguments.items()}


def _outline(value: torch.Tensor | None, observer: Observer) -> str:
    """The dtype and the shape stand in front, to explain a miss."""
    readable = "" if value is None else f"{value.dtype} {values.tensor_geometry(value)[0]} "
    return readable + observer.describe(value)


def _spelled_in(cls: type) -> set[str]:
    """The names and strings in a class's members and methods."""
    members = [pair for base in cls.__mro__ for pair in vars(base).items()]
    functions = [inspect.unwrap(member) for _, member in members if inspect.isfunction(member)]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return {name for name, _ in members}.union(*({*code.co_names, *strings_in(code.co_consts)} for code in codes))
