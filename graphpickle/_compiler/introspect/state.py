"""The modes and settings of torch that shape a trace."""

import functools
import importlib.metadata
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch.compiler.config
import torch.fx.experimental._config
import torch.fx.traceback
from torch._dynamo import compiled_autograd, convert_frame
from torch.nn.modules import module as nn_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._config_module import ConfigModule
from torch.utils._device import DeviceContext

from graphpickle._compiler.introspect.origins import is_foreign
from graphpickle._compiler.introspect.values import is_immutable
from graphpickle._compiler.machine import describe_machine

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
    r"|^(skipfiles_inline|_autograd_backward_strict|cpp\.cxx$|cuda\.cuda_cxx$|error_on_recompile$)"
    r"|(recompile|cache_size)_limit"
    r"|^(pt2_compile_id_prefix|cprofile|extended_debug_\w+|print_specializations|verbose_progress)$|_logpath$"
    r"|^error_on_custom_op_aliasing$"  # It is read at the first call, and is on wherever the variable CI is set.
)
# The compilers read some variables directly, not through their configs.
_COMPILER_VARIABLE = re.compile(r"(TORCHDYNAMO|TORCHINDUCTOR|TRITON)_\w+|TORCH_CUDA_ARCH_LIST")
_IRRELEVANT_VARIABLE = re.compile(
    r"CACHE|_DIR|HOME|PATH|THREADS|WORKER|VERBOSE|PRINT|_LOG|DUMP|REPRO|EXTENDED_|ERROR_ON_CUSTOM_OP"
)
_PRECISION_FLAGS = (
    ("generic", "all"),
    *(("cuda", operator) for operator in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", operator) for operator in ("all", "matmul", "conv", "rnn")),
)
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
    "float32 precision": lambda: tuple(torch._C._get_fp32_precision_getter(*flag) for flag in _PRECISION_FLAGS),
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
    "error_on_graph_break": lambda: torch._dynamo.utils._get_error_on_graph_break(),
    "number of ranks": lambda: torch.distributed.get_world_size() if is_distributed() else None,
}


def modes() -> dict[str, object]:
    return {name: read() for name, read in _MODES.items()}


def modes_beyond_dynamos() -> tuple[object, ...]:
    """The part of `modes` and `unusual_mode` that Dynamo's GlobalStateGuard does not check. It runs at every call."""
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
    flags["backend flag sdp_priority_order"] = _attention_order()
    flags["dtypes of autocast"] = tuple(map(torch.get_autocast_dtype, _AUTOCAST_DEVICES))
    einsum: Any = torch.backends.opt_einsum
    return flags | {"opt_einsum": (einsum.enabled, einsum.strategy), "anomaly detection": torch.is_anomaly_enabled()}


def _attention_order() -> list[int]:
    """On some GPUs, torch reorders its attention kernels when it first chooses one. A trace chooses, and a hit not."""
    if torch.cuda.is_initialized():
        _choose_attention_once()
    return torch._C._get_sdp_priority_order()


@functools.cache
def _choose_attention_once() -> None:
    with torch._subclasses.FakeTensorMode():  # No memory is needed, and so no context on any GPU.
        query = torch.empty(1, 1, 8, 8, dtype=torch.half, device=torch.device("cuda", torch.cuda.current_device()))
        torch.nn.functional.scaled_dot_product_attention(query, query, query)


def accelerators() -> list[str]:
    """The types of device that are present. Tracing asks, even for a model that stays on the CPU."""
    kinds = ("cuda", "xpu", "mps", "mtia", torch._C._get_privateuse1_backend_name())
    return [kind for kind in kinds if hasattr(torch, kind) and getattr(torch, kind).is_available()]


