"""Running a torch.compile backend so that its result can be stored, and bringing such a result back."""

import contextlib
import copy
import dataclasses
import functools
import random
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.compiler.config
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.utils import get_metrics_context
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._guards import TracingContext, tracing
from torch._inductor.output_code import CompiledFxGraph, OutputCode
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from graphpickle.cache.compile.torch_private.kernels import Libraries, extract_kernels, load_kernels
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.torch_private.values import graph_nodes, refuse_live_objects
from graphpickle.cache.payloads import dump_bare_graph, load_bare_graph

_STORABLE_RESULT = {
    "bypass_autograd_cache_key": True,
    "bundled_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,
    # The backward is compiled before it is known whether the caller will retain the graph.
    "donated_buffer": False,
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
}
_STORABLE_EAGER_RESULT = {"force_autograd_cache": True, "unlift_effect_tokens": True}
# Their nodes refer to kernels and functions by position in a table of this process.
_SIDE_TABLE_OPERATORS = ("triton_kernel_wrapper", "flat_apply", "invoke_leaf_function", "inductor_compiled_code")


class Backend:
    """`compiler` is the wrapper that torch.compile makes of its arguments."""

    def __init__(self, compiler: Any) -> None:
        self.compiler = compiler
        self.is_inductor = isinstance(compiler, torch._TorchCompileInductorWrapper)
        self._inductor_settings = compiler.config if self.is_inductor else {}
        function = getattr(compiler, "compiler_fn", None)
        is_torchs = self.is_inductor or str(getattr(function, "__module__", "")).startswith("torch._dynamo.backends.")
        self.name: str | None = compiler.compiler_name if is_torchs and not hasattr(function, "kwargs") else None
        """That of one of torch's own backends."""
        self.traces_further = self.name != "eager"
        self._choice = self.name or function

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Backend":
        """Takes the arguments of torch.compile."""
        backend = options.get("backend") or getattr(torch.compiler, "get_default_backend", lambda: "inductor")()
        settings = (options.get("mode"), options.get("options") and dict(options["options"]), options.get("dynamic"))
        if backend == "inductor":
            return cls(torch._TorchCompileInductorWrapper(*settings))
        return cls(torch._TorchCompileWrapper(backend, *settings))

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return self.compiler(graph, inputs)

    def arguments(self) -> dict[str, object]:
        given = self._inductor_settings if self.is_inductor else self.compiler.kwargs
        options = {f"argument options[{name!r}]": value for name, value in given.items()}
        return {"argument backend": self._choice, "argument dynamic": self.compiler.dynamic, **options}

    def compile_storable(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        # Inductor needs no forcing, and a backend whose result torch cannot save fails when forced.
        force = self.name == "aot_eager"
        with (
            torch._functorch.config.patch({**_STORABLE_RESULT, **(_STORABLE_EAGER_RESULT if force else {})}),
            _no_autograd_cache_hits(),
        ):
            if force:
                compilers = {"fw_compiler": _compile_eagerly, "bw_compiler": _compile_eagerly}
                compiled = self.compiler.compiler_fn(graph, inputs, **compilers, **self.compiler.kwargs)
            else:
                compiled = self.compiler(graph, inputs)
            if entry := _autograd_entry(compiled):
                entry.runtime_metadata.bw_donated_idxs = []  # At run time, torch takes None for "some".
        return compiled

    def require_storable(self, graph: torch.fx.GraphModule) -> None:
        if self._inductor_settings.get("freezing", torch._inductor.config.freezing) and not torch.is_grad_enabled():
            raise Uncacheable("freezing builds the weights into the compiled code")
        refuse_live_objects(graph)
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


class BackendStandIn:
    """What Dynamo asks of a backend besides calling it."""

    # Dynamo copies a backend's `__dict__` into a wrapper of its own, which pickles with a compiled module.
    __slots__ = ("__name__", "__weakref__", "_compiler", "compiler_name", "reset")

    def __init__(self, backend: Backend) -> None:
        self.compiler_name = self.__name__ = backend.compiler.compiler_name
        self.reset, self._compiler = backend.compiler.reset, backend.compiler

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._compiler,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "BackendStandIn":
        return self


@dataclasses.dataclass
class Bundle:
    """AOTAutograd's forward, backward and wrappers."""

    entry: Any
    libraries: Libraries
    sources: list[str]
    """The modules as Inductor wrote them. They are not stored."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sources": []}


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


class EagerGraph(OutputCode):
    """What "aot_eager" makes of a graph. torch's own form goes through a pickler that changes some graphs."""

    def __init__(self, gm: torch.fx.GraphModule) -> None:
        self.gm, self._boxed_call = gm, True

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_eager_graph, (self._payload,)

    def __copy__(self) -> "EagerGraph":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "EagerGraph":
        return self

    def __call__(self, inputs: Any) -> Any:
        return self.gm.forward(inputs)

    def prepare_for_serialization(self) -> None:
        """`__reduce__` does it all."""

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        """The graph runs as it is."""

    @functools.cached_property
    def _payload(self) -> bytes:
        return dump_bare_graph(self.gm)


def _compile_eagerly(gm: torch.fx.GraphModule, inputs: list[Any]) -> EagerGraph:
    gm.graph.set_codegen(torch.fx.graph._BoxedCodeGen())  # It frees each input after its last use.
    gm.recompile()
    return EagerGraph(gm)


def _load_eager_graph(payload: bytes) -> EagerGraph:
    return EagerGraph(load_bare_graph(payload))


@dataclasses.dataclass
class CustomResult:
    kind: Any
    data: bytes


def require_caching() -> None:
    if torch.compiler.config.force_disable_caches:
        raise Uncacheable("torch.compiler.config.force_disable_caches is set")


def storable_form(compiled: Any) -> Bundle | CustomResult | torch.fx.GraphModule:
    for candidate in (compiled, getattr(compiled, "__self__", None), getattr(compiled, "graph_module", None)):
        if isinstance(candidate, torch.fx.GraphModule):
            return candidate
    if entry := copy.copy(_autograd_entry(compiled)):
        return _bundle(entry)
    if isinstance(compiled, SerializableCallable):
        return CustomResult(type(compiled), type(compiled).serialize_compile_artifacts(compiled))
    raise Uncacheable("the backend's result cannot be saved")


def _parts(entry: Any) -> list[Any]:
    return [part for part in (entry.compiled_fw, entry.compiled_bw) if part is not None]


def _bundle(entry: Any) -> Bundle:
    entry.compiled_fw, entry.compiled_bw = copy.copy(entry.compiled_fw), copy.copy(entry.compiled_bw)
    if entry.runtime_metadata.tokens:
        raise Uncacheable("the backend leaves effect tokens as inputs, and torch cannot load such a result")
    bundle = Bundle(entry, {}, [])
    for part in _parts(entry):
        if isinstance(part.result, CompiledFxGraph):
            part.pre_save()  # It works on a copy.
            # Only compiling calls this function, and importing its module takes as long as the rest of a hit.
            part.result.fx_kwargs = part.result.fx_kwargs.copy()
            part.result.fx_kwargs.pop("get_decomp_fn", None)
            bundle.sources.append(part.result.source_code)
            bundle.libraries |= extract_kernels(part.result)
            if set(part.result.device_types) <= {"cpu"}:
                part.result = CpuGraph(part.result)
    return bundle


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


def mutates_inputs() -> bool:
    """Whether the graph that AOTAutograd has just compiled writes to an input."""
    metadata = TracingContext.get().fw_metadata
    return any(info.mutates_data or info.mutates_metadata for info in (metadata.input_info if metadata else ()))


def guards_beyond_sizes(inputs: list[Any]) -> int:
    """How many guards of the present trace are on symbols that `size_conditions` cannot speak of, such as floats."""
    known = {symbol for size in _symbolic_sizes(inputs) for symbol in size.node.expr.free_symbols}
    shape_env = _shape_env()
    return sum(not shape_env.replace(guard.expr).free_symbols <= known for guard in shape_env.guards)


def constants_in(stored: object) -> list[torch.Tensor]:
    """The tensors that a stored result holds by value."""
    results = [part.result for part in _parts(stored.entry)] if isinstance(stored, Bundle) else []
    graphs = [stored, *(getattr(result, "gm", None) for result in results)]
    held = [value for result in results for value in (getattr(result, "constants", None) or {}).values()]
    for graph in graphs:
        if isinstance(graph, torch.fx.GraphModule):
            held += [*graph.parameters(), *graph.buffers()]
    return held


def depends_on_threads(stored: object, graph: torch.fx.GraphModule) -> bool:
    """Inductor builds the number of threads into C++ kernels, unless they are too small to be shared out."""
    if not isinstance(stored, Bundle) or not stored.libraries:
        return isinstance(stored, CustomResult)
    if any("#pragma omp parallel" in source for source in stored.sources):
        return True
    examples = [item for node in graph_nodes(graph) for item in tree_leaves(node.meta.get("example_value"))]
    sizes = [example.numel() for example in examples if isinstance(example, torch.Tensor)]
    return not all(type(size) is int and size < torch._inductor.config.cpp.min_chunk_size for size in sizes)


def _symbolic_sizes(inputs: list[Any]) -> list[torch.SymInt]:
    return [value for value in inputs if isinstance(value, torch.SymInt) and value.node.hint is not None]


def _shape_env() -> Any:
    fake_mode: Any = TracingContext.get().fake_mode
    return fake_mode.shape_env
