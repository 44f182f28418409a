"""Which of torch's metadata is state, and which belongs to one compilation and is dropped without a warning.

A key in neither group is kept where it can be, and otherwise left out with a warning. docs/fidelity.md gives the
readers of each name that is dropped, and tests/compilers/test_state.py compiles graphs that have lost them.
"""

from torch import fx

PREPARED_KEY = "_observed_graph_module_attrs"  # quantization's records, from prepare until convert
# torch calls or follows what these hold: a checkpoint policy, a region's own compilers, local_map's placements.
STATE_KEYS = frozenset({PREPARED_KEY, "_checkpoint_context_fn", "nested_region_config", "local_map_kwargs"})
QUANTIZER_KEYS = frozenset({"quantization_annotation", "target_dtype_info"})  # state on a prepared model's nodes
# Inductor gives a custom operator its inputs with these strides. Unlike meta["val"], they are never computed again.
REQUIRED_KEYS = frozenset({"eager_input_vals"})

TRANSIENT_NODE_META = frozenset(
    {
        "grapharg",  # Dynamo's link from an input to the live Python frame
        "proxy",  # the tracer that was recording the node
        "target_dtype_info",  # nothing reads it once the model is converted; until then it is state
    }
)

TRANSIENT_NODE_ATTRIBUTES = frozenset({"_dynamo_source", "_fx_partition"})

TRANSIENT_GRAPH_ATTRIBUTES = frozenset({"_dynamo_mutated_input_indices"})

TRANSIENT_MODULE_META = frozenset(
    {
        "backend_id",  # holds a random number
        "dynamo_compile_id",  # counts compilations; with it, AOTAutograd expects sources in live frames
        "tracing_context",
    }
)

# Attributes of a GraphModule that are rebuilt from its graph, saved apart, or tied to a live compilation.
DERIVED_MODULE_ATTRIBUTES = frozenset(
    {
        "_graph",
        "_code",
        "_lineno_map",
        "_prologue_start",
        "_tracer_cls",
        "_tracer_extras",
        "_replace_hooks",
        "_create_node_hooks",
        "_erase_node_hooks",
        "_deepcopy_hooks",
        "meta",
        "shape_env",
        "compile_subgraph_reason",
        "_param_name_to_source",
        "_source_to_user_stacks",
        "_backend_id",
        "tracing_context",
        "fake_mode",
    }
)

# Attributes of any module that change its speed or its repr, and not its results.
TRANSIENT_ATTRIBUTES = frozenset({"_compiled_call_impl", "extra_repr"})


def awaits_conversion(graph: fx.Graph) -> bool:
    """Whether quantization has prepared the graph, and its observers are still there."""
    if PREPARED_KEY not in getattr(graph.owning_module, "meta", ()):
        return False
    return any("activation_post_process" in str(node.target) for node in graph.find_nodes(op="call_module"))
