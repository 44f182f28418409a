"""Whether two graphs are the same and, if not, where they differ. It reads the objects and never a payload.

One walk pairs the two objects' parts. The comparison for a pair's class yields findings, and further pairs.
"""

import enum
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.export import ExportedProgram
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.fx.traceback import NodeSource
from torch.utils.hooks import RemovableHandle

from graphpickle._targets.names import stable_name
from graphpickle._torch.closures import describe_closure
from graphpickle._torch.made_targets import describe_target
from graphpickle._torch.modes import keeping_switches
from graphpickle._torch.operators import OPERATOR_TYPES
from graphpickle.compiled.program import CompiledProgram
from graphpickle.errors import UsageError
from graphpickle.tools.compare import graphs, symbols, tensors, values
from graphpickle.tools.compare.torch_private import parts
from graphpickle.tools.compare.torch_private.tensor_parts import plain_number, without_modes
from graphpickle.tools.compare.walk import Finding, Pair, Place, Steps, Walk, by_key, show, unequal

T = TypeVar("T")
Comparison = Callable[[Walk, Pair], Steps]

_REPEATS_SHOWN = 10
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = frozenset({type(None), bool, int, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme})
_UNIQUE = (type, enum.Enum, types.ModuleType, types.BuiltinFunctionType, types.MethodDescriptorType)
_SHARED_ANYWHERE = (torch.Tensor, nn.Module, fx.Graph, ExportedProgram)
_SAME_AS: dict[type, type] = {immutable_list: list, immutable_dict: dict}


def node_kinds(gm: fx.GraphModule | fx.Graph | ExportedProgram) -> list[tuple[str, str]]:
    """List what a graph's nodes do, by names that hold in any process. Subgraphs are not entered.

    Args:
        gm: A GraphModule, Graph or ExportedProgram.

    Returns:
        The op and the dotted name of the target of each node, in order.

    Raises:
        UsageError: `gm` is none of those.
    """
    graph = gm if isinstance(gm, fx.Graph) else getattr(gm, "graph", None)
    if not isinstance(graph, fx.Graph):
        raise UsageError(
            f"node_kinds takes a GraphModule, Graph or ExportedProgram, not {show(gm)}",
            remedy="Capture a model first, with torch.fx.symbolic_trace or torch.export.export.",
        )
    return [(node.op, stable_name(node.target)) for node in graph.nodes]


def differences(a: object, b: object, *, meta: bool = True) -> list[str]:
    """List how two objects differ, in structure, types, sharing and the bits of their values.

    Args:
        a: A graph, program, module or tensor, or containers of those and plain values.
        b: Another.
        meta: False passes over `node.meta` and `gm.meta`.

    Returns:
        One line for each difference, starting with its path; empty when the two are the same. A difference that
        recurs in many nodes or items is shown ten times and then counted.
    """
    return keeping_switches(lambda: _differences(a, b, meta))


def _differences(a: object, b: object, meta: bool) -> list[str]:
    lines: list[str] = []
    counts: Counter[tuple[str, ...]] = Counter()
    summaries: dict[tuple[str, ...], int] = {}
    with without_modes():
        for place, text in _findings(Walk(meta), Pair(Place(None, "root"), a, b)):
            steps = place.steps()
            pattern = _pattern(steps)
            counts[pattern] += 1
            if counts[pattern] <= _REPEATS_SHOWN:
                summaries[pattern] = len(lines)
                lines.append(f"{''.join(steps)}: {text}")
    for pattern, last in summaries.items():
        if counts[pattern] > _REPEATS_SHOWN:
            lines[last] += f" (and {counts[pattern] - _REPEATS_SHOWN:,} more like it)"
    return lines


def _pattern(steps: list[str]) -> tuple[str, ...]:
    """A path without its node names and positions."""
    pattern, before = [], ""
    for step in filter(None, steps):
        picks_one_of_many = step.startswith("[") and (before in (".graph", "root") or step[1:-1].isdigit())
        pattern.append("[]" if picks_one_of_many else step)
        before = step
    return tuple(pattern)


def _findings(walk: Walk, root: Pair) -> Iterator[Finding]:
    stack = [_compare(walk, root)]
    while stack:
        step = next(stack[-1], None)
        if step is None:
            stack.pop()
        elif isinstance(step, Finding):
            yield step
        elif not _plainly_equal(step.a, step.b):
            stack.append(_compare(walk, step))


def _plainly_equal(a: object, b: object) -> bool:
    return type(a) is type(b) and (type(a) in _PLAIN or type(a) is str) and a == b


