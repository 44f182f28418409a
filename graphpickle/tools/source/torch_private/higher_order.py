"""Higher-order operators in source, where a subgraph is an ordinary module and no longer a GraphModule."""

from collections.abc import Mapping, Sequence

from torch import fx
from torch._ops import HigherOrderOperator

from graphpickle._targets.names import stable_name
from graphpickle.tools.source.text import Code, Text, Unwritable, bracketed, indented

# These only call their subgraphs, so that any callable serves.
_TAKING_CALLABLES = frozenset(
    {"cond", "while_loop", "while_loop_stack_output", "map_impl", "scan", "associative_scan", "hints_wrapper"}
    | {"flex_attention", "flex_attention_backward"}
)
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")
_FUNCTION_OPTIONS = ("non_differentiable_idx", "dirty_idx", "output_grad_dtypes")

_APPLY_FUNCTION = '''
def {name}(forward, backward, *inputs, non_differentiable_idx=(), dirty_idx=(), output_grad_dtypes=None):
    """Run `forward`, which returns its outputs and what to save, with `backward` as its derivative."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            output, ctx.saved = forward(*inputs)
            outputs = output if isinstance(output, (tuple, list)) else (output,)
            ctx.mark_dirty(*(outputs[index] for index in dirty_idx))
            ctx.mark_non_differentiable(*(outputs[index] for index in non_differentiable_idx))
            if output_grad_dtypes is not None:
                ctx.set_output_grad_dtype(*output_grad_dtypes)
            return output

        @staticmethod
        def backward(ctx, *gradients):
            return backward(*gradients, *ctx.saved)

    return Function.apply(*inputs)
'''


def higher_order_lines(
    text: Text, module: fx.GraphModule, node: fx.Node, result: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[str] | None:
    """The statements for a node, or None if it is written like any other call. `result` is "name = " or empty."""
    if not isinstance(node.target, HigherOrderOperator):
        return None
    name = stable_name(node.target).rpartition(".")[2]

    def run(callee: object, *operands: object, **options: object) -> list[str]:
        return bracketed(f"{result}{text.value(callee)}(", text.arguments(operands, options), ")")

    def within(manager: str, body: Sequence[object]) -> list[str]:
        return [f"with {manager}:", *indented(run(*body, **kwargs))]

    if name == "wrap_with_set_grad_enabled":
        mode, *body = args
        return within(text.call("torch.set_grad_enabled", mode), body)
    if name == "wrap_with_autocast":
        device_type, dtype, enabled, caches, *body = args
        return within(text.call("torch.autocast", device_type, dtype, enabled, caches), body)
    if name == "wrap":
        return run(*args, **kwargs)
    if name == "invoke_subgraph":
        subgraph, _identifier, *operands = args
        return run(subgraph, *operands)
    if name in _CHECKPOINTS:
        options = {**kwargs, "use_reentrant": False}
        if (context := _checkpoint_context(module, node)) is not None:
            options["context_fn"] = context
        return run(Code(text.module("torch.utils.checkpoint") + ".checkpoint"), *args, **options)
    if name == "autograd_function_apply":
        unknown = set(kwargs) - {*_FUNCTION_OPTIONS, "saved_for_backward_idx"}
        if unknown:
            raise Unwritable(f"its autograd.Function has the options {sorted(unknown)!a}")
        options = {key: kwargs[key] for key in _FUNCTION_OPTIONS if kwargs.get(key)}
        return run(Code(text.helper("apply_function", _APPLY_FUNCTION)), *args, **options)
    if name.startswith("triton_kernel"):
        raise Unwritable("its Triton kernel is held in a table of this process")
    if name not in _TAKING_CALLABLES and any(_is_subgraph(module, source) for source in node.all_input_nodes):
        raise Unwritable(f"{stable_name(node.target)} needs its subgraph as a GraphModule")
    return None


def _checkpoint_context(module: fx.GraphModule, checkpoint: fx.Node) -> object:
    """The `context_fn` of a checkpointed region, which Dynamo keeps on its subgraph."""
    subgraph = module.get_submodule(str(checkpoint.all_input_nodes[0].target))
    return getattr(subgraph, "meta", {}).get("_checkpoint_context_fn")


def _is_subgraph(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and any(
        path == node.target and isinstance(child, fx.GraphModule)
        for path, child in module.named_modules(remove_duplicate=False)
    )
