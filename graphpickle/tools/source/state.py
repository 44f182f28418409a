"""The `__init__` method that gives a module its layers, subgraphs and tensors.

All of it is written in the root, which alone sees what different parts share.
"""

import collections
import operator
from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from graphpickle._targets.names import stable_name
from graphpickle._torch.hooks import Hook
from graphpickle._torch.modules import declared_class, parametrized_names
from graphpickle._torch.tensors import classify
from graphpickle.tools.source.forward import Report, member
from graphpickle.tools.source.layers import Construction, construct, is_quantized, same, trial
from graphpickle.tools.source.tensors import Tensors
from graphpickle.tools.source.text import Code, Text, Unwritable, indented, is_plain
from graphpickle.tools.source.torch_private import modules

_ABSENT = object()


class Usage:
    """What the graphs reach. A module that none of them runs only has to hold its part of the state_dict."""

    def __init__(self, root: fx.GraphModule) -> None:
        self.graph_modules: list[fx.GraphModule] = []
        self._run: set[int] = set()
        self._read: set[tuple[int, str]] = set()
        self._mark(root)

    def runs(self, module: nn.Module) -> bool:
        return id(module) in self._run

    def needs(self, module: nn.Module, name: str) -> bool:
        is_layer = self.runs(module) and not isinstance(module, fx.GraphModule)
        return is_layer or (id(module), name) in self._read

    def _mark(self, module: nn.Module) -> None:
        if self.runs(module):
            return
        self._run.add(id(module))
        if not isinstance(module, fx.GraphModule):
            for child in module.children():
                self._mark(child)
            return
        for node in module.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                self._follow(module, str(node.target).split("."))
        if parametrize.is_parametrized(module):
            self._mark(module.get_submodule("parametrizations"))
        self.graph_modules.append(module)

    def _follow(self, module: nn.Module, path: list[str]) -> None:
        for name in path:
            child = modules.children_of(module).get(name)
            if child is None:
                self._read.add((id(module), name))
                if name not in {**modules.parameters_of(module), **modules.buffers_of(module), **vars(module)}:
                    self._mark(module)  # A property of its class computes the value.
                return
            module = child
        if not modules.is_input_check(module):
            self._mark(module)


