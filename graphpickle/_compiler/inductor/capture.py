"""Cutting Inductor's generated module loose from the compiler, for the cache and for compiled programs.

As it is imported, that module imports most of Inductor and builds its kernels. Here it is rewritten to fetch them
ready-built from runtime.py, and loses every statement that running it does not need.
"""

import ast
import hashlib
from collections.abc import Collection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch._inductor.codecache import PyCodeCache, code_hash
from torch._inductor.output_code import CompiledFxGraph

from graphpickle._compiler.inductor import runtime
from graphpickle._compiler.inductor.runtime import Libraries

_ENTRY_POINTS = {"call", "runner", "recursively_apply_fns"}  # what CompiledFxGraph reads from its module
_BUILDER = "async_compile"
_AUTOTUNERS = "triton_heuristics"
_SET_UP_FOR = {_BUILDER: _BUILDER, "triton_helpers": _AUTOTUNERS}
"""A statement that only calls into one of these names is of use only while the name beside it is."""
_CPP_BUILDERS = ("cpp_pybinding", "load_pybinding")
_GPU_BUILDERS = ("triton", "multi_kernel", "size_hint_multi_kernel")
_RUNTIME = f"__import__({runtime.__name__!r}, fromlist=['functions'])"


def extract_kernels(graph: CompiledFxGraph) -> Libraries:
    """Rewrite the graph's source in place, and return the libraries that must be loaded before it is imported."""
    module = _module_of(graph)
    tree = ast.parse(graph.source_code)
    stand_ins = _usable_stand_ins(tree, module)
    kernels: dict[ast.stmt, Libraries] = {}
    replacements: dict[ast.stmt, str] = {}
    for statement in tree.body:
        name, builder = _kernel_built_by(statement)
        if library := builder and _library_of(getattr(module, name), builder, set(graph.device_types) <= {"cpu"}):
            kernels[statement] = library
            replacements[statement] = f"{name} = {_RUNTIME}.functions[{next(iter(library))!r}]"
        elif isinstance(statement, ast.ImportFrom) and (bound := _names_in(statement).bound) <= stand_ins:
            replacements[statement] = f"from {runtime.__name__} import {', '.join(sorted(bound))}"
    rewritten = {old: ast.parse(replacements[old]).body[0] if old in replacements else old for old in tree.body}
    needed = _needed([statement for statement in rewritten.values() if not _is_text(statement)])
    kept = [old for old, new in rewritten.items() if new in needed]

    # Comments between statements name the builder's files. Lines stay in place: torch maps them to the graph's nodes.
    old_lines = graph.source_code.split("\n")
    lines = [""] * len(old_lines)
    for statement in kept:
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ()))) - 1
        own = [replacements[statement]] if statement in replacements else old_lines[first : statement.end_lineno]
        lines[first : first + len(own)] = own
    graph.source_code = "\n".join([*lines, f"{_RUNTIME}.require_operators(*{_operators(needed)!r})", ""])
    graph.cache_key = code_hash(graph.source_code)
    if not any(_kernel_built_by(statement)[1] == "triton" for statement in needed):
        graph._triton_bundle = None
    return {digest: entry for statement in kept for digest, entry in kernels.get(statement, {}).items()}


def tuned_kernels(libraries: Libraries) -> Libraries:
    """New entries for those GPU kernels that this process has tuned since `libraries` was made."""
    if not (stored := runtime.gpu_kernels_in(libraries)):
        return {}
    from graphpickle._compiler.inductor import gpu_kernels

    loaded = {digest: runtime.functions[digest] for digest in stored if digest in runtime.functions}
    return {
        digest: (choices, gpu_kernels.pack(kernel))
        for digest, kernel in loaded.items()
        if gpu_kernels.has_winner(kernel) and (choices := gpu_kernels.choices_of(kernel)) != stored[digest][0]
    }


def share_gpu_kernel(kernel: object) -> object:
    """Let captured modules use this kernel, unless one with the same source has a winner. Returns the one they use."""
    from graphpickle._compiler.inductor import gpu_kernels

    if not (gpu_kernels.can_store(kernel) and gpu_kernels.is_loaded(kernel)):
        return kernel
    digest = gpu_kernels.digest_of(kernel)
    if digest not in runtime.functions or not gpu_kernels.has_winner(runtime.functions[digest]):
        runtime.functions[digest] = kernel
    return runtime.functions[digest]


