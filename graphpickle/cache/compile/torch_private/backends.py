"""Running a torch.compile backend so that its result can be stored, and bringing such a result back."""

import contextlib
import copy
import dataclasses
import importlib
import random
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.compiler.config
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.utils import get_metrics_context
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._guards import TracingContext, tracing
from torch._inductor.output_code import CompiledFxGraph
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphpickle.cache.compile.torch_private.kernels import Libraries, extract_kernels, load_kernels
from graphpickle.cache.keys.torch_private.values import Uncacheable, graph_nodes

_STORABLE_RESULT = {
    "bypass_autograd_cache_key": True,
    "bundled_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,
    # The backward is compiled before it is known whether the caller will retain the graph.
    "donated_buffer": False,
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
}
# Their nodes refer to kernels and functions by position in a table of this process.
_SIDE_TABLE_OPERATORS = ("triton_kernel_wrapper", "flat_apply", "invoke_leaf_function", "inductor_compiled_code")


class Backend:
    def __init__(self, backend: Any, mode: str | None, options: dict[str, Any] | None, dynamic: bool | None) -> None:
        if backend is None:
            backend = getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
        self.choice = backend
        """The name of one of torch's backends, or else the backend itself."""
        self._compiler: Any
        if backend == "inductor":
            self._compiler = torch._TorchCompileInductorWrapper(mode, options and dict(options), dynamic)
        else:
            self._compiler = torch._TorchCompileWrapper(backend, mode, options, dynamic)
            function = self._compiler.compiler_fn
            if not isinstance(backend, str) or not function.__module__.startswith("torch."):
                self.choice = function
        self._inductor_settings = getattr(self._compiler, "config", {})

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return self._compiler(graph, inputs)

    def compile_storable(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        # Inductor needs no forcing, and a backend whose result torch cannot save fails when forced.
        force = self.choice == "aot_eager" and can_store_aot_eager()
        with (
            torch._functorch.config.patch({**_STORABLE_RESULT, "force_autograd_cache": force}),
            _no_autograd_cache_hits(),
        ):
            compiled = self._compiler(graph, inputs)
            if entry := _autograd_entry(compiled):
                entry.runtime_metadata.bw_donated_idxs = []  # At run time, torch takes None for "some".
        return compiled

    def require_storable(self, graph: torch.fx.GraphModule | None) -> None:
        if self._inductor_settings.get("freezing", torch._inductor.config.freezing) and not torch.is_grad_enabled():
            raise Uncacheable("freezing builds the weights into the compiled code")
        if torch.compiler.config.force_disable_caches:
            raise Uncacheable("torch.compiler.config.force_disable_caches is set")
        for node in graph_nodes(graph):
            if node.op == "call_module":
                raise Uncacheable(f"Dynamo keeps the module {node.target} inside the graph")
            operator = node.target.name() if isinstance(node.target, torch._ops.HigherOrderOperator) else ""
            if operator.startswith(_SIDE_TABLE_OPERATORS):
                raise Uncacheable(f"{operator} refers to code by a number of this process")

    def restore(self, stored: "Bundle | CustomResult") -> Callable[..., Any]:
        if isinstance(stored, CustomResult):
            return stored.kind.deserialize_compile_artifacts(stored.data)
        load_kernels(stored.libraries)
        # A context of its own, since the present one may be that of a trace with other symbols.
        context = TracingContext(FakeTensorMode(shape_env=ShapeEnv()))
        with torch._inductor.config.patch(self._inductor_settings), get_metrics_context(), tracing(context):
            return deserialize_bundled_cache_entry(stored.entry)


@dataclasses.dataclass
class Bundle:
    """AOTAutograd's forward, backward and wrappers."""

    entry: Any
    libraries: Libraries


class CpuGraph:
    """Stands in for a CompiledFxGraph, which torch would load by a route that imports the whole compiler."""

    def __init__(self, graph: Any) -> None:
        self.graph, self._boxed_call = graph, True

    def post_compile(self, inputs: Any, constants: Any, options: Any) -> None:
        self.graph.after_deserialization(constants)
        self.graph.post_compile(inputs, constants, options)

    def __call__(self, inputs: list[Any]) -> Any:
        return self.graph.current_callable(inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("graph"), name)


@dataclasses.dataclass
class CustomResult:
    kind: Any
    data: bytes


def can_store_aot_eager() -> bool:
    return hasattr(importlib.import_module("torch._dynamo.backends.debugging"), "AOTEagerOutputCode")


def storable_form(compiled: Any) -> Bundle | CustomResult | torch.fx.GraphModule:
    for candidate in (compiled, getattr(compiled, "__self__", None), getattr(compiled, "graph_module", None)):
        if isinstance(candidate, torch.fx.GraphModule):
            return candidate
    if entry := copy.copy(_autograd_entry(compiled)):
        return _bundle(entry)
    if isinstance(compiled, SerializableCallable):
        return CustomResult(type(compiled), type(compiled).serialize_compile_artifacts(compiled))
    raise Uncacheable("the backend's result cannot be saved")


def _bundle(entry: Any) -> Bundle:
    libraries: Libraries = {}
    for field in ("compiled_fw", "compiled_bw"):
        if (part := copy.copy(getattr(entry, field))) is None:
            continue
        setattr(entry, field, part)
        if isinstance(part.result, CompiledFxGraph):
            part.pre_save()  # It works on a copy.
            libraries |= extract_kernels(part.result)
            if set(part.result.device_types) <= {"cpu"}:
                part.result = CpuGraph(part.result)
        elif (graph := getattr(part.result, "gm", None)) is not None:
            # Torch's own attempt to save it has failed, as it does over local classes in the metadata.
            for node in graph_nodes(graph):
                node.meta = {key: value for key, value in node.meta.items() if key == "val"}
            part.pre_save()
    return Bundle(entry, libraries)


@contextlib.contextmanager
def _no_autograd_cache_hits() -> Iterator[None]:
    """AOTAutograd makes a storable result only with its own cache on, and a hit there can be stale.

    Its key overlooks a custom operator's backward, and where it has no key it draws one from `random`, which a seeded
    program repeats for another graph. A fresh tag and a fresh seed rule out both.
    """
    state = random.getstate()
    random.seed()
    try:
        with torch.compiler.config.patch(cache_key_tag=secrets.token_hex(16)):  # type: ignore[attr-defined]
            yield
    finally:
        random.setstate(state)


def _autograd_entry(compiled: Any) -> Any:
    serialize = getattr(compiled, "serialize", None)
    return serialize and serialize()


def count_overlap_guards() -> int:
    """How many guards AOTAutograd has added to the present trace."""
    return len(TracingContext.get().guards_context.aotautograd_guards)


def size_conditions(inputs: list[Any]) -> str:
    """What the present trace assumes of the symbolic sizes among `inputs`, as an expression."""
    sizes, shape_env = _symbolic_sizes(inputs), _shape_env()
    return shape_env.produce_guards_expression(sizes, guards=shape_env.get_pruned_guards(sizes)) or "True"


def sizes_satisfy(conditions: str, inputs: list[Any]) -> bool:
    hints = [size.node.hint for size in _symbolic_sizes(inputs)]
    return bool(_shape_env().evaluate_guards_expression(conditions, hints))


def guard_sizes(conditions: str, inputs: list[Any]) -> None:
    """Evaluating the conditions on symbols makes them guards of the present trace."""
    bool(_shape_env().evaluate_guards_expression(conditions, _symbolic_sizes(inputs)))


def static_addresses(graph: torch.fx.GraphModule) -> list[Any]:
    """Which inputs are promised to stay where they are, which the backend relies on."""
    inputs = graph.graph.find_nodes(op="placeholder")
    return [node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") for node in inputs]


def _symbolic_sizes(inputs: list[Any]) -> list[torch.SymInt]:
    return [value for value in inputs if isinstance(value, torch.SymInt) and value.node.hint is not None]


def _shape_env() -> Any:
    fake_mode: Any = TracingContext.get().fake_mode
    return fake_mode.shape_env