class Initializer:
    """Writes each module by comparing it with a probe: what the statements so far have made in its place."""

    def __init__(self, root: fx.GraphModule, usage: Usage, text: Text, classes: dict[int, str], report: Report) -> None:
        self._root, self._usage, self._text, self._classes, self._report = root, usage, text, classes, report
        self._lines: list[str] = []
        self._written: dict[int, str] = {}
        self._kept: dict[int, object] = {}
        self._modes: dict[str, bool] = {}
        saved = {id(tensor) for module in root.modules() for tensor in _saved_tensors(module)}
        held = [value for module in root.modules() for _, value in self._members(module)]
        tensors = [value for value in held if isinstance(value, torch.Tensor)]
        self.tensors = Tensors(text, text.globals, self._lines, tensors, saved)

    def lines(self) -> list[str]:
        self._guarded("", self._fill, self._root, nn.Module(), "")
        if not self._root.training:
            self._lines.append("self.eval()")
        for path, training in self._modes.items():
            if training != self._root.training:
                self._lines.append(f"{self._at(path)}.training = {bool(training)}")
        if not self._lines:
            return []
        parameters = "self, constants" if self.tensors.unknown else "self"
        return [f"def __init__({parameters}):", *indented(["super().__init__()", *self._lines]), ""]

    def _guarded(self, path: str, write: Callable[..., None], *arguments: object) -> None:
        try:
            write(*arguments)
        except Unwritable as error:
            self._report(self._described(path), error)

    def _described(self, path: str) -> str:
        users = [
            node.name
            for node in self._root.graph.nodes
            if node.op in ("get_attr", "call_module") and f"{path}.".startswith(f"{node.target}.")
        ]
        if not path:
            return "the module"
        return f"attribute {path!a}" + (f" (node {users[0]!a})" if users else "")

    def _at(self, path: str) -> str:
        return member(self._text, path) if path else "self"

    def _members(self, module: nn.Module) -> Iterator[tuple[str, object]]:
        yield from modules.parameters_of(module).items()
        for name, value in modules.buffers_of(module).items():
            if modules.is_persistent(module, name) or self._usage.needs(module, name):
                yield name, value
        yield from (
            (name, value) for name, value in modules.attributes_of(module).items() if self._usage.needs(module, name)
        )

    def _fill(self, module: nn.Module, probe: nn.Module, path: str) -> None:
        """Write whatever the probe lacks, has too much, or has differently."""
        self._written[id(module)] = self._at(path)
        self._modes[path] = module.training
        runs = self._usage.runs(module)
        if runs:
            self._parametrize(module, probe, path)
        if modules.count_saving_hooks(module) != modules.count_saving_hooks(probe):
            raise Unwritable("a hook changes its state_dict")
        if type(probe) is nn.Module and type(module).get_extra_state is not nn.Module.get_extra_state:
            raise Unwritable("its class adds extra state to the state_dict")
        members = dict(self._members(module))
        children = {
            name: child for name, child in modules.children_of(module).items() if not modules.is_input_check(child)
        }
        for name in {**modules.parameters_of(probe), **modules.buffers_of(probe), **modules.children_of(probe)}:
            if name not in members and name not in children:
                self._lines.append(self._text.call("delattr", Code(self._at(path)), name))
        for name, value in members.items():
            self._guarded(_joined(path, name), self._member, module, probe, path, name, value)
        for name, child in children.items():
            self._guarded(_joined(path, name), self._child, probe, path, name, child)
        if runs:
            for hook in _added_hooks(module, probe):
                flags = dict.fromkeys(hook.flags, True)
                self._lines.append(self._text.call(f"{self._at(path)}.{hook.register}", hook.function, **flags))

    def _parametrize(self, module: nn.Module, probe: nn.Module, path: str) -> None:
        """Parametrizations, and the older hooks that do the same, replace tensors. So they come first."""
        for hook in _added_hooks(module, probe):
            if found := modules.normalization(hook.function):
                self._apply(found.function, probe, path, **found.options)
        for name in parametrized_names(module):
            if name in parametrized_names(probe):
                continue
            for step in cast(nn.ModuleList, module.get_submodule(f"parametrizations.{name}")):
                if found := modules.normalization(step):
                    self._apply(found.function, probe, path, name=name, **found.options)
                else:
                    made = construct(self._text, step)
                    options = {"tensor_name": name, "parametrization": made, "unsafe": True}
                    self._apply("parametrize.register_parametrization", probe, path, **options)

    def _apply(self, function: str, probe: nn.Module, path: str, **options: object) -> None:
        """Call a function of torch.nn.utils on the probe, and write the same call."""
        made = {key: value for key, value in options.items() if isinstance(value, Construction)}
        with_probes = options | {key: construction.probe for key, construction in made.items()}
        with_code = options | {key: Code(construction.code) for key, construction in made.items()}
        with trial(f"torch.nn.utils.{function} cannot be applied again"):
            operator.attrgetter(function)(nn.utils)(probe, **with_probes)
        self._lines.append(self._text.call(f"torch.nn.utils.{function}", Code(self._at(path)), **with_code))

    def _child(self, parent_probe: nn.Module, parent: str, name: str, child: nn.Module | None) -> None:
        probe = modules.children_of(parent_probe).get(name, _ABSENT)
        if child is None or id(child) in self._written:
            if child is not probe:
                self._assign(parent, name, self._written.get(id(child), "None"), "add_module")
            return
        if not isinstance(probe, nn.Module) or not self._can_become(probe, child):
            if not self._usage.runs(child) and not is_quantized(child):
                code, probe = "torch.nn.Module()", nn.Module()
            elif isinstance(child, fx.GraphModule):
                code, probe = f"{self._classes[id(child)]}()", nn.Module()
            else:
                code, probe = construct(self._text, child)
            self._assign(parent, name, code, "add_module")
        self._fill(child, probe, _joined(parent, name))

    def _can_become(self, probe: nn.Module, child: nn.Module) -> bool:
        """Whether a child that its parent's constructor makes can be kept."""
        return declared_class(probe) is declared_class(child) and set(modules.attributes_of(probe)) <= set(vars(child))

    def _member(self, module: nn.Module, probe: nn.Module, owner: str, name: str, value: object) -> None:
        table = _table(module, name)
        made = {**modules.attributes_of(probe), **modules.parameters_of(probe), **modules.buffers_of(probe)}.get(
            name, _ABSENT
        )
        if table != _table(probe, name) and made is not _ABSENT:
            self._lines.append(self._text.call("delattr", Code(self._at(owner)), name))
            made = _ABSENT
        if isinstance(value, torch.Tensor):
            code = self._tensor(value, made, _joined(owner, name))
        else:
            code = None if same(value, made) else self._text.value(value)
        if code is None:
            return
        if table in ("buffer", "transient"):
            options = {} if table == "buffer" else {"persistent": False}
            self._lines.append(self._text.call(f"{self._at(owner)}.register_buffer", name, Code(code), **options))
        elif table == "parameter" and value is None:
            self._lines.append(self._text.call(f"{self._at(owner)}.register_parameter", name, None))
        else:
            self._assign(owner, name, code, "register_parameter" if table == "parameter" else "__setattr__")

    def _tensor(self, tensor: torch.Tensor, made: object, path: str) -> str | None:
        """The expression for a tensor, or None if the one that the constructor made will do."""
        if id(tensor) in self._written:
            return self._written[id(tensor)]
        self._written[id(tensor)] = self._at(path)
        is_room = self.tensors.is_saved(tensor) and not self.tensors.shares_memory(tensor) and _is_alike(tensor, made)
        # A constructor may tie two tensors that have since been parted, so each of its own serves once.
        if is_room and id(made) not in self._kept:
            self._kept[id(made)] = made
            return None
        code = self.tensors.spell(tensor, path)
        if isinstance(tensor, nn.Parameter):
            return self._text.call(
                "torch.nn.Parameter", Code(code), **({} if tensor.requires_grad else {"requires_grad": False})
            )
        return f"{code}.requires_grad_()" if tensor.requires_grad else code

    def _assign(self, owner: str, name: str, code: str, method: str) -> None:
        if is_plain(name):
            self._lines.append(f"{self._at(owner)}.{name} = {code}")
        else:
            self._lines.append(self._text.call(f"{self._at(owner)}.{method}", name, Code(code)))


