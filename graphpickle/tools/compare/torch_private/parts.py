"""What graphs, modules and other torch objects consist of, for comparing them. Keys are steps of a path."""

import copy
from typing import Any

import torch
from torch import fx, nn
from torch._library.fake_class_registry import FakeScriptObject
from torch.distributed.device_mesh import DeviceMesh
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.traceback import NodeSource
from torch.nn.utils import parametrize
from torch.utils._pytree import TreeSpec
from torch.utils.hooks import RemovableHandle

from graphpickle._torch import codegen, input_guards, mkl, programs, provenance
from graphpickle._torch.hooks import HOOK_KINDS
from graphpickle.tools.compare.torch_private import ignored


def module_class(module: nn.Module) -> type:
    """The class that the user chose, below those that torch or graphpickle make for a single instance."""
    if isinstance(module, fx.GraphModule):
        return next(cls for cls in type(module).__mro__ if not _is_scaffold(cls))
    return parametrize.type_before_parametrizations(module)


def _is_scaffold(cls: type) -> bool:
    return (
        cls is _LazyGraphModule
        or cls.__qualname__.endswith("<locals>.GraphModuleImpl")
        or cls.__module__.partition(".")[0] == "graphpickle"
    )


def children(module: nn.Module) -> dict[str, dict[str, object]]:
    """What a module has registered, repeats and None included."""
    tables: dict[str, Any] = {"parameters": module._parameters, "buffers": module._buffers, "children": module._modules}
    members = {what: dict(table.items()) for what, table in tables.items()}  # A scripted module's are not dicts.
    # Two packings of one weight differ in their bytes. The plain weight beside it is compared instead.
    for weight in mkl.packed_weights(module.graph) if isinstance(module, fx.GraphModule) else ():
        packed = module._buffers.get(weight.packed)
        if packed is not None and packed.is_mkldnn:
            members["buffers"][weight.packed] = "packed for MKL"
    return members


def module_parts(module: nn.Module) -> dict[str, object]:
    """The flags and hooks that every module has."""
    state = vars(module)
    parts: dict[str, object] = {
        ".training": module.training,
        "._is_full_backward_hook": state.get("_is_full_backward_hook"),
        "._non_persistent_buffers_set": sorted(module._non_persistent_buffers_set.intersection(module._buffers.keys())),
    }
    for kind in HOOK_KINDS:
        hooks = state.get(kind.table, {})
        parts[f".{kind.table}"] = list(hooks.values())
        for _, flags in kind.flag_tables:
            parts[f".{flags}"] = [position for position, key in enumerate(hooks) if key in state.get(flags, ())]
    if parametrize.is_parametrized(module):
        properties = [name for name, value in vars(type(module)).items() if isinstance(value, property)]
        parts[".__class__.properties"] = sorted(properties)
    return parts


def module_attributes(module: nn.Module) -> dict[str, object]:
    """The plain attributes of a module. A user's `__getstate__` decides which of them are state."""
    get_state: Any = module_class(module).__getstate__  # type: ignore[attr-defined]
    state = vars(module) if get_state.__module__.partition(".")[0] == "torch" else get_state(module)
    if not isinstance(state, dict):
        return {"__getstate__()": state}
    if f"{type(module).__module__}.{type(module).__qualname__}" == programs.GUARDS_MODULE:
        return {"forward": input_guards.instructions(input_guards.guard_function(module))}
    left_out = ignored.module_attributes(isinstance(module, fx.GraphModule))
    if isinstance(module, fx.GraphModule) and hasattr(module.graph._codegen, "pytree_info"):
        left_out |= {"_in_spec", "_out_spec"}  # Copies of what the code generator holds.
    return {name: value for name, value in state.items() if name not in left_out}


def lacks_shape_env(module: fx.GraphModule) -> bool:
    return getattr(module, "shape_env", None) is None


def code_generator(graph: fx.Graph) -> object:
    """Less the steps of ours that change only how the code reads."""
    generator, transformer = copy.copy(graph._codegen), codegen.other_transformer(graph)
    generator._body_transformer = None if transformer is codegen.keep_metadata_as_text else transformer
    return generator


def program_parts(program: torch.export.ExportedProgram) -> dict[str, object]:
    return {f".{name.removeprefix('_')}": value for name, value in vars(program).items()}


def tree_spec_parts(spec: TreeSpec) -> dict[str, object]:
    return {".type": spec.type, ".context": spec.context, ".children()": list(spec.children())}


def node_source_parts(source: NodeSource) -> dict[str, object]:
    """Everything but the graph's id."""
    parts = {f".{name}": getattr(source, name) for name in ("name", "pass_name", "action", "from_node")}
    return parts | {".target": provenance.without_address(source.target)}


def script_object_parts(packed: Any) -> dict[str, object]:
    """An object that shows nothing of its state is given by its address, so it equals only itself."""
    parts = {".qualified_name": packed._type().qualified_name()}
    for method in ("__getstate__", "__obj_flatten__"):
        if packed._has_method(method):
            return {**parts, f".{method}()": packed._get_method(method)()}
    return {**parts, ".address": hash(packed)}


def hook_handle_parts(handle: RemovableHandle) -> dict[str, object]:
    """The hook that a handle would remove. Its id counts all the hooks of the process."""
    return {".hook": (handle.hooks_dict_ref() or {}).get(handle.id)}


def fake_object_parts(fake: FakeScriptObject) -> dict[str, object]:
    """Its other attributes are members of these, bound for tracing."""
    return {f".{name}": getattr(fake, name) for name in ("script_class_name", "real_obj", "wrapped_obj")}


def group_parts(group: "torch.distributed.ProcessGroup") -> dict[str, object]:
    return {".group_name": group.group_name, ".size()": group.size(), ".rank()": group.rank()}


def dtensor_spec_parts(spec: object) -> dict[str, object]:
    return {f".{name}": value for name, value in vars(spec).items() if name != "_hash"}


def mesh_parts(mesh: DeviceMesh) -> dict[str, object]:
    return {
        ".device_type": mesh.device_type,
        ".mesh_dim_names": mesh.mesh_dim_names,
        "._layout": mesh._layout,
        "._rank_map": mesh._rank_map.tolist(),
        "._root_mesh": mesh._root_mesh,
        "._flatten_mapping": mesh._flatten_mapping,
        "._dim_group_names": getattr(mesh, "_dim_group_names", None),
        ".get_coordinate()": mesh.get_coordinate(),
    }


def compiled_code(target: object) -> tuple[object, ...] | None:
    """What a compiled region was made from. Its bytes will not do, since they change each time that it is loaded."""
    artifact: Any = getattr(target, "__wrapped__", target)
    if type(artifact).__name__ != "AOTCompiledArtifact":
        return None
    entry = artifact.inner_fn.compiled_fn.serialize()
    graphs = (entry.compiled_fw, entry.compiled_bw)
    return artifact is target, *(graph.result.source_code for graph in graphs if graph is not None)
