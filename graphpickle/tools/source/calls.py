"""Higher-order operators in source, where a subgraph is an ordinary module and no longer a GraphModule."""

from typing import Any

from torch import fx

from graphpickle._targets.names import stable_name
from graphpickle.tools.source.text import Code, Text, Unwritable, bracketed, indented
from graphpickle.tools.source.torch_private import checkpoint_context, is_higher_order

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
    text: Text, module: fx.GraphModule, node: fx.Node, result: str, args: Any, kwargs: Any
) -> list[str] | None:
    """The statements for a node, or None if it is written like any other call. `result` is "name = " or empty."""
    if not is_higher_order(node.target):
        return None
    name = stable_name(node.target).rpartition(".")[2]

    def run(callee: Any, *operands: Any, **options: Any) -> list[str]:
        return bracketed(f"{result}{text.value(callee)}(", text.arguments(operands, options), ")")

    def within(manager: str) -> list[str]:
        return [f"with {manager}:", *indented(run(*body, **kwargs))]

    if name == "wrap_with_set_grad_enabled":
        mode, *body = args
        return within(text.call("torch.set_grad_enabled", mode))
    if name == "wrap_with_autocast":
        body = args[4:]
        return within(text.call("torch.autocast", *args[:4]))
    if name == "wrap":
        return run(*args, **kwargs)
    if name == "invoke_subgraph":
        return run(args[0], *args[2:])
    if name in _CHECKPOINTS:
        options = {**kwargs, "use_reentrant": False}
        if (context := checkpoint_context(module.get_submodule(node.args[0].target))) is not None:  # type: ignore[arg-type, union-attr]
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


def _is_subgraph(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and any(
        path == node.target and isinstance(child, fx.GraphModule)
        for path, child in module.named_modules(remove_duplicate=False)
    )
