"""Restates Dynamo's guards, and what it read without one, as dependencies that mean the same in any process.

Dynamo can save only guards that compare no identities. It drops the rest, which is how its own saved functions go
stale. Here a guard that has no translation makes the frame a bypass.
"""

import builtins
import functools
import importlib
import inspect
import math
import re
import sys
import weakref
from collections.abc import Container, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import AttrSource
from torch._library import opaque_object
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from graphpickle._compiler import Bypass
from graphpickle._compiler import trace_log as events
from graphpickle._compiler.dependency import Dependency
from graphpickle._compiler.dynamo.aliases import Aliases
from graphpickle._compiler.dynamo.ordering import Order
from graphpickle._compiler.dynamo.recorder import Attempt, is_built_in
from graphpickle._compiler.dynamo.sources import Sources, has_root
from graphpickle._compiler.guards import kinds, tensors
from graphpickle._compiler.introspect import values
from graphpickle._compiler.introspect.origins import find_module, is_toolchain, package_of
from graphpickle._torch.hooks import HOOK_TABLES

USES_IDS = "the traced code uses id() or hash(), which differ by process"

# Dynamo's guards by name. The first group is covered by the modes in every key, or by a bypass under those modes.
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
_FOLDED_FROM_FUNCTIONS = ("__name__", "__qualname__")  # Torch 2.11 reads these without a guard.
_HOOKS = "|".join(sorted(HOOK_TABLES))
_HOOK_TABLE = re.compile(rf".*(\.({_HOOKS})|\['({_HOOKS})'\])")
_HOOK_FLAG = re.compile(r"(.*_hooks_(?:with_kwargs|always_called)(?:'\])?)\[\d+\]")
_HOOK_NUMBER = re.compile(rf"list\((\w+\.)*keys\(({_HOOK_TABLE.pattern})\)\)\[\d+\]")


def frame_sources(local_values: dict[str, Any], scope: dict[str, Any]) -> Sources:
    return Sources(local_values, scope, _helpers())


@functools.cache
def _helpers() -> dict[str, Any]:
    """The names that sources may use besides `L` and `G`."""
    return {
        **SYMPY_INTERP,
        **dynamo_guards._get_closure_vars(),
        "math": math,
        "module": _module,
        "builtins": vars(builtins),
        "weakref": weakref.ref,
        "without_dynamo": torch.compiler.disable,
        "is_none": lambda value: value is None,
        "placement": lambda spec: (spec.mesh, spec.placements, spec.shard_order, spec.tensor_meta.dtype),
        "shared_memory": values.shared_memory,
        "folded": tensors.folded,
        "first_of_each": values.first_of_each,
        "guarded_part": _guarded_part,
        "hook_flags": lambda flags, hooks: tuple(number in flags for number in hooks),
    }


def _module(name: str) -> ModuleType:
    """A new top-level module is never imported: it may be the main script of the program that wrote the manifest."""
    module = find_module(name)
    if module is None and not is_toolchain(name) and package_of(name) not in sys.modules:
        raise LookupError(name)
    return module or importlib.import_module(name)


def _guarded_part(value: Any) -> object:
    guard = getattr(opaque_object.get_opaque_obj_info(type(value)), "guard_fn", None)
    return value if values.essence(value) else guard and tuple(guard(value))