def _added_hooks(module: nn.Module, probe: nn.Module) -> list[Hook]:
    """The hooks of a module, less those that the probe was given too."""

    def kind(hook: Hook) -> tuple[str, str]:
        return hook.register, stable_name(getattr(hook.function, "__func__", hook.function))

    present = collections.Counter(map(kind, modules.call_hooks(probe)))
    added = []
    for hook in modules.call_hooks(module):
        present[kind(hook)] -= 1
        if present[kind(hook)] < 0:
            added.append(hook)
    if any(count > 0 for count in present.values()):
        raise Unwritable("a hook that its constructor registers was removed")
    return added


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _table(module: nn.Module, name: str) -> str:
    if name in modules.buffers_of(module):
        return "buffer" if modules.is_persistent(module, name) else "transient"
    return "parameter" if name in modules.parameters_of(module) else "attribute"


def _saved_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    for name, tensor in {**modules.parameters_of(module), **modules.buffers_of(module)}.items():
        if tensor is not None and _table(module, name) != "transient":
            yield tensor


def _is_alike(tensor: torch.Tensor, made: object) -> bool:
    if not isinstance(made, torch.Tensor) or classify(tensor) != classify(made) or tensor.device.type != "cpu":
        return False
    if torch.get_default_dtype() != torch.float32:  # The source runs with torch's own default.
        return False
    if classify(tensor) == "uninitialized":
        return True
    return classify(tensor) == "dense" and all(
        describe(tensor) == describe(made)
        for describe in (torch.Tensor.size, torch.Tensor.stride, lambda t: (t.dtype, t.requires_grad))
    )
