"""Carrying Inductor's built C++ kernels inside an entry, so that loading it needs no compiler."""

import ast
import hashlib
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import CppPythonBindingsCodeCache, PyCodeCache, code_hash
from torch._inductor.runtime.cache_dir_utils import cache_dir

Libraries = dict[str, tuple[str, bytes]]
"""By digest: the name of a library's function, and the library."""

_OPERATOR_OUTSIDE_ATEN = re.compile(r"torch\.ops\.(?!aten\.)|inductor_ops\.|_quantized\.")
_BUILDER_UPKEEP = re.compile(
    r"from \S+ import AsyncCompile|async_compile = AsyncCompile\(\)"
    r"|async_compile\.wait\(globals\(\)\)|del async_compile"
)

loaded: dict[str, Callable[..., Any]] = {}
"""Generated modules fetch their kernels from here."""


def extract_kernels(graph: Any) -> Libraries:
    """Rewrite the module of a CompiledFxGraph to fetch its C++ kernels ready-built, and return those."""
    module = PyCodeCache.load_by_key_path(graph.cache_key, graph.write_to_disk(), graph.cache_linemap, graph.constants)
    tree, libraries = ast.parse(graph.source_code), {}
    replacements = _lighter_imports(tree, module)
    for statement in tree.body:
        if name := _built_by(statement, on_cpu=set(graph.device_types) <= {"cpu"}):
            kernel = getattr(module, name)
            library = Path(kernel.__self__.__file__).read_bytes()
            digest = hashlib.sha256(library).hexdigest()
            libraries[digest] = (kernel.__name__, library)
            replacements[statement] = f"{name} = __import__({__name__!r}, fromlist=['loaded']).loaded[{digest!r}]"
    builder = [statement for statement in tree.body if statement not in replacements and _names_builder(statement)]
    if all(_BUILDER_UPKEEP.fullmatch(ast.unparse(statement)) for statement in builder):  # Nothing is left to build.
        replacements |= dict.fromkeys(builder, "pass")
    lines = graph.source_code.split("\n")
    for statement, text in replacements.items():
        first, last = statement.lineno - 1, statement.end_lineno or statement.lineno
        lines[first:last] = [text] + [""] * (last - first - 1)  # Line numbers map to graph nodes.
    graph.source_code = "\n".join(lines)
    graph.cache_key = code_hash(graph.source_code)
    return libraries


def load_kernels(libraries: Libraries) -> None:
    for digest, (function, library) in libraries.items():
        if digest not in loaded:
            # Inductor's folder is known to allow executable files. A new private one inside it cannot be prepared.
            with tempfile.TemporaryDirectory(dir=cache_dir()) as folder:
                path = os.path.join(folder, f"{digest}.so")
                Path(path).write_bytes(library)
                loader: Any = type("Loader", (CppPythonBindingsCodeCache,), {"entry_function": function})
                loaded[digest] = getattr(loader._load_library(path, f"graphpickle_{digest}"), function)


def _built_by(statement: ast.stmt, on_cpu: bool) -> str | None:
    """The variable to which a statement assigns a C++ function that it builds."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Attribute(attr=builder))):
            # A C++ wrapper around GPU kernels names their files, so it has to be built where it runs.
            return name if builder == "cpp_pybinding" or (builder == "load_pybinding" and on_cpu) else None
    return None


def _names_builder(statement: ast.stmt) -> bool:
    names = (getattr(node, "id", None) or getattr(node, "name", None) for node in ast.walk(statement))
    return any(name in ("async_compile", "AsyncCompile") for name in names)


def _lighter_imports(tree: ast.Module, module: Any) -> dict[ast.stmt, str]:
    """Two imports in every generated module bring in the whole compiler, which takes longer than all else in a hit."""
    nodes = list(ast.walk(tree))
    called = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    if any(_OPERATOR_OUTSIDE_ATEN.match(function) for function in called):
        return {}  # The compiler may be what defines it.
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    external = {name.removeprefix("extern_kernels.") for name in called if name.startswith("extern_kernels.")}
    replacements: dict[ast.stmt, str] = {}
    for statement in tree.body:
        match statement:
            case ast.ImportFrom(names=[ast.alias(asname="align")]) if "align" not in used:
                replacements[statement] = "pass"
            case ast.ImportFrom(names=[ast.alias(name="extern_kernels")]):
                if all(getattr(module.extern_kernels, name) is getattr(torch, name, None) for name in external):
                    replacements[statement] = "import torch as extern_kernels"
    return replacements
