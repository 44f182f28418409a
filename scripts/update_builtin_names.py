"""Add what the running torch offers to graphpickle/_targets/builtin_names.txt, the table of what any payload may name.

Run it under each supported torch, then review the diff: every added name can be called by an untrusted graph.
"""

import collections
import dataclasses
import importlib
import inspect
import math
import operator
import textwrap
import types
import typing
from collections.abc import Iterator
from pathlib import Path

import torch

from graphpickle._targets.names import look_up, name_of
from graphpickle._targets.table import ANNOTATIONS, builtin_names
from graphpickle._torch.operators import find_operator

TABLE = Path(__file__).resolve().parents[1] / "graphpickle" / "_targets" / "builtin_names.txt"
HEADER = """\
# What a payload may name without `trusted=`. Each block is [section module], then names inside that module.
# The module * stands for methods and attributes of any receiver. scripts/update_builtin_names.py extends the table.
"""

# They read or write files, take raw addresses, or change settings of the whole process.
REFUSED_BINDINGS = ("from_file", "frombuffer", "save", "_cufft_", "_sparse_semi_structured_tile", "_cudnn_init")
FUNCTION_MODULES = (
    *("torch.nn.functional", "torch.functional", "torch._lowrank", "torch.signal.windows.windows"),
    *("torch.nn.utils.rnn", "torch.nn.grad", "torch.masked._ops", "torch.ao.nn.quantized.functional"),
    *("torch.sparse", "torch.nested", "torch.nn.init"),
)
LAYER_PACKAGES = (
    *("torch.nn.modules", "torch.ao.nn", "torch.nn.utils.parametrizations", "torch.nn.utils.parametrize"),
    *("torch.ao.quantization.observer", "torch.ao.quantization.fake_quantize", "torch.ao.quantization.stubs"),
)
RECORD_MODULES = ("torch.export.graph_signature", "torch._functorch._aot_autograd.descriptors")
REFUSED_MEMBERS = """
    apply_ map_ map2_ numpy storage untyped_storage storage_type share_memory_ register_hook grad_fn module_load
    register_post_accumulate_grad_hook reinforce format format_map fromkeys mro
"""


def every_object(module: str, names: str) -> Iterator[object]:
    try:
        namespace = importlib.import_module(module)
    except ImportError:
        return
    yield from filter(None, (look_up(namespace, name) for name in names.split()))


def defined_in(module: str) -> Iterator[tuple[str, typing.Any]]:
    members = vars(importlib.import_module(module)).items()
    return ((name, value) for name, value in members if getattr(value, "__module__", None) == module)


def functions() -> Iterator[object]:
    for namespace in ("_VariableFunctions", "_nn", "_fft", "_linalg", "_special", "_sparse", "_nested"):
        bindings = getattr(torch._C, namespace)
        for name in dir(bindings):
            if find_operator(f"aten.{name}") and not name.startswith(REFUSED_BINDINGS):
                yield getattr(bindings, name)
    for module in FUNCTION_MODULES:
        yield from (f for name, f in defined_in(module) if isinstance(f, types.FunctionType) and name[0] != "_")
    yield from (value for name, value in vars(math).items() if callable(value) and name[0] != "_")
    refused = ("attrgetter", "methodcaller", "itemgetter", "call")
    yield from (getattr(operator, name) for name in operator.__all__ if name not in refused)  # type: ignore[attr-defined]
    yield from (value for name, value in vars(torch).items() if name.startswith(("sym_", "_sym_")))
    for module, names in LISTED_FUNCTIONS.items():
        yield from every_object(module, names)
    for name in allowed_tensor_members():
        if (
            isinstance(
                method := getattr(torch.Tensor, name),
                types.FunctionType | types.MethodDescriptorType | types.WrapperDescriptorType,
            )
            and name != "type"
        ):
            yield method


