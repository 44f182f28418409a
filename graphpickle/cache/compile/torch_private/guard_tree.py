"""The checks of every call, as the tree of C++ guards that Dynamo's own look-up evaluates.

A stored entry says only which checks there are. They are built on the live values, which the key has just found to fit.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import code_framelocals_names
from torch._C._dynamo.guards import GlobalStateGuard, install_no_tensor_aliasing_guard, install_object_aliasing_guard
from torch._dynamo.guards import GuardManagerType, GuardManagerWrapper

from graphpickle._torch.hooks import HOOK_TABLES
from graphpickle._torch.modes import keeping_switches
from graphpickle.cache.compile import checks
from graphpickle.cache.compile.paths import Paths
from graphpickle.cache.compile.torch_private import tensors
from graphpickle.cache.compile.torch_private.empty_hooks import LEAST_TABLES, EmptyHooks
from graphpickle.cache.keys.describe import Describer, is_immutable
from graphpickle.cache.keys.indexes import Probe
from graphpickle.cache.keys.torch_private import state, values

_COMPARED_EXACTLY = (int, str, bytes, torch.dtype, torch.device)
_UNREAD_FIELD = "_load_state_dict_post_hooks"
_PLAIN = GuardManagerType.GUARD_MANAGER
# In this one release, setting an attribute may leave the version of the object's dict as it was (CPython gh-125608).
_VERSIONS_HOLD = sys.version_info[:3] != (3, 13, 0)


def build_guards(code: CodeType, paths: Paths, probes: Iterable[Probe]) -> GuardManagerWrapper:
    tree = _Tree(code, paths)
    for kind, subject in probes:
        if kind in tree.builders:
            tree.builders[kind](subject)
    tree.check_empty_hooks()
    return tree.finish()


class _Tree:
    def __init__(self, code: CodeType, paths: Paths) -> None:
        self._paths, self._wrapper = paths, GuardManagerWrapper()
        self._locals = list(code_framelocals_names(code))
        self._managers: dict[str, Any] = {"L": self._wrapper.root}
        self._typed: set[str] = set()
        self._conditions: list[str] = []
        self._pinned: set[str] = set()
        self._empty_hooks: dict[str, dict[str, None]] = {}
        """By the path of a module, the names of its empty tables."""
        self._kept: list[object] = []
        """Objects whose ids the guards compare, and which must not die and leave their id to another."""
        self._died: list[object] = []
        self.builders: dict[str, Callable[[str], None]] = {
            "type of": self._type,
            "object": self._object,
            "identity of": self._identity,
            "module": self._object,
            "globals of": lambda path: self._object(f"{path}.__globals__"),
            "value": self._value,
            "hook": self._value,
            "length of": self._length_or_no_hooks,
            "keys of": self._keys,
            "hooks in": self._keys,
            "entry": self._entry,
            "attribute": self._attribute,
            "tensor": self._tensor,
            "marks of": self._marks,
            "same as": self._same,
            "condition": self._conditions.append,
            "which are one object": self._distinct,
            "overlap of inputs": self._overlap,
        }

    def finish(self) -> GuardManagerWrapper:
        wrapper, died, modes = self._wrapper, self._died, state.modes_beyond_dynamos()
        root: Any = wrapper.root
        root.add_global_state_guard(GlobalStateGuard(), ["the global state of torch has changed"], None)
        root.add_lambda_guard(
            lambda _: not died and state.modes_beyond_dynamos() == modes,
            ["a mode of torch has changed, or a tensor that the graph is bound to is gone"],
            None,
        )
        if self._conditions:
            all_hold = self._paths.function(" and ".join(f"({condition})" for condition in self._conditions), "L")
            root.add_epilogue_lambda_guard(all_hold, ["; ".join(self._conditions)], None)
        wrapper.global_scope, wrapper.closure_vars = {"G": self._paths.names["G"]}, {}
        wrapper.kept = self._kept  # type: ignore[attr-defined]
        wrapper.diff_guard_root = root  # For the stance that skips guards. Picking some out would take longer.
        return wrapper

    def check_empty_hooks(self) -> None:
        if sum(map(len, self._empty_hooks.values())) < LEAST_TABLES or not _VERSIONS_HOLD:
            for module, names in self._empty_hooks.items():
                for name in names:
                    self._length(f"{module}.{name}")
            return
        names_by_path = {f"{module}.__dict__": list(names) for module, names in self._empty_hooks.items()}
        hooks = EmptyHooks(self._paths, names_by_path)
        for position, path in enumerate(names_by_path):
            # Told that the value is immutable, Dynamo takes this step only if the dict has changed. A step to the
            # same key would be this one, so the key is one that nothing else reads.
            step = self._manager(path).dict_getitem_manager(_UNREAD_FIELD, f"version of {path}", None, _PLAIN)
            step.add_lambda_guard(hooks.listener(position), [], None)
        root: Any = self._wrapper.root
        root.add_epilogue_lambda_guard(hooks, ["a module has a new hook"], None)

    def _manager(self, path: str) -> Any:
        if path not in self._managers:
            self._managers[path] = self._new_manager(path)
        return self._managers[path]

    def _new_manager(self, path: str) -> Any:
        step, value = self._paths.step(path), self._paths.value(path)
        # Shown a dict, Dynamo skips the immutable values in it for as long as its version stays.
        about = (path, value if _VERSIONS_HOLD or not isinstance(value, dict) else [], _PLAIN)
        if step.kind == "root":
            holder = {"value": value}
            return self._wrapper.root.globals_dict_manager(holder, path, None, _PLAIN).dict_getitem_manager(
                "value", *about
            )
        if step.base == "L" and step.kind == "item":
            return self._wrapper.root.framelocals_manager((step.argument, self._locals.index(step.argument)), *about)
        if step.argument == "dict(x)" and step.base.endswith(".__dict__"):  # A class's dict need not be copied.
            owner = step.base.removesuffix(".__dict__")
            if isinstance(self._paths.value(owner), type):
                self._type(owner)
                return self._manager(owner).type_dict_manager(*about)
        parent, base = self._manager(step.base), self._paths.value(step.base)
        if step.kind == "function":
            return parent.lambda_manager(self._paths.function(step.argument), *about)
        if step.kind == "type":
            return parent.type_manager(*about)
        if step.kind == "own attribute":
            return parent.generic_getattr_manager(step.argument, *about)
        if step.kind == "item":
            for kind, accessor in ((dict, "dict_getitem"), (list, "list_getitem"), (tuple, "tuple_getitem")):
                if issubclass(type(base), kind):
                    self._type(step.base)  # These accessors trust the type.
                    return getattr(parent, f"{accessor}_manager")(step.argument, *about)
            return parent.getitem_manager(step.argument, *about)
        if issubclass(type(base), torch.nn.Module | ModuleType):
            # Through the dict, for the sake of its version.
            if step.argument == "__dict__":
                self._type(step.base)
                self._typed.add(path)
                return parent.get_generic_dict_manager(*about)
            if self._is_plain_field(step.base, path):
                return self._manager(f"{step.base}.__dict__").dict_getitem_manager(step.argument, *about)
        if type(base) is FunctionType and step.argument == "__code__":
            return parent.code_manager(*about)
        return parent.getattr_manager(step.argument, *about)

    def _is_plain_field(self, owner: str, path: str) -> bool:
        """Whether an attribute comes straight from the `__dict__` of a layer or a Python module."""
        base, name = self._paths.value(owner), self._paths.step(path).argument
        if not issubclass(type(base), torch.nn.Module | ModuleType):
            return False
        return vars(base).get(name, self) is self._paths.value(path) and not hasattr(type(base), name)

    def _type(self, path: str) -> None:
        manager = self._manager(path)
        if path not in self._typed:
            self._typed.add(path)
            kind = type(self._paths.value(path))
            self._kept.append(kind)
            manager.add_type_match_guard(id(kind), [f"type of {path}"], None)

    def _object(self, path: str) -> None:
        value = self._paths.value(path)
        if hasattr(type(value), "__self__") and value is not self._paths.evaluate(path):  # A method is bound anew.
            self._described(path, value)
        else:
            self._kept.append(value)
            self._manager(path).add_id_match_guard(id(value), [f"identity of {path}"], None)

    def _identity(self, path: str) -> None:
        """For a tensor or an optimizer, which a compiled frame must not keep alive."""
        value = self._paths.value(path)
        self._pinned.add(path)
        self._kept.append(weakref.ref(value, self._died.append) if type(value).__weakrefoffset__ else value)
        self._manager(path).add_id_match_guard(id(value), [f"identity of {path}"], None)

    def _value(self, path: str) -> None:
        value = self._paths.value(path)
        if value is None or type(value) is bool:
            self._manager(path).add_id_match_guard(id(value), [f"{path} is {value}"], None)
        elif _is_compared_exactly(value):
            self._type(path)
            self._manager(path).add_equals_match_guard(value, [f"value of {path}"], None)
        else:
            self._described(path, value)

    def _described(self, path: str, value: object) -> None:
        """Equality would take 1 for 1.0 and 0.0 for -0.0."""
        if is_immutable(value):
            text = repr(value)
            self._check(path, lambda other: other is value or (is_immutable(other) and repr(other) == text))
        elif state.is_frozen(value):
            self._check(path, lambda other: other is value or (type(other) is type(value) and other == value))
        else:
            text = Describer()(value)
            self._check(path, lambda other: keeping_switches(lambda: Describer()(other)) == text)

    def _length_or_no_hooks(self, path: str) -> None:
        step = self._paths.step(path)
        is_table = step.kind == "attribute" and step.argument in HOOK_TABLES and self._is_plain_field(step.base, path)
        if is_table and not self._paths.value(path) and _UNREAD_FIELD in vars(self._paths.value(step.base)):
            self._empty_hooks.setdefault(step.base, {})[step.argument] = None
        else:
            self._length(path)

    def _length(self, path: str) -> None:
        value, manager = self._paths.value(path), self._manager(path)
        count, about = checks.length(value), ([f"length of {path}"], None)
        if isinstance(value, dict):
            self._type(path)
            manager.add_dict_length_check_guard(count, *about)
        elif type(value) in (list, tuple):
            manager.add_length_check_guard(count, *about)
        else:
            self._check(path, lambda other: checks.length(other) == count)

    def _keys(self, path: str) -> None:
        keys = checks.keys(self._paths.value(path))
        if not keys:
            self._length(path)
        elif all(type(key) is str for key in keys):
            self._check(path, lambda other: checks.keys(other) == keys)
        else:  # Tensors compare by their elements, and must not be kept alive.
            marks = _key_marks(keys)
            self._kept += [weakref.ref(key, self._died.append) if torch.is_tensor(key) else key for key in keys]
            self._check(path, lambda other: _key_marks(checks.keys(other)) == marks)

    def _entry(self, subject: str) -> None:
        path, key = checks.path_of(subject), checks.argument_of(subject)
        value = self._paths.value(path)
        present = checks.has_entry(value, key)
        if isinstance(value, dict):
            self._type(path)
            self._manager(path).add_dict_contains_guard(present, key, [f"{key!r} in {path}"], None)
        else:
            self._check(path, lambda other: checks.has_entry(other, key) == present)

    def _attribute(self, subject: str) -> None:
        path, name = checks.path_of(subject), checks.argument_of(subject)
        if not hasattr(self._paths.value(path), name):
            self._manager(path).add_no_hasattr_guard(name, [f"no attribute {name} on {path}"], None)
        elif name.isidentifier():
            self._manager(f"{path}.{name}")  # Taking the step is the check.
        else:
            self._check(path, lambda other: hasattr(other, name))

    def _tensor(self, subject: str) -> None:
        path = checks.path_of(subject)
        tensor = self._paths.value(path)
        sizes, strides = tensors.fixed_geometry(tensor, *checks.argument_of(subject))
        kind = (type(tensor), torch._C._dispatch_keys(tensor))
        self._kept.append(type(tensor))
        self._manager(path).add_tensor_match_guard(tensor, sizes, strides, path, [f"tensor {path}"], None, *kind)

    def _marks(self, subject: str) -> None:
        path, (traced, _) = checks.path_of(subject), checks.argument_of(subject)
        if self._is_argument(path):
            self._check(path, lambda tensor: not tensor.__dict__ or tensors.shape_marks_fit(tensor, traced))

    def _same(self, subject: str) -> None:
        path, other = checks.path_of(subject), checks.argument_of(subject)
        install_object_aliasing_guard(self._manager(path), self._manager(other), [f"{path} is {other}"], None)

    def _distinct(self, subject: str) -> None:
        """Those that were one object have a check of their own."""
        paths = [path for path in checks.paths_in(subject) if self._is_argument(path) or self._is_buffer(path)]
        by_id = {
            id(self._paths.value(path)): path for path in paths if type(self._paths.value(path)) is not FunctionType
        }
        if len(by_id) > 1:
            paths = list(by_id.values())
            install_no_tensor_aliasing_guard(list(map(self._manager, paths)), paths, ["distinct objects"], None)

    def _overlap(self, subject: str) -> None:
        paths = [path for path in checks.paths_in(subject) if self._is_argument(path)]
        if len(paths) > 1:
            expected = values.shared_memory(*map(self._paths.value, paths))
            self._conditions.append(f"shared_memory({', '.join(paths)}) == {expected!r}")

    def _is_argument(self, path: str) -> bool:
        """Whether the value may well be another at the next call, unlike a model's parts. Dynamo assumes the same."""
        is_part = tensors.is_in_a_module(path) or path.endswith("_hooks")
        return not is_part and path not in self._pinned and not isinstance(self._paths.value(path), torch.nn.Parameter)

    def _is_buffer(self, path: str) -> bool:
        value = self._paths.value(path)
        return torch.is_tensor(value) and not isinstance(value, torch.nn.Parameter) and path not in self._pinned

    def _check(self, path: str, holds: Callable[[Any], bool]) -> None:
        """Dynamo keeps one such guard on a manager, so each gets its own."""
        manager = self._manager(path).lambda_manager(lambda value: holds(value), path, None, _PLAIN)
        manager.add_true_match_guard([f"check of {path}"], None)


def _is_compared_exactly(value: Any) -> bool:
    """Whether `==` tells it from every other value of its type."""
    if type(value) is tuple:
        return all(type(item) is str for item in value)
    return type(value) in _COMPARED_EXACTLY or (type(value) is float and value != 0 and value == value)


def _key_marks(keys: tuple[Any, ...]) -> list[object]:
    return [repr(key) if is_immutable(key) else id(key) for key in keys]
