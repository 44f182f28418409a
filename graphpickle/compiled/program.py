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
from graphpickle.compiled.kernels import Build, Kernels, KernelSet, Misfit, in_order, shares_memory
from graphpickle.compiled.signature import InputChecker
from graphpickle.compiled.torch_private.state import is_intercepted, version_of, without_autocast
from graphpickle.compiled.weights import (
    Weights,
    are_same,
    check_replacements,
    has_memory,
    is_fake_weight,
    is_plain,
    weights_of,
)
from graphpickle.errors import GraphPickleWarning, UnsupportedValueError, UsageError


class _Graph:
    """Export drops `contiguous()` and fixes strides, so the graph needs its examples' layouts as the kernels do."""

    def __init__(self, program: ExportedProgram) -> None:
        from graphpickle.compiled.torch_private import flattening  # it imports Dynamo

        with neutral_modes():
            self._module, self.signature = flattening.flatten_program(program)
        self.checker = InputChecker(self.signature)
        self._orders = flattening.dense_orders(self._module)[len(self.signature.weights) :]
        self._may_write = flattening.may_write(self._module)

    def run(self, held: Weights, inputs: Sequence[Any]) -> Sequence[object]:
        weights = [held[key] for key in self.signature.weights]
        arguments = self._laid_out(weights, inputs)
        pairs = zip(inputs, arguments, strict=True)
        copies = [(given, copy, version_of(copy)) for given, copy in pairs if copy is not given]
        outputs = self._module.forward(*weights, *arguments)
        for given, copy, version in copies:
            if version_of(copy) != version:
                given.copy_(copy)
        return outputs

    def _laid_out(self, weights: Sequence[object], inputs: Sequence[Any]) -> Sequence[Any]:
        if is_intercepted() or not all(is_plain(value) for value in inputs if isinstance(value, torch.Tensor)):
            return inputs
        pairs = zip(inputs, self._orders, strict=True)
        arguments = [value if order is None else in_order(value, order) for value, order in pairs]
        copied = [position for position, value in enumerate(inputs) if arguments[position] is not value]
        # An update has to reach every tensor that shares its memory, which a copy does not.
        if copied and self._may_write and shares_memory([*inputs, *filter(has_memory, weights)], copied):
            return inputs
        return arguments