class Translator:
    def __init__(
        self, attempt: Attempt, sources: Sources, aliases: Aliases, ran: set[CodeType], keywords: str | None
    ) -> None:
        """`ran` is code that really ran, so nothing guards what it read. `keywords` names the frame's `**kwargs`."""
        self._attempt, self._sources, self._portable = attempt, sources, aliases.replaced_in
        self._only_inlined = attempt.interpreted - ran
        # The bytecode after a graph break may rebuild the keyword arguments in the order of the trace.
        is_blind = attempt.reached_the_end and Order.KEYWORDS not in attempt.order.used
        self._unordered = f"L[{keywords!r}]" if is_blind else None
        self._tensors: dict[str, None] = {}
        self._singletons: dict[str, None] = {}
        self._classes: set[type] = set()

    def guards(self) -> list[Dependency]:
        found: list[Dependency] = []
        for guard in sorted(self._attempt.guards, key=lambda guard: (len(guard.name), guard.name)):
            found += self._translate(guard)
        for source in sorted(self._portable(source.name) for source in self._attempt.output.guard_on_key_order):
            found.append(self._keys(source))
        return found + [kinds.Aliasing(tuple(sources)) for sources in (self._tensors, self._singletons) if sources]

    def shape_guards(self, mutates_inputs: bool) -> list[Dependency]:
        """The conditions on symbolic sizes and floats, the backend's among them, and on how inputs overlap."""
        shape_env = self._attempt.output.shape_env
        fakes = shape_env.tracked_fakes or []
        conditions = shape_env.produce_guards(
            [fake.fake for fake in fakes],
            [fake.source for fake in fakes],
            input_contexts=[fake.symbolic_context for fake in fakes],
            source_ref=lambda source: source.name,
            ignore_static=True,
        )
        found: list[Dependency] = [kinds.Condition(self._portable(condition)) for condition in conditions]
        return [*found, kinds.MemoryOverlap(tuple(self._tensors))] if mutates_inputs else found

    def unguarded(self, names: Container[str]) -> Iterator[object]:
        """Log events for what no guard says of the values that Dynamo wrapped. `names` are those in the traced code."""
        for name in filter(names.__contains__, tensors.FOLDED):
            yield from (events.Needs(kinds.Description(f"folded({source}, {name!r})")) for source in self._tensors)
        if "_base" in names and self._tensors:
            with_bases = ", ".join(f"{source}, {source}._base" for source in self._tensors)
            yield events.Needs(kinds.Description(f"first_of_each({with_bases})"))
        if Order.ADDRESSES in self._attempt.order.used:
            yield events.Refused("the trace iterates over a set of objects, whose order differs by process")
        if Order.IDS in self._attempt.order.used:
            yield events.Refused(USES_IDS)
        if Order.HASH_SEED in self._attempt.order.used:
            yield events.IteratedSet()
        guarded = {guard.name for guard in self._attempt.guards}
        for name, (value, tracker) in self._attempt.wrapped.items():
            if has_root(name) or "__import__" in name:  # Otherwise the trace made it.
                for found in self._unguarded(self._portable(name), value, tracker, name in guarded, names):
                    yield events.Needs(found) if isinstance(found, Dependency) else found

    def live_tensor(self, source: Any, tensor: torch.Tensor) -> tuple[str, list[Dependency]]:
        """The source of a tensor that the graph is bound to, and its guards."""
        if source is None or not has_root(source.name):
            raise Bypass("its graph holds a tensor that has no source")
        portable = self._portable(source.name)
        return portable, list(self._identity(portable, tensor))

    def _unguarded(
        self, source: str, value: Any, tracker: Any, is_guarded: bool, names: Container[str]
    ) -> Iterator[object]:
        if isinstance(value, set | frozenset) and Order.HASH_SEED in self._attempt.order.used:
            yield kinds.IterationOrder(source)
        if self._attempt.order.lists_names and not values.is_immutable(value):
            yield events.Listed(source)
        if _HOOK_FLAG.fullmatch(source):
            yield self._membership(source.rpartition("[")[0], None)
        elif values.is_immutable(value):
            if not is_guarded and is_built_in(tracker) and not _HOOK_NUMBER.fullmatch(source):
                yield kinds.Description(source)
        elif _HOOK_TABLE.fullmatch(source):
            yield kinds.Length(source)
        elif value is sys.modules:
            yield events.ReadImports()
        elif isinstance(value, ModuleType) and is_toolchain(value.__name__):
            yield from [] if values.is_operator_namespace(value) else [events.HeldLibrary(value.__name__)]
        elif isinstance(value, type) or inspect.isroutine(value):
            if not is_guarded:
                yield kinds.Description(self._part_that_counts(source, value))
            if type(value) is FunctionType and not is_toolchain(value.__module__):
                yield events.Searched(source)
                yield from (kinds.Description(f"{source}.{name}") for name in _FOLDED_FROM_FUNCTIONS if name in names)
        else:
            if not is_guarded:
                yield kinds.Description(f"len({source})" if type(value) in (list, tuple) else f"type({source})")
            if type(value) not in (list, tuple) and not source.endswith(tensors.MODULE_TABLES):
                yield events.Searched(source)

    def _translate(self, guard: Any) -> Iterator[Dependency]:
        rule, origin = guard.create_fn_name(), guard.originating_source
        arguments = dict(getattr(guard.create_fn, "keywords", {}))
        if rule in _GLOBAL_STATE:
            return
        if rule == "HASATTR" and "attr" not in arguments:  # Torch 2.11 guards the attribute, not its owner.
            attribute: Any = origin if isinstance(origin, AttrSource) else origin.base
            origin, arguments["attr"] = attribute.base, attribute.member
        source = self._portable(origin.name)
        if flag := _HOOK_FLAG.fullmatch(source):
            yield self._membership(flag[1], None)
            return
        value = self._sources.value(source)
        if rule in _ALSO_BY_TYPE:
            yield from self._class(kinds.TypeOf(source), type(value))
            if not isinstance(value, _WITHOUT_IDENTITY) and not source.endswith(tensors.MODULE_TABLES):
                self._singletons[source] = None  # The trace may have compared these with `is`.
        if rule == "TENSOR_MATCH":
            yield from self._tensor(guard, source, value)
        elif rule in _IDENTITIES or (rule in _VALUES and isinstance(value, CodeType | type)):
            yield from self._identity(source, value)
        elif rule in _VALUES:
            yield kinds.HookId(source) if _HOOK_NUMBER.fullmatch(source) else kinds.Value(source)
        elif rule in _KEYS:
            yield self._keys(source)
        elif rule in _LENGTHS:
            yield kinds.Length(source)
        elif rule in _PROPERTIES:
            yield kinds.Value(_PROPERTIES[rule].format(source))
        elif rule in _MEMBERSHIP:
            yield self._membership(source, arguments["key"])
        elif rule == "HASATTR":
            yield kinds.HasAttribute(source, arguments["attr"])
        elif rule == "NOT_PRESENT_IN_GENERIC_DICT":
            yield kinds.Contains(f"{source}.__dict__", repr(arguments["attr"]))
        elif rule == "DUPLICATE_INPUT":
            yield kinds.SameObject(source, self._portable(arguments["source_b"].name))
        elif rule not in _TYPES:
            raise Bypass(f"Dynamo's {rule} guard on {source} holds only in this process")

    def _keys(self, source: str) -> Dependency:
        if _HOOK_TABLE.fullmatch(source):
            return kinds.HookIds(source)
        return kinds.KeywordNames(source) if source == self._unordered else kinds.Keys(source)

    def _membership(self, source: str, key: object) -> Dependency:
        if _HOOK_TABLE.fullmatch(source):
            hooks = re.sub(r"_(with_kwargs|always_called)(?=('\])?$)", "", source)
            return kinds.Value(f"hook_flags({source}, {hooks})")
        is_plain = type(key) in (str, int, bool, bytes, type(None))
        return kinds.Contains(source, repr(key)) if is_plain else kinds.Keys(source)

    def _identity(self, source: str, value: Any) -> Iterator[Dependency]:
        if isinstance(value, ModuleType):
            yield kinds.ModuleIdentity(source)
        elif isinstance(value, type):
            yield from self._class(kinds.Identity(source), value)
        elif isinstance(value, torch.Tensor):
            self._tensors[source] = None
            yield from (kinds.WeakIdentity(source), kinds.TensorMatch(source))
            yield kinds.TensorMarks(source, *tensors.marks(value))
        elif isinstance(value, torch.optim.Optimizer):  # Dynamo guards its groups and its state.
            yield kinds.WeakIdentity(source)
        elif inspect.ismethod(value):
            yield from self._identity(f"{source}.__func__", value.__func__)
            yield from self._class(kinds.TypeOf(f"{source}.__self__"), type(value.__self__))
        elif type(value) is FunctionType:
            yield from (kinds.Identity(f"{source}.__code__"), kinds.FunctionGlobals(source))
            self._singletons[source] = None
            if not (part := self._part_that_counts(source, value)).endswith(".__code__"):
                yield kinds.Description(part)
        else:
            yield kinds.Identity(source)
            if isinstance(value, torch.nn.Module) or not (callable(value) or isinstance(value, CodeType)):
                self._singletons[source] = None

    def _part_that_counts(self, source: str, value: Any) -> str:
        """Only the code of an inlined function. Dynamo guards its closure and defaults, which may hold weights."""
        if inspect.ismethod(value):
            return self._part_that_counts(f"{source}.__func__", value.__func__)
        if type(value) is FunctionType and inspect.isroutine(original := values.compiled_original(value)):
            return self._part_that_counts(f"{source}._torchdynamo_orig_callable", original)
        is_inlined = type(value) is FunctionType and value.__code__ in self._only_inlined
        return f"{source}.__code__" if is_inlined else source

    def _class(self, guard: kinds.TypeOf | kinds.Identity, cls: type) -> Iterator[Dependency]:
        yield guard
        if cls in self._classes:
            return
        self._classes.add(cls)
        source = f"type({guard.source})" if type(guard) is kinds.TypeOf else guard.source
        # Dynamo takes methods to be constant. This notices one that is replaced while the process runs.
        for depth, base in enumerate(cls.__mro__):
            for name, member in vars(base).items():
                if (
                    type(member) is FunctionType
                    and member.__code__ in self._attempt.interpreted
                    and name.isidentifier()
                ):
                    owner = source if getattr(cls, name) is member else f"{source}.__mro__[{depth}]"
                    yield kinds.Identity(f"{owner}.{name}.__code__")

    def _tensor(self, guard: Any, source: str, tensor: torch.Tensor) -> Iterator[Dependency]:
        if dynamo_guards.match_on_id_for_tensor(guard):
            yield from self._identity(source, tensor)
            return
        self._tensors[source] = None
        traced = self._attempt.output.input_source_to_sizes_strides[guard.originating_source]
        dynamic = [tuple(i for i, n in enumerate(traced[field]) if not _is_static(n)) for field in ("size", "stride")]
        yield kinds.TensorMatch(source, *dynamic)
        yield kinds.TensorMarks(source, *tensors.marks(tensor))


def _is_static(size: Any) -> bool:
    return isinstance(size, int) or (size is not None and size.node.expr.is_number)
