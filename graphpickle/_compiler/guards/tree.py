"""The checks of every call, as the tree of C++ guards that Dynamo's own look-up evaluates.

An entry says only which guards there are. They are built on the live values, which its key has just found to fit.
"""

import sys
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import code_framelocals_names
from torch._C._dynamo.guards import GlobalStateGuard, install_no_tensor_aliasing_guard, install_object_aliasing_guard
from torch._dynamo.guards import GuardManagerType, GuardManagerWrapper

from graphpickle._compiler.dynamo.sources import Sources
from graphpickle._compiler.guards import kinds, tensors
from graphpickle._compiler.guards.layers import LEAST_TABLES, Layer, Layers
from graphpickle._compiler.introspect import state
from graphpickle._compiler.introspect.values import is_immutable
from graphpickle._torch.hooks import HOOK_TABLES

_COMPARED_EXACTLY = (int, str, bytes, torch.dtype, torch.device)
_UNREAD_FIELD = "_load_state_dict_post_hooks"
_LONGEST_NAME = 15  # C++ keeps such a string within its object.
_PLAIN = GuardManagerType.GUARD_MANAGER
# In this one release, setting an attribute may leave the version of the object's dict as it was (CPython gh-125608).
_VERSIONS_HOLD = sys.version_info[:3] != (3, 13, 0)