class CompiledProgram:
    """The result of graphpickle.compile. Call it as you would the model, with inputs arranged as they were at export.

    A call runs the kernels if they hold for its inputs, and otherwise the graph. `dump` saves both, with the weights.
    """

    def __init__(
        self, get_program: Callable[[], ExportedProgram], call: ModuleCallSignature, kernel_sets: Sequence[KernelSet]
    ) -> None:
        """Building a program imports Dynamo, so `get_program` is not called while the kernels will do."""
        self._get_program: Callable[[], ExportedProgram] | None = get_program
        self._in_spec, self._out_spec = call.in_spec, call.out_spec
        self._kernel_sets = list(kernel_sets)
        self._kernels: Kernels | None = None
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    @property
    def program(self) -> ExportedProgram:
        """The graph, as an ExportedProgram. After a native load, the first look at it builds it and imports Dynamo.

        Calls and saves use the very tensors of its `state_dict`: update them in place, or replace them with others of
        the same shapes.
        """
        if (get_program := self._get_program) is not None:
            program = get_program()
            with self._lock:
                if self._get_program is not None:
                    # From now on the caller can change these.
                    self._compiled_outline = _outline(program)
                    self._weights = weights_of(program.state_dict, program.constants)
                    self._program, self._get_program = program, None
        return self._program

    @property
    def is_native(self) -> bool:
        """Whether kernels are loaded. If not, every call runs the graph."""
        return self._kernels is not None

    def kernel_sets(self) -> list[KernelSet]:
        """Those that a save would store. Raises if the graph or its weights have changed in a way that they cannot."""
        self._follow_weights()
        if self._kernel_sets and _outline(self.program) != self._compiled_outline:
            raise UnsupportedValueError(
                "its graph has changed since its kernels were built", remedy="Compile its .program again."
            )
        return list(self._kernel_sets)

    def start(
        self, weights: Mapping[str, Any], devices: Collection[torch.device] | None, *, first: int | None = None
    ) -> str | None:
        """Load the first kernels that fit, which runs their code, or say why none do.

        `devices` are the program's. With `first`, only so many sets of kernels are tried.
        """
        reasons = []
        for kernel_set in self._kernel_sets[:first]:
            try:
                if reason := kernel_set.misfit(devices):
                    raise Misfit(reason)
                self._kernels = Kernels(Build.unpack(kernel_set.read()), dict(weights))
            except Misfit as error:
                reasons.append(str(error))
            else:
                return None
        return "; ".join(dict.fromkeys(reasons)) or "it holds none"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the program. It ignores autocast, and records gradients only if an input requires them.

        Args:
            *args: The inputs that were passed by position at export, in containers of the same types.
            **kwargs: Those that were passed by keyword.

        Returns:
            What the model returns. Buffers and inputs are updated as in the model.

        Raises:
            UsageError: The inputs' structure, dtypes, devices, sizes or constants are not those that the program holds
                for; the program has no weights; or an entry of `program.state_dict` has been added, removed, given
                another shape, or parted from the weight that it is tied to. Nothing has run then.
            RuntimeError: As in the model, such as for an index out of range or an integer division by zero.

        Warns:
            GraphPickleWarning: The kernels do not hold for this call, so it runs the graph. Once for each reason.
        """
        self._follow_weights()
        kernels = self._kernels
        route: Kernels | _Graph = kernels or self._graph
        inputs = route.checker.varying(self._flatten(args, kwargs))
        needs_gradients = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)
        run: Callable[[Sequence[Any]], Sequence[object]] = self._run_graph
        if kernels is not None:
            try:
                if needs_gradients:
                    raise Misfit("an input requires gradients")
                run = kernels.select(inputs)
            except Misfit as reason:
                self._warn_once(str(reason))
        with torch.set_grad_enabled(needs_gradients), without_autocast():
            outputs = run(inputs)
        return pytrees.unflatten(route.signature.with_constants(outputs), self._out_spec)

    def __repr__(self) -> str:
        return f"<CompiledProgram that runs its {'kernels' if self.is_native else 'graph'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError("a CompiledProgram cannot be pickled or copied", remedy="Use graphpickle.dumps and loads.")

    @functools.cached_property
    def _graph(self) -> _Graph:
        return _Graph(self.program)

    def _run_graph(self, inputs: Sequence[Any]) -> Sequence[object]:
        if self._kernel_sets and any(is_fake_weight(self._weights[key]) for key in self._graph.signature.weights):
            raise UsageError(
                "the program was compiled without its weights, or for the GPU of another machine",
                remedy="Save it, and load it where it is to run, with state_dict= if it has no weights.",
            )
        return self._graph.run(self._weights, inputs)

    def _follow_weights(self) -> None:
        """Take up the entries of the program's state_dict and constants that have been replaced."""
        if self._get_program is not None:
            return
        program = self._program
        if are_same(self._weights, weights_of(program.state_dict, program.constants)):
            return
        with self._lock:
            weights = weights_of(program.state_dict, program.constants)
            check_replacements(self._weights, weights)
            self._kernels = self._kernels and self._kernels.with_weights(weights)
            self._weights = weights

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


def devices_of(program: ExportedProgram) -> set[torch.device]:
    examples = (node.meta.get("val") for node in program.graph.nodes)
    return {example.device for example in examples if isinstance(example, torch.Tensor)}


def needed_weights(program: ExportedProgram) -> Weights:
    """Its state_dict, and those of its constants that the graph reads."""
    read = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    keys = {spec.target for spec in program.graph_signature.input_specs if spec.arg.name in read}
    return weights_of(program.state_dict, {key: value for key, value in program.constants.items() if key in keys})


def _outline(program: ExportedProgram) -> list[object]:
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    return [(node.name, node.target, node.args, node.kwargs) for graph in graphs for node in graph.nodes]
