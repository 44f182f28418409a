"""Dynamo's trace of one whole call: a graph, the bytecode around it, and the checks that keep both valid."""

import builtins
import contextlib
import dataclasses
import dis
import itertools
import random
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._dynamo.aot_compile import aot_compile_fullgraph
from torch._dynamo.eval_frame import set_enable_dynamic
from torch._dynamo.package import SerializedCode
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, TracingContext, compile_context, tracing

from graphpickle.cache.compile.torch_private.guards import Check, GuardTranslator, helpers
from graphpickle.cache.keys.torch_private.values import Uncacheable

_GLOBAL_LOOKUP = re.compile(r"\bG\['(\w+)'\]")
_CAPTURE_SETTINGS = {
    # Symbolic floats make the backend restart the trace, which only torch.compile's own loop can do.
    "specialize_float": True,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
}
# Older versions do it inside the capture, and doing it twice loses the modes.
_CALLER_SETS_MODES_ASIDE = "torch_function_mode_stack_state_mgr" in aot_compile_fullgraph.__code__.co_names
_numbers = itertools.count()


def _call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def entry_point(scope: dict[str, Any]) -> FunctionType:
    """The frame to trace. With the model as an argument, its hooks, closure and defaults are guarded like any input.

    Dynamo learns which sizes vary by the name of the code, so each entry point has its own.
    """
    return FunctionType(_call.__code__.replace(co_name=f"cached_call_{next(_numbers)}"), scope)


@dataclasses.dataclass
class Bytecode:
    """What calls the graph and replays side effects. `aliases` are the globals that Dynamo added for it."""

    code: Any
    graph_name: str | None
    aliases: dict[str, str]

    def bind(self, scope: dict[str, Any], graph: Callable[..., Any] | None) -> Callable[..., Any]:
        """The function runs in the live `scope`, since it may read and assign the user's globals."""
        values = {alias: eval(expression, dict(helpers())) for alias, expression in self.aliases.items()}
        if self.graph_name:
            values[self.graph_name] = graph
        number = next(_numbers)
        renamed = {alias: f"__graphpickle_{number}_{alias}" for alias in values}
        code = SerializedCode.to_code_object(self.code)
        function = FunctionType(code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names)), scope)
        for alias, name in renamed.items():
            scope[name] = values[alias]
            weakref.finalize(function, scope.pop, name, None)
        return function


class Capture:
    """Use inside `capturing()`."""

    def __init__(self, entry: FunctionType, call: dict[str, Any]) -> None:
        scope, before = entry.__globals__, set(entry.__globals__)
        try:
            with torch_function_mode_stack_state_mgr if _CALLER_SETS_MODES_ASIDE else contextlib.nullcontext():
                result = convert_frame.fullgraph_capture(entry, tuple(call.values()), {})
        finally:
            added = [name for name in scope.keys() - before if name.startswith("_") and not name.endswith("__")]
            self._installed = {name: scope[name] for name in added}
        self._result = result.graph_capture_output
        self._backend_input: Any = result.backend_input
        self._installed |= {alias: scope[alias] for alias in self._result.import_sources}
        self._names = {**helpers(), "L": call, "G": {**scope}}
        for name in added:
            if not name.startswith("__import_"):
                del scope[name]
        self.traced_code: set[CodeType] = set(self._result.traced_code) - {entry.__code__}
        self.graph: torch.fx.GraphModule | None = getattr(self._backend_input, "graph_module", None)
        self.example_inputs: list[Any] = self._backend_input.example_inputs if self._backend_input else []
        self._mutates_inputs = False

    def checks(self, run_code: set[CodeType]) -> list[Check]:
        """`run_code` really ran during the trace, so Dynamo has not guarded what it read."""
        self._guards = GuardTranslator(self._result.output_graph, self._evaluate, self.traced_code, run_code)
        return self._portable(self._guards.checks())

    def checks_after_backend(self) -> list[Check]:
        return self._portable(self._guards.checks_after_backend(self._mutates_inputs))

    def bytecode(self) -> Bytecode:
        code = self._result.bytecode
        graph_name = self._backend_input.backend_id if self._backend_input else None
        loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
        aliases = {name: self._importable(name) for name in sorted(loaded & self._installed.keys() - {graph_name})}
        return Bytecode(SerializedCode.from_code_object(code), graph_name, aliases)

    @contextlib.contextmanager
    def backend_context(self) -> Iterator[None]:
        context = TracingContext(self._backend_input.fake_mode)
        context.tensor_to_context = self._backend_input.tensor_to_context
        compilation = CompileContext(convert_frame.get_compile_id({}))
        with compile_context(compilation), tracing(context), torch_function_mode_stack_state_mgr:
            yield
        inputs = context.fw_metadata.input_info if context.fw_metadata else ()
        self._mutates_inputs = any(info.mutates_data or info.mutates_metadata for info in inputs)

    def _evaluate(self, expression: str) -> Any:
        return eval(expression, self._names)

    def _portable(self, checks: list[Check]) -> list[Check]:
        def replace(lookup: re.Match[str]) -> str:
            alias = lookup[1]
            if alias not in self._installed:
                return lookup[0]
            if alias.startswith("___unnamed_scope"):
                return self._path_to_scope(self._installed[alias], checks)
            return self._importable(alias)

        return list(dict.fromkeys((kind, _GLOBAL_LOOKUP.sub(replace, expression)) for kind, expression in checks))

    def _importable(self, alias: str) -> str:
        value: Any = self._installed[alias]
        if value is vars(builtins):
            return "builtins"
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return f"module({value.__name__!r})"
        if isinstance(value, type):
            module, name = value.__module__, value.__name__
            if getattr(sys.modules.get(module), name, None) is value:
                return f"module({module!r}).{name}"
        raise Uncacheable(f"the trace refers to a {type(value).__name__} that exists only in this process")

    def _path_to_scope(self, scope: dict[str, Any], checks: list[Check]) -> str:
        """Globals of no imported module, such as a GraphModule's, are reached through a function that has them."""
        for _, expression in checks:
            function = expression.removesuffix(".__code__")
            reachable = function != expression and "___unnamed_scope" not in function
            if reachable and getattr(self._evaluate(function), "__globals__", None) is scope:
                return self._portable([("object", f"{function}.__globals__")])[0][1]
        raise Uncacheable("the trace reads the globals of a module that is not in sys.modules")


@contextlib.contextmanager
def capturing(dynamic: bool | None) -> Iterator[None]:
    config: Any = torch._dynamo.config
    with (
        convert_frame.compile_lock,
        config.patch({name: value for name, value in _CAPTURE_SETTINGS.items() if name in config._config}),
        contextlib.nullcontext() if dynamic is None else set_enable_dynamic(dynamic),
        get_metrics_context(),
        dynamo_timed("fullgraph_capture"),
        torch.random.fork_rng(devices=[]),
    ):
        state = random.getstate()  # Dynamo draws an example for each call of `random` that it traces.
        try:
            yield
        finally:
            random.setstate(state)


def is_graph_break(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.Unsupported)