LISTED_FUNCTIONS = {
    "builtins": """
        abs all any bool complex dict divmod enumerate float frozenset getattr hasattr int isinstance len list max min
        pow range reversed round set slice sorted str sum tuple zip
    """,
    "torch": """
        Size lobpcg tensor as_tensor asarray from_numpy range is_tensor numel typename device dtype finfo iinfo dsmm
        hsmm saddmm spmm _assert _check _check_is_size _check_index _check_value _check_type _check_not_implemented
        _check_tensor_all _constrain_as_size _as_tensor_fullprec set_grad_enabled is_grad_enabled get_default_dtype
        get_device sparse_coo_tensor sparse_csr_tensor sparse_csc_tensor sparse_bsr_tensor sparse_bsc_tensor
        sparse_compressed_tensor autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache
        set_autocast_enabled set_autocast_dtype set_autocast_cache_enabled is_autocast_enabled get_autocast_dtype
        _is_functional_tensor _is_all_true _is_any_true
    """,
    "torch._C": """
        _log_api_usage_once _set_grad_enabled _set_fwd_grad_enabled _set_deterministic_algorithms _enter_dual_level
        _exit_dual_level
    """,
    "torch._C._autograd": """
        _saved_tensors_hooks_disable _saved_tensors_hooks_enable _unsafe_set_version_counter _get_data_attr
    """,
    "torch._C._nn": "_parse_to",
    "torch._C._nested": "nested_tensor",
    "torch._C._functorch": """
        _add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting _grad_increment_nesting
        _grad_decrement_nesting _jvp_increment_nesting _jvp_decrement_nesting _wrap_for_grad _unwrap_for_grad
        _unwrap_batched set_inplace_requires_grad_allowed get_unwrapped is_batchedtensor unwrap_if_dead
        is_functorch_wrapped_tensor pop_dynamic_layer_stack push_dynamic_layer_stack
    """,
    "torch._functorch.predispatch": """
        _add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting lazy_load_decompositions
        _jvp_increment_nesting _jvp_decrement_nesting _enter_dual_level _exit_dual_level _make_dual _unpack_dual
        _unwrap_for_grad _wrap_for_grad _grad_increment_nesting _grad_decrement_nesting
    """,
    "torch._functorch.vmap": "lazy_load_decompositions",
    "torch._functorch.eager_transforms": "_set_tensor_requires_grad _autograd_grad",
    "torch.amp.autocast_mode": "_enter_autocast _exit_autocast",
    "torch.autograd": "grad",
    "torch.autograd.forward_ad": "_maybe_load_decompositions enter_dual_level exit_dual_level make_dual unpack_dual",
    "torch.autograd.grad_mode": "_enter_inference_mode _exit_inference_mode",
    "torch.nn.attention": "_sdpa_kernel _backend_from_string _cur_sdpa_kernel_backends",
    "torch.nn.functional": """
        _canonical_mask _none_or_dtype _in_projection _in_projection_packed _threshold max_pool1d max_pool2d max_pool3d
        adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d
    """,
    "torch.nn.modules.utils": "_single _pair _triple _quadruple _list_with_default",
    "torch.nn.modules.lazy": "LazyModuleMixin._infer_parameters LazyModuleMixin._lazy_load_hook",
    "torch.ao.quantization.fx._lower_to_native_backend": "_load_packed_weight _save_packed_weight",
    "torch.nn.attention.flex_attention": "noop_mask _identity",
    "torch.nested._internal.nested_tensor": "nested_view_from_values_offsets nested_view_from_values_offsets_lengths",
    "torch.functional": "unique unique_consecutive",
    "torch._refs": "tensor",
    "torch.fx._symbolic_trace": "_assert_is_none",
    "torch.fx._pytree": "tree_flatten_spec",
    "torch.utils._pytree": "tree_flatten tree_unflatten tree_leaves",
    "torch.fx.experimental.symbolic_shapes": """
        cast_symbool_to_symint_guardless guard_or_false guard_or_true sym_eq sym_and sym_or statically_known_true
        guard_size_oblivious expect_true constrain_range
    """,
    "torch.export._unlift": "_check_input_constraints_pre_hook",
    "torch.utils.checkpoint": "noop_context_fn create_selective_checkpoint_contexts",
    "torch._dynamo.create_parameter_op": "tracable_create_parameter",
    "torch._dynamo.utils": "tuple_iterator_len numpy_attr_wrapper",
    "torch._dynamo.external_utils": "untyped_storage_size",
    "torch.distributed._functional_collectives": "wait_tensor",
    "torch.distributed.tensor": "DTensor.from_local",
    "torch._higher_order_ops._invoke_quant": "InvokeQuant",
    "torch.autograd.function": "FunctionCtx",
    "torch.ao.quantization.quantize": "_observer_forward_hook _observer_forward_pre_hook",
    "torch._inductor.mkldnn_lowerings": "grouped_gemm_lowering",
}

HIGHER_ORDER = """
    _export_tracepoint associative_scan auto_functionalized auto_functionalized_v2 autograd_function_apply
    call_torchbind cond control_deps flat_apply flex_attention flex_attention_backward flex_gemm
    foreach_map run_dtensor_rng_op
    graphsafe_run_with_rng_state hints_wrapper invoke_quant invoke_quant_packed invoke_subgraph local_map_hop map_impl
    out_dtype print register_hook run_and_save_rng_state run_const_graph run_with_rng_state scan strict_mode switch
    tag_activation_checkpoint triton_kernel_wrapper_functional triton_kernel_wrapper_mutation while_loop
    while_loop_stack_output with_effects wrap wrap_activation_checkpoint wrap_with_autocast wrap_with_set_grad_enabled
"""
HARMLESS_PRIM = "device device.default layout layout.default dtype dtype.default"
PACKED_CLASSES = """quantized.LinearPackedParamsBase quantized.Conv2dPackedParamsBase quantized.Conv3dPackedParamsBase
    quantized.EmbeddingPackedParamsBase rnn.CellParamsBase"""


