"""Inductor's generated module, cut loose from the compiler.

The module imports most of Inductor and builds its C++ kernels as it is imported. Here the built libraries are taken
out, and only those statements are kept that `call` needs. running.py supplies the names that are then missing.
"""

import ast
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._inductor.codecache import PyCodeCache

from graphpickle.compiled.torch_private.running import STAND_INS, Wrapper

_BUILDERS = ("cpp_pybinding", "load_pybinding")
_COMPILER = "async_compile"
_WHOLE_COMPILER = "import torch._inductor.lowering"  # it defines operators and external kernels


def standalone_wrapper(graph: Any) -> Wrapper:
    """`graph` is a CompiledFxGraph."""
    module = PyCodeCache.load_by_key_path(graph.cache_key, graph.write_to_disk(), graph.cache_linemap, graph.constants)
    tree = ast.parse(graph.source_code)
    libraries, read_once = {}, functools.cache(Path.read_bytes)  # repeated layers share a library
    for statement in tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Attribute(attr=builder))):
                if builder in _BUILDERS:
                    kernel = getattr(module, name)
                    libraries[name] = (kernel.__name__, read_once(Path(kernel.__self__.__file__)))
    attributes = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    external = {name.split(".")[1] for name in attributes if name.startswith("extern_kernels.")}
    are_torchs = all(getattr(module.extern_kernels, name) is getattr(torch, name, None) for name in external)
    supplied = {*libraries, *(name for name in STAND_INS if are_torchs or name != "extern_kernels")}
    kept = ast.Module(_needed_by_call(tree.body, supplied), [])
    source = "\n".join([*([] if are_torchs else [_WHOLE_COMPILER]), ast.unparse(kept)])
    bundle = graph._triton_bundle if set(graph.device_types) - {"cpu"} else None
    return Wrapper(source, libraries, dict(graph.constants), _operators(kept), bundle)


def forwarding_wrapper(graph: fx.GraphModule) -> Wrapper:
    """Inductor generates nothing for a graph that only returns its arguments."""
    positions = {node: position for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
    outputs = graph.graph.output_node().args[0]
    returned = [f"args[{positions[output]}]" if isinstance(output, fx.Node) else repr(output) for output in outputs]  # type: ignore[union-attr]
    return Wrapper(f"def call(args):\n    return [{', '.join(returned)}]", {}, {}, [], None)


class _Names(NamedTuple):
    bound: set[str]
    read: set[str]


def _needed_by_call(statements: list[ast.stmt], supplied: set[str]) -> list[ast.stmt]:
    names = {statement: found for statement in statements if not (found := _names_in(statement)).bound & supplied}
    # What binds no name is there for its effect, unless that is on a compiler which has nothing left to build.
    idle = {_COMPILER} - _with_their_sources({"call"}, names.values())
    effects = {statement: found for statement, found in names.items() if not (found.bound or found.read & idle)}
    needed = _with_their_sources({"call"}.union(*(found.read for found in effects.values())), names.values())
    return [statement for statement, found in names.items() if found.bound & needed or statement in effects]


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


def _operators(tree: ast.Module) -> list[str]:
    """As "namespace.name"."""
    aliases = {"inductor_ops": "torch.ops.inductor", "_quantized": "torch.ops._quantized"}
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            parts = f"{aliases.get(first, first)}.{rest}".split(".")
            if parts[:2] == ["torch", "ops"] and len(parts) == 4:
                found.add(".".join(parts[2:]))
    return sorted(found)
