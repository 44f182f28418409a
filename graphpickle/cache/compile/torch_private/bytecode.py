"""The code that Dynamo puts in a frame's place: it calls the graph, replays side effects and goes on after a break."""

import dataclasses
import dis
import enum
import functools
import importlib
import itertools
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, Literal

import torch
from torch._dynamo.package import SerializedCode
from torch._dynamo.resume_execution import ContinueExecutionCache

from graphpickle.cache.compile.paths import Paths
from graphpickle.cache.compile.torch_private.aliases import Aliases
from graphpickle.cache.compile.torch_private.recording import Attempt
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.describe import is_immutable
from graphpickle.cache.keys.origins import code_digest, digest, nested_codes, registered_name
from graphpickle.cache.keys.torch_private import values

_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Continuation:
    """The rest of the function after a graph break. It is generated again, from the live function."""

    offset: int
    key: tuple[Any, ...]
    form: Literal["code", "function", "maker"]
    """What Dynamo's bytecode expects. With free variables it is the code, or a function that takes the closure."""

    def bind(self, code: CodeType, scope: dict[str, Any], name: str) -> object:
        lines = (line for start, end, line in code.co_lines() if start <= self.offset < end)
        generated = ContinueExecutionCache.lookup(
            code, next(lines, None) or code.co_firstlineno, self.offset, *self.key
        )
        if self.form == "maker":
            return functools.partial(FunctionType, generated, scope, name, None)  # Dynamo would trace a lambda.
        return generated if self.form == "code" else FunctionType(generated, scope, name)


@dataclasses.dataclass(frozen=True)
class Scope:
    """Stands for the globals that Dynamo loads as a constant, to make an inner function."""

    module: str | None
    """None for the frame's own."""


@dataclasses.dataclass
class Bytecode:
    code: SerializedCode
    graph_name: str | None
    aliases: dict[str, str]
    """The globals that Dynamo added, and an expression for each."""
    continuations: dict[str, Continuation]
    disables_subclasses: bool

    def bind(self, original: CodeType, paths: Paths, graph: Callable[..., Any] | None) -> CodeType:
        """The code runs in the live globals, since it may read and assign the user's."""
        scope = paths.names["G"]
        bound = {alias: paths.evaluate(expression) for alias, expression in self.aliases.items()}
        bound |= {name: rest.bind(original, scope, name) for name, rest in self.continuations.items()}
        if graph is not None and self.graph_name:
            bound[self.graph_name] = torch.compiler.disable(
                _without_subclasses(graph) if self.disables_subclasses else graph
            )
        number = next(_numbers)
        # Dynamo's names for modules are the same everywhere, and the code of continuations uses them too.
        renamed = {name: name if name.startswith("__import_") else f"__graphpickle_{number}_{name}" for name in bound}
        stored = SerializedCode.to_code_object(self.code)
        live = {code_digest(inner): inner for inner in nested_codes(original)[1:]}

        def live_constant(constant: object) -> object:
            if isinstance(constant, Continuation):
                return constant.bind(original, scope, "")
            if isinstance(constant, Scope):
                return vars(importlib.import_module(constant.module)) if constant.module else scope
            return live.get(code_digest(constant), constant) if isinstance(constant, CodeType) else constant

        code = stored.replace(
            co_names=tuple(renamed.get(name, name) for name in stored.co_names),
            co_consts=tuple(map(live_constant, stored.co_consts)),
            co_name=original.co_name,
            co_filename=original.co_filename,
            co_firstlineno=original.co_firstlineno,
        )
        for alias, name in renamed.items():
            scope[name] = bound[alias]
            if name != alias:
                weakref.finalize(code, scope.pop, name, None)
        return code

    def digest(self) -> str:
        """Equal for two traces that came to the same code."""
        roles = {str(self.graph_name): "graph", **self.aliases, **{k: repr(v) for k, v in self.continuations.items()}}
        code = SerializedCode.to_code_object(self.code)
        constants = [code_digest(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
        return digest(repr((code.co_code, [roles.get(name, name) for name in code.co_names], constants)))


def portable_bytecode(code: CodeType, original: CodeType, attempt: Attempt, added: Aliases) -> Bytecode:
    """`code` takes the place of `original`."""
    if attempt.output.shape_env.specializations:
        raise Uncacheable("it is compiled again for each specialization of a size")
    constants = tuple(_portable(constant, original, attempt) for constant in code.co_consts)
    used = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    used.update(name for rest in attempt.continuations for name in rest.co_names)
    graph_name, aliases, continuations = None, {}, {}
    for name in sorted(used & added.values.keys()):
        if name.startswith("__compiled_fn"):
            graph_name = name
        elif name.startswith("__resume_at"):
            continuations[name] = _continuation(added.values[name], original, attempt)
        else:
            aliases[name] = added.expression_for(name)
    disables = getattr(attempt.output, "torch_function_subclass_inlined", False)
    return Bytecode(
        SerializedCode.from_code_object(code.replace(co_consts=constants)), graph_name, aliases, continuations, disables
    )


def _continuation(value: Any, original: CodeType, attempt: Attempt) -> Continuation:
    form: Literal["code", "function", "maker"]
    if isinstance(value, CodeType):
        form, generated = "code", value
    elif value.__closure__:
        held = dict(zip(value.__code__.co_freevars, value.__closure__, strict=True))
        form, generated = "maker", held["code"].cell_contents
    else:
        form, generated = "function", value.__code__
    continued, _, offset, key = attempt.continuations[generated]
    if continued is not original:
        raise Uncacheable("its graph break lies in an inlined function (nested_graph_breaks)")
    return Continuation(offset, key, form)


def _portable(constant: Any, original: CodeType, attempt: Attempt) -> object:
    scope = attempt.output.global_scope
    if isinstance(constant, CodeType) and constant in attempt.continuations:  # Older versions load one with cells so.
        return _continuation(constant, original, attempt)
    if type(constant) is dict and (constant is scope or registered_name(constant)):
        return Scope(None if constant is scope else constant["__name__"])
    if not _is_portable(constant):
        raise Uncacheable(f"the trace keeps a live {type(constant).__name__} as a constant")
    return constant


def _is_portable(constant: object) -> bool:
    if isinstance(constant, tuple | frozenset):
        return all(map(_is_portable, constant))
    if isinstance(constant, slice):
        return _is_portable((constant.start, constant.stop, constant.step))
    by_name = isinstance(constant, type | enum.Enum | FunctionType | BuiltinFunctionType) or values.operator_name(
        constant
    )
    return bool(by_name) or is_immutable(constant) or isinstance(constant, CodeType)


def _without_subclasses(graph: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo has traced their `__torch_function__` into the graph, so it must not run again."""

    def call(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return graph(*args)

    return call