class GuardTree:
    """A node of the tree, which Dynamo calls a manager, stands for one source and holds the checks of its value."""

    def __init__(self, code: CodeType, sources: Sources, describe: Callable[[object], str]) -> None:
        """`describe` is called at later calls too, so it must remember nothing."""
        self.value = sources.value
        self.conditions: list[str] = []
        """Expressions in `L` and `G` that must be true."""
        self.pinned: set[str] = set()
        """The sources of tensors that are guarded by identity."""
        self._sources, self._describe, self._wrapper = sources, describe, GuardManagerWrapper()
        self._locals = list(code_framelocals_names(code))
        self._managers: dict[str, Any] = {"L": self._wrapper.root}
        self._typed: set[str] = set()
        self._layers: Layers | None = None
        self._remembered: list[object] = []
        self._dead: list[object] = []

    def build(self, guards: Sequence[kinds.Guard]) -> GuardManagerWrapper:
        """A call spends most of its time fetching nodes from memory, so they are made in the order of its visits."""
        lengths = [self._sources.step(guard.source) for guard in guards if type(guard) is kinds.Length]
        if _VERSIONS_HOLD and sum(step.argument in HOOK_TABLES for step in lengths) >= LEAST_TABLES:
            self._layers = Layers(self._sources.names)
        for guard in sorted(guards, key=_place_in_tree):
            guard.install(self)
        wrapper, dead, modes = self._wrapper, self._dead, state.modes_beyond_dynamos()
        root: Any = wrapper.root
        root.add_global_state_guard(GlobalStateGuard(), ["the global state of torch has changed"], None)
        root.add_lambda_guard(
            lambda _: not dead and state.modes_beyond_dynamos() == modes,
            ["a mode of torch has changed, or an object that the trace used is gone"],
            None,
        )
        if self._layers:
            root.add_epilogue_lambda_guard(self._layers, ["a layer has a new hook, method or table"], None)
        if self.conditions:
            all_hold = self._sources.function(" and ".join(f"({condition})" for condition in self.conditions), "L")
            root.add_epilogue_lambda_guard(all_hold, ["; ".join(self.conditions)], None)
        wrapper.global_scope, wrapper.closure_vars = {"G": self._sources.names["G"]}, {}
        vars(wrapper).update(remembered=self._remembered, dead_objects=dead)
        wrapper.diff_guard_root = root  # For the stance that skips guards. Picking some out would take longer.
        return wrapper

    def manager(self, source: str) -> Any:
        if source not in self._managers:
            self._managers[source] = self._new_manager(source)
        return self._managers[source]

    def remember(self, value: object) -> None:
        """For an object whose id a guard compares. Once it is gone another may get its id, so the guards then fail."""
        self._remembered.append(weakref.ref(value, self._dead.append) if type(value).__weakrefoffset__ else value)

    def check(self, source: str, holds: Callable[[Any], bool]) -> None:
        """Check the value at `source` with a Python function, which must not keep the present value alive."""
        # Dynamo keeps one guard of each kind on a manager, so each function gets a manager of its own.
        manager = self.manager(source).lambda_manager(lambda value: holds(value), source, None, _PLAIN)
        manager.add_true_match_guard([f"check of {source}"], None)

    def match_type(self, source: str) -> None:
        if type(self.value(source)) is dict and (layer := self._layer_holding(source, tensors.MODULE_TABLES)):
            layer.plain_dicts.add(self._sources.step(source).argument)
        else:
            self._match_type_now(source)

    def match_identity(self, source: str) -> None:
        value = self.value(source)
        if hasattr(type(value), "__self__") and value is not self._sources.evaluate(source):  # A method is bound anew.
            self._match_description(source, value)
        else:
            self.remember(value)
            self.manager(source).add_id_match_guard(id(value), [f"identity of {source}"], None)

    def match_value(self, source: str) -> None:
        value = self.value(source)
        if value is None or type(value) is bool:
            self.manager(source).add_id_match_guard(id(value), [f"{source} is {value}"], None)
        elif _is_compared_exactly(value):
            self.match_type(source)
            self.manager(source).add_equals_match_guard(value, [f"value of {source}"], None)
        else:
            self._match_description(source, value)

    def match_length(self, source: str) -> None:
        if not kinds.length(self.value(source)) and (layer := self._layer_holding(source, HOOK_TABLES)):
            layer.require_no_hooks(self._sources.step(source).argument, self.value(source))
        else:
            self._match_length_now(source)

    def match_membership(self, source: str, key: object) -> None:
        step, present = self._sources.step(source), kinds.contains(self.value(source), key)
        is_fields = step.kind == "attribute" and step.argument == "__dict__"
        if is_fields and not present and (layer := self._layer(step.base)):
            layer.absent.add(key)
        elif isinstance(self.value(source), dict):
            self._match_type_now(source)
            self.manager(source).add_dict_contains_guard(present, key, [f"{key!r} in {source}"], None)
        else:
            self.check(source, lambda other: kinds.contains(other, key) == present)

    def match_keys(self, source: str) -> None:
        keys = kinds.keys(self.value(source))
        if not keys:
            self._match_length_now(source)
        elif all(type(key) is str for key in keys):
            self.check(source, lambda other: kinds.keys(other) == keys)
        else:  # Tensors would compare by their elements.
            marks = _key_marks(keys)
            for key in keys:
                self.remember(key)
            self.check(source, lambda other: _key_marks(kinds.keys(other)) == marks)

    def match_aliasing(self, source: str, other: str) -> None:
        install_object_aliasing_guard(self.manager(source), self.manager(other), [f"{source} is {other}"], None)

    def match_distinct(self, sources: Iterable[str]) -> None:
        varying = [source for source in sources if self.is_argument(source) or self._is_buffer(source)]
        lasting = [source for source in varying if not self._sources.is_temporary(source)]  # Those reuse addresses.
        by_id = {id(self.value(source)): source for source in lasting if type(self.value(source)) is not FunctionType}
        if len(by_id) > 1:
            distinct = list(by_id.values())
            install_no_tensor_aliasing_guard(list(map(self.manager, distinct)), distinct, ["distinct objects"], None)

    def is_argument(self, source: str) -> bool:
        """Whether the value may well be another at the next call, unlike a model's parts. Dynamo assumes the same."""
        is_part = tensors.is_in_a_module(source) or source.endswith("_hooks")
        return not is_part and source not in self.pinned and not isinstance(self.value(source), torch.nn.Parameter)

    def _is_buffer(self, source: str) -> bool:
        value = self.value(source)
        return torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter) and source not in self.pinned

    def _match_description(self, source: str, value: object) -> None:
        """`==` would take 1 for 1.0, and 0.0 for -0.0."""
        if is_immutable(value):
            text = repr(value)
            self.check(source, lambda other: other is value or (is_immutable(other) and repr(other) == text))
        elif state.is_frozen(value):
            self.check(source, lambda other: other is value or (type(other) is type(value) and other == value))
        else:
            describe, text = self._describe, self._describe(value)
            self.check(source, lambda other: describe(other) == text)

    def _match_type_now(self, source: str) -> None:
        manager = self.manager(source)
        if source not in self._typed:
            self._typed.add(source)
            kind = type(self.value(source))
            self.remember(kind)
            manager.add_type_match_guard(id(kind), [f"type of {source}"], None)

    def _match_length_now(self, source: str) -> None:
        value, manager = self.value(source), self.manager(source)
        count, about = kinds.length(value), ([f"length of {source}"], None)
        if isinstance(value, dict):
            self._match_type_now(source)
            manager.add_dict_length_check_guard(count, *about)
        elif type(value) in (list, tuple):
            manager.add_length_check_guard(count, *about)
        else:
            self.check(source, lambda other: kinds.length(other) == count)

    def _layer(self, source: str) -> Layer | None:
        """If the source is a layer of a large model."""
        value, fields = self.value(source), f"{source}.__dict__"
        if not self._layers or not issubclass(type(value), torch.nn.Module) or _UNREAD_FIELD not in vars(value):
            return None
        if fields not in self._layers.by_source:
            # Dynamo skips an immutable item of a dict while the dict's version stays the same. An item that is declared
            # immutable (its example value is None) is therefore a tripwire for a new version. Managers are shared by
            # key, so the tripwire borrows a key that no trace reads.
            tripwire = self.manager(fields).dict_getitem_manager(_UNREAD_FIELD, "version", None, _PLAIN)
            tripwire.add_lambda_guard(self._layers.add(fields), [], None)
        return self._layers.by_source[fields]

    def _layer_holding(self, source: str, names: Container[str]) -> Layer | None:
        """If the source is a field of such a layer, with one of these names."""
        step = self._sources.step(source)
        is_field = step.kind == "attribute" and step.argument in names and self._is_plain_field(step.base, source)
        return self._layer(step.base) if is_field else None

    def _new_manager(self, source: str) -> Any:
        step, value = self._sources.step(source), self.value(source)
        # Whole sources would lie between the nodes and spread them out. The checks have them for their messages.
        name = source[-_LONGEST_NAME:]
        # Given a dict as the example value, Dynamo skips its immutable items while its version stays the same.
        about = (name, value if _VERSIONS_HOLD or not isinstance(value, dict) else [], _PLAIN)
        if step.kind == "root":
            holder = self._wrapper.root.globals_dict_manager({"value": value}, source, None, _PLAIN)
            return holder.dict_getitem_manager("value", *about)
        if step.base == "L" and step.kind == "item":
            return self._wrapper.root.framelocals_manager((step.argument, self._locals.index(step.argument)), *about)
        if step.argument == "dict(x)" and step.base.endswith(".__dict__"):  # A class's dict need not be copied.
            owner = step.base.removesuffix(".__dict__")
            if isinstance(self.value(owner), type):
                self._match_type_now(owner)
                return self.manager(owner).type_dict_manager(*about)
        parent, base = self.manager(step.base), self.value(step.base)
        if step.kind == "function":
            return parent.lambda_manager(self._sources.function(step.argument), *about)
        if step.kind == "type":
            return parent.type_manager(*about)
        if step.kind == "own attribute":
            return parent.generic_getattr_manager(step.argument, *about)
        if step.kind == "item":
            for kind, accessor in ((dict, "dict_getitem"), (list, "list_getitem"), (tuple, "tuple_getitem")):
                if issubclass(type(base), kind):
                    self._match_type_now(step.base)  # These accessors trust the type.
                    return getattr(parent, f"{accessor}_manager")(step.argument, *about)
            return parent.getitem_manager(step.argument, *about)
        if issubclass(type(base), torch.nn.Module | ModuleType):
            # Go through the `__dict__`, whose version then saves the checks of its items.
            if step.argument == "__dict__":
                self._match_type_now(step.base)
                self._typed.add(source)
                return parent.get_generic_dict_manager(*about)
            if self._is_plain_field(step.base, source):
                return self.manager(f"{step.base}.__dict__").dict_getitem_manager(step.argument, *about)
        if type(base) is FunctionType and step.argument == "__code__":
            return parent.code_manager(*about)
        return parent.getattr_manager(step.argument, *about)

    def _is_plain_field(self, owner: str, source: str) -> bool:
        """Whether an attribute comes straight from the `__dict__` of a layer or a Python module."""
        base, name = self.value(owner), self._sources.step(source).argument
        if not issubclass(type(base), torch.nn.Module | ModuleType):
            return False
        return vars(base).get(name, self) is self.value(source) and not hasattr(type(base), name)