def _compare(walk: Walk, pair: Pair) -> Steps:
    pair = Pair(pair.place, plain_number(pair.a), plain_number(pair.b))
    place, a, b = pair
    if _are_operators(a, b) or (place.in_metadata and _is_provenance(a, b)):
        if a is not b and stable_name(a) != stable_name(b):
            yield unequal(place, a, b)
        return
    if callable(a) and (first := _closure_parts(a)) and (second := _closure_parts(b)):
        yield Pair(place.value_at(""), first, second)  # One may be the stand-in that a load makes for the other.
        return
    cls = _class_of(a)
    if cls is not _class_of(b):
        both_held = isinstance(a, _SHARED_ANYWHERE) and isinstance(b, _SHARED_ANYWHERE)
        yield unequal(place.at(".__class__"), cls, _class_of(b)) if both_held else unequal(place, a, b)
    elif cls in _PLAIN or issubclass(cls, _UNIQUE):
        if a != b:
            yield unequal(place, a, b)
    elif not (a is b and isinstance(a, types.FunctionType)) and walk.is_new(pair):
        if isinstance(a, _SHARED_ANYWHERE) or (not place.by_value and _is_mutable(a) and _is_mutable(b)):
            yield from walk.sharing(pair)
        yield from _comparison_for(cls)(walk, pair)


def _closure_parts(function: object) -> tuple[object, ...] | None:
    return describe_closure(function) or describe_target(function) or parts.compiled_code(function)


def _are_operators(a: object, b: object) -> bool:
    """Export leaves copies of operators in metadata, so their names decide."""
    return isinstance(a, OPERATOR_TYPES) and isinstance(b, OPERATOR_TYPES)


def _is_provenance(a: object, b: object) -> bool:
    """Metadata may hold a class or function by its name alone."""
    if isinstance(a, str) != isinstance(b, str):
        return callable(a) or callable(b)
    return issubclass(type(a), type) and issubclass(type(b), type)


def _is_mutable(value: object) -> bool:
    return type(value).__hash__ in (None, object.__hash__) and not callable(value) and type(value) is not slice


def _class_of(value: object) -> type:
    if isinstance(value, nn.Module):
        return parts.module_class(value)
    if isinstance(value, parts.TreeSpec):
        return parts.TreeSpec
    return _SAME_AS.get(type(value), type(value))


def _by_parts(parts_of: Callable[[T], dict[str, object]]) -> Comparison:
    return lambda walk, pair: by_key(pair.place.value_at(""), parts_of(pair.a), parts_of(pair.b))


def _compare_programs(walk: Walk, pair: Pair) -> Steps:
    def step(place: Place, name: str) -> Place:
        return place.examples_at(name) if name == ".example_inputs" else place.at(name)

    return by_key(pair.place.value_at(""), parts.program_parts(pair.a), parts.program_parts(pair.b), step)


def _compiled_parts(compiled: CompiledProgram) -> dict[str, object]:
    kernel_sets = [(built_for, read()) for built_for, read in compiled.kernel_sets()]
    return {".program": compiled.program, ".kernel_sets()": kernel_sets}


_COMPARISONS: tuple[tuple[type | tuple[type, ...], Comparison], ...] = (
    (fx.Node, graphs.compare_node_references),
    ((list, tuple), values.compare_sequences),
    (dict, values.compare_dicts),
    ((set, frozenset), values.compare_sets),
    ((str, bytes), values.compare_texts),
    ((float, complex), values.compare_numbers),
    (types.FunctionType, values.compare_functions),
    (torch.Tensor, tensors.compare_tensors),
    (torch.UntypedStorage, tensors.compare_storages),
    (_SYMBOLIC, symbols.compare_symbolic_numbers),
    (nn.Module, graphs.compare_modules),
    (fx.Graph, graphs.compare_graphs),
    (ExportedProgram, _compare_programs),
    (CompiledProgram, _by_parts(_compiled_parts)),
    (parts.TreeSpec, _by_parts(parts.tree_spec_parts)),
    (NodeSource, graphs.compare_node_sources),
    (RemovableHandle, _by_parts(parts.hook_handle_parts)),
    (torch.ScriptObject, _by_parts(parts.script_object_parts)),
    (parts.FakeScriptObject, _by_parts(parts.fake_object_parts)),
    (DeviceMesh, _by_parts(parts.mesh_parts)),
    (np.ndarray, tensors.compare_arrays),
)


def _comparison_for(cls: type) -> Comparison:
    for kinds, comparison in _COMPARISONS:
        if issubclass(cls, kinds):
            return comparison
    if torch.distributed.is_available() and issubclass(cls, torch.distributed.ProcessGroup):
        return _by_parts(parts.group_parts)
    if cls.__name__ == "DTensorSpec":  # Importing it would take a second.
        return _by_parts(parts.dtensor_spec_parts)
    sympy = sys.modules.get("sympy")  # If it was never imported, this is none of its expressions.
    if sympy is not None and issubclass(cls, sympy.Basic):
        return symbols.compare_expressions
    return values.compare_objects