def layers() -> Iterator[type]:
    for module in ("torch.ao.nn.intrinsic.qat", "torch.ao.nn.intrinsic.quantized.dynamic", "torch.ao.quantization"):
        importlib.import_module(module)
    waiting = [torch.nn.Module]
    while waiting:
        cls = waiting.pop()
        waiting += cls.__subclasses__()
        if cls.__module__.startswith(LAYER_PACKAGES):
            yield cls
    yield torch.fx.GraphModule
    yield from every_object("torch.export.unflatten", "UnflattenedModule InterpreterModule InterpreterModuleDispatcher")
    yield from every_object("torch.fx.experimental.const_fold", "FoldedGraphModule")
    yield from every_object("torch.export._unlift", "_StatefulGraphModule")
    yield from every_object(
        "torch.ao.quantization.fx.graph_module", "FusedGraphModule ObservedGraphModule QuantizedGraphModule"
    )


def records() -> Iterator[object]:
    """Classes whose instances a payload may rebuild from their state."""
    for module in RECORD_MODULES:
        yield from (value for _, value in defined_in(module) if dataclasses.is_dataclass(value))
    yield types.SimpleNamespace
    yield from every_object("torch.export.unflatten", "_IVals")
    yield from every_object("torch.export._draft_export", "DraftExportReport FailureReport")
    yield from every_object("logging", "LogRecord")  # a draft's report holds these, and the dynamic_shapes below
    yield from every_object("torch.export.dynamic_shapes", "Dim _DerivedDim _StaticDim _DimHint")
    yield from every_object("torch._library.fake_profile", "OpProfile TensorMetadata")
    yield from every_object("torch.export", "ModuleCallEntry ModuleCallSignature")
    yield from every_object("torch.utils._pytree", "SequenceKey MappingKey GetAttrKey ConstantNode")
    yield from every_object(
        "torch.fx.experimental.symbolic_shapes", "CallMethodKey ConvertIntKey DivideByKey InnerTensorKey"
    )
    yield from every_object("torch.nn.modules.module", "_WrappedHook")
    yield from every_object("torch.nn.utils.weight_norm", "WeightNorm")
    yield from every_object(
        "torch.nn.utils.spectral_norm", "SpectralNorm SpectralNormLoadStateDictPreHook SpectralNormStateDictHook"
    )
    yield from (value for _, value in defined_in("torch.nn.utils.prune") if isinstance(value, type))
    yield from every_object("torch.ao.quantization.observer", "_PartialWrapper")
    yield from every_object("torch.ao.quantization.fx.utils", "ObservedGraphModuleAttrs")
    yield from every_object("torch.ao.quantization.fx.custom_config", "PrepareCustomConfig StandaloneModuleConfigEntry")
    yield from every_object("torch.ao.quantization.qconfig_mapping", "QConfigMapping")
    yield from every_object("torch._higher_order_ops.auto_functionalize", "SchemaHolder")
    yield from every_object("torch._higher_order_ops.invoke_subgraph", "NestedCompileRegionOptions")


def annotations() -> Iterator[object]:
    """Classes that Dynamo annotates inputs with. Their instances have entries of their own in the format."""
    yield from every_object("torch.distributed.tensor", "DTensor")
    yield from every_object("torch.distributed.device_mesh", "DeviceMesh")
    yield from every_object("torch.distributed", "ProcessGroup")
    yield from every_object("torch", "ScriptObject")
    yield from every_object("torch._library.fake_class_registry", "FakeScriptObject")