def failure(guards: GuardManagerWrapper, local_values: dict[str, Any]) -> str | None:
    """The first check that these locals fail, if any."""
    return None if guards.check(local_values) else "; ".join(guards.check_verbose(local_values).verbose_code_parts[:1])


def also_require(guards: GuardManagerWrapper, dynamos: GuardManagerWrapper, disagree: Callable[[str], None]) -> None:
    """Make `guards` reject every call that Dynamo's own guards reject, and report those that they had accepted."""
    verdict: list[str | None] = [None]

    def ask_dynamo(local_values: dict[str, Any]) -> bool:
        """This runs first, since the tree switches `__torch_function__` off for the rest, which Dynamo would notice."""
        verdict[0] = failure(dynamos, local_values)
        return True

    def compare(_local_values: object) -> bool:
        if verdict[0] is not None:
            disagree(verdict[0])
        return verdict[0] is None

    root: Any = guards.root
    root.add_lambda_guard(ask_dynamo, [], None)
    root.add_epilogue_lambda_guard(compare, ["Dynamo's own guards reject the call"], None)


def modes_snapshot() -> Callable[[], bool]:
    """A function that tells whether torch's modes are still those of the present."""
    guard, modes = GlobalStateGuard(), state.modes_beyond_dynamos()
    return lambda: guard.check() and state.modes_beyond_dynamos() == modes


def _place_in_tree(guard: kinds.Guard) -> tuple[bool, str]:
    """Conditions, and guards on several sources, come last and keep their order."""
    if isinstance(guard, kinds.OnSource) and not isinstance(guard, kinds.Condition):
        return False, guard.source
    return True, ""


def _is_compared_exactly(value: Any) -> bool:
    """Whether `==` tells it from every other value of its type."""
    if type(value) is tuple:
        return all(type(item) is str for item in value)
    return type(value) in _COMPARED_EXACTLY or (type(value) is float and value != 0 and value == value)


def _key_marks(keys: tuple[Any, ...]) -> list[object]:
    return [repr(key) if is_immutable(key) else id(key) for key in keys]