def current_index(kind: str) -> int:
    """That of the current device. Asking would start the driver, and until it is started the first is current."""
    module: Any = torch.get_device_module(kind)
    return module.current_device() if hasattr(module, "is_initialized") and module.is_initialized() else 0


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def unusual_mode() -> str | None:
    """Why nothing can be cached just now, such as a mode that runs code of its own in a trace."""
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
    is_in_backward = compiled_autograd.compiled_autograd_enabled or compiled_autograd.in_compiled_autograd_region
    if is_in_backward or torch._dynamo.config.compiled_autograd:
        return "compiled autograd is on"
    if convert_frame._bytecode_hooks:
        return "a bytecode hook is registered with Dynamo"
    if torch.compiler.config.force_disable_caches:
        return "torch.compiler.config.force_disable_caches is set"
    return None


def settings(compiled: bool) -> dict[str, Any]:
    """The configs of the tracers. With `compiled`, also those of the compilers and of a device plug-in."""
    found = {title: getattr(config, name) for title, config, name in _relevant_settings(compiled)}
    for name in os.environ:
        is_read = _COMPILER_VARIABLE.fullmatch(name) if compiled else name.startswith("TORCHDYNAMO_")
        if is_read and not _IRRELEVANT_VARIABLE.search(name):
            found[f"environment variable {name}"] = os.environ[name]
    return found | (_plugin_settings() if compiled else {})


@functools.cache
def _relevant_settings(compiled: bool) -> list[tuple[str, object, str]]:
    configs: dict[str, Any] = {**_CONFIGS, **_COMPILER_CONFIGS} if compiled else _CONFIGS
    return [
        (f"{prefix}.{name}", config, name)
        for prefix, config in configs.items()
        for name, entry in config._config.items()
        if not _IRRELEVANT_SETTING.search(name) and not getattr(entry, "deprecated", False)
    ]


def is_torchs_word(text: str) -> bool:
    """Whether a setting's value is one that torch's own configs spell, and so no secret."""
    return text in _config_words()


@functools.cache
def _config_words() -> frozenset[str]:
    sources = [
        Path(str(config.__file__)).read_text(errors="replace")
        for config in (*_CONFIGS.values(), *_COMPILER_CONFIGS.values())
    ]
    return frozenset(
        {
            "",
            "eager",
            "aot_eager",
            "inductor",
            *(word for source in sources for word in re.findall(r'"([\w,.-]{1,40})"', source)),
        }
    )


def _plugin_settings() -> dict[str, Any]:
    """The plain values in the `config` modules of a plug-in such as torch_npu."""
    package, found = f"torch_{torch._C._get_privateuse1_backend_name()}", dict[str, Any]()
    for name, module in list(sys.modules.items()) if package in sys.modules else ():
        if name.startswith(f"{package}.") and name.endswith("config") and module is not None:
            members = module._config if isinstance(module, ConfigModule) else vars(module)
            values = {key: getattr(module, key) for key in members if not key.startswith("__")}
            found |= {f"{name}.{key}": value for key, value in values.items() if is_immutable(value)}
    return found


def device_name(device: torch.device) -> str:
    """The current device of its type goes by "current", so that ranks on different GPUs can have equal keys."""
    is_current = device.index is not None and device.type != "cpu" and hasattr(torch, device.type)
    return f"{device.type}:current" if is_current and device.index == current_index(device.type) else str(device)


def named_device(name: str) -> torch.device:
    """The inverse of `device_name`."""
    kind, _, index = name.partition(":")
    return torch.device(kind, current_index(kind)) if index == "current" else torch.device(name)


def has_plugin_backend() -> bool:
    """Whether a device plug-in has wrapped the call of Inductor, to set itself up there."""
    return is_foreign(torch._TorchCompileInductorWrapper.__call__)


def device_model(name: str) -> str:
    """An accelerator's model, and the versions of what compiles for it."""
    device, without = named_device(name), describe_machine()
    model = [text for part, text in describe_machine([device]).items() if part not in without]
    # Triton is published under several names, such as triton-ascend and pytorch-triton-rocm.
    packages = [package for package in importlib.metadata.distributions() if "triton" in str(package.name).lower()]
    compilers = sorted(f"{package.name} {package.version}" for package in packages)
    toolkits = [getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu", "cann")]
    plugin = getattr(sys.modules.get(f"torch_{device.type}"), "__version__", None)
    return " ".join(map(str, filter(None, (*model, *toolkits, plugin, *compilers))))