def other_types() -> Iterator[object]:
    """Annotations, enums and named tuples."""
    yield from (bytes, object, type(None), collections.OrderedDict, collections.defaultdict, collections.deque)
    yield from every_object(
        "typing",
        "Any Callable Dict FrozenSet Iterable List Literal Mapping Optional Sequence Set Tuple Type Union Annotated",
    )
    yield from every_object("typing", "DefaultDict Deque OrderedDict")
    yield inspect.Parameter.empty  # torch-geometric's layers keep the signatures of their methods
    yield from every_object("torch.export._draft_export", "FailureType")
    yield from every_object("torch.export.dynamic_shapes", "_DimHintType")
    yield from every_object("collections.abc", "Callable Iterable Mapping Sequence")
    yield from every_object("torch", "Tensor SymInt SymFloat SymBool layout memory_format Generator Tag nn.Parameter")
    yield from (torch.nn.Parameter, torch.nn.utils.rnn.PackedSequence)
    legacy = " ".join(f"{dtype}Tensor" for dtype in "BFloat16 Bool Byte Char Double Float Half Int Long Short".split())
    yield from (*every_object("torch", legacy), *every_object("torch.cuda", legacy))
    yield from torch.return_types.all_return_types
    yield from every_object("torch._subclasses.fake_tensor", "FakeTensor")
    yield from every_object("torch._subclasses.functional_tensor", "FunctionalTensor")
    yield from every_object("torch.nested._internal.nested_tensor", "NestedTensor")
    yield from every_object("torch.fx.passes.shape_prop", "TensorMetadata")
    yield from every_object("torch.fx.immutable_collections", "immutable_list immutable_dict")
    yield from every_object("torch.export.graph_signature", "InputKind OutputKind")
    yield from every_object("torch._export.verifier", "Verifier TrainingIRVerifier")
    yield from every_object("torch.utils.checkpoint", "CheckpointPolicy")
    yield from every_object("torch.nn.attention", "SDPBackend")
    yield from every_object("torch.nn.functional", "ScalingType SwizzleType")
    yield from every_object("torch.nn.utils.parametrizations", "_OrthMaps")
    yield from every_object("torch.autograd.forward_ad", "UnpackedDualTensor")
    yield from every_object("torch.ao.quantization.qconfig", "QConfig")
    yield from every_object("torch.ao.quantization.quant_type", "QuantType")
    yield from every_object("torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def allowed_tensor_members() -> Iterator[str]:
    operators = {f"__{prefix}{name.strip('_')}__" for name in operator.__all__ for prefix in ("", "r")}  # type: ignore[attr-defined]
    operators |= {
        "__len__",
        "__bool__",
        "__int__",
        "__float__",
        "__complex__",
        "__div__",
        "__rdiv__",
        "__idiv__",
        "__reversed__",
    }
    for name in dir(torch.Tensor):
        is_operator = name in operators or (name[:2] != "__" and (name[0] != "_" or find_operator(f"aten.{name}")))
        if (is_operator or name in ("_base", "_is_view", "_version")) and name not in (
            *REFUSED_MEMBERS.split(),
            "__call__",
        ):
            yield name


def members() -> Iterator[str]:
    yield from allowed_tensor_members()
    yield from ("__round__", "__trunc__", "__floor__", "__ceil__")
    for receiver in (
        list,
        dict,
        tuple,
        set,
        int,
        float,
        complex,
        slice,
        str,
        torch.Size,
        torch.dtype,
        torch.device,
        torch.finfo,
    ):
        yield from (name for name in dir(receiver) if name[0] != "_" and name not in REFUSED_MEMBERS.split())
    for result in torch.return_types.all_return_types:
        yield from result.__match_args__
    yield from torch.nn.utils.rnn.PackedSequence._fields
    yield from [
        "primal",
        "tangent",
        "offsets",
        "lengths",
        "npu",
        "is_npu",
        "wait",
        "to_local",
        "full_tensor",
        "redistribute",
        "placements",
        "device_mesh",
        "training",
        "scale",
        "zero_point",
    ]


def refused_members() -> Iterator[str]:
    """Attributes of torch's own objects that are never read as if they were a field of the caller's."""
    from torch._subclasses.fake_tensor import FakeTensor

    yield from REFUSED_MEMBERS.split()
    for owner in (torch.fx.GraphModule, FakeTensor, torch.ops.aten.add.Tensor):
        yield from (name for name in dir(owner) if name[0] != "_")
    yield from ["fake_mode", "meta", "node", "shape_env", "func", "gi_frame", "f_globals", "f_builtins"]


def main() -> None:
    found: dict[str, str] = {f"*.{name}": "refused" for name in refused_members()}
    for section, objects in (
        ("types", other_types()),
        ("functions", functions()),
        ("layers", layers()),
        ("records", records()),
        (ANNOTATIONS, annotations()),
    ):
        found.update({str(name): section for name in map(name_of, objects) if name})
    found.update({f"*.{name}": "members" for name in members()})
    found.update({f"torch.ops.higher_order.{name}": "operators" for name in HIGHER_ORDER.split()})
    found.update({f"torch.ops.prim.{name}": "operators" for name in HARMLESS_PRIM.split()})
    found.update({f"torch.classes.{name}": "packed" for name in PACKED_CLASSES.split()})
    blocks = collections.defaultdict(list)
    for dotted, section in (found | builtin_names()).items():
        module, _, name = dotted.rpartition(".")
        blocks[section, module].append(name)
    TABLE.write_text(
        HEADER
        + "".join(
            f"\n[{section} {module}]\n{textwrap.fill(' '.join(sorted(names)), 120, break_on_hyphens=False)}\n"
            for (section, module), names in sorted(blocks.items())
        )
    )


if __name__ == "__main__":
    main()
