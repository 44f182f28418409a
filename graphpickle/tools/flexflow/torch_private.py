"""What a module does besides its forward, which FlexFlow's text has no place for."""

from torch import fx, nn


def has_forward_hooks(module: nn.Module) -> bool:
    """The hooks with which an exported module checks its inputs do not count."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("torch.export") for hook in hooks)


def is_input_check(node: fx.Node) -> bool:
    """Whether export added this node only to check its assumptions about the inputs."""
    if node.op == "call_module":
        return node.target == "_guards_fn"
    return node.op == "call_function" and str(node.target) == "aten._assert_tensor_metadata.default"
