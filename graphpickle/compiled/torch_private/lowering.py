"""A flat graph through Inductor.

What is kept is Inductor's inner function. AOTAutograd's wrappers need the compiler's modules, and for inference on
plain tensors they add nothing that kernels.py does not do.
"""

import copy
import difflib
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.compiler.config
from torch import fx
from torch._dynamo.utils import get_metrics_context
from torch._guards import TracingContext, tracing
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.output_code import CompiledFxGraph
from torch._subclasses import FakeTensorMode

from graphpickle.compiled.kernels import Build, flat_sizes, layout_of
from graphpickle.compiled.signature import Signature
from graphpickle.compiled.torch_private.failures import raising_kernels
from graphpickle.compiled.torch_private.running import Wrapper
from graphpickle.compiled.torch_private.sizes import (
    Symbols,
    dimension_order,
    fake_weights,
    hint_of,
    is_dense,
    sound_ones,
)
from graphpickle.compiled.torch_private.wrappers import forwarding_wrapper, standalone_wrapper
from graphpickle.errors import CompileError, UsageError

_FIXED = {
    "freezing": (False, "it would build a second copy of the weights into the kernels"),
    "triton.cudagraphs": (False, "CUDA graphs belong to one process"),
    "fx_wrapper": (False, "that wrapper cannot be stored"),
    "benchmark_harness": (False, "the harness is never run"),
    "size_asserts": (True, "they are what notices an operator whose result is laid out unlike its fake kernel's"),
    "fx_graph_cache": (True, "Inductor collects its Triton kernels only for that cache"),
}


def inductor_settings(options: Mapping[str, object]) -> dict[str, object]:
    known: Any = torch._inductor.config.get_config_copy()  # type: ignore[attr-defined]
    given = {name.strip().replace("-", "_"): value for name, value in options.items()}
    for name, value in given.items():
        if name not in known:
            close = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1))
            raise UsageError(
                f"Inductor has no option {name!r}", remedy=f"torch._inductor.list_options() lists them.{close}"
            )
        if type(known[name]) in (bool, int) and not isinstance(value, int | None):
            raise UsageError(f"the option {name} got {value!r}", remedy=f"Pass a value such as {known[name]!r}.")
        if name in _FIXED and value != _FIXED[name][0]:
            raise UsageError(f"{name}={value!r} is not possible: {_FIXED[name][1]}", remedy="Leave it out.")
    return {"cpp_wrapper": False, **given, **_threads(given), **{name: value for name, (value, _) in _FIXED.items()}}


def _threads(given: Mapping[str, Any]) -> dict[str, object]:
    """Their number is the server's to choose, unless an option fixes it or tunes the kernels for it."""
    is_tuned = any(value for name, value in given.items() if name.startswith("max_autotune"))
    asked = given.get("cpp.threads") or 0
    count = asked if asked > 0 else torch.get_num_threads()
    if given.get("cpp.dynamic_threads", not is_tuned and asked <= 0):
        # Told of one thread, Inductor lets every thread of a parallel region repeat a scalar's update.
        return {"cpp.dynamic_threads": True, "cpp.threads": max(count, 2)}
    return {"cpp.dynamic_threads": False, "cpp.threads": count}


def lower(
    graph: fx.GraphModule,
    signature: Signature,
    weights: Sequence[torch.Tensor],
    ranges: Mapping[Any, Any],
    settings: dict[str, object],
) -> Build:
    examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")[len(weights) :]]
    _require_dense_for_as_strided(graph, examples)
    symbols = Symbols(ranges)
    mode = FakeTensorMode(shape_env=symbols.shape_env, allow_non_fake_inputs=True)
    with mode:
        stand_ins, inputs = fake_weights(weights), [symbols.like(example) for example in examples]
    sizes, passed = flat_sizes(inputs), _sizes_to_pass(inputs)
    arguments = [*stand_ins, *inputs, *(sizes[position] for position in passed)]
    with symbols.free_choice_of_convolution():
        wrapper, updated = _compile(_with_more_inputs(_without_examples(graph), len(passed)), arguments, mode, settings)
    conditions = symbols.conditions(sizes, sound_ones(graph, weights, examples, ranges))
    orders = [dimension_order(example) for example in examples]
    return Build(signature, [layout_of(weight) for weight in weights], orders, passed, conditions, updated, wrapper)


def _require_dense_for_as_strided(graph: fx.GraphModule, examples: list[Any]) -> None:
    """Kernels are built for dense inputs, in which the strides and offsets of any other example lead elsewhere."""
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    if all(is_dense(tensor) and hint_of(tensor.storage_offset()) == 0 for tensor in tensors):
        return
    graphs = [module.graph for module in graph.modules() if isinstance(module, fx.GraphModule)]
    if any(str(node.target).startswith("aten.as_strided") for inner in graphs for node in inner.nodes):
        raise CompileError(
            "the program calls as_strided, and one of its example inputs is a slice or an expansion of another tensor",
            remedy="Export it with a clone() of each input.",
        )


def _sizes_to_pass(inputs: list[Any]) -> list[int]:
    """Some passes expect each symbol to be an input of its own, as Dynamo makes it."""
    given = {value.node.expr for value in inputs if isinstance(value, torch.SymInt)}
    sizes = enumerate(flat_sizes(inputs))
    places = {size.node.expr: position for position, size in sizes if isinstance(size, torch.SymInt)}
    return [position for symbol, position in places.items() if symbol not in given]


def _with_more_inputs(module: fx.GraphModule, count: int) -> fx.GraphModule:
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for number in range(count):
            module.graph.placeholder(f"size_{number}")
    module.recompile()
    return module


def _compile(
    graph: fx.GraphModule, inputs: list[Any], mode: FakeTensorMode, settings: dict[str, object]
) -> tuple[Wrapper, list[int]]:
    """The generated code, and the positions of the arguments that it writes to."""
    wrappers: list[Wrapper] = []
    context = TracingContext(mode)

    def compile_inner(inner: fx.GraphModule, inner_inputs: list[Any], **options: Any) -> Any:
        _require_plain_convention(context.fw_metadata, len(inputs), len(inner_inputs))
        compiled = compile_fx_inner(inner, inner_inputs, **options)
        is_generated = isinstance(compiled, CompiledFxGraph)
        wrappers.append(standalone_wrapper(compiled) if is_generated else forwarding_wrapper(inner))
        return compiled

    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        # A hit in Inductor's cache can be stale, and lacks the Triton kernels.
        torch.compiler.config.patch(cache_key_tag=secrets.token_hex(16)),  # type: ignore[attr-defined]
        get_metrics_context(),
        tracing(context),
        raising_kernels(),
    ):
        compile_fx(graph, inputs, inner_compile=compile_inner, config_patches=settings)
    (wrapper,) = wrappers
    metadata: Any = context.fw_metadata
    return wrapper, [position for position, info in enumerate(metadata.input_info) if info.mutates_data]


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


def _without_examples(graph: fx.GraphModule) -> fx.GraphModule:
    """A copy. Tracing would bind the symbols in the old metadata, which are another ShapeEnv's."""
    copied = copy.deepcopy(graph)
    for module in copied.modules():
        if isinstance(module, fx.GraphModule):
            module.meta.clear()
            for node in module.graph.nodes:
                node.meta = {key: node.meta[key] for key in ("stack_trace", "custom") if key in node.meta}
    return copied
