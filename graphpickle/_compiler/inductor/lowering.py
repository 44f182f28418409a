"""A flat graph through Inductor.

What is kept is Inductor's inner function. AOTAutograd's wrappers need the compiler's modules, and for inference on
plain tensors they add nothing that the caller of the kernels does not do.
"""

import contextlib
import copy
import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sympy
import torch
import torch._functorch.config
from torch import fx
from torch._dynamo.utils import get_metrics_context
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.output_code import CompiledFxGraph
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphpickle._compiler.inductor import aliasing, failures
from graphpickle._compiler.inductor.capture import extract_kernels
from graphpickle._compiler.inductor.layouts import hint_of, is_dense
from graphpickle._compiler.inductor.runtime import Variant, Wrapper
from graphpickle._compiler.inductor.sizes import Ranges, Symbols, choices_of_ones, fake_like, fake_weights
from graphpickle.errors import CompileError

aten = torch.ops.aten

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)


def lower(
    graph: fx.GraphModule,
    weights: Sequence[torch.Tensor],
    examples: Sequence[object],
    ranges: Ranges,
    settings: dict[str, object],
) -> list[Variant]:
    """Kernels for sizes of 2 and more, then those for sizes of 1.

    The graph takes the weights, and then inputs like the examples, whose symbols have these ranges.
    """
    _require_dense_for_as_strided(graph, examples)
    with _without_logged_errors():
        variants = [_lower_variant(graph, weights, examples, ranges, (), settings)]
        for ones in choices_of_ones(examples, ranges):
            # Most likely the graph itself fails at these sizes. Either way, it is what such a call will run.
            with contextlib.suppress(Exception):
                variants.append(_lower_variant(graph, weights, examples, ranges, ones, settings))
    return variants


def _lower_variant(
    graph: fx.GraphModule,
    weights: Sequence[torch.Tensor],
    examples: Sequence[object],
    ranges: Ranges,
    ones: Collection[sympy.Expr],
    settings: dict[str, object],
) -> Variant:
    graph, symbols = _prepared(graph), Symbols(ranges, ones)
    shapes = [symbols.sizes_like(example) for example in examples]
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), torch.no_grad(), torch._C._DisableAutocast():
        hinted = [
            fake_like(example, list(map(hint_of, shape))) for example, shape in zip(examples, shapes, strict=True)
        ]
        views = aliasing.split_off_views(graph, [*fake_weights(weights), *hinted])
    with FakeTensorMode(shape_env=symbols.shape_env, allow_non_fake_inputs=True) as mode:
        stand_ins, inputs = fake_weights(weights), list(map(fake_like, examples, shapes))
    sizes = [size for shape in shapes for size in shape]
    passed = _sizes_to_pass(inputs, sizes)
    _add_inputs(graph, len(passed))
    with symbols.free_choice_of_convolution():
        wrapper, updated = _compile(graph, [*stand_ins, *inputs, *(sizes[place] for place in passed)], mode, settings)
    return Variant(symbols.conditions(sizes), passed, updated, views, wrapper)


def _graphs_in(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [child for child in module.modules() if isinstance(child, fx.GraphModule)]


def _require_dense_for_as_strided(graph: fx.GraphModule, examples: Sequence[object]) -> None:
    """Kernels are built for dense inputs, in which the strides and offsets of any other example lead elsewhere."""
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    if all(is_dense(tensor) and hint_of(tensor.storage_offset()) == 0 for tensor in tensors):
        return
    if any(str(node.target).startswith("aten.as_strided") for inner in _graphs_in(graph) for node in inner.graph.nodes):
        raise CompileError(
            "the program calls as_strided, and one of its example inputs is a slice or an expansion of another tensor",
            remedy="Export it with a clone() of each input.",
        )


@contextlib.contextmanager
def _without_logged_errors() -> Iterator[None]:
    """torch logs an error, with its traceback, before it raises it. Here it is either harmless or raised anyway."""
    thread = threading.get_ident()
    known = list(logging.root.manager.loggerDict.items())
    loggers = [logger for name, logger in known if name.startswith("torch.") and isinstance(logger, logging.Logger)]

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR or threading.get_ident() != thread

    with contextlib.ExitStack() as stack:
        for logger in loggers:
            logger.addFilter(is_shown)
            stack.callback(logger.removeFilter, is_shown)
        yield


def _prepared(graph: fx.GraphModule) -> fx.GraphModule:
    """A copy that can be traced again, and then does what the graph does when it runs."""
    copied = copy.deepcopy(graph)
    for module in _graphs_in(copied):
        _remove_idle_dropout(module.graph)
        failures.add_checks(module.graph)
        for node in module.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
            node.target = _fusable_attention
        # Tracing would bind the symbols in the old metadata, which are another ShapeEnv's.
        module.meta.clear()
        for node in module.graph.nodes:
            node.meta = {key: node.meta[key] for key in ("stack_trace", "custom") if key in node.meta}
        module.recompile()
    return copied


def _remove_idle_dropout(graph: fx.Graph) -> None:
    """When it drops nothing it returns its input, so an update of either reaches both. Tracing makes it a copy."""
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) in _DROPOUTS and not all(node.args[1:]):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)


