"""FX's code generators, described by kind and fields rather than by their code, and the steps that we add to them."""

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx import graph as fx_graph

Transformer = Callable[[list[str]], list[str]]

_KINDS = {"boxed": "_BoxedCodeGen", "pytree": "_PyTreeCodeGen", "export": "_ExportCodeGen"}
_DOCSTRING = '"""\n'
_CONTROL = re.compile(r"\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0a-\x1a\x1c-\x1f\x7f-\x9f\u2028\u2029]")


def describe_codegen(graph: fx.Graph) -> tuple[Any, ...] | None:
    """(kind, *fields), or None for the plain generator. Raises ValueError for one that holds code of its own."""
    codegen: Any = graph._codegen
    if other_transformer(graph) not in (None, keep_metadata_as_text) or codegen._func_name != "forward":
        raise ValueError("on_generate_code or a renamed function changes its generated code")
    if type(codegen) is fx_graph.CodeGen:
        return None
    kind = next((kind for kind, name in _KINDS.items() if type(codegen) is getattr(fx_graph, name, None)), None)
    if kind is None:
        raise ValueError(f"it has the custom code generator {type(codegen).__qualname__}")
    if kind == "boxed":
        return (kind,)
    names, in_spec, out_spec = codegen.pytree_info
    if kind == "pytree":
        return kind, tuple(names), in_spec, out_spec
    shuffles = (codegen.in_shuffle_graph, codegen.out_shuffle_graph)
    return kind, tuple(names), in_spec, out_spec, tuple(codegen.tree_leaf_names), *shuffles, codegen.root


def set_codegen(graph: fx.Graph, kind: str, *fields: Any) -> None:
    generator = getattr(fx_graph, _KINDS[kind])
    if kind == "boxed":
        graph._codegen = generator(*fields)
        return
    names, in_spec, out_spec, *rest = fields
    info = fx_graph._PyTreeInfo(list(names), in_spec, out_spec)
    if kind == "export":
        leaf_names, in_shuffle, out_shuffle, root = rest
        rest = [in_shuffle, out_shuffle, list(leaf_names), root]
    graph._codegen = generator(info, *rest)


def tree_specs(graph: fx.Graph) -> dict[str, Any]:
    """The attributes through which generated code reaches its pytree specifications."""
    info = getattr(graph._codegen, "pytree_info", None)
    return {} if info is None else {"_in_spec": info.in_spec, "_out_spec": info.out_spec}


def argument_names(graph: fx.Graph) -> list[str]:
    return graph._codegen.pytree_info.orig_args  # type: ignore[attr-defined]


def may_be_wrapped(target: Any) -> bool:
    """For a function of torch's, the generated wrap("torch.x") would break every later symbolic_trace."""
    return not fx_graph._is_from_torch(target)


def would_end_printed_text(key: str, value: object) -> bool:
    """Our guard escapes such quotes, but torch drops it when it derives a graph, as ExportedProgram.module() does."""
    return os.environ.get("FX_GRAPH_SHOW_META") == "1" and '""' in f"{key}: {value}"


@dataclasses.dataclass(frozen=True)
class _Renaming:
    rename: Callable[[str], str]
    earlier: Transformer | None

    def __call__(self, statements: list[str]) -> list[str]:
        return [self.rename(statement) for statement in (self.earlier(statements) if self.earlier else statements)]


def set_renaming(graph: fx.Graph, rename: Callable[[str], str]) -> None:
    """Pass each generated statement through `rename`, after whatever else transforms the code."""
    graph._codegen._body_transformer = _Renaming(rename, other_transformer(graph))


def shows_public_names(graph: fx.Graph) -> bool:
    return isinstance(graph._codegen._body_transformer, _Renaming)


def other_transformer(graph: fx.Graph) -> Transformer | None:
    """What transforms the generated code, apart from the renaming."""
    transformer = graph._codegen._body_transformer
    return transformer.earlier if isinstance(transformer, _Renaming) else transformer


def guard_printed_metadata(graph: fx.Graph) -> None:
    renaming: Any = graph._codegen._body_transformer if shows_public_names(graph) else None
    guard = keep_metadata_as_text
    graph._codegen._body_transformer = dataclasses.replace(renaming, earlier=guard) if renaming else guard


def keep_metadata_as_text(body: list[str]) -> list[str]:
    """FX pastes metadata into comments, and with FX_GRAPH_SHOW_META=1 into strings. It must not end them."""
    in_docstring = False
    for index, line in enumerate(body):
        if line == _DOCSTRING:
            in_docstring = not in_docstring
        elif in_docstring:
            body[index] = line.replace("\\", "\\\\").replace('"', '\\"').replace("\0", "\\0")
        elif len(line) > 1 and line[0] == "\n":  # the comment above a node in print_readable
            body[index] = "\n" + _CONTROL.sub(lambda found: repr(found[0])[1:-1], line[1:-1]) + "\n"
    return body
