"""The versions of torch that the cache is tested with, and everything private that it needs of torch.

The cache checks these lists before it touches Dynamo, and steps aside if anything is missing. It runs a self-test on
any other version. `tests/cache/test_drift.py` keeps the lists complete.
"""

import functools
import importlib
import sys
from operator import attrgetter
from types import CodeType
from typing import NamedTuple

import torch

from graphpickle._compiler import Bypass

TESTED_VERSIONS = ("2.11", "2.13", "2.14", "2.16")

NAMES = {
    "torch": "_TorchCompileInductorWrapper _TorchCompileWrapper",
    "torch._C": "DisableTorchFunction DisableTorchFunctionSubclass DispatchKey DispatchKeySet _dispatch_dump "
    "_dispatch_get_all_op_names _dispatch_has_kernel _dispatch_keys _get_cublas_allow_bf16_reduced_precision_reduction "
    "_get_cublas_allow_fp16_reduced_precision_reduction _get_cudnn_enabled _get_cudnn_sdp_enabled "
    "_get_deterministic_algorithms _get_deterministic_algorithms_warn_only _get_flash_sdp_enabled "
    "_get_fp32_precision_getter _get_math_sdp_enabled _get_mem_efficient_sdp_enabled _get_mkldnn_enabled "
    "_get_privateuse1_backend_name _get_sdp_priority_order _is_any_autocast_enabled "
    "_is_torch_function_enabled _is_tracing _jit_get_schemas_for_operator _len_torch_dispatch_stack "
    "_len_torch_function_stack is_inference_mode_enabled",
    "torch._C._autograd": "_get_current_graph_task_keep_graph _top_saved_tensors_default_hooks",
    "torch._C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy _debug_get_cache_entry_list code_framelocals_names "
    "set_code_exec_strategy set_eval_frame",
    "torch._C._dynamo.guards": "GlobalStateGuard dict_version install_no_tensor_aliasing_guard "
    "install_object_aliasing_guard",
    "torch._C._functorch": "get_dynamic_layer_stack_depth peek_interpreter_stack",
    "torch._decomp": "global_decomposition_table",
    "torch._dynamo": "mark_static_address",
    "torch._dynamo.aot_compile_types": "BundledAOTAutogradSerializableCallable SerializableCallable",
    "torch._dynamo.backends.distributed": "DDPOptimizer",
    "torch._dynamo.compiled_autograd": "compiled_autograd_enabled in_compiled_autograd_region",
    "torch._dynamo.convert_frame": "_bytecode_hooks _compile get_compile_id has_tensor_in_frame output_codes",
    "torch._dynamo.eval_frame": "_callback_from_stance _stance get_compiler_fn optimize",
    "torch._dynamo.exc": "FailOnRecompileLimitHit RestartAnalysis SkipFrame",
    "torch._dynamo.guards": "GuardManagerType GuardManagerWrapper _get_closure_vars match_on_id_for_tensor",
    "torch._dynamo.package": "SerializedCode",
    "torch._dynamo.pgo": "CodeId get_code_state",
    "torch._dynamo.resume_execution": "ContinueExecutionCache",
    "torch._dynamo.source": "AttrSource",
    "torch._dynamo.trace_rules": "MOD_INLINELIST MOD_SKIPLIST is_callable_allowed is_callable_disallowed "
    "is_nonstrict_trace_callable",
    "torch._dynamo.types": "ConvertFrameReturn GuardedCode wrap_guarded_code",
    "torch._dynamo.utils": "_get_error_on_graph_break get_metrics_context orig_code_map",
    "torch._dynamo.variables": "BaseListVariable BuiltinVariable ConstDictVariable ConstantVariable "
    "FunctoolsPartialVariable LazyVariableTracker NNModuleVariable SetVariable SliceVariable "
    "TupleVariable UnspecializedNNModuleVariable UserDefinedSetVariable WrapperUserFunctionVariable",
    "torch._dynamo.variables.functions": "BaseUserFunctionVariable PolyfilledFunctionVariable",
    "torch._functorch._aot_autograd.aot_autograd_result": "deserialize_bundled_cache_entry",
    "torch._functorch._aot_autograd.autograd_cache": "AOTAutogradCache",
    "torch._functorch._aot_autograd.graph_compile": "serialize_graph_module",
    "torch._guards": "TracingContext tracing",
    "torch._higher_order_ops.triton_kernel_wrap": "kernel_side_table",
    "torch._inductor.codegen.common": "custom_backend_passes",
    "torch._inductor.decomposition": "decompositions",
    "torch._inductor.lowering": "lowerings",
    "torch._inductor.output_code": "CompiledFxGraph OutputCode",
    "torch._inductor.pattern_matcher": "PatternMatcherPass",
    "torch._inductor.runtime.cache_dir_utils": "cache_dir",
    "torch._library.custom_ops": "CustomOpDef OPDEFS",
    "torch._library.opaque_object": "get_opaque_obj_info",
    "torch._library.simple_registry": "singleton",
    "torch._ops": "HigherOrderOperator OpOverload OpOverloadPacket _OpNamespace _Ops "
    "_len_torch_dispatch_stack_pre_dispatch get_cached_ops",
    "torch._prims_common": "clone_preserve_strides",
    "torch._subclasses": "FakeTensor FakeTensorMode",
    "torch._subclasses.fake_tensor": "is_fake",
    "torch.autograd.forward_ad": "_current_level",
    "torch.backends.mha": "_is_fastpath_enabled",
    "torch.distributed.tensor._redistribute": "_gen_transform_infos",
    "torch.distributed.tensor.debug": "_clear_sharding_prop_cache",
    "torch.fx.graph": "_BoxedCodeGen",
    "torch.library": "_impls",
    "torch.overrides": "_get_current_function_mode_stack",
    "torch.utils._config_module": "ConfigModule",
    "torch.utils._device": "DeviceContext",
    "torch.utils._ordered_set": "OrderedSet",
    "torch.utils._python_dispatch": "_disable_current_modes is_traceable_wrapper_subclass",
    "torch.utils._pytree": "SUPPORTED_NODES tree_flatten tree_leaves tree_map_only",
}
"""By module. `torch._inductor.lowering.user_lowerings` is needed too, from torch 2.13.

A module that is not imported yet is checked once it is: a hit must not import the whole compiler.
"""

