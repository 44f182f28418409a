"""Turning a backend's result into its stored form, and bringing AOTAutograd's bundles back."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.utils import get_metrics_context
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
from torch._guards import TracingContext, tracing
from torch._inductor.output_code import CompiledFxGraph, OutputCode
from torch._prims_common import clone_preserve_strides
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._ordered_set import OrderedSet

from graphpickle._compiler import Bypass
from graphpickle._compiler.inductor import graph_text
from graphpickle._compiler.inductor.capture import extract_kernels
from graphpickle._compiler.inductor.forms import Bundle, Compiled, CustomResult, Form, Inference, PlainGraph, Split
from graphpickle._compiler.inductor.runtime import Libraries
from graphpickle._compiler.introspect import values

_COMMENT = re.compile(r"\s*#.*")
_CUSTOM_OPERATOR = re.compile(r"torch\.ops\.(?!(aten|prims|inductor|mkl|mkldnn|onednn|quantized)\.)")


class EagerGraph(OutputCode):
    """What "aot_eager" makes of a forward or a backward."""

    def __init__(self, graph: PlainGraph) -> None:
        self.graph, self._boxed_call = graph, True

    def __reduce__(self) -> tuple[Any, ...]:
        return EagerGraph, (self.graph,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "EagerGraph":
        return self

    def __call__(self, inputs: Any) -> Any:
        return self.graph.gm.forward(inputs)

    def prepare_for_serialization(self) -> None:
        """`__reduce__` does it all."""

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        """The graph runs as it is."""


class InductorGraph:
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


class Captured:
    """The stored form of a backend's result, and what its key needs to know of it."""

    def __init__(self, compiled: Compiled) -> None:
        self.libraries: Libraries = {}
        self.kernel_sources: list[str] = []
        self.lowered_lines: list[str] = []
        """The graphs that the backend made, for verification."""
        self.constants: list[torch.Tensor] = []
        """The tensors that the result holds by value."""
        self.mutates_inputs = _writes_inputs(TracingContext.get().fw_metadata)
        self.form = self._form_of(compiled)

    def _form_of(self, compiled: Any) -> Form:
        for candidate in (compiled, getattr(compiled, "__self__", None), getattr(compiled, "graph_module", None)):
            if isinstance(candidate, torch.fx.GraphModule):
                return self._graph(candidate)
        if entry := _entry_of(compiled):
            return self._bundle(copy.copy(entry))
        if isinstance(compiled, SerializableCallable):
            return CustomResult(type(compiled), type(compiled).serialize_compile_artifacts(compiled))
        raise Bypass("the backend's result cannot be saved")

    def _graph(self, gm: torch.fx.GraphModule) -> PlainGraph | Split:
        self._note(gm)
        for node in gm.graph.nodes:
            node.type = None  # Running needs no annotation, and a local subclass of Tensor has no name to save.
        parts = {name: (self._form_of(part.submod), part.unwrap_singleton_tuple) for name, part in _buckets(gm)}
        if not parts:
            return PlainGraph(gm)
        members = dict(gm.named_children()) | dict.fromkeys(parts, torch.nn.Identity())
        return Split(PlainGraph(torch.fx.GraphModule(members, copy.deepcopy(gm.graph))), parts)

    def _note(self, gm: torch.fx.GraphModule) -> None:
        graph_text.refuse_side_tables(gm, except_triton=False)
        self.constants += [*gm.parameters(), *gm.buffers()]
        self.lowered_lines += graph_text.call_lines(gm)

    def _bundle(self, entry: Any) -> Bundle | Inference:
        entry.compiled_fw, entry.compiled_bw = copy.copy(entry.compiled_fw), copy.copy(entry.compiled_bw)
        if entry.runtime_metadata.tokens:
            raise Bypass("the backend leaves effect tokens as inputs, and torch cannot load such a result")
        self.mutates_inputs |= _writes_inputs(entry.runtime_metadata)
        for text in filter(None, (entry.aot_forward_graph_str, entry.aot_backward_graph_str)):
            self.lowered_lines += filter(None, (_COMMENT.sub("", line).strip() for line in text.splitlines()))
        entry.aot_joint_graph_str = entry.aot_forward_graph_str = entry.aot_backward_graph_str = None  # for logs only
        for part in _parts(entry):
            if isinstance(part.result, EagerGraph):
                self._note(part.result.graph.gm)
            elif isinstance(part.result, CompiledFxGraph):
                part.pre_save()  # It works on a copy.
                part.result = self._inductor_graph(part.result)
        graph = entry.compiled_fw.result
        return Inference(graph.source_code, graph.constants or {}) if _needs_no_wrapper(entry) else Bundle(entry)

    def _inductor_graph(self, graph: Any) -> object:
        # Only compiling calls this function, and importing its module takes as long as the rest of a hit.
        graph.fx_kwargs = {name: value for name, value in graph.fx_kwargs.items() if name != "get_decomp_fn"}
        self.kernel_sources.append(graph.source_code)
        self.constants += (graph.constants or {}).values()
        self.libraries |= extract_kernels(graph)
        is_self_contained = graph._triton_bundle is None or set(graph.device_types) <= {"cpu"}
        return InductorGraph(graph) if is_self_contained else graph


