"""The input checks of an exported program, as statements at the top of `forward`."""

import ast

from graphpickle._format.guards import is_guard
from graphpickle._torch.input_guards import Guard
from graphpickle._torch.pytrees import TreeSpec
from graphpickle.tools.source import trees
from graphpickle.tools.source.text import Text, Unwritable, indented
from graphpickle.tools.source.torch_private.names import PUBLIC_IN_GUARDS

_BUILTINS = ("abs", "bool", "float", "int", "len", "max", "min", "round")


def structure_lines(text: Text, value: str, spec: TreeSpec) -> list[str]:
    """Checks that the expression `value` holds no more than the containers of `spec` did."""
    lines = []
    for condition in trees.conditions(text, value, spec):
        lines += _check(text, condition, "ValueError", f"The inputs are not arranged as exported: {condition}")
    return lines + [
        line for part, child in trees.branches(text, value, spec) for line in structure_lines(text, part, child)
    ]


def guard_lines(text: Text, guard: Guard, inputs: list[str]) -> list[str]:
    """`inputs` are the variables that the guard calls `args[0]`, `args[1]` and so on."""
    expression, message = guard
    if not is_guard(expression):
        raise Unwritable("its input checks are more than arithmetic on the inputs")
    renamed = _Renamer(text, inputs).visit(ast.parse(expression, mode="eval"))
    return _check(text, ast.unparse(renamed), "AssertionError", message)


def _check(text: Text, condition: str, error: str, message: str) -> list[str]:
    """Not an assert statement, which `python -O` would remove."""
    return [f"if not ({condition}):", *indented([f"raise {text.call(text.builtin(error), message)}"])]


class _Renamer(ast.NodeTransformer):
    """Gives the names in a guard their spelling in the file, where a variable may hide a builtin or `math`."""

    def __init__(self, text: Text, inputs: list[str]) -> None:
        self._text, self._inputs = text, inputs

    def visit(self, node: ast.AST) -> ast.AST:
        spelled = self._spelling(node)
        return self.generic_visit(node) if spelled is None else ast.Name(spelled)

    def _spelling(self, node: ast.AST) -> str | None:
        match node:
            case ast.Subscript(ast.Name("args"), ast.Constant(int(position))) if position < len(self._inputs):
                return self._inputs[position]
            case ast.Constant(str(value)):
                return self._text.value(value)
            case ast.Name() | ast.Attribute(ast.Name()) if (name := ast.unparse(node)) in PUBLIC_IN_GUARDS:
                return self._spelling(ast.parse(PUBLIC_IN_GUARDS[name], mode="eval").body)
            case ast.Attribute(ast.Name("math" | "torch" as module), name):
                return self._text.attribute(self._text.module(module), name)
            case ast.Name(name) if name in _BUILTINS:
                return self._text.builtin(name)
            case ast.Name(name):
                raise Unwritable(f"an input check uses {name}, which is neither an input nor public")
        return None