SETTINGS = {
    "torch._dynamo.config": "accumulated_recompile_limit assume_dunder_attributes_remain_unchanged compiled_autograd "
    "fail_on_recompile_limit_hit recompile_limit record_runtime_overhead repro_after "
    "skip_guards_on_constant_func_defaults suppress_errors",
    "torch._functorch.config": "bundled_autograd_cache bypass_autograd_cache_key enable_autograd_cache "
    "enable_remote_autograd_cache force_autograd_cache force_non_lazy_backward_lowering functionalize_rng_ops "
    "unlift_effect_tokens",
    "torch._inductor.config": "cpp.dynamic_threads cpp.min_chunk_size cpp_wrapper freezing",
    "torch.compiler.config": "force_disable_caches",
}


class HookPoint(NamedTuple):
    """A function of torch's at which the profiling hook listens, and the variables of it that the listener reads."""

    module: str
    function: str
    variables: str


_TRANSLATOR = ("torch._dynamo.symbolic_convert", "InstructionTranslatorBase")
HOOK_POINTS = {
    "interpret": HookPoint(_TRANSLATOR[0], f"{_TRANSLATOR[1]}.run", "self"),
    "pop": HookPoint(_TRANSLATOR[0], f"{_TRANSLATOR[1]}.pop", "self"),
    "pop several": HookPoint(_TRANSLATOR[0], f"{_TRANSLATOR[1]}.popn", "self"),
    "call": HookPoint(_TRANSLATOR[0], f"{_TRANSLATOR[1]}.call_function", "self fn args kwargs"),
    "constant": HookPoint("torch._dynamo.variables.constant", "ConstantVariable.__init__", "value"),
    "wrap": HookPoint("torch._dynamo.variables.builder", "VariableBuilder.__call__", "self value"),
    "wrap without source": HookPoint("torch._dynamo.variables.builder", "SourcelessBuilder.create", "value"),
    "resume": HookPoint("torch._dynamo.resume_execution", "ContinueExecutionCache.lookup", "code init_offset key"),
    "build guards": HookPoint("torch._dynamo.guards", "CheckFunctionManager.__init__", "f_code"),
    "optimizer groups": HookPoint("torch._dynamo.variables.optimizer", "OptimizerVariable._set_capturable", "self"),
    "optimizer state": HookPoint("torch._dynamo.variables.optimizer", "OptimizerVariable.get_python_args", "self"),
    "lazy module": HookPoint("torch.nn.modules.lazy", "LazyModuleMixin._infer_parameters", "module args kwargs"),
    "record operator": HookPoint("torch.fx.experimental.proxy_tensor", "proxy_call", "proxy_mode func"),
    "call operator": HookPoint("torch._ops", "OpOverload.__call__", "self"),
    "call operator packet": HookPoint("torch._ops", "OpOverloadPacket.__call__", "self"),
}

_checked: set[str] = set()


def is_tested() -> bool:
    version = str(torch.__version__)
    return ".".join(version.split(".")[:2]) in TESTED_VERSIONS and "dev" not in version


def is_at_least(version: str) -> bool:
    """For what only newer versions have. Drop each use together with support for the older ones."""
    return torch.__version__ >= version  # torch compares these as versions.


def require() -> None:
    """Raise Bypass unless this torch has all that the cache needs."""
    for module, settings in SETTINGS.items():
        known = importlib.import_module(module)._config
        for setting in settings.split():
            if setting not in known:
                raise _lacking(f"the setting {module}.{setting}")
    for name in HOOK_POINTS:
        hook_point(name)
    require_names()


def require_names() -> None:
    for module in (NAMES.keys() & sys.modules.keys()) - _checked:
        for name in NAMES[module].split():
            _resolve(module, name)
        _checked.add(module)


@functools.cache
def hook_point(name: str) -> CodeType:
    module, function, variables = HOOK_POINTS[name]
    code = getattr(_resolve(module, function), "__code__", None)
    if code is None or not set(variables.split()) <= {*code.co_varnames, *code.co_cellvars}:
        raise _lacking(f"a function {module}.{function} with the variables {variables}")
    return code


def _resolve(module: str, name: str) -> object:
    try:
        return attrgetter(name)(importlib.import_module(module))
    except (AttributeError, ImportError):
        raise _lacking(f"{module}.{name}") from None


def _lacking(what: str) -> Bypass:
    return Bypass(f"torch {torch.__version__} lacks {what}. Upgrade graphpickle, or use a torch that it supports")
