"""Caching a call that Dynamo can trace in one piece. A hit runs neither Dynamo nor a compiler."""

import builtins
import dataclasses
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch

from graphpickle._codec.collector import collector_paused
from graphpickle.cache.compile import artifacts
from graphpickle.cache.compile.checks import Observer, quick_check
from graphpickle.cache.compile.job import Job
from graphpickle.cache.compile.torch_private import capture as compile_capture
from graphpickle.cache.keys.describe import Describer
from graphpickle.cache.keys.reads import Reads
from graphpickle.cache.keys.torch_private import state as compile_state
from graphpickle.cache.keys.torch_private.values import Uncacheable
from graphpickle.cache.keys.variants import Parts, Variants

log = logging.getLogger("graphpickle.cache")


@dataclasses.dataclass
class Variant:
    modes: dict[str, Any]
    fits: Callable[[dict[str, Any]], bool]
    run: Callable[..., Any]


class WholeCalls:
    def __init__(self, job: Job, model: Any) -> None:
        self._job, self._scope = job, _globals_of(model)
        self._entry = compile_capture.entry_point(self._scope)

    def obtain(self, call: dict[str, Any], may_compile: bool) -> Variant | None:
        """Load or compile a variant for `call`. Raises whatever keeps it from being traced whole."""
        job, model = self._job, call["model"]
        # A class made for one module, as parametrizations do, refers back to that module and so to its weights.
        modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        describe = Describer({id(module): path for path, module in modules}, in_classes_only=True)
        variants = job.variants(job.family, describe, {})
        observe = Observer(call, self._scope, describe)
        with collector_paused():
            if (variant := self._load(variants, observe)) or not may_compile:
                return variant
        with variants.building(_input_shapes(call)):
            return self._load(variants, observe) or self._compile(variants, observe, call, describe)

    def _load(self, variants: Variants, observe: Observer) -> Variant | None:
        for match in variants.search(observe):
            try:
                graph, (bytecode, needs_gradients) = artifacts.unpack(match.found.body, self._job.backend)
                variant = self._variant(match.parts, observe, bytecode.bind(self._scope, graph))
            except Exception as error:
                log.warning("an entry of %s cannot be loaded and counts as a miss: %r", self._job.label, error)
                continue
            self._job.tally.hit(self._job.label)
            self._note_gradients(needs_gradients)
            return variant
        return None

    def _compile(self, variants: Variants, observe: Observer, call: dict[str, Any], describe: Describer) -> Variant:
        job, reads, graph = self._job, Reads(describe, guarded=True), None
        with compile_capture.capturing(job.dynamic):
            with reads.watching():
                capture = compile_capture.Capture(self._entry, call)
            job.backend.require_storable(capture.graph)
            bytecode = capture.bytecode()
            parts = {check: observe(check) for check in capture.checks(set(reads.executed))}
            reads.finish()  # Any refusal comes before the backend's work.
            if capture.graph is not None:
                with capture.backend_context():
                    graph = artifacts.compile_watched(job.backend, capture.graph, capture.example_inputs, reads)
            parts |= {check: observe(check) for check in capture.checks_after_backend()}
        for (kind, expression), text in parts.items():
            if kind == "condition" and text != "true":
                raise Uncacheable(f"the guard {expression} cannot be checked outside Dynamo")
        job.tally.miss(job.label, variants.reasons)
        tensors = [value for value in capture.example_inputs if isinstance(value, torch.Tensor)]
        needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        with job.storing():
            variants.add(parts | reads.finish(), artifacts.pack(graph, (bytecode, needs_gradients)))
            self._note_gradients(needs_gradients)
        return self._variant(parts, observe, bytecode.bind(self._scope, graph))

    def _variant(self, parts: Parts, observe: Observer, run: Callable[..., Any]) -> Variant:
        return Variant(compile_state.modes(), quick_check(parts, observe.values, self._scope), run)

    def _note_gradients(self, needed: bool) -> None:
        if needed:
            self._job.say_once(logging.INFO, "needs gradients, so its backward is compiled and cached with it")


def _globals_of(model: Any) -> dict[str, Any]:
    """Dynamo reaches the traced frame's globals directly, and others only if their module can be imported."""
    function = model.forward if isinstance(model, torch.nn.Module) else model
    if not inspect.isroutine(function):
        function = getattr(function, "func", type(function).__call__)
    return getattr(inspect.unwrap(function), "__globals__", {"__name__": __name__, "__builtins__": builtins})


def _input_shapes(call: dict[str, Any]) -> str:
    leaves = [*call["args"], *call["kwargs"].values()]
    return repr([(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves if type(leaf) is torch.Tensor])