def _fusable_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """On a GPU, torch fuses attention only if the mask's rows are dense, and transformers exports an expanded one.

    A boolean mask is made additive here: for cuDNN torch may use a finite number, which unmasks a fully masked row.
    An additive one stays as it is, since the fused kernel may take its lowest finite value for minus infinity.
    """
    if attn_mask is not None and attn_mask.is_cuda and attn_mask.dtype is torch.bool:
        additive = query.new_zeros(*attn_mask.shape[:-1], key.shape[-2])
        attn_mask = additive.masked_fill(~attn_mask, -torch.inf)
    return aten.scaled_dot_product_attention.default(query, key, value, attn_mask, *args, **kwargs)


def _sizes_to_pass(inputs: Sequence[object], sizes: Sequence[int | torch.SymInt]) -> list[int]:
    """Some passes expect each symbol to be an input of its own, as Dynamo makes it."""
    given = {value.node.expr for value in inputs if isinstance(value, torch.SymInt)}
    places = {size.node.expr: position for position, size in enumerate(sizes) if isinstance(size, torch.SymInt)}
    return [position for symbol, position in places.items() if symbol not in given]


def _add_inputs(module: fx.GraphModule, count: int) -> None:
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for number in range(count):
            module.graph.placeholder(f"size_{number}")
    module.recompile()


def _compile(
    graph: fx.GraphModule, inputs: list[Any], mode: FakeTensorMode, settings: dict[str, object]
) -> tuple[Wrapper, list[int]]:
    """The generated code, and the positions of the arguments that it writes to."""
    results: list[tuple[Wrapper, list[int]]] = []
    context = TracingContext(mode)

    def compile_inner(inner: fx.GraphModule, inner_inputs: list[Any], **options: Any) -> Any:
        metadata: Any = context.fw_metadata
        _require_plain_convention(metadata, len(inputs), len(inner_inputs))
        if updated := [position for position, info in enumerate(metadata.input_info) if info.mutates_data]:
            aliasing.copy_results_before_updates(inner)
        for module in _graphs_in(inner):
            failures.divide_integers_eagerly(module.graph)
            failures.check_lookups(module.graph)
            module.recompile()
        compiled = compile_fx_inner(inner, inner_inputs, **options)
        is_generated = isinstance(compiled, CompiledFxGraph)
        results.append((_generated_wrapper(compiled) if is_generated else _forwarding_wrapper(inner), updated))
        return compiled

    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        get_metrics_context(),
        tracing(context),
        failures.raising_kernels(),
    ):
        compile_fx(graph, inputs, inner_compile=compile_inner, config_patches=settings)
    (result,) = results
    return result


def _require_plain_convention(metadata: Any, given: int, taken: int) -> None:
    if any(info.mutates_metadata or info.mutates_storage_metadata for info in metadata.input_info):
        raise CompileError(
            "the program changes the shape or the storage of an input or a buffer",
            remedy="Use operators that return a new tensor, such as t() in place of t_().",
        )
    if given != taken or metadata.num_mutated_inp_runtime_indices or metadata.num_intermediate_bases:
        raise CompileError(
            "the program needs AOTAutograd at run time, to update its inputs or to order its effects",
            remedy="Save the ExportedProgram itself.",
        )


def _generated_wrapper(graph: Any) -> Wrapper:
    """`graph` is a CompiledFxGraph."""
    libraries = extract_kernels(graph)
    return Wrapper(graph.source_code, libraries, dict(graph.constants))


def _forwarding_wrapper(graph: fx.GraphModule) -> Wrapper:
    """Inductor generates nothing for a graph that only returns its arguments."""
    positions = {node: position for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
    outputs: Any = graph.graph.output_node().args[0]
    returned = [f"args[{positions[output]}]" if isinstance(output, fx.Node) else repr(output) for output in outputs]
    return Wrapper(f"def call(args):\n    return [{', '.join(returned)}]", {}, {})
