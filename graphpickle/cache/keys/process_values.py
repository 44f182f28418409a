"""Finds, in code that really ran, the use of values that differ by process: the order of a set, `id` and `hash`.

The profiling hook cannot see an iteration, so this reads the source. Every use of a set counts as depending on its
order, except those that are listed here. What Dynamo interprets is judged by `_compiler/dynamo/ordering.py`.
"""

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType

_BLIND_FUNCTIONS = frozenset({"len", "bool", "sorted", "min", "max", "any", "all", "isinstance", "type"})
_SET_TYPES = frozenset({"set", "frozenset"})
_COMBINING = frozenset({"union", "intersection", "difference", "symmetric_difference", "copy"})
_TESTING_OR_CHANGING = frozenset(
    "issubset issuperset isdisjoint add discard remove clear intersection_update difference_update".split()
)
_BUILDS_SET = frozenset(dis.opmap[name] for name in ("BUILD_SET", "SET_ADD"))
_SUSPECT_NAMES = frozenset({*_SET_TYPES, "keys", "items", "id", "hash"})


def process_value_in(code: CodeType) -> str | None:
    """What the code does that no key can cover, if anything."""
    has_set = not _BUILDS_SET.isdisjoint(code.co_code[::2]) or any(type(item) is frozenset for item in code.co_consts)
    if not has_set and _SUSPECT_NAMES.isdisjoint(code.co_names):
        return None
    source = _source_of(code)
    if source is None:
        return "builds a set" if has_set or not _SET_TYPES.isdisjoint(code.co_names) else None
    for node in source.nodes_of(code):
        if _makes_set(node) and not source.is_blind(node):
            return "may depend on the order of a set that it builds"
        parent = source.parents.get(node)
        # The hook sees a direct call, but not one by `map` or `sorted`.
        is_passed_on = not (isinstance(parent, ast.Call) and parent.func is node) and code.co_name != "__hash__"
        if is_passed_on and isinstance(node, ast.Name) and node.id in ("id", "hash") and node.id in code.co_names:
            return f"uses {node.id}()"
    return None


def may_iterate(code: CodeType, label: str) -> bool:
    """Whether the code may depend on the order of a set that is kept under the attribute, variable or key `label`."""
    if label not in (*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars, *code.co_consts):
        return False
    source = _source_of(code)
    return source is None or not all(source.is_blind(node) for node in source.nodes_of(code) if _reads(node, label))


class _Source:
    def __init__(self, text: str) -> None:
        self.parents: dict[ast.AST, ast.AST] = {}
        self._by_line: dict[int, list[ast.AST]] = {}
        for node in ast.walk(ast.parse(text)):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.expr):
                self._by_line.setdefault(node.lineno, []).append(node)

    def nodes_of(self, code: CodeType) -> Iterator[ast.AST]:
        lines = [line for _, _, line in code.co_lines() if line is not None]
        for line in range(min(lines), max(lines) + 1) if lines else ():
            yield from self._by_line.get(line, ())

    def is_blind(self, node: ast.AST, followed: frozenset[str] = frozenset()) -> bool:
        """Whether nothing depends on the order of the set that `node` gives. `followed` are variables being judged."""
        parent = self.parents[node]
        if isinstance(parent, ast.Compare | ast.Expr | ast.UnaryOp) or self._is_in_message(node):
            return True
        if isinstance(parent, ast.If | ast.While | ast.IfExp | ast.Assert) and parent.test is node:
            return True
        if isinstance(parent, ast.BinOp | ast.BoolOp | ast.IfExp | ast.Subscript):
            return self.is_blind(parent, followed)
        if isinstance(parent, ast.Attribute):
            is_combining = parent.attr in _COMBINING and self.is_blind(self.parents[parent], followed)
            return is_combining or parent.attr in _TESTING_OR_CHANGING or parent.attr == "update"
        if isinstance(parent, ast.Call):
            return self._is_blind_call(parent, node, followed)
        if isinstance(parent, ast.comprehension):
            result = self.parents[parent]
            is_for_its_effects = isinstance(self.parents[result], ast.Expr)
            return parent.iter is not node or (not is_for_its_effects and self.is_blind(result, followed))
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr):
            targets = parent.targets if isinstance(parent, ast.Assign) else [parent.target]
            is_annotation = isinstance(parent, ast.AnnAssign) and parent.annotation is node
            return is_annotation or all(self._is_blind_variable(target, followed) for target in targets)
        return False

    def _is_blind_call(self, call: ast.Call, node: ast.AST, followed: frozenset[str]) -> bool:
        name = call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", None)
        if call.func is node or name in _SET_TYPES or name in _COMBINING or name in ("getattr", "get"):
            return self.is_blind(call, followed)
        has_key = any(keyword.arg == "key" for keyword in call.keywords)
        return name in _TESTING_OR_CHANGING or name == "hasattr" or (name in _BLIND_FUNCTIONS and not has_key)

    def _is_blind_variable(self, target: ast.expr, followed: frozenset[str]) -> bool:
        if not isinstance(target, ast.Name):
            return False
        function: ast.AST = target
        while function in self.parents and not isinstance(function, ast.FunctionDef | ast.Lambda):
            function = self.parents[function]
        uses = [node for node in ast.walk(function) if isinstance(node, ast.Name) and _reads(node, target.id)]
        return target.id in followed or all(self.is_blind(use, followed | {target.id}) for use in uses)

    def _is_in_message(self, node: ast.AST) -> bool:
        """A trace that raises has no result."""
        while isinstance(node, ast.expr | ast.keyword | ast.comprehension):
            node = self.parents[node]
        return isinstance(node, ast.Raise)


def _source_of(code: CodeType) -> _Source | None:
    linecache.checkcache(code.co_filename)
    return _parsed("".join(linecache.getlines(code.co_filename)))


@functools.lru_cache(maxsize=64)
def _parsed(text: str) -> _Source | None:
    try:
        return _Source(text) if text else None
    except SyntaxError:
        return None


def _makes_set(node: ast.AST) -> bool:
    if isinstance(node, ast.Set):
        return not all(isinstance(item, ast.Constant) and type(item.value) in (int, float, bool) for item in node.elts)
    if isinstance(node, ast.BinOp):  # as in `a.keys() - b.keys()`
        calls = [side.func for side in (node.left, node.right) if isinstance(side, ast.Call)]
        return any(isinstance(function, ast.Attribute) and function.attr in ("keys", "items") for function in calls)
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _SET_TYPES
    return is_call or isinstance(node, ast.SetComp)


def _reads(node: ast.AST, label: str) -> bool:
    if isinstance(node, ast.Name | ast.Attribute):
        return isinstance(node.ctx, ast.Load) and (node.id if isinstance(node, ast.Name) else node.attr) == label
    return isinstance(node, ast.Constant) and node.value == label
