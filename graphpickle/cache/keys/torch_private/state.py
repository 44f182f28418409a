"""The modes and settings of torch that shape a trace."""

import importlib.metadata
import os
import re
from types import CodeType, FrameType
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
import torch.compiler.config
import torch.fx.experimental._config
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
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
)
_COMPILER_VARIABLES = ("CXX", "CC", "CXXFLAGS", "CFLAGS", "TORCH_CUDA_ARCH_LIST", "TRITON_F32_DEFAULT")
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps", "privateuseone")
_GLOBAL_HOOKS = [table for name, table in vars(nn_module).items() if re.fullmatch(r"_global_\w+ward_\w*hooks", name)]
_DYNAMO_RUN = InstructionTranslatorBase.run.__code__
_FLAGS = {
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
    "distributed rank and size": lambda: (
        (torch.distributed.get_rank(), torch.distributed.get_world_size())
        if torch.distributed.is_available() and torch.distributed.is_initialized()
        else None
    ),
}


def modes() -> dict[str, Any]:
    """Cheap enough to read at every call."""
    return {name: read() for name, read in _FLAGS.items()}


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
    if torch._C._is_tracing():
        return "torch.jit is tracing"
    return None


def stance() -> str:
    """As `torch.compiler.set_stance` has it, or "force_eager" where Dynamo is switched off."""
    disabled = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return "force_eager" if disabled else torch._dynamo.eval_frame._stance.stance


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


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def device_model(name: str) -> str:
    """An accelerator's model, and the versions of what compiles for it."""
    device = torch.device(name)
    module: Any = torch.get_device_module(device)
    model = [
        getattr(module, query)(device)
        for query in ("get_device_name", "get_device_capability")
        if hasattr(module, query)
    ]
    triton = [package.version for package in importlib.metadata.distributions(name="triton")]
    return repr((*model, torch.version.cuda, torch.version.hip, *triton))


def hide_from_dynamo(code: CodeType) -> None:
    """Keep Dynamo from compiling this code, and whatever it calls, when it runs inside a compiled region."""
    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def code_entering_dynamo(frame: FrameType) -> tuple[CodeType, dict[str, Any]] | None:
    """Dynamo interprets code without running it. If this frame starts on some, that code and its globals."""
    if frame.f_code is not _DYNAMO_RUN:
        return None
    translator = frame.f_locals["self"]
    return translator.f_code, translator.f_globals
