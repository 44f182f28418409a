"""All that `differences` passes over in torch's objects, each with its reason.

The codec decides on its own what it saves, and nothing here is taken from it, so that a comparison can judge it.
"""

import functools

from torch import fx, nn

# Links to the frame or tracer that is recording, and labels that differ between two compilations of one function.
_NODE_META = frozenset({"grapharg", "proxy"})
MODULE_META = frozenset({"backend_id", "dynamo_compile_id", "tracing_context"})
NODE_ATTRIBUTES = frozenset({"_dynamo_source", "_fx_partition"})
_COMPILATION_LINKS = frozenset(
    "_backend_id _param_name_to_source _source_to_user_stacks compile_subgraph_reason fake_mode tracing_context".split()
)
# Wrappers of a module's own methods: for `module.compile()`, for its repr, and to hide one from Dynamo.
_METHOD_WRAPPERS = frozenset({"_compiled_call_impl", "extra_repr", "process_forward_inputs"})
# Dynamo leaves such marks on the tensors that pass through it, so they would tell a compiled result from an eager one.
DYNAMO_MARKS = ("_dynamo", "_specialize_on", "_has_dynamo")
# The mode that a fake tensor belongs to, and what that mode has cached on it.
_FAKE_BOOKKEEPING = frozenset(
    "fake_mode fake_device _fake_device constant real_tensor pytype dispatch_keys _debug_trace".split()
)


def is_size_cache(name: str) -> bool:
    """Where C++ keeps the sizes that a subclass has given it."""
    return name.startswith("_") and name.endswith(("_capsule", "_capsule_len"))


def is_fake_bookkeeping(name: str) -> bool:
    return name in _FAKE_BOOKKEEPING or "_memo" in name


@functools.cache
def module_attributes(of_a_graph_module: bool) -> frozenset[str]:
    """What a new module already has is compared part by part, or follows from its graph."""
    if not of_a_graph_module:
        return frozenset(vars(nn.Module())) | _METHOD_WRAPPERS
    fresh = fx.GraphModule(nn.Module(), fx.Graph())
    return frozenset(vars(fresh)) | {"shape_env"} | _METHOD_WRAPPERS | _COMPILATION_LINKS


@functools.cache
def graph_attributes() -> frozenset[str]:
    """The indexes that a Graph keeps of its nodes, and a note that Dynamo reads only while it traces."""
    return frozenset(vars(fx.Graph())) | {"_dynamo_mutated_input_indices"}


def node_meta(graph: fx.Graph) -> frozenset[str]:
    """Converting a quantized model removes its observers, and leaves behind the notes on where to put them."""
    has_observers = any("activation_post_process" in str(node.target) for node in graph.find_nodes(op="call_module"))
    notes = (node.meta.get("target_dtype_info") for node in graph.nodes)
    has_notes = any(isinstance(note, dict) and "output_act_obs_or_fq_ctr" in note for note in notes)
    return _NODE_META | {"target_dtype_info"} if has_notes and not has_observers else _NODE_META
