"""Private functions of torch's that a payload may use only with some arguments. Imports no torch."""

NUMPY_GETATTR = ("torch._dynamo.utils", "numpy_attr_wrapper")  # getattr, on an array

# It imports the autograd function that its first argument names, and applies it. Export calls it through flat_apply.
APPLY_BY_NAME = ("torch.export.custom_ops", "_call_custom_autograd_function_in_pre_dispatch")
APPLY_BY_NAME_KIND = "apply_by_name"  # of the closure that it is saved as
APPLIED_CLASSES = ("torch._dynamo._trace_wrapped_higher_order_op.ModIndex",)  # flex attention's indexing
