"""Operators in torch's registry, by name."""

import importlib
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, _higher_order_ops

BINDINGS_MODULE = "torch._C"
OPERATOR_TYPES = (OpOverload, OpOverloadPacket, HigherOrderOperator)

# torch registers some of its own operators only when one of these modules is imported.
_REGISTERING_MODULES = {
    "higher_order": (
        "torch._higher_order_ops",
        "torch._higher_order_ops.wrap",
        "torch._higher_order_ops.map",
        "torch._higher_order_ops.effects",
        "torch._higher_order_ops.register_hook",
        "torch._higher_order_ops.triton_kernel_wrap",
        "torch._higher_order_ops.flex_gemm",
        "torch._prims.rng_prims",
        "torch._export.wrappers",
        "torch._dynamo._trace_wrapped_higher_order_op",
        "torch._inductor.fx_passes.control_dependencies",
    ),
    "prims": ("torch._prims", "torch._inductor.inductor_prims"),
    "rngprims": ("torch._prims.rng_prims",),
    "inductor": ("torch._inductor.inductor_prims", "torch._inductor.kernel.symmetric_mm"),
    "export": ("torch.export.custom_ops",),
    "quantized_decomposed": ("torch.ao.quantization.fx._decomposed",),
    "streams": ("torch._dynamo.variables.streams",),
    "flex_lib": ("torch._dynamo._trace_wrapped_higher_order_op",),
    "c10d_functional": ("torch.distributed._functional_collectives",),
    "_c10d_functional": ("torch.distributed._functional_collectives",),
    "_c10d_functional_autograd": ("torch.distributed._functional_collectives",),
    # These take meshes or groups, which torch.distributed.tensor registers as types of arguments.
    "_dtensor": ("torch.distributed.tensor", "torch.distributed._ops.device_mesh"),
    "device_mesh": ("torch.distributed.tensor", "torch.distributed._ops.device_mesh"),
    "cplib": ("torch.distributed.tensor.experimental._context_parallel._cp_custom_ops",),
    "symm_mem": ("torch.distributed._symmetric_memory",),
    "pippy": ("torch.distributed.pipelining",),
    "bucketing": ("torch._inductor.fx_passes.bucketing",),
    "coor": ("torch.fx.experimental.proxy_tensor",),
    "ao": ("torch._functorch._activation_offloading.offload_ops",),
    "flex_gemm": ("torch._higher_order_ops.flex_gemm",),
    "mempool": ("torch._dynamo.variables.memory",),
    "semi_structured": ("torch.sparse.semi_structured",),
    "torch_nn": ("torch.nn.modules.linear_cross_entropy",),
    "fsdp": ("torch.distributed.fsdp",),
    "torch_attn": ("torch.nn.attention.varlen",),
}
# These exist from the start, but their fake and autograd kernels come with the module.
_COMPLETED_BY_IMPORT = frozenset({"_c10d_functional", "_c10d_functional_autograd"})


def operator_name(operator: Any) -> str:
    """The name below `torch.ops`, such as "aten.add.Tensor", "aten.add" or "higher_order.cond"."""
    if isinstance(operator, HigherOrderOperator):
        return f"higher_order.{operator.name()}"
    return str(operator)


def find_operator(name: str) -> Any | None:
    """The operator of that name, or None. Imports nothing but torch's own registering modules."""
    namespace = name.partition(".")[0]
    found = None if namespace in _COMPLETED_BY_IMPORT else _registered(name)
    for module in _REGISTERING_MODULES.get(namespace, ()):
        if found is not None:
            break
        try:
            importlib.import_module(module)
        except ImportError:  # Not every build or version has every module.
            continue
        found = _registered(name)
    return found


def _registered(name: str) -> Any | None:
    namespace, _, rest = name.partition(".")
    if namespace == "higher_order":
        return _higher_order_ops.get(rest)
    base, _, overload = rest.partition(".")
    # Ask the registry first: `torch.ops` makes up a namespace for any name, and has methods such as load_library.
    if not (namespace.isidentifier() and base.isidentifier()):
        return None
    if not torch._C._jit_get_schemas_for_operator(f"{namespace}::{base}"):
        return None
    found = getattr(getattr(torch.ops, namespace), base, None)
    if overload:
        found = getattr(found, overload, None)
    return found if isinstance(found, OpOverload if overload else OpOverloadPacket) else None


def is_operator_binding(candidate: object, name: str) -> bool:
    """Whether this is the C function through which Python calls the ATen operator `name`."""
    namespaces = (torch._C._VariableFunctions, torch._C._nn, torch._C._fft, torch._C._linalg, torch._C._special)  # type: ignore[attr-defined]
    return any(getattr(namespace, name, None) is candidate for namespace in namespaces) and bool(
        _registered(f"aten.{name}")
    )


def hidden_binding_path(candidate: object, name: str) -> str | None:
    """The path below torch._C of a C function that a Python wrapper of the same name hides, as with torch.norm."""
    is_hidden = getattr(torch._C._VariableFunctions, name, None) is candidate and vars(torch).get(name) is not candidate
    return f"_VariableFunctions.{name}" if is_hidden else None


def is_torch_operator(operator: Any) -> bool:
    """Whether a higher-order operator is defined by torch itself."""
    return type(operator).__module__.partition(".")[0] == "torch"
