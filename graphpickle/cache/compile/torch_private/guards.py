"""Dynamo's guards, and what it read without one, restated as probes that mean the same in any process.

Dynamo can save only guards that compare no identities, and drops the rest, which is how its own saved functions go
stale. Here a guard that has no translation makes the frame uncacheable.
"""

import builtins
import functools
import importlib
import inspect
import math
import re
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import AttrSource
from torch._library import opaque_object
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from graphpickle._torch.hooks import HOOK_TABLES
from graphpickle.cache.compile.checks import of_paths, with_argument
from graphpickle.cache.compile.paths import Paths, has_root
from graphpickle.cache.compile.torch_private import optimizers, tensors
from graphpickle.cache.compile.torch_private.aliases import Aliases
from graphpickle.cache.compile.torch_private.recording import Attempt, constant_in
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.describe import is_immutable
from graphpickle.cache.keys.indexes import Probe
from graphpickle.cache.keys.origins import is_toolchain
from graphpickle.cache.keys.torch_private import values

# The key holds these as modes, or refuses to cache under them.
_GLOBAL_STATE = {"GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE"}
_GLOBAL_STATE |= {"DUAL_LEVEL", "FUNCTORCH_STACK_MATCH", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE"}
_GLOBAL_STATE |= {"FX_ANNOTATION", "SHAPE_ENV"}
_TYPES = {"TYPE_MATCH", "FAKE_SCRIPT_TYPE_MATCH"}
_IDENTITIES = {"ID_MATCH", "NN_MODULE", "FUNCTION_MATCH", "CLASS_MATCH", "BUILTIN_MATCH", "MODULE_MATCH"}
_IDENTITIES |= {"CLOSURE_MATCH", "FUNCTION_CODE_MATCH"}
_VALUES = {"CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "CONSTANT_SUBCLASS_MATCH", "DICT_VERSION"}
_VALUES |= {"NATIVE_METHOD_MATCH", "RANGE_ITERATOR_MATCH", "COUNT_ITERATOR_MATCH"}
_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", "ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"}
_LENGTHS = {"SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_MEMBERSHIP = {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"}
_PROPERTIES = {
    "TUPLE_ITERATOR_LEN": "{0}.__length_hint__()",
    "LIST_REVERSEITERATOR_LEN": "{0}.__length_hint__()",
    "NOT_NONE_MATCH": "is_none({0})",
    "WEAKREF_ALIVE": "is_none({0})",
    "DISPATCH_KEY_SET_MATCH": "{0}.raw_repr()",
    "COW_TENSOR_MATCH": "torch._C._is_cow_tensor({0})",
    "FAKE_TENSOR_MATCH": "torch._C._is_fake_tensor({0})",
    "NO_TANGENT_MATCH": "is_none(torch.autograd.forward_ad.unpack_dual({0}).tangent)",
    "TENSOR_SUBCLASS_METADATA_MATCH": "{0}.__tensor_flatten__()[1]",
    "DTENSOR_SPEC_MATCH": "placement({0})",
    "OPAQUE_OBJ_GUARD_FN_MATCH": "guarded_part({0})",
}
_ALSO_BY_TYPE = _TYPES | {"SEQUENCE_LENGTH", "TUPLE_ITERATOR_LEN", "LIST_REVERSEITERATOR_LEN"}
_WITHOUT_IDENTITY = (int, float, complex, str, bytes, tuple, frozenset, type(None), torch.Tensor)
_HOOKS = "|".join(sorted(HOOK_TABLES))
_HOOK_TABLE = re.compile(rf".*(\.({_HOOKS})|\['({_HOOKS})'\])")
_HOOK_FLAG = re.compile(r"(.*_hooks_(?:with_kwargs|always_called)(?:'\])?)\[\d+\]")
_HOOK_NUMBER = re.compile(rf"list\((\w+\.)*keys\(({_HOOK_TABLE.pattern})\)\)\[\d+\]")


@functools.cache
def helpers() -> dict[str, Any]:
    """The names that paths may use besides `L` and `G`."""
    return {
        **SYMPY_INTERP,
        **dynamo_guards._get_closure_vars(),
        "math": math,
        "module": importlib.import_module,
        "builtins": vars(builtins),
        "weakref": weakref.ref,
        "is_none": lambda value: value is None,
        "placement": lambda spec: (spec.mesh, spec.placements, spec.shard_order, spec.tensor_meta.dtype),
        "shared_memory": values.shared_memory,
        "folded": tensors.folded,
        "guarded_part": _guarded_part,
        "hook_flags": lambda flags, hooks: tuple(number in flags for number in hooks),
        "pin_parameters": optimizers.pin_parameters,
        "create_state": optimizers.create_state,
    }


def _guarded_part(value: Any) -> object:
    guard = getattr(opaque_object.get_opaque_obj_info(type(value)), "guard_fn", None)
    return value if values.essence(value) else guard and tuple(guard(value))


class Translator:
    """`run` is code that really ran, so nothing guards what it read."""

    def __init__(self, attempt: Attempt, paths: Paths, aliases: Aliases, run: set[CodeType]) -> None:
        self._attempt, self._paths, self._portable = attempt, paths, aliases.replaced_in
        self._only_inlined = attempt.interpreted - run
        self._tensors: dict[str, None] = {}
        self._singletons: dict[str, None] = {}
        self._classes: set[type] = set()

    def guards(self) -> list[Probe]:
        found: list[Probe] = []
        for guard in sorted(self._attempt.guards, key=lambda guard: (len(guard.name), guard.name)):
            found += self._translate(guard)
        for path in sorted(self._portable(source.name) for source in self._attempt.output.guard_on_key_order):
            found.append(self._keys(path))
        found += [("which are one object", of_paths(paths)) for paths in (self._tensors, self._singletons) if paths]
        return found

    def size_guards(self, mutates_inputs: bool) -> list[Probe]:
        """The backend may have narrowed the symbolic sizes, or relied on how inputs overlap."""
        shape_env = self._attempt.output.shape_env
        fakes = shape_env.tracked_fakes or []
        conditions = shape_env.produce_guards(
            [fake.fake for fake in fakes],
            [fake.source for fake in fakes],
            input_contexts=[fake.symbolic_context for fake in fakes],
            source_ref=lambda source: source.name,
            ignore_static=True,
        )
        found = [("condition", self._portable(condition)) for condition in conditions]
        return [*found, ("overlap of inputs", of_paths(self._tensors))] if mutates_inputs else found

    def unguarded(self, words: str, names: set[str]) -> Iterator[Probe]:
        """For each value that Dynamo wrapped: what no guard says of it, and the names that it lacks."""
        for name in filter(names.__contains__, tensors.FOLDED):
            yield from (("description of", f"folded({path}, {name!r})") for path in self._tensors)
        guarded = {guard.name for guard in self._attempt.guards}
        for name, (value, tracker) in self._attempt.wrapped.items():
            if not has_root(name) and "__import__" not in name:
                continue  # The trace made it.
            path, is_guarded = self._portable(name), name in guarded
            if _HOOK_FLAG.fullmatch(path):
                yield self._membership(path.rpartition("[")[0], None)
            elif is_immutable(value):
                if not is_guarded and constant_in(tracker) is not ... and not _HOOK_NUMBER.fullmatch(path):
                    yield "description of", path
            elif _HOOK_TABLE.fullmatch(path):
                yield "length of", path
            elif isinstance(value, ModuleType) and is_toolchain(value.__name__):
                yield from [] if values.is_operator_namespace(value) else [("members of", value.__name__ + words)]
            elif isinstance(value, type) or inspect.isroutine(value):
                if not is_guarded:
                    yield "description of", self._part_that_counts(path, value)
                if type(value) is FunctionType and not is_toolchain(value.__module__):
                    yield "names in", path + words
            else:
                if not is_guarded:
                    yield "description of", f"len({path})" if type(value) in (list, tuple) else f"type({path})"
                if type(value) not in (list, tuple) and not path.endswith(tensors.MODULE_TABLES):
                    yield "names in", path + words

    def live_tensor(self, source: Any, tensor: torch.Tensor) -> list[Probe]:
        """For a tensor that the graph is bound to. The first subject is its path."""
        if source is None or not has_root(source.name):
            raise Uncacheable("its graph holds a tensor that the trace got by no path")
        return list(self._identity(self._portable(source.name), tensor))

    def _translate(self, guard: Any) -> Iterator[Probe]:
        rule, source = guard.create_fn_name(), guard.originating_source
        arguments = dict(getattr(guard.create_fn, "keywords", {}))
        if rule in _GLOBAL_STATE:
            return
        if rule == "HASATTR" and "attr" not in arguments:  # Older versions guard the attribute, not its owner.
            attribute: Any = source if isinstance(source, AttrSource) else source.base
            source, arguments["attr"] = attribute.base, attribute.member
        path = self._portable(source.name)
        if flag := _HOOK_FLAG.fullmatch(path):
            yield self._membership(flag[1], None)
            return
        value = self._paths.value(path)
        if rule in _ALSO_BY_TYPE:
            yield from self._class(path, type(value), "type of")
            if not isinstance(value, _WITHOUT_IDENTITY) and not path.endswith(tensors.MODULE_TABLES):
                self._singletons[path] = None  # The trace may have compared these with `is`.
        if rule == "TENSOR_MATCH":
            yield from self._tensor(guard, path, value)
        elif rule in _IDENTITIES or (rule in _VALUES and isinstance(value, CodeType | type)):
            yield from self._identity(path, value)
        elif rule in _VALUES:
            yield "hook" if _HOOK_NUMBER.fullmatch(path) else "value", path
        elif rule in _KEYS:
            yield self._keys(path)
        elif rule in _LENGTHS:
            yield "length of", path
        elif rule in _PROPERTIES:
            yield "value", _PROPERTIES[rule].format(path)
        elif rule in _MEMBERSHIP:
            yield self._membership(path, arguments["key"])
        elif rule == "HASATTR":
            yield "attribute", with_argument(path, arguments["attr"])
        elif rule == "NOT_PRESENT_IN_GENERIC_DICT":
            yield "entry", with_argument(f"{path}.__dict__", arguments["attr"])
        elif rule == "DUPLICATE_INPUT":
            yield "same as", with_argument(path, self._portable(arguments["source_b"].name))
        elif rule not in _TYPES:
            raise Uncacheable(f"Dynamo's {rule} guard on {path} holds only in this process")

    def _keys(self, path: str) -> Probe:
        """The keys of a table of hooks are counters of this process."""
        return "hooks in" if _HOOK_TABLE.fullmatch(path) else "keys of", path

    def _membership(self, path: str, key: object) -> Probe:
        if _HOOK_TABLE.fullmatch(path):
            hooks = re.sub(r"_(with_kwargs|always_called)(?=('\])?$)", "", path)
            return "value", f"hook_flags({path}, {hooks})"
        return (
            ("entry", with_argument(path, key))
            if type(key) in (str, int, bool, bytes, type(None))
            else ("keys of", path)
        )

    def _identity(self, path: str, value: Any) -> Iterator[Probe]:
        if isinstance(value, ModuleType):  # Each attribute that was read has a guard of its own.
            yield "module", path
        elif isinstance(value, type):
            yield from self._class(path, value, "object")
        elif isinstance(value, torch.Tensor):
            self._tensors[path] = None
            yield "identity of", path
            yield "tensor", with_argument(path, ((), ()))
            yield "marks of", with_argument(path, tensors.marks(value))
        elif isinstance(value, torch.optim.Optimizer):  # Dynamo guards its groups and its state.
            yield "identity of", path
        elif inspect.ismethod(value):
            yield from self._identity(f"{path}.__func__", value.__func__)
            yield from self._class(f"{path}.__self__", type(value.__self__), "type of")
        elif type(value) is FunctionType:
            yield "object", f"{path}.__code__"
            yield "globals of", path
            self._singletons[path] = None
            if self._part_that_counts(path, value) == path:
                yield "description of", path
        else:
            yield "object", path
            if not callable(value) and not isinstance(value, CodeType):
                self._singletons[path] = None

    def _part_that_counts(self, path: str, value: Any) -> str:
        """Dynamo guards each closure variable and default of a function that it inlines, and those may hold weights."""
        if inspect.ismethod(value):
            path, value = f"{path}.__func__", value.__func__
        is_inlined = type(value) is FunctionType and value.__code__ in self._only_inlined
        return f"{path}.__code__" if is_inlined else path

    def _class(self, path: str, cls: type, kind: str) -> Iterator[Probe]:
        yield kind, path
        if cls not in self._classes:
            self._classes.add(cls)
            path = f"type({path})" if kind == "type of" else path
            # Dynamo takes methods to be constant. This notices one that is replaced while the process runs.
            for depth, base in enumerate(cls.__mro__):
                for name, member in vars(base).items():
                    if (
                        type(member) is FunctionType
                        and member.__code__ in self._attempt.interpreted
                        and name.isidentifier()
                    ):
                        owner = path if getattr(cls, name) is member else f"{path}.__mro__[{depth}]"
                        yield "object", f"{owner}.{name}.__code__"

    def _tensor(self, guard: Any, path: str, tensor: torch.Tensor) -> Iterator[Probe]:
        if dynamo_guards.match_on_id_for_tensor(guard):
            yield from self._identity(path, tensor)
            return
        self._tensors[path] = None
        traced = self._attempt.output.input_source_to_sizes_strides[guard.originating_source]
        varying = [
            tuple(i for i, size in enumerate(traced[field]) if not _is_static(size)) for field in ("size", "stride")
        ]
        yield "tensor", with_argument(path, tuple(varying))
        yield "marks of", with_argument(path, tensors.marks(tensor))


def _is_static(size: Any) -> bool:
    return isinstance(size, int) or (size is not None and size.node.expr.is_number)
