"""The small language of input guards, which ExportedProgram.module() turns into code."""

import ast

from graphpickle._format.text import is_quotable

_FUNCTIONS = frozenset(
    {
        *("abs", "bool", "float", "int", "len", "max", "min", "round"),
        *("IsNonOverlappingAndDenseIndicator", "cast_symbool_to_symint_guardless"),
        *(f"math.{name}" for name in ("ceil", "floor", "trunc", "isnan", "sqrt", "pow", "log", "log2", "exp")),
        *(f"math.{name}{h}" for name in ("sin", "cos", "tan", "asin", "acos", "atan") for h in ("", "h")),
        *(
            f"torch.{name}"
            for name in ("sym_float", "sym_int", "sym_max", "sym_min", "sym_not", "sym_ite", "_sym_sqrt")
        ),
    }
)
_CONSTANTS = frozenset({"math.inf", "math.nan", "inf"})
_METHODS = frozenset({"size", "stride", "storage_offset", "item", "dim", "numel"})
_INPUTS = frozenset({"L", "G", "args"})
_OPERATIONS = (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List)
_OPERATORS = (ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.Load)
_MAX_LENGTH = 100_000


def is_guard(text: object) -> bool:
    """Whether the text is arithmetic and comparisons over constants and the sizes of inputs, and nothing else."""
    # torch also pastes a guard between double quotes, and into the middle of a line.
    if not (isinstance(text, str) and is_quotable(text, '"#') and len(text) <= _MAX_LENGTH):
        return False
    try:
        return _is_expression(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _is_expression(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        # torch replaces text inside guards, which must not be able to move the end of a string.
        return not isinstance(node.value, str | bytes) or (is_quotable(node.value) and "L[" not in str(node.value))
    if isinstance(node, _OPERATIONS):
        return all(isinstance(part, _OPERATORS) or _is_expression(part) for part in ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and ast.unparse(node.func) in _FUNCTIONS:
        return not node.keywords and all(map(_is_expression, node.args))
    return _is_input(node) or (isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in _CONSTANTS)


def _is_input(node: ast.AST) -> bool:
    match node:
        case ast.Name(id=name):
            return name in _INPUTS
        case ast.Subscript(value=value, slice=ast.Constant() | ast.UnaryOp() as key):
            return _is_input(value) and _is_expression(key)
        case ast.Attribute(value=value, attr=name):
            return _is_input(value) and name.isascii() and not name.startswith("_")
        case ast.Call(func=ast.Attribute(value=value, attr=name), args=arguments, keywords=[]):
            return name in _METHODS and _is_input(value) and all(map(_is_expression, arguments))
    return False
