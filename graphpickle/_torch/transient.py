"""What torch leaves on graphs for the length of one compilation. It is dropped without a warning."""

TRANSIENT_NODE_META = frozenset(
    {
        "grapharg",  # Dynamo's link from an input to the live Python frame
        "proxy",  # the tracer that was recording the node
        "eager_input_vals",  # a cache that Inductor refills
        "arg_kwarg_vals",
        "target_dtype_info",  # FX quantization's notes between prepare and convert
    }
)

TRANSIENT_NODE_ATTRIBUTES = frozenset({"_dynamo_source", "_fx_partition"})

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