def _module_of(graph: CompiledFxGraph) -> ModuleType:
    """The one that the graph runs, if it is still known: its GPU kernels are those that get tuned."""
    loaded = (module for module in reversed(PyCodeCache.modules) if module.key == graph.cache_key)
    return next(loaded, None) or PyCodeCache.load_by_key_path(
        graph.cache_key, graph.write_to_disk(), graph.cache_linemap, graph.constants
    )


def _kernel_built_by(statement: ast.stmt) -> tuple[str, str]:
    """The variable to which a statement assigns a kernel, and the method that builds it. Empty for other statements."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Attribute(attr=builder))):
            if builder in (*_CPP_BUILDERS, *_GPU_BUILDERS):
                return name, builder
        # Newer torch defines a Triton kernel in the module itself, where older torch passes its source to the builder.
        case ast.FunctionDef(name=name, decorator_list=[ast.Call(func=ast.Attribute(value=ast.Name(id=home))), *_]):
            if home == _AUTOTUNERS:
                return name, "triton"
    return "", ""


def _library_of(kernel: Any, builder: str, on_cpu: bool) -> Libraries:
    """Its one entry, or none if it has to be built where it runs."""
    if builder in _GPU_BUILDERS:
        from graphpickle._compiler.inductor import gpu_kernels  # a torch for the CPU comes without Triton

        if not gpu_kernels.can_store(kernel):
            return {}
        kernel = share_gpu_kernel(kernel)
        return {gpu_kernels.digest_of(kernel): (gpu_kernels.choices_of(kernel), gpu_kernels.pack(kernel))}
    if builder == "load_pybinding" and not on_cpu:  # a C++ wrapper around GPU kernels names their files
        return {}
    library = Path(kernel.__self__.__file__).read_bytes()
    return {hashlib.sha256(library).hexdigest(): (kernel.__name__, library)}


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _usable_stand_ins(tree: ast.Module, module: ModuleType) -> set[str]:
    """The names that runtime.py can supply. `torch` stands for `extern_kernels` only if it has the same functions."""
    attributes = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    external = {name.split(".")[1] for name in attributes if name.startswith("extern_kernels.")}
    are_torchs = all(getattr(module.extern_kernels, name) is getattr(torch, name, None) for name in external)
    return {"align", "assert_tensor_metadata", *(["extern_kernels"] if are_torchs else [])}


class _Names(NamedTuple):
    bound: set[str]
    read: set[str]


def _needed(statements: Collection[ast.stmt]) -> set[ast.stmt]:
    """The statements that the entry points depend on, and those that are there for their effect."""
    names = {statement: _names_in(statement) for statement in statements}
    # Waiting for the builder, or starting Triton's driver, is no effect once there is nothing left to build.
    used = _with_their_sources(_ENTRY_POINTS, names.values())
    idle = {name for name, user in _SET_UP_FOR.items() if user not in used}
    effects = {statement: found for statement, found in names.items() if not (found.bound or found.read & idle)}
    wanted = _with_their_sources(_ENTRY_POINTS.union(*(found.read for found in effects.values())), names.values())
    return {statement for statement, found in names.items() if found.bound & wanted or statement in effects}


def _with_their_sources(wanted: set[str], statements: Collection[_Names]) -> set[str]:
    while more := set().union(*(found.read for found in statements if found.bound & wanted)) - wanted:
        wanted = wanted | more
    return wanted


def _names_in(statement: ast.stmt) -> _Names:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return _Names({alias.asname or alias.name.partition(".")[0] for alias in statement.names}, set())
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    read = {node.id for node in names if not isinstance(node.ctx, ast.Store)}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return _Names({statement.name}, read)
    is_assignment = isinstance(statement, ast.Assign)
    return _Names({node.id for node in names if is_assignment and isinstance(node.ctx, ast.Store)}, read)


def _operators(statements: Collection[ast.stmt]) -> list[str]:
    """Those that the statements call, as "namespace.operator"."""
    aliases = {"inductor_ops": "torch.ops.inductor", "_quantized": "torch.ops._quantized"}
    found = set()
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            parts = f"{aliases.get(first, first)}.{rest}".split(".")
            if parts[:2] == ["torch", "ops"] and len(parts) == 4:
                found.add(".".join(parts[2:]))
    return sorted(found)
