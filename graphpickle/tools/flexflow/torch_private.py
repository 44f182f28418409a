"""The checks that torch.export adds to a graph, for which FlexFlow's text has no place."""

from torch import fx


def is_input_check(node: fx.Node) -> bool:
    """Whether export added this node only to check its assumptions about the inputs."""
    if node.op == "call_module":
        return node.target == "_guards_fn"
    return node.op == "call_function" and str(node.target) == "aten._assert_tensor_metadata.default"
