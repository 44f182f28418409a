"""A program that runs its kernels where they fit, and its graph everywhere else."""

import functools
import threading
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallSignature

from graphpickle._torch import pytrees
from graphpickle._torch.modes import neutral_modes
from graphpickle.compiled.kernels import Build, Kernels, KernelSet, Misfit, in_order, is_plain, shares_memory
from graphpickle.compiled.machines import misfit
from graphpickle.compiled.signature import InputChecker
from graphpickle.compiled.torch_private.running import is_intercepted, version_of, without_autocast
from graphpickle.errors import GraphPickleWarning, UnsupportedValueError, UsageError


class _Graph:
    """Called as Kernels are. Export drops `contiguous()` and fixes strides, so it too needs its examples' layouts."""

    def __init__(self, program: ExportedProgram) -> None:
        from graphpickle.compiled.torch_private import flattening  # it imports Dynamo

        with neutral_modes():
            self._module, self.signature = flattening.flatten_program(program)
        self.checker = InputChecker(self.signature)
        held = weights_of(program.state_dict, program.constants)
        self._weights = [held[key] for key in self.signature.weights]
        self._orders = flattening.dense_orders(self._module)[len(self._weights) :]
        self._may_write = flattening.may_write(self._module)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[object]:
        arguments = self._laid_out(inputs)
        pairs = zip(inputs, arguments, strict=True)
        copies = [(given, copy, version_of(copy)) for given, copy in pairs if copy is not given]
        outputs = self._module.forward(*self._weights, *arguments)
        for given, copy, version in copies:
            if version_of(copy) != version:
                given.copy_(copy)
        return outputs

    def _laid_out(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if is_intercepted() or not all(is_plain(value) for value in inputs if isinstance(value, torch.Tensor)):
            return inputs
        pairs = zip(inputs, self._orders, strict=True)
        arguments = [value if order is None else in_order(value, order) for value, order in pairs]
        copied = [position for position, value in enumerate(inputs) if arguments[position] is not value]
        # An update has to reach every tensor that shares its memory, which a copy does not.
        if copied and self._may_write and shares_memory([*inputs, *filter(_has_memory, self._weights)], copied):
            return inputs
        return arguments


def _has_memory(weight: object) -> bool:
    return isinstance(weight, torch.Tensor) and is_plain(weight)


class CompiledProgram:
    """The result of graphpickle.compile. Call it as you would the model."""

    def __init__(
        self, get_program: Callable[[], ExportedProgram], call: ModuleCallSignature, kernel_sets: Sequence[KernelSet]
    ) -> None:
        """Building a program imports Dynamo, so `get_program` is not called while the kernels will do."""
        self._get_program = get_program
        self._program: ExportedProgram | None = None
        self._in_spec, self._out_spec = call.in_spec, call.out_spec
        self._kernel_sets = list(kernel_sets)
        self._kernels: Kernels | None = None
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    @property
    def program(self) -> ExportedProgram:
        """The graph. Its weights and buffers are the very tensors that the kernels use."""
        with self._lock:
            if self._program is None:
                self._program = self._get_program()
                self._compiled_outline = _outline(self._program)  # from now on the caller can change it
                del self._get_program
        return self._program

    @property
    def is_native(self) -> bool:
        """Whether calls run the kernels."""
        return self._kernels is not None

    def kernel_sets(self) -> list[KernelSet]:
        """Those that a save would store."""
        if self._kernel_sets and _outline(self.program) != self._compiled_outline:
            raise UnsupportedValueError(
                "its graph has changed since its kernels were built", remedy="Compile its .program again."
            )
        return list(self._kernel_sets)

    def start(
        self, weights: Mapping[str, Any], devices: Collection[torch.device] | None, *, only_first: bool = False
    ) -> str | None:
        """Load the first kernels that fit, which runs their code, or say why none do. `devices` are the program's."""
        reasons = []
        for built_for, read in self._kernel_sets[:1] if only_first else self._kernel_sets:
            try:
                if reason := misfit(built_for, devices):
                    raise Misfit(reason)
                self._kernels = Kernels(Build.unpack(read()), weights)
            except Misfit as error:
                reasons.append(str(error))
            else:
                return None
        return "; ".join(dict.fromkeys(reasons)) or "it holds none"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        kernels = self._kernels
        route: Kernels | _Graph = kernels or self._graph
        inputs = route.checker.varying(self._flatten(args, kwargs))
        needs_gradients = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
        if kernels is not None:
            reason = "an input requires gradients" if needs_gradients else kernels.misfit(inputs)
            if reason is not None:
                self._warn_once(reason)
                route = self._graph
        with torch.set_grad_enabled(needs_gradients), without_autocast():
            outputs = route(inputs)
        return pytrees.unflatten(route.signature.with_constants(outputs), self._out_spec)

    def __repr__(self) -> str:
        return f"<CompiledProgram that runs its {'kernels' if self.is_native else 'graph'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError("a CompiledProgram cannot be pickled or copied", remedy="Use graphpickle.dumps and loads.")

    @functools.cached_property
    def _graph(self) -> _Graph:
        return _Graph(self.program)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            return self._in_spec.flatten_up_to((args, kwargs))
        except ValueError as error:
            positional, keywords = self._in_spec.children()
            raise UsageError(
                f"the inputs are not arranged as they were at export ({error!s:.300})",
                remedy=f"Pass {positional.num_children} by position and {keywords.context or 'none'} by keyword, "
                "in containers of the same types.",
            ) from None

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"this call runs the graph, not the kernels: {reason}.", GraphPickleWarning, stacklevel=3)


def weights_of(state_dict: Mapping[str, Any], constants: Mapping[str, Any]) -> dict[str, Any]:
    return {**constants, **state_dict}


def devices_of(program: ExportedProgram) -> set[torch.device]:
    examples = (node.meta.get("val") for node in program.graph.nodes)
    return {example.device for example in examples if isinstance(example, torch.Tensor)}


def _outline(program: ExportedProgram) -> list[object]:
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    return [(node.name, node.target, node.args, node.kwargs) for graph in graphs for node in graph.nodes]
