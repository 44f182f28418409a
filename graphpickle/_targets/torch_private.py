"""Private functions of torch's that are in the table, and are safe only with an argument that has been checked."""

NUMPY_GETATTR = ("torch._dynamo.utils", "numpy_attr_wrapper")  # getattr, on an array
# It imports the autograd function that its first argument names, and applies it.
APPLY_BY_NAME = ("torch.export.custom_ops", "_call_custom_autograd_function_in_pre_dispatch")
APPLIED_CLASSES = ("torch._dynamo._trace_wrapped_higher_order_op.ModIndex",)  # flex attention's indexing
