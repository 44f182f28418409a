"""The modes and settings of torch that shape a trace."""

import importlib.metadata
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch.compiler.config
import torch.fx.experimental._config
import torch.fx.traceback
from torch.nn.modules import module as nn_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_CONFIGS = {
    "torch._dynamo.config": torch._dynamo.config,
    "torch.fx.experimental._config": torch.fx.experimental._config,
}
_COMPILER_CONFIGS = {
    "torch._inductor.config": torch._inductor.config,
    "torch._functorch.config": torch._functorch.config,
    "torch.compiler.config": torch.compiler.config,
}
# Paths, logging, workers and torch's own caches. Any other setting, known or not, is part of the key.
_IRRELEVANT_SETTING = re.compile(
    r"^(trace\.|repro_|log_|debug_dir|base_dir|worker_|compile_threads|quiesce_async|_save_config|_cache_config)"
    r"|^(fx_graph_cache|enable_autograd_cache|force_disable_caches|verbose|job_id|pgo_extra_\w+)$|remote_cache|remote_autograd_cache|_dir$"
    r"|^(_ignore_log|ignore_logg|reorderable_logging|skipfiles_inline|_autograd_backward_strict)"
    r"|(recompile|cache_size)_limit"
)
_COMPILER_VARIABLES = ("CXX", "CC", "CXXFLAGS", "CFLAGS", "TORCH_CUDA_ARCH_LIST", "TRITON_F32_DEFAULT")
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps", "privateuseone")
_GLOBAL_HOOKS = [table for name, table in vars(nn_module).items() if re.fullmatch(r"_global_\w+ward_\w*hooks", name)]
_DISTRIBUTED = torch.distributed.is_available() and torch.distributed.distributed_c10d
_BACKEND_FLAG = re.compile(
    r"_get_(cudnn|cublas|cusparselt|miopen|mkldnn|onednn|nnpack|rocm|qengine|\w*sdp|\w+_preferred|deterministic)\w*"
)
_MODES: dict[str, Callable[[], object]] = {
    "grad mode": torch.is_grad_enabled,
    "inference mode": torch.is_inference_mode_enabled,
    "default dtype": torch.get_default_dtype,
    "default device": lambda: tuple(getattr(mode, "device", None) for mode in _get_current_function_mode_stack()),
    "autocast": lambda: tuple(
        (device, torch.get_autocast_dtype(device)) for device in _AUTOCAST_DEVICES if torch.is_autocast_enabled(device)
    ),
    "deterministic algorithms": torch._C._get_deterministic_algorithms,
    "deterministic algorithms, warn only": torch._C._get_deterministic_algorithms_warn_only,
    "float32 precision": lambda: tuple(
        torch._C._get_fp32_precision_getter(backend, operator)
        for backend, operator in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"), ("mkldnn", "conv"))
    ),
    "reduced-precision reductions": lambda: (
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
    ),
    "attention backends": lambda: (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
    ),
    "cuDNN": torch._C._get_cudnn_enabled,
    "oneDNN": torch._C._get_mkldnn_enabled,
    "torch function": torch._C._is_torch_function_enabled,
    "number of ranks": lambda: torch.distributed.get_world_size() if is_distributed() else None,
}


def modes() -> dict[str, object]:
    return {name: read() for name, read in _MODES.items()}


def modes_beyond_dynamos() -> tuple[object, ...]:
    """What `modes` and `unusual_mode` read and Dynamo's guard of the global state does not. It runs at every call."""
    c = torch._C
    return (
        c._get_flash_sdp_enabled(),
        c._get_mem_efficient_sdp_enabled(),
        c._get_math_sdp_enabled(),
        c._get_cudnn_sdp_enabled(),
        torch.backends.mha._is_fastpath_enabled,
        c._get_cudnn_enabled(),
        c._get_mkldnn_enabled(),
        c._get_fp32_precision_getter("cuda", "conv"),
        c._get_fp32_precision_getter("mkldnn", "matmul"),
        c._get_fp32_precision_getter("mkldnn", "conv"),
        c.is_inference_mode_enabled(),
        c._len_torch_dispatch_stack(),
        c._len_torch_function_stack()
        and [getattr(mode, "device", mode) for mode in _get_current_function_mode_stack()],
        c._functorch.get_dynamic_layer_stack_depth(),
        torch.autograd.forward_ad._current_level,
        any(_GLOBAL_HOOKS),
        c._autograd._top_saved_tensors_default_hooks(True) and unusual_mode(),
        "custom" in torch.fx.traceback.current_meta and unusual_mode(),
        _DISTRIBUTED and id(_DISTRIBUTED._world._default_pg),
    )


