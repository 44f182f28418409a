"""Dynamo's guards, restated as Python expressions that mean the same in any process.

Dynamo can save only guards that compare no identities, and drops the rest, which is how its own saved functions go
stale. Here every guard becomes an expression over `L` (the call) and `G` (the globals), and one of these kinds:

- "object": the value counts, and the same object is taken to be unchanged.
- "value": the value counts, and is described anew unless it is immutable.
- "property": the expression makes plain data, which `==` compares.
- "condition": the expression has to be true.
"""

import functools
import importlib
import inspect
import math
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import AttrSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from graphpickle.cache.keys.torch_private import values as compile_values
from graphpickle.cache.keys.torch_private.values import Uncacheable

Check = tuple[str, str]
KINDS = ("object", "value", "property", "condition")

# The key holds these as modes, or refuses to cache under them.
_GLOBAL_STATE = {"GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE"}
_GLOBAL_STATE |= {"DUAL_LEVEL", "FUNCTORCH_STACK_MATCH", "AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE"}
_GLOBAL_STATE |= {"FX_ANNOTATION", "SHAPE_ENV"}
_IDENTITIES = {"ID_MATCH", "NN_MODULE", "FUNCTION_MATCH", "CLASS_MATCH", "BUILTIN_MATCH", "MODULE_MATCH"}
_IDENTITIES |= {"CLOSURE_MATCH", "FUNCTION_CODE_MATCH"}
_VALUES = {"CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "CONSTANT_SUBCLASS_MATCH"}
_VALUES |= {"NATIVE_METHOD_MATCH", "RANGE_ITERATOR_MATCH", "COUNT_ITERATOR_MATCH"}
_KEYS = {"DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", "ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"}
_PROPERTIES = {
    "SEQUENCE_LENGTH": "len({0})",
    "EMPTY_NN_MODULE_HOOKS_DICT": "len({0})",
    "TUPLE_ITERATOR_LEN": "{0}.__length_hint__()",
    "LIST_REVERSEITERATOR_LEN": "{0}.__length_hint__()",
    "NOT_NONE_MATCH": "{0} is None",
    "WEAKREF_ALIVE": "{0} is None",
    "HASATTR": "hasattr({0}, {attr!r})",
    "NOT_PRESENT_IN_GENERIC_DICT": "{attr!r} in {0}.__dict__",
    "DISPATCH_KEY_SET_MATCH": "{0}.raw_repr()",
    "COW_TENSOR_MATCH": "torch._C._is_cow_tensor({0})",
    "FAKE_TENSOR_MATCH": "torch._C._is_fake_tensor({0})",
    "NO_TANGENT_MATCH": "torch.autograd.forward_ad.unpack_dual({0}).tangent is None",
}
_MEMBERSHIP = {"DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"}
_ALSO_BY_TYPE = {"TYPE_MATCH", "SEQUENCE_LENGTH", "TUPLE_ITERATOR_LEN", "LIST_REVERSEITERATOR_LEN", "TENSOR_MATCH"}
_WITHOUT_IDENTITY = (int, float, complex, str, bytes, tuple, frozenset, type(None), torch.Tensor)
_MODULE_TABLES = ("._modules", "._parameters", "._buffers")


@functools.cache
def helpers() -> dict[str, Any]:
    """The names that expressions may use besides `L` and `G`."""
    return {
        **SYMPY_INTERP,
        **dynamo_guards._get_closure_vars(),
        "math": math,
        "module": importlib.import_module,
        "builtins": vars(importlib.import_module("builtins")),
        "kind_of": compile_values.tensor_kind,
        "same_objects": compile_values.first_of_each,
        "shared_memory": compile_values.shared_memory,
        "marks_allow": _marks_allow,
        "fixed": _fixed,
        "keys": _keys,
        "home_of": _home_of,
    }


def _fixed(sizes: tuple[int, ...], dynamic: tuple[int, ...]) -> tuple[int | None, ...]:
    return tuple(None if index in dynamic else size for index, size in enumerate(sizes))


def _keys(mapping: Any) -> tuple[Any, ...]:
    return tuple(dict.keys(mapping) if type(mapping) is dict else mapping.keys())


def _home_of(function: FunctionType, scope: dict[str, Any]) -> str | None:
    """Equal code reads other globals in another module."""
    return None if function.__globals__ is scope else function.__globals__.get("__name__", "")


def _marks_allow(tensor: torch.Tensor, marks: tuple[str, ...]) -> bool:
    """An input without marks may use any variant; a marked one needs a variant compiled for its marks."""
    return not tensor.__dict__ or set(compile_values.shape_marks(tensor)).issubset(marks)


class GuardTranslator:
    """`portable` rewrites Dynamo's aliases in an expression. `evaluate` takes an expression as Dynamo wrote it."""

    def __init__(self, output: Any, evaluate: Callable[[str], Any], traced: set[CodeType], run: set[CodeType]) -> None:
        self._output, self._evaluate, self._traced, self._run = output, evaluate, traced, run
        self._tensors: dict[str, None] = {}
        self._singletons: dict[str, None] = {}
        self._classes: set[type] = set()

    def checks(self) -> list[Check]:
        found: list[Check] = []
        for guard in sorted(self._output.guards, key=lambda guard: (len(guard.name), guard.name)):
            found += self._translate(guard)
        found += [("property", f"keys({source.name})") for source in self._output.guard_on_key_order]
        found += [("property", f"same_objects({', '.join(names)})") for names in (self._tensors, self._singletons)]
        return found

    def checks_after_backend(self, mutates_inputs: bool) -> list[Check]:
        """The backend may have narrowed the symbolic sizes, or relied on how inputs overlap."""
        shape_env = self._output.shape_env
        fakes = shape_env.tracked_fakes or []
        conditions = shape_env.produce_guards(
            [fake.fake for fake in fakes],
            [fake.source for fake in fakes],
            input_contexts=[fake.symbolic_context for fake in fakes],
            source_ref=lambda source: source.name,
            ignore_static=True,
        )
        found = [("condition", condition) for condition in conditions]
        if mutates_inputs:
            found.append(("property", f"shared_memory({', '.join(self._tensors)})"))
        return found

    def _translate(self, guard: Any) -> Iterator[Check]:
        rule, name = guard.create_fn_name(), guard.name
        arguments = dict(getattr(guard.create_fn, "keywords", {}))
        if rule in _GLOBAL_STATE:
            return
        source = guard.originating_source
        if rule == "HASATTR" and "attr" not in arguments:  # Older versions guard the attribute, not its owner.
            source = source if isinstance(source, AttrSource) else source.base
            name, arguments["attr"] = source.base.name, source.member
        value = self._evaluate(name)
        if rule in _ALSO_BY_TYPE:
            yield from self._class(f"type({name})", type(value))
        if rule in _ALSO_BY_TYPE and not isinstance(value, _WITHOUT_IDENTITY) and not name.endswith(_MODULE_TABLES):
            self._singletons[name] = None  # The trace may have compared these with `is`.
        if rule == "TENSOR_MATCH":
            yield from self._tensor(guard, value)
        elif rule in _IDENTITIES or (rule in _VALUES and isinstance(value, CodeType | type)):
            yield from self._identity(name, value)
        elif rule in _VALUES:
            yield "value", name
        elif rule in _KEYS:
            yield "property", f"keys({name})"
        elif rule in _PROPERTIES:
            yield "property", _PROPERTIES[rule].format(name, **arguments)
        elif rule in _MEMBERSHIP:
            yield self._membership(name, value, arguments["key"])
        elif rule == "DUPLICATE_INPUT":
            yield "condition", f"{name} is {arguments['source_b'].name}"
        elif rule == "DICT_VERSION":
            yield "value", name
        elif rule == "TENSOR_SUBCLASS_METADATA_MATCH":
            yield "value", f"{name}.__tensor_flatten__()[1]"
        elif rule != "TYPE_MATCH":
            raise Uncacheable(f"Dynamo's {rule} guard on {name} holds only in this process")

    def _membership(self, name: str, container: Any, key: object) -> Check:
        if type(key) not in (str, int, bool, bytes, type(None)):
            return "property", f"keys({name})" if hasattr(container, "keys") else f"frozenset({name})"
        # A subclass's own __contains__ was traced; the guard is about what lies beneath it.
        base = next((base for base in (dict, set) if isinstance(container, base) and type(container) is not base), None)
        return "property", f"{base.__name__}.__contains__({name}, {key!r})" if base else f"{key!r} in {name}"

    def _identity(self, name: str, value: Any) -> Iterator[Check]:
        if isinstance(value, ModuleType):  # Each attribute that was read has a guard of its own.
            yield "property", f"{name}.__name__"
        elif isinstance(value, type):
            yield from self._class(name, value)
        elif type(value) is FunctionType and value.__code__ in self._traced and value.__code__ not in self._run:
            # So has each closure variable and default of an inlined function, and those may hold weights.
            yield "object", f"{name}.__code__"
            yield "property", f"home_of({name}, G)"
        elif inspect.ismethod(value):
            yield from self._identity(f"{name}.__func__", value.__func__)
            yield from self._class(f"type({name}.__self__)", type(value.__self__))
        else:
            yield "object", name
            if not callable(value) and not isinstance(value, CodeType):
                self._singletons[name] = None

    def _class(self, name: str, cls: type) -> Iterator[Check]:
        yield "object", name
        if cls not in self._classes:
            self._classes.add(cls)
            # Dynamo takes methods to be constant. This notices one that is replaced while the process runs.
            for depth, base in enumerate(cls.__mro__):
                for attribute, member in vars(base).items():
                    if type(member) is FunctionType and member.__code__ in self._traced and attribute.isidentifier():
                        owner = name if getattr(cls, attribute) is member else f"{name}.__mro__[{depth}]"
                        yield "object", f"{owner}.{attribute}.__code__"

    def _tensor(self, guard: Any, tensor: torch.Tensor) -> Iterator[Check]:
        name = guard.name
        if dynamo_guards.match_on_id_for_tensor(guard):
            yield from self._identity(name, tensor)
            return
        compile_values.tensor_geometry(tensor)
        self._tensors[name] = None
        yield "property", f"kind_of({name})"
        traced = self._output.input_source_to_sizes_strides[guard.originating_source]
        for field, expression in (("size", f"{name}.shape"), ("stride", f"{name}.stride()")):
            dynamic = tuple(index for index, size in enumerate(traced[field]) if not _is_static(size))
            yield "property", f"fixed({expression}, {dynamic})" if dynamic else expression
        if not isinstance(tensor, torch.nn.Parameter):
            yield "condition", f"marks_allow({name}, {tuple(compile_values.shape_marks(tensor))})"


def _is_static(size: Any) -> bool:
    return isinstance(size, int) or (size is not None and size.node.expr.is_number)