def restore_bundle(entry: Any, settings: dict[str, Any], gpu: int | None) -> Compiled:
    for graph in _inductor_graphs(entry) if gpu is not None else ():
        graph.device_idxs = OrderedSet([gpu] if "cuda" in graph.device_types else [])  # CUDA graphs are captured there.
    # A context of its own, since the present one may be that of a trace with other symbols.
    context = TracingContext(FakeTensorMode(shape_env=ShapeEnv()))
    with torch._inductor.config.patch(settings), get_metrics_context(), tracing(context):
        compiled: Any = deserialize_bundled_cache_entry(entry)
    compiled.serialize = lambda: entry  # in place of torch's deep copy
    _protect_retained_tensors(entry)
    return compiled


def compile_eagerly(gm: torch.fx.GraphModule, inputs: list[Any]) -> EagerGraph:
    gm.graph.set_codegen(torch.fx.graph._BoxedCodeGen())  # It frees each input after its last use.
    gm.recompile()
    return EagerGraph(PlainGraph(gm))


def adopt(entry: Any) -> None:
    """Take over the handling of donated buffers, for an entry that AOTAutograd has just made.

    A backward may overwrite the tensors that were saved for it, unless the caller retains the graph. Plain torch
    compiles the backward once it knows which. Ours is compiled at once, so it gets copies if the graph is retained.
    """
    metadata = entry.runtime_metadata
    entry.donated, metadata.bw_donated_idxs = metadata.bw_donated_idxs or [], []
    _protect_retained_tensors(entry)


def after_first_runs(compiled: Compiled, callback: Callable[[], None]) -> None:
    """Call `callback` after the first run of each forward and backward, which is when GPU kernels are tuned."""
    for _, bucket in _buckets(compiled):
        after_first_runs(bucket.submod, callback)
    for graph in _inductor_graphs(entry) if (entry := _entry_of(compiled)) else ():
        _after_first_run(graph, callback)


def depends_on_threads(captured: Captured, graph: torch.fx.GraphModule) -> bool:
    """Inductor builds the number of threads into C++ kernels, unless they are too small to be shared out."""
    if any("#pragma omp parallel" in source for source in captured.kernel_sources):
        return True
    sizes = [example.numel() for example in graph_text.example_tensors(graph)]
    return not all(type(size) is int and size < torch._inductor.config.cpp.min_chunk_size for size in sizes)


def _buckets(compiled: object) -> list[tuple[str, Any]]:
    children = compiled.named_children() if isinstance(compiled, torch.fx.GraphModule) else ()
    return [(name, child) for name, child in children if hasattr(child, "unwrap_singleton_tuple")]


def _entry_of(compiled: object) -> Any:
    serialize = getattr(compiled, "serialize", None)
    return serialize and serialize()


def _parts(entry: Any) -> list[Any]:
    return [part for part in (entry.compiled_fw, entry.compiled_bw) if part is not None]


def _inductor_graphs(entry: Any) -> Iterator[Any]:
    for part in _parts(entry):
        if isinstance(part.result, CompiledFxGraph | InductorGraph):
            yield part.result.graph if isinstance(part.result, InductorGraph) else part.result


def _needs_no_wrapper(entry: Any) -> bool:
    """Whether this is a forward on the CPU that takes plain tensors, changes none, and returns new ones."""
    metadata, graph = entry.runtime_metadata, entry.compiled_fw.result
    if entry.compiled_bw is not None or not isinstance(graph, InductorGraph) or set(graph.device_types) != {"cpu"}:
        return False
    inputs = [fake.fake for fake in TracingContext.get().fake_mode.shape_env.tracked_fakes or ()]  # type: ignore[union-attr]
    inputs = [value for value in inputs if isinstance(value, torch.Tensor)]
    reasons = (
        not all(type(tensor) is FakeTensor and not tensor.is_conj() and not tensor.is_neg() for tensor in inputs),
        _writes_inputs(metadata),
        any(info.output_type.name != "non_alias" or info.dynamic_dims for info in metadata.output_info),
        any(wrapper.needs_post_compile for wrapper in entry.dispatch_wrappers),
        metadata.grad_enabled_mutation is not None,
        metadata.num_intermediate_bases or entry.maybe_subclass_meta or entry.indices_of_inps_to_detach,
        graph.inputs_to_check or graph.mutated_inputs or graph.torchbind_constants or graph.frozen_param_names,
        getattr(graph, "opaque_value_type_classes", None) or graph._wrap_compiled_regions,  # The first is from 2.13.
        torch._functorch.config.functionalize_rng_ops or torch._C._is_any_autocast_enabled(),
        _CUSTOM_OPERATOR.search(graph.source_code),  # At the first call, the wrapper checks what these return.
    )
    return not any(reasons)


def _writes_inputs(metadata: Any) -> bool:
    return any(info.mutates_data or info.mutates_metadata for info in (metadata.input_info if metadata else ()))


def _protect_retained_tensors(entry: Any) -> None:
    graphs, donated = list(_inductor_graphs(entry)), entry.donated
    if not donated or entry.compiled_bw is None or not graphs:
        return
    backward = graphs[-1].current_callable

    def run(inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            with torch.no_grad(), values.outside_dispatch_modes():
                for position in donated:
                    inputs[position] = clone_preserve_strides(inputs[position])
        return backward(inputs)

    graphs[-1].current_callable = run


def _after_first_run(graph: Any, callback: Callable[[], None]) -> None:
    call = graph.current_callable

    def first_run(inputs: list[Any]) -> Any:
        graph.current_callable = call
        outputs = call(inputs)
        callback()
        return outputs

    graph.current_callable = first_run if call else None