def is_frozen(value: object) -> bool:
    """Whether this is plain data of torch.distributed, which never changes and which `==` compares in full."""
    if type(value) is tuple:
        return all(map(is_frozen, value))
    return type(value).__module__.startswith("torch.distributed") or type(value) in (type(None), str, torch.dtype)


def backend_flags() -> dict[str, object]:
    """What `torch.backends` switches. Dynamo reads these without a guard."""
    flags: dict[str, object] = {}
    for name, read in vars(torch._C).items():
        if name.startswith("_get_") and _BACKEND_FLAG.fullmatch(name):
            try:
                flags[f"backend flag {name.removeprefix('_get_')}"] = repr(read())
            except (TypeError, RuntimeError):  # It takes arguments, or this build lacks the backend.
                continue
    flags["dtypes of autocast"] = tuple(map(torch.get_autocast_dtype, _AUTOCAST_DEVICES))
    einsum: Any = torch.backends.opt_einsum
    return flags | {"opt_einsum": (einsum.enabled, einsum.strategy), "anomaly detection": torch.is_anomaly_enabled()}


def accelerators() -> dict[str, tuple[int, int]]:
    """Whether there are any, how many, and which is current. Tracing asks, even for a model that stays on the CPU."""
    found = {}
    for kind in ("cuda", "xpu", "mps", "mtia", torch._C._get_privateuse1_backend_name()):
        module = getattr(torch, kind, None)
        if module is not None and module.is_available():
            # Asking for the current device would start the driver, and before that it is the first.
            started = hasattr(module, "is_initialized") and module.is_initialized()
            found[kind] = (module.device_count(), module.current_device() if started else 0)
    return found


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def unusual_mode() -> str | None:
    """An active mode that runs code of its own in a trace, and that no key describes."""
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode is active"
    if any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack()):
        return "a torch function mode is active"
    if torch._C._functorch.peek_interpreter_stack() is not None or torch.autograd.forward_ad._current_level >= 0:
        return "a function transform is active"
    if any(_GLOBAL_HOOKS):
        return "global module hooks are installed"
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks and isinstance(hooks[0], torch.fx.GraphModule):
        return "traceable saved-tensor hooks are active"
    if torch.fx.traceback.current_meta.get("custom"):
        return "graph annotations are active"
    if torch._C._is_tracing():
        return "torch.jit is tracing"
    return None


def settings(compiled: bool) -> dict[str, Any]:
    configs: dict[str, Any] = {**_CONFIGS, **_COMPILER_CONFIGS} if compiled else _CONFIGS
    found = {
        f"{prefix}.{name}": getattr(config, name)
        for prefix, config in configs.items()
        for name, entry in config._config.items()
        if not _IRRELEVANT_SETTING.search(name) and not getattr(entry, "deprecated", False)
    }
    if compiled:
        found |= {f"environment variable {name}": os.environ.get(name) for name in _COMPILER_VARIABLES}
    return found


def device_model(name: str) -> str:
    """An accelerator's model, and the versions of what compiles for it."""
    device = torch.device(name)
    module: Any = torch.get_device_module(device)
    model = [
        getattr(module, query)(device)
        for query in ("get_device_name", "get_device_capability")
        if hasattr(module, query)
    ]
    # Triton is published under several names, such as triton-ascend and pytorch-triton-rocm.
    packages = [package for package in importlib.metadata.distributions() if "triton" in str(package.name).lower()]
    compilers = sorted(f"{package.name} {package.version}" for package in packages)
    toolkits = [getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu", "cann")]
    plugin = getattr(sys.modules.get(f"torch_{device.type}"), "__version__", None)
    return repr((*model, *toolkits, plugin, *compilers))
