"""The code that Dynamo puts in a frame's place: it calls the graph, replays side effects and goes on after a break."""

import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, Literal

import torch
from torch._dynamo.package import SerializedCode
from torch._dynamo.resume_execution import ContinueExecutionCache

from graphpickle._compiler import Bypass
from graphpickle._compiler.dynamo.aliases import Aliases
from graphpickle._compiler.dynamo.recorder import Attempt
from graphpickle._compiler.dynamo.sources import Sources
from graphpickle._compiler.introspect import values
from graphpickle._compiler.introspect.origins import (
    code_digest,
    is_toolchain,
    nested_codes,
    portable_name,
    registered_name,
)

_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class ResumeFunction:
    """The rest of a function after a graph break. A hit generates it again from the live function."""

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
class Live:
    """Stands for a constant that is an object of the program, such as a class or a function's globals."""

    expression: str


@dataclasses.dataclass
class Bytecode:
    code: SerializedCode
    graph_name: str | None
    aliases: dict[str, str]
    """The globals that Dynamo added, and an expression for each."""
    resume_functions: dict[str, ResumeFunction]
    disables_subclasses: bool

    def bind(self, original: CodeType, sources: Sources, graph: Callable[..., Any] | None) -> CodeType:
        """The code runs in the live globals, since it may read and assign the user's."""
        scope = sources.names["G"]
        bound = {alias: sources.evaluate(expression) for alias, expression in self.aliases.items()}
        bound |= {name: rest.bind(original, scope, name) for name, rest in self.resume_functions.items()}
        if graph is not None and self.graph_name:
            bound[self.graph_name] = torch.compiler.disable(
                _without_subclasses(graph) if self.disables_subclasses else graph
            )
        number = next(_numbers)
        # Dynamo's names for modules are the same everywhere, and resume functions use them too.
        renamed = {
            name: name if name == _import_alias(value) else f"__graphpickle_{number}_{name}"
            for name, value in bound.items()
        }
        stored = SerializedCode.to_code_object(self.code)
        live = {code_digest(inner): inner for inner in nested_codes(original)[1:]}

        def live_constant(constant: object) -> object:
            if isinstance(constant, ResumeFunction):
                return constant.bind(original, scope, "")
            if isinstance(constant, Live):
                return sources.evaluate(constant.expression)
            if type(constant) is tuple:
                return tuple(map(live_constant, constant))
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
        roles = {
            str(self.graph_name): "graph",
            **self.aliases,
            **{k: repr(v) for k, v in self.resume_functions.items()},
        }
        code = SerializedCode.to_code_object(self.code)
        names = tuple(roles.get(name, name) for name in code.co_names)
        # The names of Dynamo's own variables end in a counter.
        variables = tuple(f"___{n}" if name.startswith("___") else name for n, name in enumerate(code.co_varnames))
        return code_digest(code.replace(co_name="", co_names=names, co_varnames=variables))


def portable_bytecode(
    code: CodeType, original: CodeType, attempt: Attempt, added: Aliases, has_graph: bool
) -> Bytecode:
    """The stored form of `code`, which Dynamo has made to replace `original`.

    `has_graph` says whether Dynamo called the backend.
    """
    if attempt.output.shape_env.specializations:
        raise Bypass("it is compiled again for each specialization of a size")
    constants = tuple(_portable(constant, original, attempt, added) for constant in code.co_consts)
    used = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    used.update(name for rest in attempt.resume_functions for name in rest.co_names)
    graph_name, aliases, resume_functions = None, {}, {}
    for name in sorted(used & added.values.keys()):
        if name.startswith("__compiled_fn") and has_graph and graph_name is None:
            graph_name = name
        elif name.startswith("__compiled_fn"):
            if inspect.unwrap(added.values[name]).__name__ != "noop_graph_call":  # for an empty graph, from torch 2.16
                raise Bypass("Dynamo calls a graph that it did not give to the backend")
            aliases[name] = "without_dynamo(lambda *inputs: ())"
        elif name.startswith("__resume_at"):
            resume_functions[name] = _resume_function(added.values[name], original, attempt)
        else:
            aliases[name] = added.expression_for(name)
    disables = getattr(attempt.output, "torch_function_subclass_inlined", False)
    return Bytecode(
        SerializedCode.from_code_object(code.replace(co_consts=constants)),
        graph_name,
        aliases,
        resume_functions,
        disables,
    )


def _import_alias(value: Any) -> str | None:
    return f"__import_{value.__name__.replace('.', '_dot_')}" if issubclass(type(value), ModuleType) else None


def _resume_function(value: Any, original: CodeType, attempt: Attempt) -> ResumeFunction:
    form: Literal["code", "function", "maker"]
    if isinstance(value, CodeType):
        form, generated = "code", value
    elif value.__closure__:
        held = dict(zip(value.__code__.co_freevars, value.__closure__, strict=True))
        form, generated = "maker", held["code"].cell_contents
    else:
        form, generated = "function", value.__code__
    continued, offset, key = attempt.resume_functions[generated]
    if continued is not original:
        raise Bypass("its graph break lies in an inlined function (nested_graph_breaks)")
    return ResumeFunction(offset, key, form)


def _portable(constant: Any, original: CodeType, attempt: Attempt, added: Aliases) -> object:
    if isinstance(constant, CodeType):
        is_resume_function = constant in attempt.resume_functions  # Torch 2.11 loads one with cells as a constant.
        return _resume_function(constant, original, attempt) if is_resume_function else constant
    if type(constant) is FunctionType and constant.__qualname__ == "PyCodegen.pop_null.<locals>.<lambda>":
        return Live("lambda: None")  # Dynamo calls it to take a NULL off the stack.
    if constant is attempt.output.global_scope:
        return Live("G")
    if type(constant) is dict and (name := registered_name(constant)):
        return Live(f"vars(module({portable_name(name)!r}))")
    programs = {id(value) for value, _ in attempt.wrapped.values()}
    if _can_be_copied(constant, programs):
        return constant
    if type(constant) is dict and id(constant) not in programs and "__builtins__" not in constant:
        return Live(f"dict({added.source_of(tuple(constant.items()))})")  # an inner function's annotations
    if type(constant) is tuple:
        return tuple(_portable(item, original, attempt, added) for item in constant)
    return Live(added.source_of(constant))


def _can_be_copied(constant: Any, programs: set[int]) -> bool:
    """Whether a pickled copy will do: plain data that Dynamo made, and what the toolchain has under a name."""
    kind = type(constant)
    if values.is_immutable(constant) or values.operator_name(constant):
        return True
    if kind is slice:
        return _can_be_copied((constant.start, constant.stop, constant.step), programs)
    if kind in (tuple, frozenset) or (kind in (list, dict, set) and id(constant) not in programs):
        return all(_can_be_copied(item, programs) for item in (constant.items() if kind is dict else constant))
    named = constant if isinstance(constant, type | FunctionType | BuiltinFunctionType) else kind
    is_member = isinstance(constant, enum.Enum) or hasattr(kind, "__members__")  # The second is one of pybind11's.
    return (named is constant or is_member) and is_toolchain(named.__module__) and "<" not in named.__qualname__


def _without_subclasses(graph: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo has traced their `__torch_function__` into the graph, so it must not run again."""

    def call(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return graph(*args)

    return call
