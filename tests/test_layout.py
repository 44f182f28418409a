"""The package's layers, and where private torch APIs may be used."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch

import graphpickle

PACKAGE = Path(graphpickle.__file__).parent
LAYERS = [
    "_version",
    "_collector",
    "errors",
    "switches",
    "options",
    "_format",
    "_torch",
    "_targets",
    "_rewrites",
    "_compiler",
    "compiled",
    "_codec",
    "_devices",
    "pickler",
    "compiling",
    "drop_in",
    "tools",
    "cache",
    "cli",
]
SOURCES = {
    str(path.relative_to(PACKAGE)): path
    for path in sorted(PACKAGE.rglob("*.py"))
    if not path.stem.startswith("__") or path.parent != PACKAGE
}


def layer_of(source):
    return source.removesuffix(".py").split("/")[0]


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("source", SOURCES)
def test_a_module_imports_only_from_layers_above_it(source):
    imported = list(imports_of(ast.parse(SOURCES[source].read_text())))
    allowed = LAYERS[: LAYERS.index(layer_of(source)) + 1]
    parts = {name.split(".")[1] for name in imported if name.startswith("graphpickle.")}
    assert parts - {*allowed, *(graphpickle.__all__ if layer_of(source) == "cli" else ())} == set()
    if "_torch" not in allowed:
        assert [name for name in imported if name.split(".")[0] in ("torch", "sympy")] == []


OUTSIDE_PRIVATE_MODULES = [
    source for source in SOURCES if layer_of(source) not in ("_torch", "_compiler") and "torch_private" not in source
]


@pytest.mark.parametrize("source", OUTSIDE_PRIVATE_MODULES)
def test_private_torch_apis_stay_in_modules_named_for_them(source):
    tree = ast.parse(SOURCES[source].read_text())
    assert [
        name for name in imports_of(tree) if name.split(".")[0] == "torch" and any(map(is_private, name.split(".")))
    ] == []
    # Whose attribute it is cannot be told from the source, so no private one may be read, other than our own.
    own = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls")
    }
    read = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and is_private(node.attr)}
    of_the_standard_library = {"_replace", "_make", "_fields", "_asdict", "_lru_cache_wrapper", "_getframe"}
    assert read - own - of_the_standard_library == set()


@pytest.mark.parametrize("source", OUTSIDE_PRIVATE_MODULES)
def test_private_torch_names_in_strings_stay_there_too(source):
    tree = ast.parse(SOURCES[source].read_text())
    texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    paths = {text for text in texts if re.fullmatch(r"torch(\.\w+)*\._[^\W_][\w.]*", text)}
    # The format has made some of these its own, such as the names of a module's tables, and imports no torch.
    attributes = texts & private_attributes() if layer_of(source) != "_format" else set()
    assert paths | attributes == set()


@functools.cache
def private_attributes():
    graph_module = torch.fx.symbolic_trace(torch.nn.ReLU())
    holders = torch, torch._C, torch.Tensor, graph_module, graph_module.graph, next(iter(graph_module.graph.nodes))
    return {name for holder in holders for name in dir(holder) if is_private(name) and len(name) > 2}


@pytest.mark.parametrize("source", [source for source in SOURCES if layer_of(source) == "cli"])
def test_the_command_does_not_reach_under_the_library(source):
    imported = imports_of(ast.parse(SOURCES[source].read_text()))
    private = [name for name in imported if name.startswith("graphpickle._")]
    assert [
        name for name in private if not re.match(r"graphpickle\.(_version|_format\.(files|redaction|urls))\.", name)
    ] == []
