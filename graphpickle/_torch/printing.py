"""One more step in a graph's code generator, whichever generator that is."""

import dataclasses
from collections.abc import Callable

from torch import fx

Transformer = Callable[[list[str]], list[str]]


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
